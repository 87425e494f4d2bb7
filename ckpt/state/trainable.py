"""`Trainable`: a model of which the frozen parameters are left out, and only recognised."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ckpt.core.box import Box, Shape
from ckpt.core.compat.tensors import versions
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import as_integers
from ckpt.state.live import StateContext
from ckpt.state.subclasses import SubclassHandler
from ckpt.state.tensors import LocalTensor, TensorDescriber, has_inner_tensors, is_tensor

_BLOCK_NUMEL = 1 << 20
_Sums = dict[tuple[str, Shape], int]
"""By the key and the offset of a box."""


class Trainable(nn.Module):
    """Stands for `model` in a state or a manager, so that its frozen parameters are neither saved nor loaded.

    A load raises unless they have the values that they had at the save. Persistent buffers are saved as usual.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise CheckpointError(f"Trainable takes a module, not a {type(model).__name__}. Wrap each stage by itself.")
        super().__init__()
        self._trainable_module = model
        self._last: tuple[object, dict[str, str]] = None, {}
        self._base: dict[str, str] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._trainable_module(*args, **kwargs)


def left_out(owner: Trainable, frozen: Mapping[str, Any], context: StateContext) -> dict[str, str]:
    """The fingerprints of the frozen tensors that are as they were at first. One that has trained since is saved."""
    found = fingerprints(frozen, context, owner)
    base = owner._base = found if owner._base is None else owner._base
    return {name: own for name, own in found.items() if base.get(name) == own}


def rebase(owner: Trainable, base: dict[str, str]) -> None:
    """After a load. A checkpoint that left nothing out gives the model a new base."""
    owner._base, owner._last = base or None, (None, {})


def fingerprints(frozen: Mapping[str, Any], context: StateContext, owner: Trainable | None = None) -> dict[str, str]:
    """For the frozen tensors of all ranks, by name, a sum over their elements that is the same in any layout.

    All ranks call it together. With an `owner`, the last result serves again if torch has seen no tensor change.
    """
    describer = TensorDescriber(context.modules)
    parts = [part for key, item in frozen.items() for part in _parts(key, item, describer, context)]
    watched = [data for _, local in parts for _, data in local.pieces]
    marks = list(frozen), versions(watched), [data.data_ptr() for data in watched]
    if owner is not None and context.decide("comparing the frozen base", owner._last[0] == marks, all):
        return owner._last[1]
    sums: _Sums = {}
    for key, local in parts:
        for box, data in local.pieces:
            sums[key, box.offset] = (sums.get((key, box.offset), 0) + _weighted_sum(data, box)) % 2**64
    found = context.decide("summing the frozen base", sums, _totals)
    if owner is not None:
        owner._last = marks, found
    return found


def _parts(key: str, item: Any, describer: TensorDescriber, context: StateContext) -> Iterator[tuple[str, LocalTensor]]:
    if has_inner_tensors(item):
        for inner in SubclassHandler().export(item, context).values():
            yield from _parts(key, inner, describer, context)
    elif is_tensor(item):
        yield key, describer.describe(item, key)


def _weighted_sum(data: torch.Tensor, box: Box) -> int:
    """Each element's bits count with the product of an odd weight for each of its indices in the whole tensor."""
    total = 0
    for block in box.blocks(_BLOCK_NUMEL):
        part = data[block.slices(box)]
        is_narrow = part.dtype in (torch.float16, torch.bfloat16)  # The same values may be held in a wider dtype.
        sums = as_integers(part.float() if is_narrow else part).long()
        sums = sums.sum(-1) if part.dtype == torch.complex128 else sums
        for dim in reversed(range(part.ndim)):
            weights = torch.arange(block.offset[dim], block.offset[dim] + block.shape[dim], device=part.device)
            weights = (weights + 1 + (dim << 40)) * 0x2545F4914F6CDD1D
            sums = (sums * (weights.bitwise_xor(weights // 2**29) * 2 + 1)).sum(-1)
        total += int(sums)
    return total


def _totals(by_rank: list[_Sums]) -> dict[str, str]:
    """A box that several ranks hold counts once, as the first has it."""
    totals: dict[str, int] = {}
    for (key, _), own in {box: own for sums in reversed(by_rank) for box, own in sums.items()}.items():
        totals[key] = totals.get(key, 0) + own
    return {key: f"{total % 2**64:016x}" for key, total in totals.items()}
