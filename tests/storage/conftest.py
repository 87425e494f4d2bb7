import importlib
import os
import tempfile

import fsspec
import pytest

from ckpt.storage import open_storage
from tests.support import oss


@pytest.fixture
def local_url(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture
def tmpfs_url():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        yield folder


@pytest.fixture
def memory_url(tmp_path):
    """Stands for fsspec's object stores."""
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").store.clear()


@pytest.fixture
def fsspec_disk_url(tmp_path):
    """Stands for fsspec's file systems that have real folders and renames."""
    return f"local://{tmp_path}/store"


@pytest.fixture
def hdfs_url(tmp_path, monkeypatch):
    """fsspec's wrapper of Arrow's file systems, which HDFS is one of, over Arrow's local one."""
    from fsspec.implementations.arrow import ArrowFSWrapper
    from pyarrow.fs import LocalFileSystem

    class Hadoop(ArrowFSWrapper):
        protocol = "hdfs"

        def __init__(self, **options):
            super().__init__(LocalFileSystem(), **options)

    monkeypatch.setitem(importlib.import_module("fsspec.registry")._registry, "hdfs", Hadoop)
    return f"hdfs://{tmp_path}/store"


@pytest.fixture
def oss_url(monkeypatch):
    """The real ossfs, before a stand-in for the service."""
    with oss.serve() as endpoint:
        monkeypatch.setitem(fsspec.config.conf, "oss", {"endpoint": endpoint})
        yield f"oss://{oss.BUCKET}/store"


@pytest.fixture(params=["local", "tmpfs", "s3", "gcs", "azure", "memory", "fsspec_disk", "hdfs", "oss"])
def storage(request):
    """An empty folder in each kind of store. To add one, name it here and give it a `<name>_url` fixture."""
    return open_storage(request.getfixturevalue(f"{request.param}_url"))
