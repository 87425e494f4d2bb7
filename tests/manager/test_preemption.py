import multiprocessing
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt
from ckpt import CheckpointManager
from tests.support import preemptible_job
from tests.support.clock import fast_forward
from tests.support.disk import before, disk_full, names
from tests.support.preemptible_job import EVERY, INTERRUPTED_STEP, TOTAL
from tests.support.ranks import gather, on_ranks, run_ranks
from tests.support.runs import flip_a_weight, folder_of, save_steps, stamped
from tests.support.states import assert_same
from tests.support.torchrun import torchrun
from tests.support.training import Job, fsdp

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def handlers():
    return [signal.getsignal(number) for number in SIGNALS]


@pytest.fixture
def own_handler():
    """The application's handler, which also keeps a signal that the manager misses from ending the test run."""

    def handler(number, frame):
        pass

    previous = [signal.signal(number, handler) for number in SIGNALS]
    yield handler
    for number, original in zip(SIGNALS, previous, strict=True):
        signal.signal(number, original)


@on_ranks(3)
def test_a_signal_to_any_one_rank_makes_all_save_the_same_finished_step(tmp_path):
    for target, number in enumerate([*SIGNALS, signal.SIGTERM]):
        root, job, signalled_step = tmp_path / str(target), Job(0, fsdp), 1 + 2 * target
        with pytest.raises(ckpt.Preempted) as stop, CheckpointManager(*job.parts, root=root) as manager:
            for step in range(1, 20):
                if (step, dist.get_rank()) == (signalled_step, target):
                    signal.raise_signal(number)
                job.train(step)
                manager.step()

        assert gather(stop.value.step) == [step] * 3
        assert signalled_step <= step <= signalled_step + 2
        restored = Job(1, fsdp)
        assert CheckpointManager(*restored.parts, root=root).resume() == step
        assert_same(restored.contents(), job.contents())


@on_ranks(2)
def test_state_that_changed_after_the_last_step_is_never_saved_under_its_number(tmp_path):
    model = stamped(0)
    with CheckpointManager(model, root=tmp_path) as manager:
        manager.step()
        model.load_state_dict(stamped(99).state_dict())
        signal.raise_signal(signal.SIGTERM)

    assert manager.steps() == []


def test_a_loop_that_saves_by_hand_is_preempted_too(path, own_handler):
    with pytest.raises(ckpt.Preempted), CheckpointManager(stamped(0), root=path) as manager:
        signal.raise_signal(signal.SIGTERM)
        manager.save_checkpoint(path / "actor")
    assert (path / "actor" / "manifest.json").exists()

    with pytest.raises(ckpt.Preempted) as stop:
        CheckpointManager(stamped(0), root=path, time_limit=1e-6).save(7)
    assert (stop.value.step, manager.steps()) == (7, [7])


def test_neither_a_bad_metric_nor_an_earlier_failure_costs_the_last_save(path, own_handler):
    with pytest.raises(ckpt.Preempted), CheckpointManager(stamped(0), root=path, every=1) as manager:
        with before("create", disk_full):
            manager.step()
            manager._context._pending[0].task.outcome()
        signal.raise_signal(signal.SIGTERM)
        manager.step({"phase": "train"})

    assert manager.steps() == [2]


@pytest.mark.parametrize("every", [None, 1])
def test_the_step_is_saved_once_and_committed_before_preempted_is_raised(path, own_handler, every):
    events = []
    with CheckpointManager(stamped(0), root=path, every=every, on_event=events.append) as manager:
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(ckpt.Preempted) as stop:
            for _ in range(3):
                manager.step()

        assert (folder_of(path, stop.value.step) / "manifest.json").exists()
    assert [event.step for event in events].count(stop.value.step) == 1


def test_preempted_exits_with_status_75_and_no_traceback(path, capfd):
    def train():
        with CheckpointManager(stamped(0), root=path) as manager:
            signal.raise_signal(signal.SIGTERM)
            manager.step()

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    process.join()

    assert issubclass(ckpt.Preempted, SystemExit)
    assert process.exitcode == 75
    assert "Traceback" not in capfd.readouterr().err


def test_a_handler_only_sets_a_flag(path, own_handler):
    with pytest.raises(ckpt.Preempted), CheckpointManager(stamped(0), root=path) as manager:
        manager.step()
        signal.raise_signal(signal.SIGTERM)
        manager.wait()
        assert names(path) == set()
        manager.step()


def test_a_second_signal_does_not_interrupt_the_save(path, own_handler):
    again = before("create", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with again, pytest.raises(ckpt.Preempted) as stop, CheckpointManager(stamped(0), root=path) as manager:
        signal.raise_signal(signal.SIGTERM)
        for _ in range(3):
            manager.step()

    assert manager.steps() == [stop.value.step]


def test_a_failed_last_save_is_an_error_and_not_a_clean_preemption(path, own_handler):
    failure = pytest.raises(ckpt.CheckpointError, match="No space left")
    with before("create", disk_full), failure, CheckpointManager(stamped(0), root=path) as manager:
        signal.raise_signal(signal.SIGTERM)
        for _ in range(3):
            manager.step()

    assert handlers() == [own_handler] * 2


def test_a_step_that_is_taken_again_after_a_rollback_is_saved_again_on_a_signal(path, own_handler):
    with pytest.raises(ckpt.Preempted) as stop, CheckpointManager(stamped(0), root=path, every=1) as manager:
        manager.step()
        manager.step()
        manager.wait()
        flip_a_weight(folder_of(path, 2))
        with pytest.warns(ckpt.CheckpointWarning):
            assert manager.resume() == 1
        signal.raise_signal(signal.SIGTERM)
        manager.step()

    assert stop.value.step == 2
    assert manager.steps() == [1, 2]


def test_a_signal_before_any_step_is_not_swallowed(path, own_handler):
    save_steps(path, [3])

    with pytest.raises(ckpt.Preempted) as stop, CheckpointManager(stamped(0), root=path) as manager:
        signal.raise_signal(signal.SIGTERM)
        manager.resume()
        manager.step()

    assert (stop.value.step, manager.steps()) == (4, [3, 4])


def test_an_error_in_mid_step_is_not_hidden_and_the_unfinished_step_is_not_saved(path, own_handler):
    with pytest.raises(FloatingPointError), CheckpointManager(stamped(0), root=path) as manager:
        manager.step()
        signal.raise_signal(signal.SIGTERM)
        raise FloatingPointError

    assert manager.steps() == []
    assert handlers() == [own_handler] * 2


@pytest.mark.parametrize("start", ["__enter__", "step"])
def test_handlers_are_installed_on_entering_or_at_the_first_step_and_restored_on_close(path, own_handler, start):
    manager = CheckpointManager(stamped(0), root=path)
    assert handlers() == [own_handler] * 2

    getattr(manager, start)()
    assert own_handler not in handlers()

    manager.step()
    manager.close()
    assert handlers() == [own_handler] * 2


def test_handlers_are_left_alone_on_request(path, own_handler):
    with CheckpointManager(stamped(0), root=path, handle_signals=False) as manager:
        signal.raise_signal(signal.SIGTERM)
        for _ in range(3):
            manager.step()
        assert handlers() == [own_handler] * 2

    assert manager.steps() == []


@pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")
def test_off_the_main_thread_the_manager_saves_but_installs_no_handler(path, own_handler):
    def train():
        with CheckpointManager(stamped(0), root=path, every=1) as manager:
            manager.step()
            installed = handlers()
        return installed, manager.steps()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(train).result() == ([own_handler] * 2, [1])


@on_ranks(1)
def test_workers_of_a_loader_that_the_manager_was_not_given_outlive_the_signal(path):
    def signal_from_outside(pid, number):
        # Workers treat a SIGTERM from their parent as a request to leave.
        sender = multiprocessing.get_context("fork").Process(target=os.kill, args=(pid, number))
        sender.start()
        sender.join()

    manager = CheckpointManager(stamped(0), root=path)
    batches = iter(DataLoader(range(20), batch_size=None, num_workers=2, multiprocessing_context="fork"))
    assert [next(batches), next(batches)] == [0, 1]
    workers = multiprocessing.active_children()
    assert len(workers) == 2

    with manager:
        for worker in workers:
            for number in SIGNALS:
                signal_from_outside(worker.pid, number)
        assert list(batches) == list(range(2, 20))


@on_ranks(1)
def test_other_children_of_the_trainer_can_still_be_terminated(path):
    fork = multiprocessing.get_context("fork")
    started = fork.Event()

    def idle():
        started.set()
        fork.Event().wait(20)

    with CheckpointManager(stamped(0), root=path):
        child = fork.Process(target=idle)
        child.start()
        assert started.wait(20)
        child.terminate()
        child.join()

    assert child.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("limit", [3600, timedelta(hours=1)])
def test_a_time_limit_stops_the_run_with_time_to_spare(path, limit):
    with fast_forward() as advance:
        manager = CheckpointManager(stamped(0), root=path, time_limit=limit)
        with pytest.raises(ckpt.Preempted) as stop, manager:
            for _ in range(100):
                advance(100)
                manager.step()

    assert 25 <= stop.value.step < 36
    assert manager.steps() == [stop.value.step]


@on_ranks(2)
def test_all_ranks_stop_when_one_ranks_time_is_up(path):
    with fast_forward() as advance:
        manager = CheckpointManager(stamped(0), root=path, time_limit=3600)
        with pytest.raises(ckpt.Preempted) as stop, manager:
            for _ in range(100):
                advance(100 * dist.get_rank())
                dist.barrier()  # In place of the training's collectives.
                manager.step()

    assert gather(stop.value.step) == manager.steps() * 2
    assert stop.value.step < 36


@on_ranks(2)
def test_a_step_with_no_save_due_does_not_wait_for_the_other_ranks_to_reach_it(path):
    with CheckpointManager(stamped(0), root=path, every=100, timeout=20) as manager:
        manager.step()
        for step in range(6):
            # One rank finishes its step() before the other may begin its own.
            first = step % 2 == dist.get_rank()
            for action in (manager.step, dist.barrier) if first else (dist.barrier, manager.step):
                action()

    assert manager.steps() == []


@on_ranks(2)
def test_a_step_with_no_save_due_syncs_no_device_and_reads_no_metric(path):
    loss = torch.empty((), device="meta")  # Reading its value raises, where a GPU tensor's would wait.
    with (
        mock.patch("torch.accelerator.synchronize") as accelerator,
        mock.patch("torch.cuda.synchronize") as cuda,
        CheckpointManager(stamped(0), root=path, every=100, keep_best=1, best_metric="loss") as manager,
    ):
        for _ in range(5):
            manager.step({"loss": loss})

    assert accelerator.call_count == cuda.call_count == 0


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_ranks(2, preemptible_job.train, tmp_path_factory.mktemp("unbroken"))


def losses_after(step, ranks):
    return [{later: losses[later] for later in range(step + 1, TOTAL + 1)} for losses in ranks]


@pytest.mark.parametrize("target", ["one rank", "the agent", "every process"])
def test_under_torchrun_a_sigterm_ends_in_a_checkpoint_that_resumes_exactly(tmp_path, unbroken, target):
    with torchrun(tmp_path, "wait") as launch:
        processes = launch.reports("processes")
        ranks = [process["rank"] for process in processes]
        workers = [pid for process in processes for pid in process["workers"]]
        assert len(workers) == 2
        everyone = [*workers, *ranks, launch.agent.pid]
        for pid in {"one rank": ranks[1:], "the agent": [launch.agent.pid], "every process": everyone}[target]:
            os.kill(pid, signal.SIGTERM)
        assert launch.agent.wait(120) == 1

    step, other = launch.reports("preempted")
    assert INTERRUPTED_STEP <= step == other <= INTERRUPTED_STEP + 2
    assert "Traceback" not in launch.rank_output
    if target == "one rank":  # An agent that was signalled itself does not report its ranks' status.
        assert re.search(r"exitcode\s*: 75", launch.output)
    assert run_ranks(2, preemptible_job.train, tmp_path / "run") == losses_after(step, unbroken)


def test_max_restarts_carries_a_job_through_a_sigkill(tmp_path, unbroken):
    with torchrun(tmp_path, "die", "--max-restarts=1") as launch:
        assert launch.agent.wait(180) == 0, launch.output

    losses = [{int(step): loss for step, loss in report.items()} for report in launch.reports("losses")]
    assert losses == losses_after(EVERY, unbroken)


def test_spawned_workers_of_the_managers_loader_outlive_the_signal(path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")  # So that the worker has threads before it can block any signal.
    loader = StatefulDataLoader(range(50), batch_size=None, num_workers=1, multiprocessing_context="spawn")
    others = set(multiprocessing.active_children())
    with CheckpointManager(stamped(0), root=path, dataloader=loader):
        samples = iter(loader)
        first = next(samples)
        [worker] = set(multiprocessing.active_children()) - others
        # From another process, since a SIGTERM from its parent is how a worker is ended.
        subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}; kill -USR1 {worker.pid}"], check=True)

        assert [first, *samples] == list(range(50))
