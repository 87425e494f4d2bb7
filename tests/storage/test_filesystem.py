"""Any other fsspec URL, and what its name and its errors give away."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import ckpt
from ckpt.core.errors import StorageError
from ckpt.storage import open_storage
from ckpt.storage.credentials import public_url
from tests.support.runs import stamp_of, stamped
from tests.support.states import assert_same, noise


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("sftp://me:hunter2@host:22/run", "sftp://host:22/run"),
        ("sftp://me:p@ss@host/run@2", "sftp://host/run@2"),
        ("s3://KEY:se/cr+et@bucket/run", "s3://bucket/run"),
        ("https://token@host/run?sig=abc&x=1", "https://host/run"),
        ("simplecache::ftp://me:hunter2@host/run", "simplecache::ftp://host/run"),
        ("sftp://host:22/run@2", "sftp://host:22/run@2"),
        ("gs://bucket/lr:0.1@2", "gs://bucket/lr:0.1@2"),
        ("abfs://container@account/run", "abfs://container@account/run"),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(url, public):
    assert public_url(url) == public


def test_a_file_systems_own_error_becomes_a_storage_error_without_the_credentials():
    class Locked(MemoryFileSystem):
        protocol = "locked"

        def ls(self, path, **_):
            raise RuntimeError(f"no entry with hunter2 and {self.storage_options['token']}")

    fsspec.register_implementation("locked", Locked, clobber=True)

    with pytest.raises(StorageError, match=r"locked://host/run.*no entry with \*\*\* and \*\*\*"):
        open_storage("locked://me:hunter2@host/run", {"token": "sesame"}).files()


def test_a_store_serves_as_a_path_and_a_save_replaces_the_one_before(storage):
    ckpt.save({"weight": noise(3, 3), "step": 1}, storage)
    state = {"weight": noise(5, 7), "step": 2}
    ckpt.async_save(state, storage).result()

    assert_same(ckpt.read(storage.url), state)
    assert len(storage.files()) == 2


def test_a_run_is_kept_and_resumed_on_every_store(storage):
    with ckpt.CheckpointManager(stamped(3), root=storage, keep_last=1) as manager:
        manager.save(1), manager.save(2)

    manager = ckpt.CheckpointManager(model := stamped(0), root=storage)
    assert (manager.resume(), stamp_of(model), manager.steps()) == (2, 3, [2])


@pytest.mark.parametrize("flaw", ["inclusive end", "ignored start", "no seeking"])
def test_a_file_system_whose_ranges_are_wrong_commits_nothing(flaw, memory_url):
    class Flawed(MemoryFileSystem):
        protocol = "flawed"

        def cat_file(self, path, start=None, end=None, **_):
            if end is not None and flaw == "no seeking":
                raise OSError("only valid on seekable files")
            start, end = (start, end and end + 1) if flaw == "inclusive end" else (0, end and end - start)
            return super().cat_file(path, start, end)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flawed:/"))

    fsspec.register_implementation("flawed", Flawed, clobber=True)

    with pytest.raises(StorageError, match="does not give back a range"):
        ckpt.save({"w": noise(3)}, "flawed://bucket/run")

    assert open_storage("memory://bucket").walk() == {}
