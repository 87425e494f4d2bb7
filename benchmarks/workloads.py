"""The states that are saved and loaded: random float32 DTensors, so that nothing compresses."""

from collections.abc import Callable, Mapping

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


def small_shapes() -> Shapes:
    """10,000 tensors of 32 KiB, where the cost per tensor is all that counts."""
    return {f"tensor{index}": (128, 64) for index in range(10_000)}


WORKLOADS: dict[str, Callable[[], Shapes]] = {"model": model_shapes, "small": small_shapes}
_SHAPES = WORKLOADS | {"weights": weight_shapes}  # With those that a suite picks for itself.


def empty_state(workload: str, placement: Placement = BY_ROWS) -> State:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {key: empty(shape, device_mesh=mesh, placements=[placement]) for key, shape in _SHAPES[workload]().items()}


def random_state(workload: str, placement: Placement = BY_ROWS) -> State:
    state = empty_state(workload, placement)
    generator = torch.Generator().manual_seed(0 if placement.is_replicate() else dist.get_rank())
    for tensor in state.values():
        tensor.to_local().uniform_(-1, 1, generator=generator)
    return state


def erase(state: State) -> None:
    """Fill with NaN, which equals nothing, so that a value that a load skips fails the check."""
    for tensor in state.values():
        tensor.to_local().fill_(torch.nan)


def check_loaded(contender: str, loaded: State, expected: State) -> None:
    wrong = [key for key in expected if not torch.equal(loaded[key].to_local(), expected[key].to_local())]
    if wrong:
        raise AssertionError(f"{contender} loaded wrong values into {len(wrong)} tensors, the first being {wrong[0]!r}")
