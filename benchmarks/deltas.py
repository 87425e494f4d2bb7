"""Publish SmolLM2-135M in bf16 from 2 ranks that train it with AdamW, and follow it in one, through a capped relay."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckpt
from benchmarks.ranks import on_each_rank, run_on_ranks, timed
from benchmarks.s3 import minio
from benchmarks.suite import Options, Results, Suite, Target, Timing
from ckpt.storage import open_storage
from tests.support import s3
from tests.support.capped_relay import Link, relay_to

MODEL, TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[1] / "README.md"
RATES = {"lr 1e-6": 1e-6, "lr 4e-6": 4e-6, "lr 1e-5": 1e-5}
"""At the second, about 1% of this model changes."""
WARM_UP, TOKENS = 4, 48
WHOLE, UPDATED, MEGABYTES = "whole weights", "publish to updated", "MB"
DENSITY, EACH = "% changed", "bytes for each change"
TARGETS = [
    target
    for rate in ("lr 1e-6", "lr 4e-6")
    for target in (
        Target(rate, EACH, "under", 1.5, ()),
        Target(rate, MEGABYTES, "faster", 100, (WHOLE,)),
        Target(rate, UPDATED, "faster", 10, (WHOLE,)),
    )
]


def run(options: Options) -> Results:
    with minio(options.scratch) as server, relay_to(server.port, Link()) as port:
        measure = partial(_measure, {"endpoint_url": f"http://127.0.0.1:{port}"}, options.repeats)
        return Results([timing for name in RATES for timing in run_on_ranks(2, partial(measure, name))], TARGETS)


def _trainer(rate: float) -> tuple[Any, Callable[[], None]]:
    """The model, with fp32 masters, and a function that takes a step on the next tokens of a text."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(), return_tensors="pt").input_ids
    torch.manual_seed(0)
    for weight in (parameter.detach() for parameter in model.parameters()):
        # Masters that have just been made from bf16 are as far from a change as can be. In a run they lie anywhere.
        weight += torch.ldexp(torch.rand_like(weight) - 0.5, weight.frexp().exponent - 8) * (weight != 0)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    batches = iter(tokens.repeat(1, 20).split(TOKENS, dim=1)[dist.get_rank() :: 2])

    def step() -> None:
        model(batch := next(batches), labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def _measure(relay: dict[str, str], repeats: int, workload: str) -> list[Timing]:
    (model, step), url = _trainer(RATES[workload]), f"s3://{s3.BUCKET}/{RATES[workload]}"
    alone, is_follower = dist.new_subgroups(1)[0], dist.get_rank() == 0
    target, reference = (
        {name: torch.zeros(p.shape, dtype=torch.bfloat16) for name, p in model.named_parameters() if is_follower}
        for _ in range(2)
    )
    publisher = ckpt.WeightPublisher(model, f"{url}/weights", dtype=torch.bfloat16, storage_options=relay)
    follower = ckpt.WeightFollower(f"{url}/weights", storage_options=relay)
    figures: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(WARM_UP):
        step()
    for repeat in range(repeats + 1):
        step()
        with timed(figures["ckpt", UPDATED]):
            with timed(figures["ckpt", "publish"]):
                version = publisher.publish()
            if is_follower:
                follower.update(target)
        changed = sum(int((target[name] != reference[name]).sum()) for name in target)
        with timed(figures[WHOLE, UPDATED]):
            with timed(figures[WHOLE, "publish"]):
                halves = {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
                ckpt.save(halves, f"{url}/whole/{version}", storage_options=relay)
            if is_follower:
                ckpt.load(reference, f"{url}/whole/{version}", group=alone, storage_options=relay)
        if not all(torch.equal(target[name], reference[name]) for name in target):
            raise AssertionError("The follower does not hold the trainer's weights.")
        changed, sizes = int(max(on_each_rank(changed))), {}
        for name, folder in ("ckpt", f"weights/step_{version:08d}"), (WHOLE, f"whole/{version}"):
            sizes[name] = sum(info.size for info in open_storage(f"{url}/{folder}").walk().values())
            figures[name, MEGABYTES].append(sizes[name] / 1e6)
        figures["ckpt", DENSITY].append(100 * changed / model.num_parameters())
        figures["ckpt", EACH].append(sizes["ckpt"] / changed)
        if not repeat:  # The first version is whole.
            figures.clear()
    return [Timing(workload, *key, values) for key, values in figures.items()]


SUITE = Suite(run, ["ckpt"])
