"""Save and load on a MinIO on loopback, and count the bytes that a load of replicas fetches."""

import os
import resource
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import fsspec
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.tensor import Replicate

import ckpt
from benchmarks.ranks import interleave, run_on_ranks, timed
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.workloads import State, check_loaded, erase, random_state
from tests.support import s3
from tests.support.proxy import proxy_to

Call = Callable[[State, str], object]

CONTENDERS: dict[str, tuple[Call, Call]] = {
    "ckpt": (ckpt.save, ckpt.load),
    "dcp": (
        lambda state, url: state_dict_saver.save(state, checkpoint_id=url),
        lambda state, url: state_dict_loader.load(state, checkpoint_id=url),
    ),
}

REPLICAS, FETCHED = "weights on 4 replicas", "MB fetched"
TARGETS = (
    Target("weights", "save", "faster", 2, ("dcp",)),
    Target("weights", "load", "faster", 3, ("dcp",)),
    Target(REPLICAS, FETCHED, "within", 1.05, ("ckpt's size",)),
)


@contextmanager
def minio(folder: Path, has_tls: bool = False) -> Iterator[s3.Server]:
    """A server on loopback, which is the only one that ranks started in the block know of."""
    if shutil.which("minio") is None:
        raise RuntimeError("This suite needs `minio` on PATH. conda-forge has it as minio-server.")
    with s3.serve(folder, has_tls) as server, mock.patch.dict(os.environ):
        for name in s3.inherited_settings():
            del os.environ[name]
        os.environ.update(server.environment)
        yield server


def run(options: Options) -> Results:
    with minio(options.scratch) as server:
        timings = run_on_ranks(2, partial(_measure, options, server.pid))
        return Results([*timings, *_count_fetched(options, server)], TARGETS)


def _measure(options: Options, server_pid: int) -> list[Timing]:
    whole = random_state("weights")
    seconds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    def save_and_load(name: str, state: State) -> None:
        save, load = CONTENDERS[name]
        for measure, call in (("save", save), ("load", load)):
            if measure == "load":
                erase(state)
            clocks = seconds[name, measure], seconds[name, f"{measure}: ranks' CPU"]
            with timed_with_cpu(*clocks, seconds[name, f"{measure}: MinIO's CPU"], server_pid):
                call(state, _url(name))
        check_loaded(name, state)
        if dist.get_rank() == 0:
            fsspec.filesystem("s3", use_listings_cache=False).rm(_url(name), recursive=True)
        fsspec.filesystem("s3").invalidate_cache()  # The one that DCP uses.
        dist.barrier()

    # The first calls import, connect and plan, which a run does once. DCP keeps no plan, so one tensor will do.
    for name in options.contenders:
        save_and_load(name, whole if name == "ckpt" else dict([next(reversed(whole.items()))]))
    seconds.clear()
    for name in interleave(options.contenders, options.repeats):
        save_and_load(name, whole)
    return [Timing("weights", name, measure, values) for (name, measure), values in seconds.items()]


@contextmanager
def timed_with_cpu(wall: list[float], ranks: list[float], server: list[float], server_pid: int) -> Iterator[None]:
    """The server shares the ranks' cores, so its share of a time is not the contender's doing."""

    def clocks() -> torch.Tensor:
        with open(f"/proc/{server_pid}/stat") as file:
            ticks = sum(map(int, file.read().rpartition(")")[2].split()[11:13]))
        own = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
        return torch.tensor([own, ticks / os.sysconf("SC_CLK_TCK") / dist.get_world_size()], dtype=torch.float64)

    with timed(wall):
        start = clocks()
        yield
        used = clocks() - start
    dist.all_reduce(used)
    ranks.append(used[0].item())
    server.append(used[1].item())


def _count_fetched(options: Options, server: s3.Server) -> list[Timing]:
    with proxy_to(server.port) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        run_on_ranks(4, partial(_save_and_load_replicas, options))
    counts = []
    for name in options.contenders:
        # Objects only: a listing is addressed to the bucket.
        reads = [r for r in proxy.requests if r.method == "GET" and r.target.startswith(f"/{s3.BUCKET}/{name}/")]
        stored = server.client().list_objects_v2(Bucket=s3.BUCKET, Prefix=f"{name}/")["Contents"]
        counts.append(Timing(REPLICAS, name, FETCHED, [sum(read.reply_bytes for read in reads) / 1e6]))
        counts.append(Timing(REPLICAS, f"{name}'s size", FETCHED, [sum(entry["Size"] for entry in stored) / 1e6]))
    return counts


def _save_and_load_replicas(options: Options) -> None:
    state = random_state("weights", Replicate())
    for name in options.contenders:
        save, load = CONTENDERS[name]
        save(state, _url(name))
        erase(state)
        load(state, _url(name))
        check_loaded(name, state)


def _url(contender: str) -> str:
    return f"s3://{s3.BUCKET}/{contender}"


SUITE = Suite(run, list(CONTENDERS))
