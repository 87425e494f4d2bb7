"""Saves, loads and runs on doubles of NFS and of mounted buckets."""

import contextlib
import errno
import fcntl
import os
import subprocess
import threading

import pytest
import torch.distributed as dist

import ckpt
from ckpt.storage import open_storage
from ckpt.storage.local import mounts
from ckpt.storage.output import new_folder
from ckpt.strategies import attempt
from ckpt.strategies.attempt import Attempt
from tests.support import file_systems as doubles
from tests.support.disk import before, names
from tests.support.ranks import on_ranks
from tests.support.runs import folder_of, resumed, save_steps, stamped, train_to
from tests.support.states import assert_same, noise, own_slice

BACKENDS = ("safetensors", "zarr", "torch_dist")
LARGE = {"w": noise(3_400_000)}  # Three chunks and a part.


@pytest.mark.parametrize("place", ["/", "/proc/self", "/dev/shm", "."])
def test_the_type_of_a_real_mount_is_the_one_that_df_gives(place):
    expected = subprocess.check_output(["df", "-a", "--output=fstype", place], text=True).split()[-1]
    assert mounts.file_system_type(place) == mounts.file_system_type(f"{place}/not/there") == expected


def test_a_mount_holds_what_is_under_it_or_linked_to_it_and_not_its_namesakes(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(top := tmp_path / "my scratch")
    with doubles.mounted_as(top, "lustre"):
        found = [mounts.file_system_type(tmp_path / name) for name in ("my scratch/a", "link/a", "my scratch2")]
    assert found == ["lustre", "lustre", "ext4"]
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", str(tmp_path / "none"))
    assert mounts.file_system_type(top) is None


@pytest.mark.parametrize("listings", [1, 4])
@on_ranks(2)
def test_a_rank_that_remembers_the_folder_as_absent_saves_and_loads(tmp_path, listings):
    def remembering(path, listings):
        return doubles.negative_cache(path, listings) if dist.get_rank() else contextlib.nullcontext()

    for backend in BACKENDS:
        path = tmp_path / backend / "step"
        with remembering(path.parent, listings):
            ckpt.save({"w": own_slice("w", noise(6))}, path, backend=backend)
        with remembering(path, 1):
            assert_same(ckpt.read(path), {"w": noise(6)})


def test_a_job_that_remembers_its_run_as_absent_does_not_start_again(path):
    train_to(path, 2)
    with doubles.negative_cache(path):
        assert resumed(path) == (2, 2)


def test_a_folder_that_another_host_has_just_made_is_written_to(path):
    path.mkdir()
    with doubles.negative_cache(path), open_storage(path).create("a", 1) as file:
        file.write(memoryview(b"1"))
    assert names(path) == {"a"}


@pytest.mark.parametrize(
    ("kind", "timeout", "seconds"), [("ext4", 600, 3), ("nfs4", 600, 65), ("fuse.gcsfuse", 600, 65), ("nfs4", 20, 10)]
)
def test_a_path_that_is_not_shared_is_given_up_after_its_caches_and_before_the_deadline(path, kind, timeout, seconds):
    class Clock:
        now, looks = 0.0, 0

        def sleep(self, seconds):
            self.now, self.looks = self.now + seconds, self.looks + 1

        def time(self):
            return self.now

        monotonic = time

    with pytest.MonkeyPatch.context() as patches, doubles.mounted_as(path, kind):
        patches.setattr(attempt, "time", clock := Clock())
        with pytest.raises(ckpt.CheckpointError, match=f"not the same storage on all nodes.*type {kind}"):
            Attempt(open_storage(path), "a" * 12).check_shared(timeout)

    assert clock.now == pytest.approx(seconds) and clock.looks < 30


@on_ranks(2)
def test_stale_handles_fail_no_save_retention_or_resume(path):
    with doubles.stale_handles(path) as met:
        assert save_steps(path, [1, 2], keep_last=1) == [2]
        assert resumed(path) == (2, 2)
    assert any("attempt-" in name for name in met) or dist.get_rank() == 0
    assert any("history" in name for name in met) or dist.get_rank() == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_requests_that_the_server_gets_twice_count_once(path, backend):
    with doubles.lost_replies(path):
        assert save_steps(path, [1, 2], keep_last=1, backend=backend) == [2]
        with pytest.raises(FileExistsError):
            open_storage(folder_of(path, 2)).put("manifest.json", b"", exclusive=True)
    assert resumed(path) == (2, 2) and names(path) == {"step_00000002"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_deleted_step_whose_files_were_open_goes_once_they_are_closed(path, backend, caplog):
    manager = ckpt.CheckpointManager(stamped(0), root=path, keep_last=1, backend=backend)
    with doubles.silly_renames(path) as close_all, manager:
        manager.save(1), manager.save(2), manager.wait()
        assert list(folder_of(path, 1).rglob(".nfs*")) and open_storage(folder_of(path, 1)).walk() == {}
        assert manager.steps() == [2]
        close_all()
        manager.save(3)

    assert not folder_of(path, 1).exists() and not caplog.text


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mounted_bucket_gets_its_writes_in_order_and_holds_a_run(tmp_path, backend):
    with doubles.mounted_bucket(tmp_path):
        ckpt.save(LARGE, tmp_path / "one", backend=backend)
        assert_same(ckpt.read(tmp_path / "one"), LARGE)
        assert save_steps(tmp_path / "run", [1, 2], keep_last=1, backend=backend) == [2]
        assert resumed(tmp_path / "run") == (2, 2)


def test_one_write_thread_serves_such_a_mount_of_any_type(tmp_path):
    with doubles.mounted_bucket(tmp_path, "nfs"):
        with pytest.raises(ckpt.CheckpointError, match=r"Invalid argument.*write_threads"):
            ckpt.save(LARGE, tmp_path / "a")
        ckpt.save(LARGE, tmp_path / "a", storage_options={"write_threads": 1})
    assert_same(ckpt.read(tmp_path / "a"), LARGE)


def test_an_output_on_a_mounted_bucket_is_written_in_place(path):
    with doubles.mounted_bucket(path.parent), new_folder(open_storage(path)) as output:
        output.put("a", b"1")
    assert names(path) == {"a"}


@pytest.mark.parametrize(
    "lacks", [{"rename": errno.ENOSYS}, {"rename": errno.ENOSYS, "delete": errno.EPERM}, {"overwrite": errno.EEXIST}]
)
@on_ranks(2)
def test_a_mount_that_cannot_commit_is_refused_on_all_ranks_before_any_data_is_written(tmp_path, lacks):
    def export():
        with new_folder(open_storage(tmp_path / f"output{dist.get_rank()}")):
            pass

    created = []
    with doubles.mounted_bucket(tmp_path, "fuse", **lacks), before("create", lambda *args: created.append(args)):
        for save in (lambda: ckpt.save(LARGE, tmp_path / "one"), lambda: save_steps(tmp_path / "run", [1]), export):
            with pytest.raises(ckpt.CheckpointError, match=r"type fuse that cannot rename.*s3://.*gs://"):
                save()
    assert not created


@pytest.mark.parametrize(
    ("kind", "options", "is_direct", "is_parallel"),
    [
        ("lustre", {"anon": True}, True, True),
        ("gpfs", {"direct_io": False}, False, True),
        ("nfs4", {"write_threads": 1}, True, False),
        ("fuse.juicefs", None, False, False),
        ("fuse.juicefs", {"direct_io": True, "write_threads": 8}, True, True),
    ],
)
def test_the_mount_chooses_how_to_write_unless_the_options_do(path, monkeypatch, kind, options, is_direct, is_parallel):
    control, direct, size = fcntl.fcntl, [], 9 << 20

    def set_flags(descriptor, command, flags=0):
        direct.append(bool(flags & os.O_DIRECT))
        return control(descriptor, command, flags & ~os.O_DIRECT)

    monkeypatch.setattr(fcntl, "fcntl", set_flags)
    storage = open_storage(path, options).child("step")
    with doubles.mounted_as(path, kind), doubles.counting_calls(path) as calls, storage.create("a", size) as file:
        file.write(memoryview(bytes(size)))

    assert any(direct) == is_direct
    assert ({call.thread for call in calls} != {threading.current_thread().name}) == is_parallel
    monkeypatch.setattr("ckpt.storage.local.reads.is_cached", lambda *_: False)
    direct.clear()
    storage.read_into("a", 0, [memoryview(bytearray(size))])
    assert any(direct) == (options != {"direct_io": False})


@pytest.mark.parametrize("options", [{"direct_io": "no"}, {"write_threads": 0}, {"write_threads": True}], ids=str)
def test_a_bad_option_is_named(path, options):
    with pytest.raises(ckpt.CheckpointError, match=f"{next(iter(options))} in storage_options must be"):
        ckpt.save({"w": noise(2)}, path, storage_options=options)
