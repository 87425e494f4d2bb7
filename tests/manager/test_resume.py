import errno
import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckpt
from ckpt import CheckpointManager
from tests.support.disk import age, before, data_files, extents, flip_bit, pieces
from tests.support.ranks import on_ranks
from tests.support.runs import die_while_saving, files_under, flip_a_weight, folder_of, save_steps, stamp_of, stamped
from tests.support.states import assert_same
from tests.support.training import Job, fsdp

pytestmark = pytest.mark.filterwarnings("error::ckpt.CheckpointWarning")


def resume(root):
    """Resume as a new job would, and check that the weights are those of the step that it returns."""
    model = stamped(0)
    with CheckpointManager(model, root=root) as manager:
        step = manager.resume()
    assert stamp_of(model) == step
    return step


def truncate_data(folder):
    (file,) = data_files(folder)
    os.truncate(file, file.stat().st_size // 2)
    return file


def delete_data(folder):
    (file,) = data_files(folder)
    file.unlink()
    return file


def flip_the_random_state(folder):
    (file,) = data_files(folder)
    extent = extents(file)["value:rng"]
    flip_bit(file, extent[len(extent) // 2])
    return file


def flip_the_manifest(folder):
    flip_bit(folder / "manifest.json", 100)
    return folder / "manifest.json"


def delete_the_manifest(folder):
    (folder / "manifest.json").unlink()
    return folder / "manifest.json"


any_damage = pytest.mark.parametrize(
    "damage", [flip_a_weight, truncate_data, delete_data, flip_the_random_state, flip_the_manifest, delete_the_manifest]
)


def test_unfinished_saves_are_skipped_without_a_warning(path):
    die_while_saving(path, 3)
    assert resume(path) == 0

    save_steps(path, [1, 2])
    assert resume(path) == 2

    assert save_steps(path, [3]) == [1, 2, 3]
    assert resume(path) == 3


@any_damage
def test_a_damaged_checkpoint_is_named_and_stays_but_does_not_count_as_kept(path, damage):
    save_steps(path, [1, 2, 3])
    file = damage(folder_of(path, 3))
    evidence = files_under(folder_of(path, 3))

    with pytest.warns(ckpt.CheckpointWarning, match=re.escape(str(file))):
        assert resume(path) == 2

    age(files_under(path), 60)
    assert save_steps(path, [4], keep_last=2) == [2, 4]
    assert save_steps(path, [5], keep_last=1) == [5]
    assert files_under(folder_of(path, 3)).items() >= evidence.items()


@any_damage
def test_a_damaged_step_can_be_saved_again(path, damage):
    save_steps(path, [1, 2])
    damage(folder_of(path, 2))
    with pytest.warns(ckpt.CheckpointWarning):
        assert resume(path) == 1

    assert save_steps(path, [2]) == [1, 2]
    assert resume(path) == 2


def test_a_fallback_passes_several_damaged_steps_and_leaves_a_note_in_each(path):
    save_steps(path, [1, 2, 3])
    files = [flip_a_weight(folder_of(path, step)) for step in (2, 3)]

    with pytest.warns(ckpt.CheckpointWarning) as caught:
        assert resume(path) == 1

    for file in files:
        assert any(str(file) in str(warning.message) for warning in caught)
        assert (file.parent / f"damaged-{file.stem.removeprefix('rank0-')}.json").exists()
    assert CheckpointManager(stamped(0), root=path).steps() == [1]


def test_a_fallback_works_on_read_only_storage(path):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    save_steps(path, [1, 2])
    flip_a_weight(folder_of(path, 2))

    with before("put", read_only), pytest.warns(ckpt.CheckpointWarning):
        assert resume(path) == 1


@on_ranks(2)
def test_all_ranks_fall_back_together_when_one_ranks_file_is_damaged(path):
    job = Job(0, fsdp)
    with CheckpointManager(*job.parts, root=path, every=1) as manager:
        job.train(0)
        manager.step()
        expected = job.contents()
        expected_loss = job.train(1)
        manager.step()
    if dist.get_rank() == 0:
        flip_a_weight(folder_of(path, 2), "model.2.weight")
    dist.barrier()

    job = Job(1, fsdp)
    with CheckpointManager(*job.parts, root=path, every=1, keep_last=2) as manager:
        with pytest.warns(ckpt.CheckpointWarning, match=r"step_00000002/rank1-\w+\.safetensors"):
            assert manager.resume() == 1
        assert_same(job.contents(), expected)
        assert job.train(1) == expected_loss
        manager.step()

    assert manager.steps() == [1, 2]


@any_damage
def test_when_all_are_damaged_every_resume_raises_and_deletes_nothing(path, damage):
    save_steps(path, [1, 2])
    for step in (1, 2):
        damage(folder_of(path, step))
    die_while_saving(path, 3)
    stored = files_under(path)
    age(stored, 60)

    for _ in range(2):
        with pytest.raises(ckpt.CorruptCheckpointError, match="step_00000002"):
            CheckpointManager(stamped(0), root=path, keep_last=1).resume()

    assert files_under(path).items() >= stored.items()


@pytest.mark.parametrize("method", ["folders", "files", "get", "read_into"])
@pytest.mark.parametrize("code", [errno.EACCES, errno.ETIMEDOUT], ids=errno.errorcode.get)
def test_storage_that_fails_is_an_error_and_not_damage(path, method, code):
    failures = []

    def fail_once(*_):
        if not failures:
            failures.append(OSError(code, os.strerror(code)))
            raise failures[0]

    save_steps(path, [1, 2])
    stored = files_under(path)

    with before(method, fail_once), pytest.raises(ckpt.CheckpointError, match=os.strerror(code)) as refusal:
        CheckpointManager(stamped(0), root=path, keep_last=1).resume()

    assert not isinstance(refusal.value, ckpt.CorruptCheckpointError)
    assert files_under(path) == stored
    assert resume(path) == 2


def test_a_root_that_is_a_file_is_not_a_new_run(path):
    path.write_text("not a folder")

    with pytest.raises(ckpt.CheckpointError, match=re.escape(str(path))):
        resume(path)


@pytest.mark.parametrize("other", [{"out_features": 5, "bias": False}, {"out_features": 4, "bias": True}], ids=str)
def test_a_model_that_does_not_match_is_an_error_though_an_earlier_step_would_match(path, other):
    save_steps(path, [1])
    with CheckpointManager(nn.Linear(4, **other), root=path) as manager:
        manager.save(2)
    stored = files_under(path)

    with pytest.raises(ckpt.CheckpointError, match=r"model\.(weight|bias)") as refusal:
        resume(path)

    assert not isinstance(refusal.value, ckpt.CorruptCheckpointError)
    assert files_under(path) == stored


def test_stepping_without_a_resume_is_refused_where_it_would_overwrite(path):
    with CheckpointManager(stamped(1), root=path) as manager:
        manager.save(1)

    with (
        pytest.raises(ckpt.CheckpointError, match=r"Call resume\(\)"),
        CheckpointManager(stamped(0), root=path, every=1) as fresh,
    ):
        fresh.step()


def test_a_root_that_is_itself_a_checkpoint_is_not_taken_for_a_new_run(path):
    ckpt.save({"model": stamped(1)}, path)

    with pytest.raises(ckpt.CheckpointError, match="a checkpoint, not a run"):
        CheckpointManager(stamped(0), root=path).resume()


def test_loading_only_the_intact_part_of_a_damaged_step_does_not_make_it_count_again(path):
    extra = {"x": torch.ones(4)}
    with CheckpointManager(stamped(1), root=path, extra=extra) as manager:
        manager.save(1)
        manager.save(2)
    [(file, extent)] = pieces(path / "step_00000002", "extra.x")
    flip_bit(file, extent.start)
    with pytest.warns(ckpt.CheckpointWarning, match="Step 2 is damaged"):
        manager.resume()

    assert CheckpointManager(stamped(0), root=path).resume() == 2
    assert manager.steps() == [1]
