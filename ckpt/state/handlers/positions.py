"""An optimizer whose own `state_dict()` was saved, which numbers its parameters and does not name them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ckpt.core.errors import CheckpointError
from ckpt.state.handlers.modules import Models
from ckpt.state.handlers.parameters import ParamInfo
from ckpt.state.load_context import LoadContext

NUMBERED_STATE = "numbered_state"
"""Beside `param_groups`, the value in which each rank has its own shards of the state."""


def is_numbered(groups: Sequence[dict[str, Any]]) -> bool:
    return any(type(member) is int for group in groups for member in group["params"])


def by_position(
    optimizers: Sequence[Optimizer], models: Models, groups_at: LoadContext
) -> Callable[[torch.Tensor], list[ParamInfo]]:
    """Like `Models.params_in`, with each parameter's number as a further name. They pair as in `load_state_dict`."""
    saved = [group["params"] for group in groups_at.value_of()]
    live = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]

    def refusal(reason: str) -> CheckpointError:
        return CheckpointError(
            f"{groups_at.key.rpartition('.')[0]!r} was saved by position, and {reason}. Load it once into an optimizer "
            "that is built as it was, and save that with ckpt, or leave it out with select=."
        )

    if (sizes := list(map(len, saved))) != (here := list(map(len, live))):
        raise refusal(f"its groups have {sizes} parameters where this one's have {here}")
    pairs = [pair for numbers, tensors in zip(saved, live, strict=True) for pair in zip(numbers, tensors, strict=True)]
    if (own_at := groups_at.at((*groups_at.path[:-1], NUMBERED_STATE))).has_value():
        if not own_at.same_ranks:
            raise refusal(f"its state is in the shards of the {own_at.saved.manifest.world_size} ranks that saved it")
        numbered = {
            id(tensor): [replace(p, keys=p.keys | {number: p.keys[p.name]}) for p in models.params_in(tensor)]
            for number, tensor in pairs
        }
        return lambda tensor: numbered[id(tensor)]
    shapes, stored = {tuple(tensor.shape) for _, tensor in pairs}, groups_at.saved.manifest.tensors
    state_at, found = groups_at.at((*groups_at.path[:-1], "state")), {}
    for number, tensor in pairs:
        param, *others = models.params_in(tensor)
        if others:
            raise refusal("this one's parameters are flat")
        keys = groups_at.saved.keys_under(state_at.child(number).path)
        forms = {stored[key].shape for key in keys if key in stored and stored[key].shape}
        own = stored.get(param.keys[param.name])
        if len(forms) == 1 and forms <= shapes - {param.shape, own and own.shape}:
            raise refusal(f"the state in the place of {param.name!r} is shaped like another parameter")
        found[id(tensor)] = [replace(param, keys=param.keys | {number: param.keys[param.name]})]
    return lambda tensor: found[id(tensor)]


def own_shards(parameter: torch.Tensor, param: ParamInfo, state: dict[int, dict[str, Any]], key: str) -> dict[str, Any]:
    """A parameter's state, from this rank's `NUMBERED_STATE`."""
    fields = next((state[name] for name in param.keys if name in state), {})  # type: ignore[index,comparison-overlap]
    shapes = {item.shape for item in fields.values() if isinstance(item, torch.Tensor) and item.ndim}
    if shapes and (parameter.shape not in shapes or isinstance(parameter, DTensor)):
        raise CheckpointError(
            f"{key!r} was saved by position, and the state in the place of {param.name!r} does not fit it. Load it "
            "once into a model that is wrapped as it was, and save that with ckpt, or leave it out with select=."
        )
    return {
        name: item.to(parameter.device) if isinstance(item, torch.Tensor) and name != "step" else item
        for name, item in fields.items()
    }
