"""Training goes on through failed saves, full disks and divergence."""

import math
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist

import ckpt
from ckpt import CheckpointManager
from ckpt.core.manifest import Manifest
from ckpt.storage import open_storage
from tests.support.disk import before, full, names, watching
from tests.support.ranks import gather, on_ranks
from tests.support.runs import die_while_saving, folder_of, resumed, save_steps, stamped, train_to


def failing(root, steps):
    return full(root, lambda store: int(store.url[-8:]) in steps and dist.get_rank() == 1)


@pytest.mark.parametrize("kind", ["save", "upload"])
@on_ranks(2)
def test_training_goes_on_through_as_many_failures_in_a_row_as_allowed(path, tmp_path, kind):
    events, local = [], tmp_path / str(dist.get_rank()) if kind == "upload" else None
    manager = CheckpointManager(stamped(0), root=path, local_dir=local, every=1, max_failures=2, on_event=events.append)

    with failing(path, {1, 2, 4, 5, 7, 8, 9}), pytest.raises(ckpt.CheckpointError, match="No space"), manager:
        for step in range(1, 12):
            manager.step()
            manager.wait()
            done = step

    assert (done, ckpt.Run(path).steps()) == (8, [3, 6])
    failed = [event for event in events if event.kind == f"failed {kind}"]
    assert [event.step for event in failed][:7] == [1, 2, 4, 5, 7, 8, 9]
    assert all("No space" in str(event.error) for event in failed)


def test_a_job_whose_last_save_has_failed_does_not_end_as_if_it_had_not(path):
    with full(path), pytest.raises(ckpt.CheckpointError, match="No space"):
        train_to(path, 2, max_failures=5)


def test_a_failed_upload_is_raised_without_costing_the_next_local_save(path, tmp_path):
    with CheckpointManager(stamped(0), root=path, local_dir=tmp_path / "local") as manager:
        with full(path):
            manager.save(1)
            manager._context.wait(), manager._session.tier()._uploads.join()
        with pytest.raises(ckpt.CheckpointError, match="No space"):
            manager.save(2)

    assert ckpt.Run(path).steps() == [2]


@pytest.mark.parametrize("kind", ["save", "upload"])
@on_ranks(2)
def test_a_rank_that_was_too_slow_once_breaks_nothing_later(path, tmp_path, kind):
    def stall(store, *_):
        if dist.get_rank() == 1 and store.url == str(folder_of(path, 2)) and not stalled:
            stalled.append(time.sleep(4))

    stalled, local = [], tmp_path / str(dist.get_rank()) if kind == "upload" else None
    manager = CheckpointManager(stamped(0), root=path, local_dir=local, timeout=2, max_failures=3)
    dist.barrier()  # On a busy machine, the ranks may get here further apart than the timeout.
    with watching(path, "create", stall), manager:
        for step in range(1, 5):
            manager.save(step)
            manager.wait()
            dist.barrier()

    assert gather(ckpt.Run(path).steps()) == [[1, 3, 4]] * 2


@pytest.mark.parametrize("backend", ["safetensors", "zarr"])
def test_what_a_killed_save_left_is_swept_before_the_next_save_writes(path, backend):
    save_steps(path, [1], backend=backend)
    die_while_saving(path, 2, backend=backend)
    seen = []

    with before("create", lambda *_: seen.append(names(folder_of(path, 2)))):
        save_steps(path, [3], backend=backend)

    assert seen[0] == set()


def test_the_last_finite_step_outlives_retention_while_metrics_are_not_finite(path, caplog):
    assert save_steps(path, range(1, 6), [2.0, 1.0, math.nan, math.inf, math.nan], keep_last=1) == [2, 5]
    assert "Step 3 has the metrics" in caplog.text
    assert save_steps(path, [6, 7], keep_last=1) == [2, 5, 7]
    assert save_steps(path, [8], [1.0], keep_last=1) == [8]


@on_ranks(2)
def test_slow_retention_holds_up_no_save(path):
    proceed = threading.Event()
    held = before("delete", lambda names: names != ["manifest.json"] or proceed.wait(60))
    brief = mock.patch("ckpt.manager.tiers.shared._TIME_FOR_RETENTION", 0.5)

    with held, brief, CheckpointManager(stamped(0), root=path, keep_last=1) as manager:
        for step in (1, 2, 3):
            manager.save(step)
        manager.wait()
        assert dist.get_rank() or "step_00000001" in names(path)
        proceed.set()
    dist.barrier()

    assert names(path) == {"step_00000003"}


@pytest.mark.parametrize(
    "policy", [{}, {"keep_every": 1, "keep_last": 2}, {"keep_every": 1, "keep_best": 1, "best_metric": "loss"}], ids=str
)
def test_the_requests_of_a_restart_do_not_grow_with_the_number_of_steps(path, s3_url, s3_proxy, policy):
    save_steps(path, [1], [1.0])
    first, counts = open_storage(folder_of(path, 1)), []
    manifest = Manifest.from_bytes(first.get("manifest.json"), "")
    for total in (5, 40):
        root = open_storage(f"{s3_url}/{total}")
        for step in range(1, total + 1):
            folder = root.child(f"step_{step:08d}")
            for file in manifest.files:
                folder.put(file.name, first.get(file.name))
            folder.put("manifest.json", manifest.model_copy(update={"step": step, "lineage": None}).to_bytes())
        train_to(root, total + 1, **policy)  # With keep_best, one job has to read the metrics of steps so old.
        s3_proxy.requests.clear()
        train_to(root, total + 2, **policy)
        counts.append(len(s3_proxy.requests))
        assert resumed(root)[0] == total + 2

    print(counts)
    assert counts[0] == counts[1]
