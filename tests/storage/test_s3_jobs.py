"""Whole saves and loads on S3, from real ranks."""

import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from shutil import which

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.data import DataLoader

import ckpt
from ckpt.core.errors import StorageError
from ckpt.storage import open_storage
from tests.support import s3
from tests.support.memory import peak_growth
from tests.support.proxy import TRANSIENT_FAULTS
from tests.support.ranks import run_ranks

MIB = 1 << 20


def whole():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.rand(1100, 2048, generator=generator) for name in "abc"}


def spread(tensors, placement):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {name: distribute_tensor(t, mesh, [placement], src_data_rank=None) for name, t in tensors.items()}


def save_and_load(url, saved_as, loaded_as, **options):
    ckpt.save(spread(whole(), saved_as), url, **options)
    target = spread({name: torch.zeros_like(tensor) for name, tensor in whole().items()}, loaded_as)
    ckpt.load(target, url, **options)
    assert all(torch.equal(target[name].full_tensor(), tensor) for name, tensor in whole().items())


@pytest.mark.parametrize(
    ("saved_as", "loaded_as"), [(Replicate(), Replicate()), (Shard(0), Shard(1))], ids=["replicas", "rows to columns"]
)
def test_a_job_fetches_each_stored_byte_once_and_commits_without_a_copy(s3_url, s3_proxy, saved_as, loaded_as):
    run_ranks(4, save_and_load, s3_url, saved_as, loaded_as)

    stored = sum(file.size for file in open_storage(s3_url).files().values())
    assert 0.999 * stored <= s3_proxy.fetched() <= 1.01 * stored
    assert not any("x-amz-copy-source" in request.headers for request in s3_proxy.requests)


def test_neighbouring_tensors_are_fetched_in_one_request(s3_url, s3_proxy):
    ckpt.save({f"tensor{index}": torch.full((100,), index) for index in range(500)}, s3_url)

    assert ckpt.read(s3_url)["tensor499"].tolist() == [499] * 100
    assert sum("range" in request.headers for request in s3_proxy.requests) == 3  # Header, checksums and data.


def test_a_job_rides_out_a_server_that_fails_every_third_request(s3_url, s3_proxy):
    faults, lock, count = [], threading.Lock(), iter(range(10**6))

    def every_third(request):
        with lock:
            if next(count) % 3:
                return None
            faults.append(TRANSIENT_FAULTS[len(faults) % len(TRANSIENT_FAULTS)])
            return faults[-1]

    s3_proxy.fault = every_third
    run_ranks(2, save_and_load, s3_url, Shard(0), Shard(1), storage_options={"config_kwargs": {"read_timeout": 1}})

    assert set(faults) == set(TRANSIENT_FAULTS)


def test_wrong_keys_a_missing_bucket_and_a_dead_endpoint_fail_by_name_on_every_rank(s3_url, s3_proxy):
    if not which("minio"):  # moto takes any key.
        s3_proxy.fault = lambda request: "403" if "stolen" in request.headers["authorization"] else None

    def attempt(url, options, calls=3):
        """With an hour's timeout, so that anything but a fast failure hangs the test."""
        model, messages = torch.nn.Linear(2, 2), []
        settings = {"storage_options": options, "timeout": 3600}
        for call in (
            lambda: ckpt.CheckpointManager(model, root=url, **settings).resume(),
            lambda: ckpt.save({"model": model}, url, **settings),
            lambda: ckpt.load({"model": model}, url, **settings),
        )[:calls]:
            with pytest.raises(StorageError) as caught:
                call()
            messages.append(str(caught.value))
        return messages

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        results = run_ranks(
            2,
            lambda: (
                attempt(s3_url, {"key": "stolen-key", "secret": "stolen-secret"}),
                attempt("s3://no-such-bucket/run", None),
                attempt(s3_url, {"endpoint_url": dead}, calls=2),
            ),
        )

    for keys, bucket, endpoint in results:
        assert all("Check the credentials" in message and "stolen" not in message for message in keys)
        assert all("Create the bucket 'no-such-bucket'" in message for message in bucket)
        assert all(dead in message for message in endpoint)


def test_a_failed_save_keeps_the_earlier_checkpoint_and_leaves_nothing(s3_url, s3_proxy, s3_server):
    ckpt.save({"step": 1}, s3_url)
    before = open_storage(s3_url).files()
    s3_proxy.spoil("403", lambda request: "rank1" in request.target and "partNumber=2" in request.target)

    def save():
        with pytest.raises(StorageError, match="AccessDenied") as caught:
            ckpt.save(spread(whole(), Shard(0)), s3_url)
        return caught.value.rank

    assert run_ranks(2, save) == [1, 1]
    assert open_storage(s3_url).files() == before
    uploads = s3_server.client().list_multipart_uploads(Bucket=s3.BUCKET).get("Uploads", [])
    assert not [upload for upload in uploads if f"s3://{s3.BUCKET}/{upload['Key']}".startswith(s3_url)]


def test_two_jobs_that_commit_to_one_path_at_once_leave_one_whole_checkpoint(s3_url, s3_proxy):
    ckpt.save({"job": 0}, s3_url)
    together = threading.Barrier(2)

    def commit_together(request):
        if request.method == "PUT" and request.target.endswith("manifest.json"):
            together.wait(60)

    def job(number):
        ckpt.save(spread({"weight": torch.full((64, 64), number)}, Shard(0)) | {"job": number}, s3_url)

    s3_proxy.fault = commit_together
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda number: run_ranks(2, job, number), (1, 2)))

    saved = ckpt.read(s3_url)
    assert saved["job"] in (1, 2)
    assert torch.equal(saved["weight"], torch.full((64, 64), saved["job"]))


def test_a_save_and_a_load_stream_in_bounded_memory_with_no_temporary_file(s3_url, tmp_path):
    def measure():
        ckpt.save({"first": torch.ones(1)}, s3_url)
        tempfile.tempdir = str(tmp_path / "does not exist")
        state = {"weight": torch.ones(80 * MIB)}
        growth = [peak_growth(lambda: ckpt.save(state, s3_url))]
        state["weight"].zero_()
        growth.append(peak_growth(lambda: ckpt.load(state, s3_url)))
        assert state["weight"].min() == 1
        return growth

    assert max(run_ranks(1, measure)[0]) < 256 * MIB


def test_a_run_is_kept_and_resumed_while_loader_workers_fork(s3_url, s3_server):
    def train():
        model = torch.nn.Linear(1500, 1500)
        with ckpt.CheckpointManager(model, root=s3_url, keep_last=2) as manager:
            assert manager.resume() == 0
            for step in range(1, 5):
                manager.save(step)
                loader = DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
                assert sum(loader).item() == 6
        fresh = torch.nn.Linear(1500, 1500)
        with ckpt.CheckpointManager(fresh, root=s3_url) as manager:
            assert (manager.resume(), manager.steps()) == (4, [3, 4])
        assert torch.equal(fresh.weight, model.weight)

    run_ranks(1, train)

    manifest = open_storage(s3_url).get("step_00000004/manifest.json").decode()
    assert [text for text in (s3.KEY, s3.SECRET, s3_server.endpoint) if text in manifest] == []


def test_a_background_save_is_finished_at_exit_without_a_word(s3_url):
    script = f"import ckpt, torch; ckpt.async_save({{'weight': torch.ones(5 << 20)}}, {s3_url!r})"

    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)

    assert (result.returncode, result.stderr) == (0, "")
    assert torch.equal(ckpt.read(s3_url)["weight"], torch.ones(5 << 20))
