"""The states that are saved and loaded: random float32 DTensors, so that nothing compresses."""

import math
import zlib
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Shard, empty

Shapes = Mapping[str, tuple[int, ...]]
State = dict[str, DTensor]

BY_ROWS = Shard(0)


def model_shapes() -> Shapes:
    """SmolLM2-135M's parameters and their two Adam moments: 816 tensors, 1.6 GB."""
    vocabulary, hidden, key_value, intermediate, layers = 49152, 576, 192, 1536, 30
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (key_value, hidden),
        "self_attn.v_proj": (key_value, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    modules = {
        "embed_tokens": (vocabulary, hidden),
        **{f"layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()},
        "norm": (hidden,),
    }
    parts = ("model", "exp_avg", "exp_avg_sq")
    return {f"{part}.{name}.weight": shape for part in parts for name, shape in modules.items()}


def weight_shapes() -> Shapes:
    """The parameters alone: 272 tensors, 538 MB."""
    return {key: shape for key, shape in model_shapes().items() if key.startswith("model.")}


def small_shapes(count: int = 10_000) -> Shapes:
    """Tensors of 32 KiB, where the cost per tensor is all that counts."""
    return {f"tensor{index}": (128, 64) for index in range(count)}


def large_shapes(rows: int) -> Shapes:
    """150 tensors, which make 0.6 GB for each thousand rows."""
    return {f"tensor{index}": (rows, 1000) for index in range(150)}


def adapted_shapes() -> Shapes:
    """The weights, each followed by an adapter. The adapters are 1% of the bytes."""
    shapes: dict[str, tuple[int, ...]] = {}
    for key, shape in weight_shapes().items():
        shapes |= {key: shape, f"{key}.adapter": (2, math.ceil(math.prod(shape) / 99 / 2))}
    return shapes


WORKLOADS = ("model", "small")  # Those that the command line offers. A suite may pick any of the shapes.
SHAPES: dict[str, Callable[[], Shapes]] = {
    "model": model_shapes,
    "small": small_shapes,
    "weights": weight_shapes,
    "adapted": adapted_shapes,
    "1,000 tensors": partial(small_shapes, 1000),
    "0.6 GB": partial(large_shapes, 1000),
    "6 GB": partial(large_shapes, 10_000),
}


def empty_state(workload: str, placement: Placement = BY_ROWS, device: str = "cpu") -> State:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    return {
        # A vector has no columns to split.
        key: empty(shape, device_mesh=mesh, placements=[BY_ROWS if placement.is_shard(len(shape)) else placement])
        for key, shape in SHAPES[workload]().items()
    }


def random_state(workload: str, placement: Placement = BY_ROWS, device: str = "cpu") -> State:
    state = empty_state(workload, placement, device)
    for key, tensor in state.items():
        tensor.to_local().copy_(_expected(key, tensor))
    return state


def share_bytes(state: State) -> int:
    return sum(tensor.to_local().nbytes for tensor in state.values())


def erase(state: State) -> None:
    """Fill with NaN, which equals nothing, so that a value that a load skips fails the check."""
    for tensor in state.values():
        tensor.to_local().fill_(torch.nan)


def check_loaded(contender: str, loaded: State) -> None:
    """Compare with what `random_state` gives, on whichever ranks and in whichever layout that was saved."""
    wrong = [key for key, tensor in loaded.items() if not torch.equal(tensor.to_local().cpu(), _expected(key, tensor))]
    if wrong:
        raise AssertionError(f"{contender} loaded wrong values into {len(wrong)} tensors, the first being {wrong[0]!r}")


def _expected(key: str, tensor: DTensor) -> torch.Tensor:
    """This rank's part of a window on the noise, placed by the key, so that a check needs no second state."""
    start = zlib.crc32(key.encode()) % (len(_noise()) - tensor.numel())
    whole = _noise()[start : start + tensor.numel()].view(tensor.shape)
    (placement,) = tensor.placements
    if isinstance(placement, Shard):
        return whole.chunk(dist.get_world_size(), placement.dim)[dist.get_rank()]
    return whole


@cache
def _noise() -> torch.Tensor:
    """Longer than any tensor."""
    return torch.empty(1 << 25).uniform_(-1, 1, generator=torch.Generator().manual_seed(0))
