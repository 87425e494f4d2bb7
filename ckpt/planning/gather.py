"""Plans a gather, in which every rank gets all of each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ckpt.core.box import Box, Shape, tiling_fault
from ckpt.core.errors import CheckpointError
from ckpt.planning.metadata import PackedMetadata, group_tensors, unpack


class Slicing(NamedTuple):
    """Rank `r` holds slice `r` along `dim`. All are `step` long, but for the last ones."""

    dim: int
    step: int


class Holders(NamedTuple):
    """Like tensors, and the ranks that hold each box of them. The first of those has the main replica."""

    dtype: str
    shape: Shape
    holders: tuple[tuple[Box, tuple[int, ...]], ...]
    slicing: Slicing | None
    """Set if the tensors are split over all ranks as `torch.chunk` does it, which suits an all-gather."""


def plan_gather(reports: Sequence[PackedMetadata]) -> tuple[dict[str, int], list[Holders], dict[str, str]]:
    """The keys in the order of the first ranks that hold them, each with the position of its layout, and the ties."""
    schemas = dict.fromkeys(report.schema for report in reports)
    layout_of = dict.fromkeys((key for schema in schemas for key in unpack(schema)[0]), 0)
    layouts: list[Holders] = []
    ties: dict[str, str] = {}
    for group in group_tensors(reports):
        if (first := group.tied_to()) is not None:
            ties |= dict.fromkeys(group.keys, first)
            continue
        (dtype, shape), replicas = group.layout(), group.replicas()
        if fault := tiling_fault(list(replicas), shape):
            raise CheckpointError(f"Cannot gather {group.keys[0]!r}: {fault}. Every rank that has a part must call.")
        layout_of |= dict.fromkeys(group.keys, len(layouts))
        holders = tuple((box, tuple(dict.fromkeys([*mains, *ranks]))) for box, (ranks, mains) in replicas.items())
        layouts.append(Holders(dtype, shape, holders, _slicing(holders, shape, len(reports))))
    return {key: number for key, number in layout_of.items() if key not in ties}, layouts, ties


def _slicing(holders: Sequence[tuple[Box, tuple[int, ...]]], shape: Shape, size: int) -> Slicing | None:
    if len(holders) < 2 or len(holders) * 2 < size:  # Ranks without a slice send padding.
        return None
    first = next(box for box, _ in holders if not any(box.offset))
    dim = next(dim for dim, length in enumerate(shape) if first.shape[dim] != length)
    step = first.shape[dim]
    for box, ranks in holders:
        start = ranks[0] * step
        lengths = (*shape[:dim], min(step, shape[dim] - start), *shape[dim + 1 :])
        if len(ranks) > 1 or box.offset[dim] != start or box.shape != lengths:
            return None
    return Slicing(dim, step)
