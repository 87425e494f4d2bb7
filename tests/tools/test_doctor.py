"""`ckpt-inspect doctor` in one process: what it finds on good and bad storage, and that it leaves nothing."""

import errno
import os
import shutil
import signal
import time

import pytest
import torch

import ckpt
from ckpt.storage import open_storage
from ckpt.storage.local.storage import LocalStorage
from ckpt.tools.doctor import disk_checks, sizing, storage_checks
from ckpt.tools.doctor.advice import judge_speed
from ckpt.tools.doctor.findings import RAW_WRITE, SAVE, STALL, Speed
from ckpt.tools.doctor.sample import UNIT, Sample
from tests.support.file_systems import mounted_bucket
from tests.support.s3 import BUCKET

TRIALS = ["save", "load", "resharded load", "replicated load", "background save", "manager"]
PUT, FILES, READ_INTO, FSYNC = LocalStorage.put, LocalStorage.files, LocalStorage.read_into, os.fsync


@pytest.fixture
def doctor(cli, monkeypatch):
    monkeypatch.setattr(storage_checks, "PATIENCE", 0.2)
    monkeypatch.setattr(disk_checks, "file_system_type", lambda path: "ext4")  # Whatever holds pytest's folders.
    return lambda path, *options: cli("doctor", path, "--size", "256KiB", *options)


def having(status, outcome):
    return [name for name, check in outcome.json["checks"].items() if check["status"] == status]


def snapshot(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_it_passes_and_removes_the_folders_that_it_made(doctor, tmp_path, scheme):
    outcome = doctor(f"{scheme}{tmp_path}/new/deeper", "--json")
    assert outcome.code == 0 and outcome.json["good"] and not outcome.err
    assert set(TRIALS) < set(having("ok", outcome))
    assert {speed["bytes"] for speed in outcome.json["speeds"].values()} == {256 << 10}
    assert tmp_path.exists() and not snapshot(tmp_path)


@pytest.mark.parametrize("kind", ["fuse.gcsfuse", "virtiofs"])
def test_it_passes_on_a_mount_that_takes_writes_only_in_order(cli, tmp_path, kind):
    with mounted_bucket(tmp_path, kind):
        outcome = cli("doctor", tmp_path / "new", "--size", "10MB", "--json")
    assert outcome.code == 0 and set(TRIALS) < set(having("ok", outcome))
    assert "not used for writes" in outcome.out


def test_it_names_the_folder_that_it_cannot_remove_after_an_error(doctor, tmp_path):
    with mounted_bucket(tmp_path, "fuse", rename=errno.ENOSYS, delete=errno.EPERM):
        outcome = doctor(tmp_path)
    (left,) = tmp_path.iterdir()
    assert outcome.code and "Delete" in outcome.err and left.name in outcome.err


@pytest.mark.parametrize("inside", ["run", "run/step_00000001", "empty"])
def test_it_touches_nothing_that_was_there(doctor, tmp_path, inside):
    with ckpt.CheckpointManager(torch.nn.Linear(2, 2), root=tmp_path / "run") as manager:
        manager.save(1)
    (tmp_path / "empty").mkdir()
    before = snapshot(tmp_path)
    outcome = doctor(tmp_path / inside)
    assert outcome.code == 0 and "the time of the raw write" in outcome.out and "stall" in outcome.out
    assert snapshot(tmp_path) == before


def test_it_names_but_keeps_the_folder_of_another_doctor(doctor, tmp_path):
    (other := tmp_path / "ckpt-doctor-0123").mkdir()
    assert str(other) in doctor(tmp_path, "--json").json["checks"]["earlier runs"]["detail"]
    assert list(tmp_path.iterdir()) == [other]


def test_on_s3_it_leaves_no_object_and_no_upload(doctor, s3_url, s3_server):
    open_storage(s3_url).put("mine", b"mine")
    outcome = doctor(s3_url, "--json", "--size", "9MB")
    assert outcome.code == 0 and set(TRIALS) < set(having("ok", outcome)), outcome.text
    prefix = s3_url.rpartition("/")[2]
    assert [o["Key"] for o in s3_server.client().list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]] == [
        f"{prefix}/mine"
    ]
    assert not s3_server.client().list_multipart_uploads(Bucket=BUCKET, Prefix=prefix).get("Uploads")


def test_a_bucket_that_refuses_writes_is_a_wrong_call(doctor, s3_url, s3_proxy):
    s3_proxy.fault = lambda request: "403" if request.method == "PUT" else None
    assert "AccessDenied" in doctor(s3_url).refusal()


def test_a_bucket_that_refuses_deletions_is_told_what_was_left(doctor, s3_url, s3_proxy):
    s3_proxy.fault = lambda request: "403" if "?delete" in request.target or request.method == "DELETE" else None
    outcome = doctor(s3_url, "--json")
    (left,) = open_storage(s3_url).folders()
    assert outcome.code == 1 and f"Delete {s3_url}/{left}" in outcome.json["checks"]["clean-up"]["advice"]
    assert "save" not in outcome.json["checks"]


@pytest.mark.parametrize("arguments", [["file"], ["file/below"], ["nope://a"], [""], ["a", "--timeout", "0"]])
def test_a_wrong_call_gets_one_line(doctor, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    assert doctor(*arguments).refusal()
    assert os.listdir() == ["file"]


def refuse(code):
    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


def put_in_place(self, name, data):
    os.makedirs(self.url, exist_ok=True)
    with open(self.describe(name), "wb") as file:
        time.sleep(0.02)
        file.write(data)


def put_regardless(self, name, data, exclusive=False):
    PUT(self, name, data)


def list_late(self):
    return {name: info for name, info in FILES(self).items() if time.time() - info.modified > 0.1}


def stamp_early_by(seconds):
    return lambda self: {name: info._replace(modified=info.modified - seconds) for name, info in FILES(self).items()}


def read_a_flipped_bit(self, name, offset, buffers):
    READ_INTO(self, name, offset, buffers)
    buffers[-1][-1] ^= 1


def sync_only_files(descriptor):
    (refuse(errno.EINVAL) if os.path.isdir(descriptor) else FSYNC)(descriptor)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "check", "status"),
    [
        (LocalStorage, "publish", put_in_place, "atomic replace", "failed"),
        (LocalStorage, "put", put_regardless, "exclusive create", "failed"),
        (LocalStorage, "files", list_late, "listing", "failed"),
        (LocalStorage, "files", stamp_early_by(60), "clocks", "warning"),
        (LocalStorage, "files", stamp_early_by(-400), "clocks", "warning"),
        (LocalStorage, "read_into", read_a_flipped_bit, "load", "failed"),
        (LocalStorage, "create", refuse(errno.ENOSPC), "save|raw storage", "failed"),
        (os, "link", refuse(errno.EPERM), "links", "warning"),
        (os, "link", refuse(errno.EPERM), "exclusive create", "warning"),
        (os, "fsync", sync_only_files, "fsync", "warning"),
        (disk_checks, "open_direct", refuse(errno.EINVAL), "direct I/O", "warning"),
        (disk_checks, "file_system_type", lambda path: "tmpfs", "file system", "warning"),
        (ckpt, "load", lambda *args, **options: None, "resharded load", "failed"),
    ],
)
def test_it_finds_what_is_wrong_and_still_cleans_up(doctor, tmp_path, monkeypatch, owner, name, fault, check, status):
    monkeypatch.setattr(owner, name, fault)
    outcome = doctor(tmp_path / "new", "--json")
    (found,) = set(check.split("|")) & set(having(status, outcome))
    assert outcome.json["checks"][found]["advice"]
    assert outcome.code == (1 if having("failed", outcome) else 0)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_save_leaves_nothing(doctor, tmp_path, monkeypatch, number):
    def publish(self, name, data):
        if name == "manifest.json":
            os.kill(os.getpid(), number)
        PUT(self, name, data)

    monkeypatch.setattr(LocalStorage, "publish", publish)
    before = signal.signal(number, signal.default_int_handler)
    try:
        assert doctor(tmp_path / "new") == (128 + number, "", "")
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("scarce", ["space", "memory"])
def test_the_data_is_cut_to_what_is_free(doctor, tmp_path, monkeypatch, scarce):
    free, usage = 2 << 20, shutil.disk_usage(tmp_path)
    if scarce == "space":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=free))
    else:
        monkeypatch.setattr(sizing, "free_memory", lambda: free)
    outcome = doctor(tmp_path, "--json", "--size", "1TB")
    assert outcome.code == 0 and outcome.json["speeds"]["save"]["bytes"] <= free / 4
    assert "for lack of" in outcome.json["checks"]["raw storage"]["detail"]


@pytest.mark.parametrize("rate", [1e6, 3e7, 2e8, 1e10])
def test_the_data_grows_to_what_the_storage_moves_in_two_seconds(rate):
    share, spent, limit = 1 << 20, 0, 1 << 30
    while larger := sizing.next_share(share, 0.05 + share / rate, limit):
        share, spent = larger, spent + share / rate
    assert min(rate, limit) <= share <= min(2 * rate, limit) and spent < 4


@pytest.mark.parametrize("ranks", [1, 3, 8, 11])
def test_rows_and_columns_are_two_splits_of_one_tensor_whose_values_differ(ranks):
    wholes = []
    for layout in ("rows", "columns"):
        samples = [Sample(layout, UNIT, rank, ranks, torch.device("cpu")) for rank in range(ranks)]
        wholes.append(torch.zeros(samples[0].state["weight3"][0].global_shape, dtype=torch.int32))
        for sample in samples:
            sample.fill(1)
            for shard in sample.state["weight3"]:
                (top, left), (height, width) = shard.global_offset, shard.local_shape
                wholes[-1][top : top + height, left : left + width] += shard.data
    assert torch.equal(*wholes) and len(wholes[0].unique()) > 0.999 * wholes[0].numel()
    shard.data[-1, -1] ^= 1
    assert sample.wrong_keys(1) == ["weight3"]


@pytest.mark.parametrize(
    ("raw", "save", "stall", "advice"),
    [(1, 1.1, 0.1, ""), (20, 21, 0.1, "local_dir"), (1, 4, 0.1, "cores"), (1, 1, 0.9, "overlap=True")],
)
def test_slow_figures_get_their_advice(raw, save, stall, advice):
    speeds = {name: Speed(10**9, seconds) for name, seconds in {RAW_WRITE: raw, SAVE: save, STALL: stall}.items()}
    verdict = judge_speed(speeds, ranks=1, hosts=1, is_local=True)
    assert verdict.status == ("warning" if advice else "ok") and advice in verdict.advice
