import contextlib
import io
import logging
import os
import re
import signal
import threading
import time
from logging.handlers import BufferingHandler
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt import CheckpointManager
from tests.support.disk import before, disk_full, names
from tests.support.ranks import Died, on_ranks, run_ranks
from tests.support.runs import save_steps, stamped
from tests.support.states import assert_same
from tests.support.training import Job, fsdp


def test_a_killed_fsdp_run_resumes_bit_for_bit_and_then_on_three_ranks(tmp_path):
    def train(root, seed=0, kill_at=None):
        job, losses = Job(seed, fsdp), {}
        with CheckpointManager(*job.parts, root=tmp_path / root, every=3) as manager:
            for step in range(manager.resume(), 9):
                if step == kill_at:
                    manager.wait()
                    dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
                losses[step] = job.train(step)
                manager.step()
        return losses, job.contents()

    def resume():
        job = Job(2, fsdp)
        return CheckpointManager(*job.parts, root=tmp_path / "broken").resume(), job.contents()

    unbroken = run_ranks(2, train, "unbroken")
    assert run_ranks(2, train, "broken", kill_at=4, may_die=(0, 1)) == [Died(-signal.SIGKILL)] * 2
    resumed = run_ranks(2, train, "broken", seed=1)

    for (losses, contents), (expected_losses, expected_contents) in zip(resumed, unbroken, strict=True):
        assert losses == {step: expected_losses[step] for step in range(3, 9)}
        assert_same(contents, expected_contents)
    assert_same(run_ranks(3, resume), [(9, unbroken[0][1])] * 3)


def test_a_new_run_resumes_at_zero(path):
    manager = CheckpointManager(Job().model, root=path)

    assert manager.steps() == []
    assert manager.resume() == 0


def test_every_saves_when_due_and_keeps_counting_after_a_resume(path):
    for total, expected in ((25, [10, 20]), (41, [10, 20, 30, 40])):
        with CheckpointManager(Job().model, root=path, every=10) as manager:
            for _ in range(manager.resume(), total):
                manager.step()
        assert manager.steps() == expected

    assert names(path) == {"step_00000010", "step_00000020", "step_00000030", "step_00000040"}


def test_without_every_only_explicit_saves_happen(path):
    with CheckpointManager(Job().model, root=path) as manager:
        manager.step()
        manager.save(100)
        manager.save(9)
        manager.wait()

        assert manager.steps() == [9, 100]
        assert manager.resume() == 100


def test_the_manager_stores_its_parts_under_fixed_names(path):
    job = Job()
    job.train(0)
    with CheckpointManager(*job.parts, root=path) as manager:
        manager.save(1)

    stored = ckpt.read(path / "step_00000001")

    assert {"model", "optimizer", "lr_scheduler", "rng"} <= stored.keys()
    assert_same(dict(stored["model"]), dict(job.model.state_dict()))


@on_ranks(2)
def test_each_rank_resumes_its_own_random_stream(path):
    with CheckpointManager(Job().model, root=path) as manager:
        manager.save(1)
        expected = torch.rand(5)
        manager.wait()

        manager.resume()

        assert_same(torch.rand(5), expected)


def test_a_step_is_listed_and_resumed_only_once_committed(path):
    writing, proceed = threading.Event(), threading.Event()
    with CheckpointManager(Job().model, root=path) as manager:
        manager.save(1)
        manager.wait()
        with before("create", lambda *_: (writing.set(), proceed.wait(30))):
            manager.save(2)
            assert writing.wait(30)
            listed = CheckpointManager(Job().model, root=path).steps()
            proceed.set()
            manager.wait()

        assert listed == [1]
        assert manager.steps() == [1, 2]

    (path / "step_00000002" / "manifest.json").unlink()
    with pytest.warns(ckpt.CheckpointWarning, match="manifest.json"):
        assert CheckpointManager(Job().model, root=path).resume() == 1


@pytest.mark.parametrize("call", ["wait", "close"])
def test_a_failed_background_save_is_raised(path, call):
    manager = CheckpointManager(Job().model, root=path)

    with before("create", disk_full):
        manager.save(1)
        with pytest.raises(ckpt.CheckpointError, match="No space left"):
            getattr(manager, call)()

    assert manager.steps() == []


@on_ranks(2)
def test_building_a_manager_has_no_side_effects(path):
    if dist.get_rank() == 1:
        return  # A collective on the other rank would now hang.
    job = Job()
    threads, handler = threading.enumerate(), signal.getsignal(signal.SIGTERM)

    CheckpointManager(*job.parts, root=path, every=1)

    assert threading.enumerate() == threads
    assert signal.getsignal(signal.SIGTERM) == handler
    assert not path.exists()


@on_ranks(2)
def test_each_save_and_load_logs_one_line_on_rank_zero_and_offers_its_figures(path):
    events, log = [], BufferingHandler(capacity=100)
    logging.getLogger("ckpt").addHandler(log)
    logging.getLogger("ckpt").setLevel(logging.INFO)
    model = torch.nn.Linear(1000, 500, bias=False)
    dist.broadcast(model.weight.detach(), 0)

    with CheckpointManager(model, root=path, every=2, on_event=events.append) as manager:
        for _ in range(4):
            manager.step()
        manager.resume()

    assert [(event.kind, event.step) for event in events] == [("save", 2), ("save", 4), ("load", 4)]
    for event in events:
        assert isinstance(event, ckpt.Event)
        assert event.nbytes == pytest.approx(model.weight.nbytes, rel=0.05)
        assert 0 < event.stall <= event.seconds
        assert event.throughput == event.nbytes / event.seconds
        figures = rf"step {event.step} .* 2\.\d MB, stall {event.stall:.3f} s, time {event.seconds:.3f} s, .*B/s"
        assert re.search(figures, str(event))
    expected = [(logging.INFO, str(event)) for event in events] if dist.get_rank() == 0 else []
    assert [(record.levelno, record.getMessage()) for record in log.buffer] == expected


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@on_ranks(2)
def test_only_a_long_load_shows_progress_and_only_on_rank_zeros_terminal(path):
    def shown(is_terminal, delay):
        with (
            mock.patch("ckpt.pipeline.load._BAR_DELAY", delay),
            mock.patch.dict(os.environ, TERM="xterm"),
            contextlib.redirect_stderr(Screen(is_terminal)) as screen,
            before("read_into", lambda *_: time.sleep(0.1)),
        ):
            assert CheckpointManager(stamped(0), root=path).resume() == 1
        return screen.getvalue()

    save_steps(path, [1])

    assert ("Loading" in shown(is_terminal=True, delay=0.01)) == (dist.get_rank() == 0)
    assert shown(is_terminal=True, delay=600) == ""
    assert shown(is_terminal=False, delay=0.01) == ""
