"""`Trainable`: a model whose frozen parameters are left out of a checkpoint, and checked by their fingerprints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import nn

from ckpt.core.box import Box, Shape
from ckpt.core.compat.tensors import versions
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import as_integers, bytes_of, sample
from ckpt.state.live import StateContext
from ckpt.state.subclasses import SubclassHandler
from ckpt.state.tensors import LocalTensor, TensorDescriber, has_inner_tensors, is_tensor

UNCOMPARED = "any"
"""Stands for the fingerprint of a tensor that the training does not use."""
_BLOCK_NUMEL = 1 << 20
_Sums = dict[tuple[str, Shape], int]
"""The weighted sum of each box, by its key and its offset."""


class Trainable(nn.Module):
    """A wrapper that stands for a model in a state or a manager, so that only what trains is saved and loaded.

    The checkpoint holds a fingerprint in place of each frozen parameter. Load the frozen base into the model first: a
    load raises, before it changes anything, unless those parameters have the values that they had at the save.

    Persistent buffers are saved as usual. So is a frozen parameter that has changed since the first save or `step()`,
    or that a load has filled through the wrapper. The keys are those of the bare model. Every rank's state must hold
    the wrapper, since the ranks compute the fingerprints together.

    Args:
        model: A module, sharded or not, or one part of a model. Wrap each pipeline stage by itself.

    Raises:
        CheckpointError: If `model` is not a module.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise CheckpointError(f"Trainable takes a module, not a {type(model).__name__}. Wrap each stage by itself.")
        super().__init__()
        self._trainable_module = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped model."""
        return self._trainable_module(*args, **kwargs)


@dataclass(slots=True)
class _Base:
    """What is known of a model's frozen tensors. It belongs to the model, which may be wrapped anew for each save."""

    original: dict[str, str] | None = None
    """The fingerprints of the frozen tensors as they were at first, which the program can make again."""
    filled: set[str] = field(default_factory=set)
    """The names that a load has filled. They are saved, since that checkpoint may be their only other copy."""
    marks: object = None
    """Their names, version counters and a sample of their elements, from when `current` was computed."""
    current: dict[str, str] = field(default_factory=dict)


_bases: WeakKeyDictionary[nn.Module, _Base] = WeakKeyDictionary()


def left_out(owner: Trainable, frozen: Mapping[str, Any], context: StateContext) -> dict[str, str]:
    """The fingerprints of the frozen tensors that are as they were at first. One that has trained since is saved."""
    found = fingerprints(frozen, context, base := _bases.setdefault(owner._trainable_module, _Base()))
    original = base.original = found if base.original is None else base.original
    return {name: own for name, own in found.items() if original.get(name) == own and name not in base.filled}


def rebase(owner: Trainable, base: dict[str, str], filled: set[str]) -> None:
    """Record what a load has done. `base` has the fingerprints of what its checkpoint left out, and may be empty."""
    if base:
        _bases[owner._trainable_module] = _Base(base)
    else:
        _bases.setdefault(owner._trainable_module, _Base()).filled.update(filled)


def fingerprints(frozen: Mapping[str, Any], context: StateContext, base: _Base | None = None) -> dict[str, str]:
    """For the frozen tensors of all ranks, by name, a sum over their elements that is the same in any layout.

    All ranks call it together. With a `base`, the last result serves again if no tensor is seen to have changed.
    """
    describer = TensorDescriber(context.modules)
    parts = [part for key, item in frozen.items() for part in _parts(key, item, describer, context)]
    watched = [data for _, local in parts for _, data in local.pieces]
    samples = [sample(data).long().to(watched[0].device) for data in watched]  # Torch counts no write through `.data`.
    marks = list(frozen), versions(watched), xxhash.xxh3_64_digest(bytes_of(torch.cat(samples)) if samples else b"")
    if base is not None and context.decide("comparing the frozen base", base.marks == marks, all):
        return base.current
    sums: _Sums = {}
    for key, local in parts:
        for box, data in local.pieces:
            sums[key, box.offset] = (sums.get((key, box.offset), 0) + _weighted_sum(data, box)) % 2**64
    found = context.decide("summing the frozen base", sums, _totals)
    if base is not None:
        base.marks, base.current = marks, found
    return found


def fingerprint(boxes: Iterable[tuple[Box, torch.Tensor]]) -> str:
    """The fingerprint of one tensor, of which this process has all the boxes."""
    return _totals([{("", box.offset): _weighted_sum(data, box) for box, data in boxes}]).get("", "")


def _parts(key: str, item: Any, describer: TensorDescriber, context: StateContext) -> Iterator[tuple[str, LocalTensor]]:
    if has_inner_tensors(item):
        for inner in SubclassHandler().export(item, context).values():
            yield from _parts(key, inner, describer, context)
    elif is_tensor(item):
        yield key, describer.describe(item, key)


def _weighted_sum(data: torch.Tensor, box: Box) -> int:
    """The sum of a box's elements as integers, each times an odd weight for each index in the whole tensor."""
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
    """Each key's fingerprint, from all ranks' sums. A box that several ranks hold counts once, as the first has it."""
    totals: dict[str, int] = {}
    for (key, _), own in {box: own for sums in reversed(by_rank) for box, own in sums.items()}.items():
        totals[key] = totals.get(key, 0) + own
    return {key: f"{total % 2**64:016x}" for key, total in totals.items()}
