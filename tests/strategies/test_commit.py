"""A path holds the old checkpoint or the new one, never something between."""

import contextlib
import itertools
import os
import signal
from unittest import mock

import pytest
import torch.distributed as dist

import ckpt
from tests.support.disk import age, before, data_files, disk_full, markers, names
from tests.support.ranks import Died, on_ranks, run_ranks
from tests.support.states import assert_same, noise, own_slice

OLD = {"w": noise(4, 3), "step": 1}
NEW = {"w": noise(4, 3, seed=1), "step": 2}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def leave_an_unfinished_attempt(path):
    """Kill a save just before its commit, and return the files that it left."""

    def save():
        with before("put", lambda name, data: name == "manifest.json" and die()):
            ckpt.save(NEW, path)

    known = names(path)
    assert run_ranks(1, save, may_die=(0,)) == [Died(-signal.SIGKILL)]
    return [path / name for name in names(path) - known]


def test_a_kill_at_any_point_of_an_overwrite_leaves_one_whole_checkpoint(tmp_path):
    def save_until(path, fatal_call):
        calls = itertools.count()
        with contextlib.ExitStack() as hooks:
            for name in ("fsync", "replace", "rename", "unlink", "pwrite", "pwritev"):

                def call(*args, original=getattr(os, name), **kwargs):  # noqa: B008
                    return die() if next(calls) == fatal_call else original(*args, **kwargs)

                hooks.enter_context(mock.patch.object(os, name, call))
            ckpt.save(NEW, path)

    steps = []
    for fatal_call in itertools.count():
        path = tmp_path / f"{fatal_call}"
        ckpt.save(OLD, path)
        [outcome] = run_ranks(1, save_until, path, fatal_call, may_die=(0,))
        survivor = ckpt.read(path)
        assert_same(survivor, {1: OLD, 2: NEW}[survivor["step"]])
        if not isinstance(outcome, Died):
            break
        steps.append(survivor["step"])

    assert steps == sorted(steps)
    assert set(steps) == {1, 2}


def test_the_marker_comes_first_and_goes_after_the_manifest(path):
    ckpt.save(OLD, path)
    [old_file] = data_files(path)
    events = []

    with (
        before("put", lambda name, data: events.append(f"put {name}")),
        before("create", lambda name, size: events.append(f"create {name}")),
        before("delete", lambda doomed: events.extend(f"delete {name}" for name in doomed)),
    ):
        ckpt.save(NEW, path)

    [new_file] = data_files(path)
    marker = f"attempt-{new_file.stem.partition('-')[2]}.json"
    assert new_file != old_file
    commit = events.index("put manifest.json")
    assert events[:2] == [f"put {marker}", f"create {new_file.name}"]
    assert {f"delete {marker}", f"delete {old_file.name}"} <= set(events[commit:])
    assert not any(event.startswith("delete") for event in events[:commit])
    assert names(path) == {"manifest.json", new_file.name}


def test_data_and_manifest_are_synced_before_the_rename_and_the_folder_after_it(path):
    events, fsync, replace = [], os.fsync, os.replace

    def record_sync(descriptor):
        events.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def record_rename(source, destination):
        events.append(os.path.basename(destination))
        replace(source, destination)

    with mock.patch.multiple(os, fsync=record_sync, fdatasync=record_sync, replace=record_rename):
        ckpt.save(NEW, path)

    commit = events.index("manifest.json")
    assert {file.stat().st_ino for file in path.iterdir()} <= set(events[:commit])
    assert path.stat().st_ino in events[commit:]
    assert path.parent.stat().st_ino in events


@on_ranks(2)
def test_nothing_is_committed_when_one_rank_cannot_write(path):
    ckpt.save(OLD, path)

    with (
        before("create", disk_full) if dist.get_rank() == 1 else contextlib.nullcontext(),
        pytest.raises(ckpt.CheckpointError, match="No space left"),
    ):
        ckpt.save(NEW | {"w": own_slice("w", NEW["w"])}, path)

    assert_same(ckpt.read(path), OLD)
    dist.barrier()
    assert len(names(path)) == 2


@on_ranks(2)
def test_a_failed_commit_raises_everywhere_and_keeps_the_old_checkpoint(path):
    ckpt.save(OLD, path)

    with (
        before("put", lambda name, data: name == "manifest.json" and disk_full()),
        pytest.raises(ckpt.CheckpointError, match="No space left"),
    ):
        ckpt.save(NEW, path)

    assert_same(ckpt.read(path), OLD)


def test_an_overwrite_by_fewer_ranks_removes_all_the_old_files(path):
    run_ranks(3, lambda: ckpt.save({"w": own_slice("w", noise(6))}, path))

    ckpt.save(NEW, path)

    assert len(names(path)) == 2
    assert_same(ckpt.read(path), NEW)


def test_an_unfinished_attempt_never_blocks_a_save_and_is_removed_only_once_expired(path):
    leftovers = leave_an_unfinished_attempt(path)
    assert len(markers(path)) == len(data_files(path)) == 1
    with pytest.raises(ckpt.CheckpointError) as refusal:
        ckpt.read(path)
    assert not isinstance(refusal.value, ckpt.CorruptCheckpointError)

    age(data_files(path), minutes=60)
    age(markers(path), minutes=9)
    ckpt.save(OLD, path)
    assert all(file.exists() for file in leftovers)

    age(markers(path), minutes=11)
    ckpt.save(OLD, path)
    assert not any(file.exists() for file in leftovers)
    assert_same(ckpt.read(path), OLD)


def test_the_expired_marker_of_a_committed_attempt_does_not_cost_its_data(path):
    def save():
        with before("delete", die):
            ckpt.save(OLD, path)

    run_ranks(1, save, may_die=(0,))
    assert markers(path)
    age(path.iterdir(), minutes=60)

    with before("create", disk_full), pytest.raises(ckpt.CheckpointError):
        ckpt.save(NEW, path)

    assert_same(ckpt.read(path), OLD)


def test_data_with_neither_marker_nor_manifest_is_damaged_and_never_deleted(path):
    ckpt.save(OLD, path)
    (path / "manifest.json").unlink()
    [orphan] = data_files(path)
    age([orphan], minutes=600)

    with pytest.raises(ckpt.CorruptCheckpointError):
        ckpt.read(path)
    ckpt.save(NEW, path)
    ckpt.save(NEW, path)

    assert orphan.exists()
    assert_same(ckpt.read(path), NEW)


def test_a_save_replaces_a_corrupt_manifest_and_leaves_the_data_that_it_cannot_account_for(path):
    ckpt.save(OLD, path)
    [orphan] = data_files(path)
    (path / "manifest.json").write_text("{")

    ckpt.save(NEW, path)

    assert orphan.exists()
    assert_same(ckpt.read(path), NEW)


def test_other_files_in_the_folder_are_left_alone(path):
    path.mkdir()
    foreign = [path / "notes.txt", path / "model.safetensors"]
    for file in foreign:
        file.write_text("mine")
    age(foreign, minutes=600)

    ckpt.save(OLD, path)
    ckpt.save(NEW, path)

    assert [file.read_text() for file in foreign] == ["mine", "mine"]
