"""Save and load 1 GB on 2 ranks as in a cloud: through a relay that caps each connection, and over TLS."""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

import ckpt
from benchmarks.ranks import interleave, run_on_ranks, timed
from benchmarks.s3 import CONTENDERS, Call, minio, timed_with_cpu
from benchmarks.suite import Options, Results, Suite, Target, Timing
from ckpt.storage import open_storage
from tests.support import s3
from tests.support.capped_relay import Link, relay_to

RANKS, TENSORS, SHAPE = 2, 50, (2500, 2000)
GIGABYTES = TENSORS * SHAPE[0] * SHAPE[1] * 4 / 1e9
CAPPED, REPLICAS, TLS = "capped relay", "capped relay, 2 replicas", "TLS"
STRAGGLING, TWENTY = "ckpt, 1 in 20 slow", "20 busy connections"
TARGETS = [
    *(Target(CAPPED, measure, "within", 1, (TWENTY,)) for measure in ("save", "async save", "load")),
    Target(REPLICAS, "load", "within", 1, (TWENTY,)),
    *(Target(CAPPED, measure, "within", 1.25, ("ckpt",), STRAGGLING) for measure in ("save", "load")),
    Target(REPLICAS, "load", "within", 1.25, ("ckpt",), STRAGGLING),
]


def run(options: Options) -> Results:
    timings = []
    if "ckpt" in options.contenders:
        with minio(options.scratch) as server, contextlib.ExitStack() as relays:
            links = {"ckpt": Link(), STRAGGLING: Link(slow_every=20)}
            ports = {name: relays.enter_context(relay_to(server.port, link)) for name, link in links.items()}
            timings += run_on_ranks(RANKS, partial(_measure_capped, ports, options.repeats))
        least = [GIGABYTES * 1e9 / RANKS / (20 * Link.rate)]
        timings += [Timing(t.workload, TWENTY, t.measure, least) for t in timings if t.contender == "ckpt"]
    with minio(Path(tempfile.mkdtemp(dir=options.scratch)), has_tls=True) as server:
        timings += run_on_ranks(RANKS, partial(_measure_tls, options.contenders, options.repeats, server.pid))
    return Results(timings, TARGETS)


def _state(placement: Placement) -> dict[str, Any]:
    mesh, generator = init_device_mesh("cpu", (RANKS,)), torch.Generator().manual_seed(0)
    whole = torch.rand(SHAPE, generator=generator)
    own = whole if placement == Replicate() else whole.chunk(RANKS)[dist.get_rank()]
    return {f"w{number}": DTensor.from_local(own + number, mesh, [placement]) for number in range(TENSORS)}


def _load_and_check(state: dict[str, Any], timer: Any, load: Callable[[], object]) -> None:
    sums = [tensor.to_local().sum() for tensor in state.values()]
    for tensor in state.values():
        tensor.to_local().zero_()
    with timer:
        load()
    if sums != [tensor.to_local().sum() for tensor in state.values()]:
        raise RuntimeError("The load has not restored the state.")


def _clear(url: str) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        (storage := open_storage(url)).delete(storage.walk())
    dist.barrier()


def _measure_capped(ports: dict[str, int], repeats: int) -> list[Timing]:
    state, replicas, url = _state(Shard(0)), _state(Replicate()), f"s3://{s3.BUCKET}/capped"
    seconds: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)
    through = {name: {"endpoint_url": f"http://127.0.0.1:{port}"} for name, port in ports.items()}
    for options in through.values():  # The first call imports and connects.
        ckpt.save({}, url, storage_options=options)
    ckpt.async_save(state, url).result()
    for name in interleave(list(ports), repeats):
        options = through[name]
        _clear(url)
        with timed(seconds[CAPPED, name, "async save"]):
            ckpt.async_save(state, url, storage_options=options).result()
        _clear(url)
        with timed(seconds[CAPPED, name, "save"]):
            ckpt.save(state, url, storage_options=options)
        for workload, target in ((CAPPED, state), (REPLICAS, replicas)):
            load = partial(ckpt.load, target, url, storage_options=options)
            _load_and_check(target, timed(seconds[workload, name, "load"]), load)
    return [Timing(*key, values) for key, values in seconds.items()]


def _connector() -> tuple[Call, Call]:
    """Amazon's connector for DCP."""
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    where: dict[str, Any] = {"region": "us-east-1", "s3client_config": S3ClientConfig(force_path_style=True)}
    return (
        lambda state, url: state_dict_saver.save(state, storage_writer=S3StorageWriter(path=url, **where)),
        lambda state, url: state_dict_loader.load(state, storage_reader=S3StorageReader(path=url, **where)),
    )


def _measure_tls(contenders: Sequence[str], repeats: int, server_pid: int) -> list[Timing]:
    os.environ["SSL_CERT_FILE"] = os.environ["AWS_CA_BUNDLE"]
    state, timings = _state(Shard(0)), defaultdict[tuple[str, str], list[float]](list)

    def save_and_load(name: str, state: dict[str, Any]) -> None:
        def timer(measure: str) -> Any:
            wall, ranks, server = (timings[name, measure + of] for of in ("", ": ranks' CPU", ": MinIO's CPU"))
            return timed_with_cpu(wall, ranks, server, server_pid)

        (save, load), url = CONTENDERS.get(name) or _connector(), f"s3://{s3.BUCKET}/{name}"
        with timer("save"):
            save(state, url)
        _load_and_check(state, timer("load"), partial(load, state, url))
        _clear(url)

    for name in contenders:
        save_and_load(name, {"w0": state["w0"]})
    timings.clear()
    for name in interleave(contenders, repeats):
        save_and_load(name, state)
    return [Timing(TLS, *key, values) for key, values in timings.items()]


SUITE = Suite(run, [*CONTENDERS, "s3torchconnector"])
