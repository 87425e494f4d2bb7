import contextlib
import subprocess
import sys
import threading
from concurrent.futures import Future, wait

import pytest
import torch
import torch.distributed as dist

import ckpt
from tests.support.disk import before, disk_full, names
from tests.support.ranks import on_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise


@contextlib.contextmanager
def writes_held_back():
    """Yield an event; no data file is created until it is set."""
    proceed = threading.Event()
    with before("create", lambda *_: proceed.wait(30)):
        try:
            yield proceed
        finally:
            proceed.set()


@on_ranks(2)
def test_an_async_save_holds_the_values_of_the_moment_it_was_called(path):
    state = {
        "sharded": distributed(noise(6, 4), mesh_of()),
        "replicated": noise(50_000),
        "losses": [1.0],
        "own": ckpt.PerRank({"carry": noise(2)}),
    }

    with writes_held_back() as proceed:
        future = ckpt.async_save(state, path)
        for tensor in (state["sharded"], state["replicated"], state["own"].value["carry"]):
            tensor.zero_()
        state["losses"].append(2.0)
        assert isinstance(future, Future) and not future.done()
        assert "manifest.json" not in names(path)
        proceed.set()
        future.result()

    ckpt.load(state, path)
    assert_same(
        state | {"own": state["own"].value},
        {"sharded": noise(6, 4), "replicated": noise(50_000), "losses": [1.0], "own": {"carry": noise(2)}},
    )


@on_ranks(2)
def test_training_collectives_run_while_saves_follow_each_other(path):
    weight, futures = distributed(torch.zeros(512, 512), mesh_of()), []
    for step in range(6):
        futures.append(ckpt.async_save({"w": weight, "step": step}, path / f"{step}"))
        for _ in range(10):
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total.item() == 2
        weight += 1

    for step, future in enumerate(futures):
        future.result()
        assert_same(ckpt.read(path / f"{step}"), {"w": torch.full((512, 512), float(step)), "step": step})


@on_ranks(2)
def test_background_work_never_uses_the_training_group(path):
    state = {"w": distributed(noise(6, 4), mesh_of()), "b": noise(50_000)}

    with writes_held_back() as proceed:
        future = ckpt.async_save(state, path)
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        proceed.set()
        future.result()

    assert dist.group.WORLD._get_sequence_number_for_group() == collectives


def test_a_load_sees_the_save_that_was_still_pending(path):
    ckpt.async_save({"w": noise(1_000_000)}, path)
    target = {"w": torch.zeros(1_000_000)}

    ckpt.load(target, path)

    assert_same(target["w"], noise(1_000_000))


def test_a_snapshot_follows_a_state_that_grows_and_shrinks(path):
    for size in (10, 100_000, 3):
        ckpt.async_save({"w": noise(size)}, path).result()

        assert_same(ckpt.read(path), {"w": noise(size)})


NEXT_CALLS = {
    "save": lambda path: ckpt.save({"step": 2}, path),
    "async_save": lambda path: ckpt.async_save({"step": 2}, path),
    "load": lambda path: ckpt.load({"step": 0}, path),
    "release": lambda path: ckpt.release(),
}


@pytest.mark.parametrize("call", NEXT_CALLS)
@on_ranks(2)
def test_a_failure_that_nobody_looked_at_is_raised_once_by_the_next_call_on_all_ranks(path, call):
    ckpt.save({"step": 1}, path)
    with before("create", disk_full) if dist.get_rank() == 1 else contextlib.nullcontext():
        wait([ckpt.async_save({"w": distributed(noise(4), mesh_of())}, path)])

    with pytest.raises(ckpt.CheckpointError, match="No space left"):
        NEXT_CALLS[call](path)

    ckpt.save({"step": 3}, path)
    assert ckpt.read(path) == {"step": 3}


@on_ranks(1)
def test_the_future_carries_the_failure(path):
    with before("create", disk_full), pytest.raises(ckpt.CheckpointError, match="No space left"):
        ckpt.async_save({"w": noise(4)}, path).result()


ENDS_WITH_A_SAVE_PENDING = """
import sys, threading, torch, ckpt
from ckpt.storage.local.storage import LocalStorage

ended = threading.Event()

def create_after_the_script_ends(*args, create=LocalStorage.create):
    ended.wait()
    if sys.argv[2] == "fail":
        raise OSError(28, "No space left on device")
    return create(*args)

LocalStorage.create = create_after_the_script_ends
model = torch.nn.Linear(3000, 1000, bias=False)
torch.nn.init.ones_(model.weight)
ckpt.CheckpointManager(model, root=sys.argv[1], **eval(sys.argv[3])).save(1)
threading._register_atexit(ended.set)  # Registered last, so it runs before ckpt's own hook waits for the save.
"""


def run_until_exit(root, outcome, **options):
    command = [sys.executable, "-c", ENDS_WITH_A_SAVE_PENDING, root, outcome, repr(options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("kind", ["safetensors", "torch_dist", "two tiers"])
def test_a_save_that_is_pending_at_exit_is_finished(path, tmp_path, kind):
    options = {"local_dir": str(tmp_path / "local")} if kind == "two tiers" else {"backend": kind}
    process = run_until_exit(path, "succeed", **options)

    assert process.returncode == 0, process.stderr
    assert_same(ckpt.read(path / "step_00000001")["model"]["weight"], torch.ones(1000, 3000))


def test_a_failure_at_exit_is_printed_and_fails_the_process(path):
    process = run_until_exit(path, "fail")

    assert "No space left" in process.stderr
    assert process.returncode != 0
