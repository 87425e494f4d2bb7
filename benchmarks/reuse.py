"""What later saves send with `reuse_unchanged=True`, when 99% of the bytes are frozen: 2 ranks, a disk and S3."""

import os
from collections import Counter
from functools import partial

import torch

from benchmarks.gauges import bytes_written
from benchmarks.ranks import run_on_ranks, timed
from benchmarks.s3 import minio
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.trainer import module_of
from benchmarks.workloads import check_loaded, erase, random_state
from ckpt import CheckpointManager
from tests.support import s3
from tests.support.proxy import proxy_to

DISK, S3, SENT, FIRST = "99% frozen, on disk", "99% frozen, on S3", "MB sent by a later save", "the first save"
TARGETS = tuple(Target(workload, SENT, "within", 0.03, (FIRST,)) for workload in (DISK, S3))


def run(options: Options) -> Results:
    steps = range(1 + options.repeats)
    seconds, written = run_on_ranks(2, partial(_train, str(options.scratch / "run"), steps))
    timings = _timings(DISK, "save", seconds) + _timings(DISK, SENT, written)
    (options.scratch / "minio").mkdir()
    with minio(options.scratch / "minio") as server, proxy_to(server.port) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        run_on_ranks(2, partial(_train, f"s3://{s3.BUCKET}/run", steps))
    sent: Counter[int] = Counter()
    for request in proxy.requests:
        for step in steps:
            if f"step_{step:08d}" in request.target:
                sent[step] += int(request.headers.get("content-length", 0))
    return Results(timings + _timings(S3, SENT, [sent[step] / 1e6 for step in steps]), TARGETS)


def _timings(workload: str, measure: str, per_save: list[float]) -> list[Timing]:
    return [Timing(workload, "ckpt", measure, per_save[1:]), Timing(workload, FIRST, measure, per_save[:1])]


def _train(root: str, steps: range) -> tuple[list[float], list[float]]:
    """The seconds that each save took, and the megabytes that it wrote to a disk."""
    state = random_state("adapted")
    model = module_of(state)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("adapter"))
    frozen = {key: tensor for key, tensor in state.items() if not key.endswith("adapter")}
    adapters = [tensor.to_local() for key, tensor in state.items() if key not in frozen]
    seconds: list[float] = []
    written: list[list[float]] = []
    with CheckpointManager(model, root=root, reuse_unchanged=True, keep_last=1) as manager:
        for step in steps:
            for adapter in adapters:
                adapter.uniform_(-1, 1)
            with bytes_written(written), timed(seconds):
                manager.save(step)
                manager.wait()
        trained = [adapter.clone() for adapter in adapters]
        erase(state)
        manager.load_checkpoint(f"{root}/step_{steps[-1]:08d}")
    check_loaded("ckpt", frozen)
    if not all(map(torch.equal, adapters, trained)):
        raise AssertionError("ckpt loaded wrong values into the adapters")
    return seconds, [sum(ranks) for ranks in written]


SUITE = Suite(run, ["ckpt"])
