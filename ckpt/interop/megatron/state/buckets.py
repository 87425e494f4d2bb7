"""Reads Megatron's `dp_reshardable` format, which has a flat tensor for each field of each bucket of gradients.

Nothing in it names a parameter. They follow each other as in the live optimizer's buffers, if the model is split as it
was. The buckets may have other sizes than the live ones, whose default grows with the data-parallel size.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError
from ckpt.interop.megatron.state.classes import is_a
from ckpt.interop.megatron.state.stepped import Stepped
from ckpt.state.load_context import LoadContext
from ckpt.state.tensors import LocalTensor

_ALIGNMENT = 64
"""Each parameter begins at a multiple of this many elements."""


def keys_in_buckets(context: LoadContext) -> list[str]:
    """All that an optimizer has saved here in one of the formats that depend on the layout."""
    pattern, manifest = re.compile(rf"(chained_\d+\.)?{re.escape(context.key)}\.distributed\."), context.saved.manifest
    return [*filter(pattern.match, (*manifest.tensors, *manifest.values))]


def prefix_of(context: LoadContext, links: Sequence[Any], part: Any) -> str:
    """How the keys of this rank's model-parallel group begin, for one of the chained optimizers."""
    if not is_a(part, "DistributedOptimizer"):
        raise other_layout(context, "it is no DistributedOptimizer")
    chain = f"chained_{links.index(part)}." if len(links) > 1 else ""
    return f"{chain}{context.key}.distributed.dp_group_idx_{part.data_parallel_group_idx}."


def other_layout(context: LoadContext, why: str) -> CheckpointError:
    return CheckpointError(
        f"{context.key!r} was saved in Megatron's dp_reshardable format, which this optimizer does not fit: {why}. "
        "Load it once into a DistributedOptimizer with the saved run's model, precision, frozen layers and tensor, "
        "pipeline and expert parallelism, and save it with ckpt. That loads into any layout. Or leave it out with "
        "select=."
    )


class _Place(NamedTuple):
    keys: dict[str, str]
    """The key of each field."""
    size: int
    start: int


class SavedBuckets:
    """Where the state of each parameter of these optimizers lies."""

    def __init__(self, context: LoadContext, keys: Sequence[str], links: Sequence[Any], parts: Sequence[Any]) -> None:
        self._context = context
        self._places: dict[torch.Tensor, _Place] = {}
        for part in parts:
            pattern = re.compile(
                rf"{re.escape(prefix_of(context, links, part))}gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.(\w+)"
            )
            buffers: dict[int, dict[int, dict[str, str]]] = {}
            for match in filter(None, map(pattern.fullmatch, keys)):
                buffers.setdefault(int(match[1]), {}).setdefault(int(match[2]), {})[match[3]] = match[0]
            if sorted(buffers) != [*range(len(part.buffers))]:
                raise other_layout(context, f"it has {len(part.buffers)} buffers here, and {len(buffers)} were saved")
            for index, buffer in enumerate(part.buffers):
                in_order = sorted(buffer.param_index_map, key=lambda parameter: buffer.param_index_map[parameter][0])
                self._place(in_order, [fields for _, fields in sorted(buffers[index].items())])

    def keys(self, stepped: Stepped) -> dict[str, str]:
        return self._places[stepped.parameter].keys

    def view(self, stepped: Stepped, tensor: torch.Tensor) -> LocalTensor:
        """The flat tensor as the beginning of this rank's range of the parameter, in its bucket."""
        place = self._places[stepped.parameter]
        box = Box((place.start + (stepped.held.start if stepped.held else 0),), (tensor.numel(),))
        return LocalTensor(tensor.dtype, (place.size,), [(box, tensor.detach())])

    def _place(self, parameters: list[torch.Tensor], buckets: list[dict[str, str]]) -> None:
        pending = iter(parameters)
        for keys in buckets:
            entry = self._context.saved.manifest.tensors.get(key := next(iter(keys.values())))
            if entry is None or len(entry.shape) != 1:
                raise other_layout(self._context, f"{key!r} is not a flat tensor")
            size, end = entry.shape[0], 0
            while end < size and (parameter := next(pending, None)) is not None:
                start = -(-end // _ALIGNMENT) * _ALIGNMENT
                self._places[parameter], end = _Place(keys, size, start), start + parameter.numel()
            if size not in (end, -(-end // _ALIGNMENT) * _ALIGNMENT):
                raise other_layout(self._context, f"its parameters do not add up to a saved bucket of {size} elements")
        if next(pending, None) is not None:
            raise other_layout(self._context, "it has more parameters than were saved")
