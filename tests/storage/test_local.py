import errno
import fcntl
import os
import random

import pytest

import ckpt
from ckpt.storage import open_storage
from ckpt.storage.local.storage import LocalStorage

CONTENT = random.Random(0).randbytes((13 << 20) + 5)


def write(folder):
    with LocalStorage(folder).create("a", len(CONTENT)) as writer:
        writer.write(memoryview(CONTENT))
    return (folder / "a").read_bytes()


@pytest.mark.parametrize("refused", ["flag", "write"])
def test_direct_io_is_tried_and_falls_back_where_the_file_system_refuses_it(tmp_path, monkeypatch, refused):
    control, pwrite, asked = fcntl.fcntl, os.pwrite, []

    def set_flags(descriptor, command, flags=0):
        if command == fcntl.F_SETFL:
            asked.append(bool(flags & os.O_DIRECT))
            if asked[-1] and refused == "flag":
                raise OSError(errno.EINVAL, "Invalid argument")
        return control(descriptor, command, flags & ~os.O_DIRECT)

    def refuse_direct_writes(*args):
        if asked[-1] and refused == "write":
            raise OSError(errno.EINVAL, "Invalid argument")
        return pwrite(*args)

    monkeypatch.setattr(fcntl, "fcntl", set_flags)
    monkeypatch.setattr(os, "pwrite", refuse_direct_writes)

    assert write(tmp_path) == CONTENT
    assert asked[0]


def test_short_writes_and_reads_are_continued(tmp_path, monkeypatch):
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:1_000_003], offset))
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:7]], offset))
    buffers = [bytearray(20), bytearray(9)]

    assert write(tmp_path) == CONTENT
    LocalStorage(tmp_path).read_into("a", 3, [memoryview(buffer) for buffer in buffers])
    assert b"".join(buffers) == CONTENT[3:32]


@pytest.mark.parametrize("chunk", range(4))
def test_a_failed_write_of_any_chunk_is_raised_with_the_files_name(tmp_path, monkeypatch, chunk):
    pwrite = os.pwrite

    def fail_once(file, data, offset):
        if offset == chunk * (4 << 20):
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(file, data, offset)

    monkeypatch.setattr(os, "pwrite", fail_once)

    with pytest.raises(OSError, match=f"No space left.*{tmp_path / 'a'}"):
        write(tmp_path)


def test_a_relative_path_is_fixed_when_it_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage = open_storage("run")
    monkeypatch.chdir(tmp_path.parent)

    storage.put("a", b"1")

    assert (tmp_path / "run" / "a").read_bytes() == b"1"


@pytest.mark.parametrize("location", ["", None, 3, "no-such-scheme://run"])
def test_a_location_that_names_no_store_is_refused(location):
    with pytest.raises(ckpt.CheckpointError):
        open_storage(location)


@pytest.mark.parametrize(
    ("offset", "sizes"), [(0, [9 << 20]), (4099, [1, 300_000, 7, 9 << 20]), (9 << 20, [1_000_003])]
)
def test_reads_that_miss_the_page_cache_give_the_same_bytes(tmp_path, offset, sizes):
    data = os.urandom((9 << 20) + 1_000_003)
    storage = LocalStorage(tmp_path)
    storage.put("file", data)
    with open(tmp_path / "file", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    buffers = [memoryview(bytearray(size)) for size in sizes]

    storage.read_into("file", offset, buffers)

    assert b"".join(buffers) == data[offset : offset + sum(sizes)]
    with pytest.raises(EOFError):
        storage.read_into("file", 1 << 20, [memoryview(bytearray(len(data)))])
