"""What every store must do."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

MIB = 1 << 20


def read(storage, name, offset, *sizes):
    buffers = [bytearray(size) for size in sizes]
    storage.read_into(name, offset, [memoryview(buffer) for buffer in buffers])
    return buffers


def test_a_folder_that_does_not_exist_is_empty(storage):
    assert (storage.files(), storage.folders(), storage.walk()) == ({}, [], {})


def test_put_replaces_a_file_and_leaves_nothing_else(storage):
    storage.put("a", b"first, and longer")
    storage.put("a", b"second")

    assert storage.get("a") == b"second"
    assert list(storage.files()) == ["a"]


def test_a_reader_never_sees_part_of_a_put(storage):
    versions = [bytes([version]) * (100_000 + version) for version in range(20)]
    storage.put("a", versions[0])

    with ThreadPoolExecutor(1) as pool:
        puts = [pool.submit(storage.put, "a", version) for version in versions]
        while not puts[-1].done():
            assert storage.get("a") in versions

    assert storage.get("a") == versions[-1]


def test_exactly_one_exclusive_put_wins(storage):
    def claim(owner):
        try:
            storage.put("claim", owner, exclusive=True)
        except FileExistsError:
            return None
        return owner

    with ThreadPoolExecutor(8) as pool:
        winners = [owner for owner in pool.map(claim, [b"%d" % i for i in range(8)]) if owner]

    assert winners == [storage.get("claim")]
    assert list(storage.files()) == ["claim"]


@pytest.mark.parametrize("size", [0, 1, 4096, 4 * MIB, 4 * MIB + 1, 8 * MIB, 29 * MIB + 123])
def test_a_stream_is_stored_whole_though_the_caller_reuses_its_buffer(storage, size):
    content, buffer = random.Random(size).randbytes(size), bytearray(700_001)

    with storage.create("a", size) as writer:
        for start in range(0, size, len(buffer)):
            piece = content[start : start + len(buffer)]
            buffer[: len(piece)] = piece
            writer.write(memoryview(buffer)[: len(piece)])

    assert storage.files()["a"].size == size
    assert read(storage, "a", 0, size) == [content]


@pytest.mark.parametrize("written", [9, 11])
def test_a_stream_of_another_size_than_announced_fails(storage, written):
    with pytest.raises(ValueError, match="10"), storage.create("a", 10) as writer:
        writer.write(memoryview(bytes(written)))


def test_a_read_fills_its_buffers_in_order_from_the_offset(storage):
    content = random.Random(0).randbytes(10_000)
    storage.put("a", content)

    assert read(storage, "a", 7, 3, 0, 5) == [content[7:10], b"", content[10:15]]
    assert b"".join(read(storage, "a", 1, *[3] * 3333)) == content[1:]


@pytest.mark.parametrize(("offset", "size"), [(0, 5), (3, 2), (4, 1), (100, 1)])
def test_a_read_past_the_end_is_an_eof_error(storage, offset, size):
    storage.put("a", b"1234")

    with pytest.raises(EOFError):
        read(storage, "a", offset, size)


def test_a_missing_file_is_not_found(storage):
    with pytest.raises(FileNotFoundError):
        storage.get("a")
    with pytest.raises(FileNotFoundError):
        read(storage, "a", 0, 1)


def test_listings_tell_files_from_folders_and_are_never_stale(storage):
    storage.put("top", b"1")
    assert storage.folders() == []
    storage.child("step").put("inner/deep", b"123")

    assert list(storage.files()) == ["top"]
    assert storage.folders() == ["step"]
    assert {name: info.size for name, info in storage.walk().items()} == {"top": 1, "step/inner/deep": 3}
    assert storage.files()["top"].modified == pytest.approx(time.time(), abs=300)


def test_delete_removes_only_the_named_files_and_ignores_missing_ones(storage):
    for name in ("a", "ab", "folder/c"):
        storage.put(name, b"1")

    storage.delete(["a", "folder/c", "never there"])

    assert list(storage.walk()) == ["ab"]
    assert storage.folders() == []


def test_prune_removes_a_folder_only_if_it_is_empty(storage):
    for name in ("emptied/a", "kept/a"):
        storage.put(name, b"1")
    storage.child("emptied").delete(["a"])

    for name in ("emptied", "kept"):
        storage.child(name).prune()

    assert storage.folders() == ["kept"]


def test_names_are_taken_literally(storage):
    inner = storage.child("run [1] lr=1e-3+é")
    for name in ("a[0]", "a0", "a*", "50% & more"):
        inner.put(name, name.encode())

    inner.delete(["a[0]", "a*"])

    assert storage.folders() == ["run [1] lr=1e-3+é"]
    assert {name: inner.get(name).decode() for name in inner.files()} == {"a0": "a0", "50% & more": "50% & more"}


def test_a_folder_does_not_hold_its_namesakes(storage):
    storage.put("run/a", b"1")
    storage.put("run2/b", b"1")

    assert list(storage.child("run").walk()) == ["a"]


def test_a_skim_names_every_file_and_describes_at_least_those_asked_for(storage):
    storage.put("a", b"123"), storage.put_empty("b"), storage.put("folder/c", b"1")

    skimmed = storage.skim(["a", "never there"])

    assert skimmed.keys() == {"a", "b"} and skimmed["a"] == storage.files()["a"]
    assert storage.get("b") == b""


def test_many_folders_are_written_settled_listed_and_deleted_together(storage):
    names = [f"{number}/{inner}" for number in range(6) for inner in ("a", "deep/b")]
    for name in (*names, "other/a"):
        with storage.deferring_names().create(name, 1) as writer:
            writer.write(memoryview(b"1"))
    storage.settle_names()

    assert sorted(storage.names_below([*"012345", "never there"])) == names
    storage.delete(names)
    assert storage.folders() == ["other"]
