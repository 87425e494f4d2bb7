import math
from datetime import timedelta

import pytest

import ckpt
from ckpt import CheckpointManager
from tests.support.runs import stamped

REFUSED = {
    "every": [0, -1, 2.5, True, "often", timedelta(0)],
    "keep_last": [0, -1, 1.5, True],
    "keep_every": [0, timedelta(hours=1)],
    "keep_best": [0, "loss"],
    "best_metric": [3],
    "best_mode": ["lowest"],
    "time_limit": [0, -5, math.nan, "soon", timedelta(0)],
    "handle_signals": ["perhaps"],
    "check_replicas": ["perhaps"],
    "on_event": ["print"],
    "backend": ["pickle"],
    "timeout": [0, "long"],
    "extra": [7, "notes"],
    "root": [3, ""],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in REFUSED for value in REFUSED[name]], ids=str)
def test_a_bad_setting_is_refused_by_name_when_the_manager_is_built(path, name, value):
    settings = {"root": path, "keep_best": 1, "best_metric": "loss", name: value}

    with pytest.raises(ckpt.CheckpointError, match=rf"\b{name}\b"):
        CheckpointManager(stamped(0), **settings)


def test_all_bad_settings_are_named_at_once(path):
    with pytest.raises(ckpt.CheckpointError, match=r"(?s)every.*keep_last"):
        CheckpointManager(stamped(0), root=path, every=0, keep_last=0)


def test_keep_best_needs_a_metric(path):
    with pytest.raises(ckpt.CheckpointError, match="best_metric"):
        CheckpointManager(stamped(0), root=path, keep_best=2)


@pytest.mark.parametrize("name", ["every", "keep_last", "time_limit"])
def test_a_setting_that_would_do_nothing_without_a_root_is_refused(name):
    with pytest.raises(ckpt.CheckpointError, match="root"):
        CheckpointManager(stamped(0), **{name: 10})


@pytest.mark.parametrize("call", [CheckpointManager.resume, CheckpointManager.steps, lambda manager: manager.save(1)])
def test_a_call_that_needs_a_root_says_so(call):
    with pytest.raises(ckpt.CheckpointError, match="root"):
        call(CheckpointManager(stamped(0)))


@pytest.mark.parametrize("step", [-1, 1.5, "7"])
def test_a_bad_step_is_refused_and_nothing_is_written(path, step):
    with CheckpointManager(stamped(0), root=path) as manager, pytest.raises(ckpt.CheckpointError, match="step"):
        manager.save(step)

    assert not path.exists()


def test_a_metric_that_is_no_number_is_refused_by_name(path):
    with pytest.raises(ckpt.CheckpointError, match="accuracy"), CheckpointManager(stamped(0), root=path) as manager:
        manager.save(1, {"accuracy": "high"})
