"""Other jobs on a run, through `ckpt.Run`."""

import os
import shutil
import signal
import threading

import pytest
import torch

import ckpt
from ckpt.tools.main import main
from tests.support.disk import age, before, disk_full
from tests.support.runs import folder_of, save_steps, stamped, train_to


@pytest.fixture(params=["disk", "s3"])
def root(request, path):
    return request.getfixturevalue("s3_url") if request.param == "s3" else path


def stamp_in(run, step):
    return ckpt.read(run.path(step), select="model")["model"]["weight"][0, 0].item()


def test_a_followed_step_is_held_until_the_next_is_asked_for(root):
    train_to(root, 2)
    steps = (run := ckpt.Run(root)).follow(timeout=0)
    assert next(steps) == 2

    train_to(root, 5, keep_last=2)
    assert (run.steps(), stamp_in(run, 2)) == ([2, 4, 5], 2)
    assert list(steps) == [4, 5]

    train_to(root, 6, keep_last=1)
    assert run.steps() == [6]


def test_a_follower_waits_for_the_first_step_and_goes_along_after_a_rollback(path):
    steps = ckpt.Run(path).follow(timeout=60)
    (trainer := threading.Timer(0.3, save_steps, (path, [1]), {"handle_signals": False})).start()
    assert next(steps) == 1
    trainer.join()
    train_to(path, 3)
    assert [next(steps), next(steps)] == [2, 3]

    main(["rollback", path, "1"])
    train_to(path, 2, offset=100)

    assert stamp_in(ckpt.Run(path), next(steps)) == 102


def test_a_hold_expires_if_its_holder_dies(path):
    train_to(path, 1)
    if (holder := os.fork()) == 0:
        for _ in ckpt.Run(path).follow():
            signal.raise_signal(signal.SIGKILL)
    os.waitpid(holder, 0)

    assert save_steps(path, [2], keep_last=1) == [1, 2]
    age((path / "history").glob("hold-*"), minutes=11)
    assert save_steps(path, [3], keep_last=1) == [3]


def test_a_run_that_cannot_be_written_is_followed_without_holds(path, caplog):
    train_to(path, 2)
    with before("put", disk_full):
        assert list(ckpt.Run(path).follow(timeout=0)) == [2]
    assert "cannot be held" in caplog.text


def test_a_pin_lasts_until_it_is_removed(root):
    train_to(root, 2)
    assert main(["pin", root, "1"]) == 0
    assert save_steps(root, [3], keep_last=1) == [1, 3]

    assert main(["unpin", root, "1"]) == 0
    assert save_steps(root, [4], keep_last=1) == [4]
    with pytest.raises(ckpt.CheckpointError, match=r"no step 1\. Its steps are: 4"):
        ckpt.Run(root).pin(1)


def test_a_step_may_be_given_as_a_tensor_of_one_integer(path):
    train_to(path, 2)
    (run := ckpt.Run(path)).pin(torch.tensor(1))
    assert save_steps(path, [3], keep_last=1) == [1, 3]

    run.unpin(torch.tensor(1))
    assert save_steps(path, [4], keep_last=1) == [4]
    for wrong in (torch.tensor(4.0), torch.tensor([3, 4]), torch.tensor(-1)):
        with pytest.raises(ckpt.CheckpointError, match="step must be an int"):
            run.pin(wrong)


@pytest.mark.parametrize("keep_every", [None, 2])
def test_a_late_metric_counts_for_keep_best(path, keep_every):
    policy = {"keep_last": 2, "keep_best": 1, "best_metric": "loss", "keep_every": keep_every}
    save_steps(path, [2, 3], [1.0, 2.0], **policy)
    ckpt.Run(path).set_metrics(2, {"loss": 3.0})
    ckpt.Run(path).set_metrics(3, {"accuracy": 1.0})

    assert save_steps(path, [5, 7, 9], [4.0] * 3, **policy) == [*([2] if keep_every else []), 3, 7, 9]


@pytest.mark.parametrize("verb", ["load", "read"])
def test_a_step_that_is_deleted_under_a_reader_is_called_deleted(path, verb):
    train_to(path, 1)

    state = [{"model": stamped(0)}] if verb == "load" else []
    deleting = before("read_into", lambda *_: shutil.rmtree(path, ignore_errors=True))
    with deleting, pytest.raises(ckpt.CheckpointError, match="was deleted") as caught:
        getattr(ckpt, verb)(*state, folder_of(path, 1), select="model")

    assert not isinstance(caught.value, ckpt.CorruptCheckpointError)


def test_a_score_is_refused_if_its_step_was_saved_again_meanwhile(path):
    train_to(path, 2)
    step = next((run := ckpt.Run(path)).follow())
    main(["rollback", path, "1"])
    train_to(path, 2, offset=100)

    with pytest.raises(ckpt.CheckpointError, match="saved again"):
        run.set_metrics(step, {"loss": 1.0})
