"""Several managers, threads and exit handlers in one process."""

import contextlib
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ckpt
from ckpt import CheckpointManager
from tests.support.disk import full
from tests.support.held_copy import held_copies
from tests.support.ranks import on_ranks
from tests.support.runs import folder_of, resumed, stamped
from tests.support.states import assert_same, noise


@pytest.mark.parametrize("verb", ["step", "save"])
@pytest.mark.parametrize("moment", ["before both", "between them"])
@on_ranks(2, fresh=True)
def test_a_preemption_saves_two_managers_at_the_same_step(path, moment, verb):
    models = {"actor": stamped(0), "critic": stamped(0)}

    with pytest.raises(ckpt.Preempted) as stop, contextlib.ExitStack() as stack:
        managers = [stack.enter_context(CheckpointManager(model, root=path / name)) for name, model in models.items()]
        for step in range(1, 20):
            for model in models.values():
                nn.init.constant_(model.weight, step)
            dist.barrier()
            for position, manager in enumerate(managers):
                if (step, position, dist.get_rank()) == (5, moment == "between them", 1):
                    signal.raise_signal(signal.SIGTERM)
                manager.step() if verb == "step" else manager.save(step)

    assert 5 <= stop.value.step <= 7
    assert [resumed(path / name) for name in models] == [(stop.value.step, stop.value.step)] * 2


def test_saves_from_several_threads_each_hold_their_own_tensors(path):
    def save(number):
        for step in range(5):
            state = {"w": noise(100_000, seed=10 * number + step)}
            ckpt.async_save(state, path / f"{number}-{step}").result()
            assert_same(ckpt.read(path / f"{number}-{step}"), state)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(4)))


@on_ranks(2)
def test_threads_that_reach_the_ranks_in_opposite_orders_are_refused(path):
    second_began, rank = threading.Event(), dist.get_rank()

    class Slow:
        def state_dict(self):
            second_began.wait(30) and threading.Event().wait(0.3)
            return {}

        def load_state_dict(self, state):
            pass

    def save(number):
        shard = ckpt.ShardedTensor.from_rank_offsets("w", torch.full((2,), number), (0, rank, 2))
        with pytest.raises(ckpt.CheckpointError, match="Two threads"):
            ckpt.save({"w": shard, "slow": Slow()}, path)

    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(save, number) for number in (rank, 1 - rank)]
        threading.Event().wait(0.3), second_began.set()
    assert [future.result() for future in saves] == [None, None] and not (path / "manifest.json").exists()
    ckpt.save({"step": 1}, path)


@pytest.mark.parametrize("verb", ["save", "async_save"])
def test_a_first_save_from_an_exit_handler_is_committed(path, verb):
    script = (
        f"import atexit, torch, ckpt; atexit.register(lambda: ckpt.{verb}({{'w': torch.ones(5 << 20)}}, {str(path)!r}))"
    )

    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)

    assert (result.returncode, result.stderr) == (0, "")
    assert_same(ckpt.read(path), {"w": torch.ones(5 << 20)})


def test_a_forked_worker_whose_last_save_fails_says_so_and_fails(path, capfd):
    with full(path):
        worker = multiprocessing.get_context("fork").Process(target=ckpt.async_save, args=({"w": noise(3)}, path))
        worker.start()
    worker.join()

    assert worker.exitcode == 1 and "No space" in capfd.readouterr().err


SIGNALLED_THROUGHOUT = """
import atexit, os, signal, sys, torch, ckpt

def again(*_):
    os.kill(os.getpid(), signal.SIGTERM)

atexit.register(again)
try:
    with ckpt.CheckpointManager(torch.nn.Linear(2, 2), root=sys.argv[1], on_event=again) as manager:
        again()
        manager.step()
finally:
    again()
"""


def test_further_signals_do_not_change_the_exit_status(path):
    assert subprocess.run([sys.executable, "-c", SIGNALLED_THROUGHOUT, path], timeout=120).returncode == 75


@pytest.mark.parametrize("scope", ["own", "global"])
def test_the_wait_of_overlap_comes_before_the_users_step_hooks(path, scope):
    model = stamped(1)
    optimizer = torch.optim.SGD(model.parameters())
    register = optimizer.register_step_pre_hook if scope == "own" else register_optimizer_step_pre_hook

    def edit(*_):
        model.weight.data[-1].mul_(0.5)

    with register(edit), held_copies() as gate, CheckpointManager(model, optimizer, root=path, overlap=True) as manager:
        manager.save(1)
        threading.Timer(0.3, gate.let_one_through).start()
        optimizer.step()

    assert_same(ckpt.read(folder_of(path, 1), select="model")["model"]["weight"], torch.ones(4, 4))
