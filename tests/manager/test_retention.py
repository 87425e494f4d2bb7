import math
import shutil
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt import CheckpointManager
from tests.support.clock import fast_forward
from tests.support.disk import age, before, disk_full, markers, names
from tests.support.ranks import gather, on_ranks
from tests.support.runs import die_while_saving, files_under, folder_of, save_steps, stamped


def test_every_may_be_a_duration(path):
    with fast_forward() as advance, CheckpointManager(stamped(0), root=path, every=timedelta(minutes=10)) as manager:
        for step in range(1, 21):
            manager.wait()
            advance(601 if step in (5, 15) else 0)
            manager.step()

    first, second = manager.steps()
    assert 5 <= first <= 7
    assert 15 <= second <= 17


@on_ranks(2)
def test_ranks_whose_clocks_differ_save_the_same_steps(path):
    events = []
    manager = CheckpointManager(stamped(0), root=path, every=timedelta(minutes=10), on_event=events.append)
    with fast_forward() as advance, manager:
        for _ in range(30):
            manager.wait()
            advance([70, 130][dist.get_rank()])
            manager.step()

    assert gather([event.step for event in events]) == [manager.steps()] * 2
    assert 2 <= len(events) <= 6


LOSSES = [5.0, 1.0, 9.0, 2.0, 8.0, 4.0, 6.0]
POLICIES = [
    ({}, [1, 2, 3, 4, 5, 6, 7]),
    ({"keep_last": 1}, [7]),
    ({"keep_last": 3}, [5, 6, 7]),
    ({"keep_every": 3}, [3, 6, 7]),
    ({"keep_last": 2, "keep_every": 4}, [4, 6, 7]),
    ({"keep_best": 2, "best_metric": "loss"}, [2, 4, 7]),
    ({"keep_best": 2, "best_metric": "loss", "best_mode": "max"}, [3, 5, 7]),
    ({"keep_last": 2, "keep_every": 4, "keep_best": 1, "best_metric": "loss"}, [2, 4, 6, 7]),
]


@pytest.mark.parametrize(("policy", "kept"), POLICIES, ids=str)
@pytest.mark.parametrize("steps_per_run", [7, 1])
def test_a_policy_keeps_the_same_steps_however_often_the_job_restarts(path, policy, kept, steps_per_run):
    for start in range(0, 7, steps_per_run):
        stop = start + steps_per_run
        listed = save_steps(path, range(start + 1, stop + 1), LOSSES[start:stop], **policy)

    assert listed == kept
    assert names(path) == {folder_of(path, step).name for step in kept}


@on_ranks(2)
def test_metrics_given_to_step_decide_which_is_best(path):
    with CheckpointManager(stamped(0), root=path, every=1, keep_best=1, best_metric="loss") as manager:
        for loss in LOSSES:
            manager.step({"loss": torch.tensor(loss)})

    assert manager.steps() == [2, 7]


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 4)])
def test_a_nan_is_never_the_best(path, mode, best):
    losses = [math.nan, 1.0, math.nan, 2.0, math.nan, 1.5]

    assert save_steps(path, range(1, 7), losses, keep_best=1, best_metric="loss", best_mode=mode) == [best, 6]


def test_nothing_is_deleted_before_its_successor_is_committed(path):
    save_steps(path, [1])
    first, intact = files_under(path), []

    def look(name, *_, **__):
        if name == "manifest.json":
            intact.append(files_under(folder_of(path, 1)) == first)

    with before("put", look):
        assert save_steps(path, [2], keep_last=1) == [2]
    assert intact == [True]


def test_a_failed_save_deletes_nothing(path):
    save_steps(path, [1, 2])
    stored = files_under(path)

    with before("create", disk_full), pytest.raises(ckpt.CheckpointError, match="No space left"):
        save_steps(path, [3], keep_last=1)

    assert files_under(path) == stored


def test_an_unfinished_save_does_not_count_as_kept(path):
    save_steps(path, [1, 2])
    die_while_saving(path, 3)
    die_while_saving(path, 9)

    assert save_steps(path, [4], keep_last=2) == [2, 4]


def test_leftovers_are_cleaned_up_once_their_marker_has_expired(path, tmp_path):
    for step, minutes in ((1, 11), (2, 9), (8, 11)):
        die_while_saving(tmp_path / str(step), step)
        shutil.copytree(folder_of(tmp_path / str(step), step), folder_of(path, step))  # No journal knows of it.
        age(markers(folder_of(path, step)), minutes)
    maybe_alive = files_under(folder_of(path, 2))

    save_steps(path, [3])

    assert names(path) == {"step_00000002", "step_00000003"}
    assert files_under(folder_of(path, 2)) == maybe_alive


def test_nothing_that_ckpt_did_not_write_is_deleted(path):
    save_steps(path, [1, 2])
    foreign = ["notes.txt", "step_00000001/data.pt", "step_00000001/eval/scores.json", "step_00000000/model.pt"]
    for name in foreign:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(name)
    ckpt.save({"weight": torch.ones(2)}, path / "step_best")
    age(files_under(path), 60)
    expected = {path / name: name.encode() for name in foreign} | files_under(path / "step_best")

    assert save_steps(path, [3], keep_last=1) == [3]

    assert files_under(path) == expected | files_under(folder_of(path, 3))


def test_data_that_lost_its_manifest_is_never_deleted(path):
    save_steps(path, [1])
    (folder_of(path, 1) / "manifest.json").unlink()
    orphans = files_under(path)
    age(orphans, 60)

    assert save_steps(path, [2, 3], keep_last=1) == [3]
    assert files_under(folder_of(path, 1)) == orphans


def test_the_step_just_saved_is_kept_even_below_later_ones(path):
    save_steps(path, [10, 20])

    assert 5 in save_steps(path, [5], keep_last=1)


def test_a_save_that_comes_due_waits_for_the_running_one_before_its_snapshot(path):
    committed_at_snapshot, second_snapshot = [], threading.Event()

    class Witness:
        def state_dict(self):
            committed_at_snapshot.append(len(list(path.glob("*/manifest.json"))))
            if len(committed_at_snapshot) == 2:
                second_snapshot.set()
            return {"seen": True}

        def load_state_dict(self, state):
            pass

    manager = CheckpointManager(stamped(0), root=path, every=1, extra={"witness": Witness()})
    with before("create", lambda *_: second_snapshot.wait(0.3)), manager:
        manager.step()
        manager.step()

    assert committed_at_snapshot == [0, 1]
    assert manager.steps() == [1, 2]
