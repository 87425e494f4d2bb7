"""The state of an offloading or precision-aware optimizer, through its `sharded_state_dict` and `load_state_dict`.

Its `dp_reshardable` form has a flat tensor for this rank's range of each parameter, and takes no communication. Those
tensors are stored like any other optimizer's, so they load into any layout and kind.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckpt.interop.megatron.state.leaves import plain_state_dict
from ckpt.interop.megatron.state.stepped import Stepped, stepped_by
from ckpt.state.handlers.rng import get_rng_state, set_rng_state

Fields = dict[str, Any]

_FORM = {"distrib_optim_sharding_type": "dp_reshardable"}


def read_state(part: Any) -> dict[torch.Tensor, Fields]:
    """For each parameter, what `fields_of` gives for an ordinary optimizer."""
    if not any(part.optimizer.state.values()):
        return {}
    state = _state_of(part, is_loading=False)
    step = next((group["step"] for group in state["optimizer"]["param_groups"] if "step" in group), None)
    found = {}
    for stepped, saved in _by_parameter(part, state):
        fields = {name: item for name, item in saved.items() if name not in ("padding", "master_param")}
        if stepped.parameter.dtype == torch.float32:
            del fields["param"]
        elif fields["param"].dtype == torch.int16:
            fields["param"] = joined_master(stepped.tensor, fields["param"])
        found[stepped.parameter] = fields | {"step": step}
    return found


@torch.no_grad()
def write_state(part: Any, loaded: Mapping[torch.Tensor, Fields], step: int) -> None:
    """Give an optimizer its loaded state. A master that is lacking starts as its weight, any other field as zeros."""
    if not any(part.optimizer.state.values()) and hasattr(part.optimizer, "dummy_step"):
        weights = [(stepped.tensor, stepped.tensor.to("cpu", copy=True)) for stepped in stepped_by(part)]
        random_state = get_rng_state()
        part.optimizer.dummy_step()  # It makes the state by a step on random gradients.
        set_rng_state(random_state)
        for tensor, before in weights:
            tensor.copy_(before)
    state = _state_of(part, is_loading=True)
    for group in state["optimizer"]["param_groups"]:
        group["step"] = step
    for stepped, fields in _by_parameter(part, state):
        given = {"param": stepped.tensor, **loaded[stepped.parameter]}
        given["master_param"] = given["param"]
        for name, tensor in fields.items():
            if name == "param" and tensor.dtype == torch.int16:
                split_master(given[name], stepped.tensor, tensor)
            elif isinstance(tensor, torch.Tensor):
                tensor.copy_(given[name]) if name in given else tensor.zero_()
    part.load_state_dict(state)
    for fields in part.optimizer.state.values():
        if "step" in fields:  # Without Transformer Engine, Megatron gives all one tensor, which each would count up.
            fields["step"] = torch.full_like(fields["step"], step)


def joined_master(weight: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    """The fp32 master under `store_param_remainders`: its bf16 weight's bits, shifted, plus a signed remainder."""
    return (weight.detach().float().view(torch.int32) + remainder).view(torch.float32)


def split_master(master: torch.Tensor, weight: torch.Tensor, remainder: torch.Tensor) -> None:
    bits = master.float().view(torch.int32)
    remainder.copy_(low := bits.to(torch.int16))
    weight.view(torch.int16).copy_((bits - low) >> 16)


def _state_of(part: Any, is_loading: bool) -> Any:
    buckets = [bucket for by_dtype in part.gbuf_ranges for listed in by_dtype.values() for bucket in listed]
    if all(bucket["param_map"] for bucket in buckets):
        return plain_state_dict(part.sharded_state_dict({}, is_loading=is_loading, metadata=_FORM))
    # It refuses a rank that has only the padding of some bucket. These are its steps without the sharding.
    if is_loading:
        part.load_state_dict(part.state_dict())
    state = part.get_parameter_state_dp_reshardable()
    for index in range(len(part.gbuf_ranges)):
        for fields in (fields for listed in state[index].values() for bucket in listed for fields in bucket):
            del fields["gbuf_local_start"], fields["gbuf_local_end"]
            fields["padding"] = False
    return part.state_dict() | {"param_state": state, "param_state_sharding_type": "dp_reshardable"}


def _by_parameter(part: Any, state: dict[Any, Any]) -> Iterator[tuple[Stepped, Fields]]:
    stepped = {one.parameter: one for one in stepped_by(part)}
    for index, by_dtype in enumerate(part.gbuf_ranges):
        for dtype, buckets in by_dtype.items():
            for ranges, saved in zip(buckets, state["param_state"][index][dtype], strict=True):
                held = (fields for fields in saved if not fields["padding"])
                yield from zip(map(stepped.__getitem__, ranges["param_map"]), held, strict=True)
