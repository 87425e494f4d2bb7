"""Deadlines, bounded memory, and what outlives a call."""

import gc
import os
import signal
import threading
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

import ckpt
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper
from tests.support.disk import before
from tests.support.memory import peak_growth, resident
from tests.support.ranks import on_ranks, run_ranks
from tests.support.states import MIB, assert_same, mesh_of, noise, own_slice


@pytest.mark.parametrize(("verb", "timeout"), [("save", 1), ("load", timedelta(seconds=1)), ("async_save", 1.0)])
def test_a_rank_that_never_arrives_is_named_at_the_deadline(path, verb, timeout):
    def call():
        dist.barrier()  # On a busy machine, the ranks may get here further apart than the timeout.
        if dist.get_rank() == 1:
            return
        with pytest.raises(ckpt.CheckpointError, match=r"ranks? \[?1\b"):
            outcome = getattr(ckpt, verb)({"w": noise(3)}, path, timeout=timeout)
            if verb == "async_save":
                outcome.result()

    ckpt.save({"w": noise(3, seed=1)}, path)

    run_ranks(3, call)

    assert_same(ckpt.read(path), {"w": noise(3, seed=1)})


@on_ranks(2, fresh=True)
def test_a_store_that_accepts_no_connection_is_named_and_hangs_nobody(path):
    with (
        mock.patch.object(dist.PrefixStore, "clone", lambda _: threading.Event().wait()),
        pytest.raises(ckpt.CheckpointError, match=r"Lost the job's key-value store.*longer timeout="),
    ):
        ckpt.save({"step": 1}, path, timeout=0.1)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_while_writing_is_named_and_nothing_is_committed(path, victim):
    def save():
        dist.barrier()
        with (
            before("create", lambda *_: dist.get_rank() == victim and os.kill(os.getpid(), signal.SIGKILL)),
            pytest.raises(ckpt.CheckpointError, match=rf"ranks? \[?{victim}\b"),
        ):
            ckpt.save({"w": own_slice("w", noise(6))}, path, timeout=2)

    ckpt.save({"step": 1}, path)

    run_ranks(3, save, may_die=(victim,))

    assert ckpt.read(path) == {"step": 1}


@pytest.mark.parametrize("algorithm", ["buckets", "broadcast"])
def test_a_rank_that_hangs_in_the_exchange_does_not_hang_the_others(path, algorithm):
    def load():
        def hang(*_):
            gave_up.wait(["gave up"])

        gave_up = dist.FileStore(str(path / "signal"))
        strategy = FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy(), exchange_algo=algorithm)
        target = {"a": torch.zeros(5), "b": torch.zeros(5)}
        with (
            before("read_into", hang if dist.get_rank() == 1 else lambda *_: None),
            pytest.raises(ckpt.CheckpointError),
        ):
            ckpt.load(target, path, strategy=strategy, timeout=2)
        gave_up.set("gave up", "")

    ckpt.save({"a": noise(5), "b": noise(5, seed=1)}, path)

    # Shorter than the process group's own timeout, which must not be what ends the wait.
    run_ranks(2, load, timeout=45)


@on_ranks(2, fresh=True)
def test_saves_loads_and_exchanges_stream_through_a_fixed_budget(path):
    share, rank, mesh = 256 * MIB, dist.get_rank(), mesh_of()
    # Transposed, so that the save cannot write straight from the tensor.
    rows = DTensor.from_local(torch.full((16384, 4096), rank + 1.0).T, mesh, [Shard(0)])
    assert peak_growth(lambda: ckpt.save({"w": rows}, path)) < share / 2

    columns = DTensor.from_local(torch.ones(8192, 8192), mesh, [Shard(1)])
    for algorithm in (None, "buckets", "broadcast"):
        strategy = algorithm and FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy(), exchange_algo=algorithm)
        columns.to_local().zero_()
        assert peak_growth(lambda: ckpt.load({"w": columns}, path, strategy=strategy)) < share / 2, algorithm  # noqa: B023
        assert [half.aminmax() for half in columns.to_local().chunk(2)] == [(1, 1), (2, 2)]


@on_ranks(2, fresh=True)
def test_an_async_save_holds_one_snapshot_of_its_share_until_released(path):
    state = {f"w{index}": torch.ones(8 * MIB) for index in range(8)}
    share, start = 128 * MIB, resident()

    for _ in range(3):
        ckpt.async_save(state, path).result()
    held = resident()
    ckpt.release()

    assert held - start < 1.6 * share
    assert held - resident() > 0.9 * share


@pytest.mark.parametrize("verb", ["save", "async_save", "load"])
def test_no_tensor_is_kept_alive_after_a_call(path, verb):
    ckpt.save({"w": noise(100)}, path)
    tensor = noise(100)
    storage = weakref.ref(tensor.untyped_storage())

    getattr(ckpt, verb)({"w": tensor}, path)
    ckpt.load({"w": torch.zeros(100)}, path)
    del tensor
    gc.collect()

    assert storage() is None


@on_ranks(2)
def test_a_plan_is_not_reused_when_keys_dtypes_or_boxes_change_on_any_rank(path):
    whole, rank = noise(4, 4), dist.get_rank()
    versions = [
        ({"w": own_slice("w", whole)}, {"w": whole}),
        ({"w": own_slice("w", whole + 1)}, {"w": whole + 1}),
        ({"w": own_slice("w", whole, axis=1)}, {"w": whole}),
        ({"w": own_slice("w", whole.double(), axis=1)}, {"w": whole.double()}),
        (
            {"w": own_slice("w", whole.double(), axis=1)} | ({"b": whole} if rank else {}),
            {"w": whole.double(), "b": whole},
        ),
    ]
    for state, expected in versions:
        ckpt.save(state, path)
        assert_same(ckpt.read(path), expected)


@on_ranks(2, fresh=True)
def test_release_finishes_the_pending_save_and_later_calls_start_afresh(path):
    threads = set(threading.enumerate())
    for step in range(2):
        ckpt.async_save({"w": own_slice("w", noise(4, seed=step))}, path)
        ckpt.release()

        assert_same(ckpt.read(path), {"w": noise(4, seed=step)})
        for thread in set(threading.enumerate()) - threads:
            if thread.name != "ckpt-spare":  # Python 3.12.0 to 3.12.2 need these until the end.
                thread.join(10)
                assert not thread.is_alive(), thread


@on_ranks(2, fresh=True)
def test_repeated_calls_do_not_fill_the_store(path):
    store = dist.distributed_c10d._get_default_store()

    def keys_after(calls):
        for step in range(calls):
            ckpt.save({"w": own_slice("w", noise(4)), "step": step}, path)
            ckpt.load({"w": torch.zeros(4)}, path)
        dist.barrier()
        count = store.num_keys()
        dist.barrier()
        return count

    early = keys_after(3)
    assert keys_after(20) < early + 20


@on_ranks(1)
def test_a_forked_child_neither_waits_for_nor_disturbs_its_parents_save(path):
    dist.destroy_process_group()
    parent, writing, proceed = os.getpid(), threading.Event(), threading.Event()

    with before("create", lambda *_: os.getpid() == parent and (writing.set(), proceed.wait(60))):
        future = ckpt.async_save({"w": noise(100)}, path / "parent")
        assert writing.wait(30)
        if (child := os.fork()) == 0:
            try:
                signal.alarm(30)
                ckpt.async_save({"w": noise(100, seed=1)}, path / "child").result()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        proceed.set()
        future.result()

    assert_same(ckpt.read(path / "parent"), {"w": noise(100)})
    assert_same(ckpt.read(path / "child"), {"w": noise(100, seed=1)})
