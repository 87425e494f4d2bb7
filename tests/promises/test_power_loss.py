"""Cut the power before each system call of each kind of job: whatever was not fsynced may vanish."""

from unittest import mock

import pytest

from tests.support.crash_jobs import CRASHES
from tests.support.power import Disk
from tests.support.stress import STRESS, dice_for


def always():
    return True


def never():
    return False


def outcomes(crash, top, seed, first=lambda: None):
    """The disk, and each distinct pair of what it may hold and what the user had been told by then."""
    disk, draw, found = Disk(top), dice_for(seed), {}

    def maybe():
        return draw.random() < 0.5

    def cut_power():
        # All that is unsynced is lost; all is kept, as after a kill; names outlive their data; any mixture.
        for fate in (never, never), (always, always), (always, never), (maybe, maybe):
            found[disk.image(*fate), frozenset(crash.reported)] = None

    with disk.watched(cut_power):
        first()
        crash.run()
    return disk, list(found)


def check(crash, disk, cases):
    with mock.patch("os.fsync"):  # The recovery's own syncs are not on trial, and would take most of the time.
        for image, crash.reported in cases:
            disk.restore(image)
            try:
                crash.check()
            except Exception as error:
                sizes = {path: data and len(data) for path, data in image}
                error.add_note(f"After {set(crash.reported)} was reported, the disk held {sizes}")
                raise


@pytest.mark.parametrize("name", CRASHES)
def test_a_power_loss_at_any_moment_loses_nothing_committed_and_blocks_nothing(name, tmp_path):
    crash = CRASHES[name](str(tmp_path / "run"), tmp_path / "local")
    crash.prepare()
    disk, cases = outcomes(crash, tmp_path, name)
    promised = [case for case in cases if case[1]][:1]  # The first of these has lost all that was not synced.
    check(crash, disk, cases if STRESS else promised + dice_for(name).sample(cases, 2))
    if STRESS:
        print(f"\npower loss, {name}: {len(cases)} distinct states of the disk")


@pytest.mark.parametrize("folder", ["run", "run/step_00000002"])
def test_a_save_into_a_folder_that_a_killed_job_made_but_never_synced_survives(folder, tmp_path):
    (tmp_path / folder).parent.mkdir(exist_ok=True)
    crash = CRASHES["first save-safetensors"](str(tmp_path / "run"), tmp_path / "local")
    disk, cases = outcomes(crash, tmp_path, folder, first=(tmp_path / folder).mkdir)
    check(crash, disk, [case for case in cases if case[1]])


def test_the_trial_notices_when_nothing_is_synced(tmp_path):
    crash = CRASHES["first save-safetensors"](str(tmp_path / "run"), tmp_path / "local")
    with mock.patch("ckpt.storage.local.storage._sync_folder"):
        disk, cases = outcomes(crash, tmp_path, 0)
    with pytest.raises(AssertionError):
        check(crash, disk, [case for case in cases if case[1]])
