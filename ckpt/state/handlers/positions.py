"""An optimizer whose own `state_dict()` was saved, which numbers its parameters and does not name them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from ckpt.core.errors import CheckpointError
from ckpt.state.handlers.modules import Models
from ckpt.state.handlers.parameters import ParamInfo
from ckpt.state.load_context import LoadContext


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
