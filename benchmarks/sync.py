"""Give every rank the whole weights of an FSDP2 module, one after another: 2 ranks, float32 throughout."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from benchmarks.gauges import extra_memory
from benchmarks.ranks import interleave, run_on_ranks, timed
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.workloads import Shapes, weight_shapes
from ckpt.interop.weights import stream_weights
from ckpt.interop.weights.gather import BUCKET_BYTES

Stream = Iterator[tuple[str, torch.Tensor]]

MODEL, SMALL, MEMORY = "SmolLM2-135M", "3,000 small tensors", "SmolLM2-135M's memory"
FIRST, LATER, EXTRA = "first stream", "stream", "MB extra on the fullest rank"
BOUND = "two buckets and the largest tensor"


def _small_shapes() -> Shapes:
    """Of 32 KiB each."""
    return {f"model.layers.{index // 100}.part{index % 100}.weight": (128, 64) for index in range(3000)}


def _by_full_tensor(model: nn.Module) -> Stream:
    for name, parameter in model.named_parameters():
        yield name, cast(DTensor, parameter).full_tensor()


CONTENDERS: dict[str, Callable[[nn.Module], Stream]] = {"ckpt": stream_weights, "full_tensor": _by_full_tensor}
TARGETS = (
    Target(MODEL, LATER, "faster", 2, ("full_tensor",)),
    Target(SMALL, LATER, "faster", 8, ("full_tensor",)),
    Target(MEMORY, EXTRA, "within", 1, (BOUND,)),
)


def run(options: Options) -> Results:
    workloads = {MODEL: weight_shapes(), SMALL: _small_shapes()}
    timings = [run_on_ranks(2, partial(_measure, options, *workload)) for workload in workloads.items()]
    return Results([timing for each in timings for timing in each], TARGETS)


@torch.no_grad()
def _measure(options: Options, workload: str, shapes: Shapes) -> list[Timing]:
    torch.manual_seed(0)
    expected = {name: torch.empty(shape).uniform_(-1, 1) for name, shape in shapes.items()}
    model = _sharded_model(expected)
    seconds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    megabytes: defaultdict[str, list[float]] = defaultdict(list)
    for name in options.contenders:  # A trainer pays for the plan and the connections once.
        with timed(seconds[name, FIRST]):
            _drain(CONTENDERS[name](model))
    for name in interleave(options.contenders, options.repeats):
        with timed(seconds[name, LATER]):
            _drain(CONTENDERS[name](model))
    for name in options.contenders:
        _check(name, CONTENDERS[name](model), expected)
    timings = [Timing(workload, name, measure, values) for (name, measure), values in seconds.items()]
    if workload != MODEL:
        return timings
    for name in options.contenders:
        with extra_memory(megabytes[name]):
            _drain(CONTENDERS[name](model))
    megabytes[BOUND].append((2 * BUCKET_BYTES + max(tensor.nbytes for tensor in expected.values())) / 1e6)
    return timings + [Timing(MEMORY, name, EXTRA, values) for name, values in megabytes.items()]


def _sharded_model(weights: dict[str, torch.Tensor]) -> nn.Module:
    """A tree of modules with these weights, and each layer as a unit of FSDP2."""
    model, mesh = nn.Module(), init_device_mesh("cpu", (dist.get_world_size(),))
    for name, tensor in weights.items():
        *path, field = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = module.get_submodule(part)
        module.register_parameter(field, nn.Parameter(tensor.clone()))
    for unit in (*model.get_submodule("model.layers").children(), model):
        fully_shard(unit, mesh=mesh)
    return model


def _drain(stream: Stream) -> None:
    for _ in stream:
        pass


def _check(contender: str, stream: Stream, expected: dict[str, torch.Tensor]) -> None:
    right = {name for name, tensor in stream if torch.equal(tensor, expected[name])}
    if wrong := [name for name in expected if name not in right]:
        raise AssertionError(f"{contender} left out or changed {len(wrong)} tensors, the first being {wrong[0]!r}")


SUITE = Suite(run, list(CONTENDERS))
