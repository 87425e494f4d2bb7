import fsspec
import pytest

from ckpt.storage import open_storage


@pytest.fixture
def local_url(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture
def memory_url(tmp_path):
    """Stands for fsspec's object stores."""
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").store.clear()


@pytest.fixture
def fsspec_disk_url(tmp_path):
    """Stands for fsspec's file systems that have real folders and renames."""
    return f"local://{tmp_path}/store"


@pytest.fixture(params=["local", "s3", "memory", "fsspec_disk"])
def storage(request):
    """An empty folder in each kind of store. To add one, name it here and give it a `<name>_url` fixture."""
    return open_storage(request.getfixturevalue(f"{request.param}_url"))
