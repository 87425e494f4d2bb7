"""What a save costs in calls to the file system, each of which waits for a server on a cluster."""

import os
import threading
import time
from collections import Counter
from unittest import mock

import pytest
import torch.distributed as dist
from torch import nn

import ckpt
from ckpt.storage import open_storage
from ckpt.storage.local.storage import LocalStorage
from ckpt.storage.parallel import in_parallel
from ckpt.strategies.data_file import write_blobs
from ckpt.strategies.safetensors.save import SafetensorsSaveStrategy
from tests.support import file_systems as doubles
from tests.support.disk import names
from tests.support.ranks import on_ranks
from tests.support.runs import folder_of, stamped
from tests.support.states import MIB, assert_same, noise, own_slice


@pytest.fixture(autouse=True)
def without_syncs(monkeypatch):
    """They are still counted."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def with_other_ranks(count):
    """Each save has the files of so many more ranks, which a thread named "ckpt-write" writes for them."""

    def write_shards(self, shards, destination, original=SafetensorsSaveStrategy.write_shards):
        def write():
            files.extend(
                write_blobs(destination.storage, destination.attempt, 1 + n, {"a": b"1"}) for n in range(count)
            )

        files, others = original(self, shards, destination), threading.Thread(target=write, name="ckpt-write")
        others.start(), others.join()
        return files

    return mock.patch.object(SafetensorsSaveStrategy, "write_shards", write_shards)


def calls_of(kind, path, count):
    """Those of a save in a steady state, with `count` files or folders in each checkpoint."""
    model = nn.ParameterList(noise(2, seed=seed) for seed in range(count if kind == "zarr" else 1))
    with with_other_ranks(count):
        if kind == "overwrite":
            ckpt.save({"model": model}, path)
            with doubles.counting_calls(path) as calls:
                ckpt.save({"model": model}, path)
            assert len(names(path)) == count + 2
        else:
            with ckpt.CheckpointManager(model, root=path, keep_last=2, backend=kind) as manager:
                manager.save(1), manager.save(2), manager.wait()
                with doubles.counting_calls(path) as calls:
                    manager.save(3), manager.close()
            assert names(path) == {"step_00000002", "step_00000003"}
    return [call for call in calls if not call.thread.startswith("ckpt-write") and ".claim." not in call.path]


@pytest.mark.parametrize("kind", ["overwrite", "safetensors", "zarr"])
def test_the_serial_calls_of_rank_0_do_not_grow_with_the_number_of_files(tmp_path, kind):
    few, many = (calls_of(kind, tmp_path / str(count), count) for count in (8, 80))
    serial = [Counter(call.name for call in calls if call.thread != "ckpt-files") for calls in (few, many)]
    stats = [sum(call.name == "stat" for call in calls) for calls in (few, many)]

    print(kind, serial[1].total(), "serial calls;", len(many), "in all;", stats[1], "stats")
    assert serial[0] == serial[1] and serial[1].total() < 250
    assert stats[1] - stats[0] == (80 - 8) * (kind == "safetensors")  # Retention checks a new step's sizes, once.


@pytest.mark.parametrize("slow_call", ["stat", "unlink"])
def test_the_calls_that_each_file_needs_are_in_flight_together(path, slow_call):
    storage = open_storage(path)
    for number in range(64):
        storage.put_empty(f"{number}.data")

    with doubles.slow_until_parallel(path, slow_call, ".data", width=32):
        storage.delete(listed := storage.files())

    assert len(listed) == 64 and not names(path)


@pytest.mark.parametrize("backend", ["safetensors", "zarr", "torch_dist"])
@on_ranks(2)
def test_only_rank_0_syncs_folders_and_it_syncs_them_all_before_the_commit(path, backend):
    with doubles.counting_calls(path) as calls:
        ckpt.save({key: own_slice(key, noise(6)) for key in "abcdef"}, path, backend=backend)

    if dist.get_rank():
        assert not [call for call in calls if call.name == "fsync" and os.path.isdir(call.path)]
    else:
        last_write = max(at for at, call in enumerate(calls) if call.name == "pwrite")
        commit = next(at for at, call in enumerate(calls) if call.name == "replace" and "manifest" in call.path)
        synced = {call.path for call in calls[last_write:commit] if call.name == "fsync"}
        assert synced >= {folder for folder, _, _ in os.walk(path)}


def test_a_step_that_lost_a_write_before_its_commit_does_not_push_out_the_last_good_one(path):
    def cut_short(*_):
        os.truncate(max(folder_of(path, 2).glob("rank*")), 1)

    with with_other_ranks(200), ckpt.CheckpointManager(stamped(0), root=path, keep_last=1) as manager:
        manager.save(1), manager.wait()
        with mock.patch.object(LocalStorage, "settle_names", cut_short):
            manager.save(2), manager.wait()
    assert manager.steps() == [1]


def test_the_threads_of_a_load_open_a_file_once_each(path):
    ckpt.save(saved := {"w": noise(16 * MIB)}, path)

    slow = mock.patch.object(os, "preadv", lambda *args, read=os.preadv: time.sleep(0.05) or read(*args))
    with mock.patch.object(type(open_storage(path)), "read_bytes", 1), slow, doubles.counting_calls(path) as calls:
        assert_same(ckpt.read(path), saved)

    opens = sum(call.name == "open" and call.path.endswith(".safetensors") for call in calls)
    assert opens <= 2 + open_storage(path).read_threads  # Two are for its index.


@pytest.mark.parametrize(("spoil", "others"), [(os.unlink, 20), (lambda file: os.truncate(file, 1), 2)])
def test_a_step_that_is_damaged_during_the_job_does_not_count_as_kept(path, spoil, others):
    with with_other_ranks(others), ckpt.CheckpointManager(stamped(0), root=path, keep_last=2) as manager:
        manager.save(1), manager.save(2), manager.wait()
        spoil(max(folder_of(path, 2).glob("rank*")))
        manager.save(3)
    assert manager.steps() == [1, 3]


def test_a_new_job_checks_every_size_once(path):
    with with_other_ranks(40), ckpt.CheckpointManager(stamped(0), root=path) as manager:
        manager.save(1), manager.save(2)
    os.truncate(max(folder_of(path, 2).glob("rank*")), 1)

    with ckpt.CheckpointManager(stamped(0), root=path, keep_last=2) as manager:
        manager.save(3)

    assert manager.steps() == [1, 3]


def test_parallel_calls_keep_their_order_raise_a_failure_and_need_no_thread():
    assert in_parallel(str, range(100)) == list(map(str, range(100)))
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda number: 1 / (number - 50), range(100))
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        assert in_parallel(str, range(100)) == list(map(str, range(100)))
