"""Plans a gather, in which every rank gets all of each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ckpt.core.box import Box, Shape, tiling_fault
from ckpt.core.errors import CheckpointError
from ckpt.planning.metadata import PackedMetadata, group_tensors, unpack


class Holders(NamedTuple):
    """Like tensors, and the ranks that hold each box of them."""

    dtype: str
    shape: Shape
    holders: tuple[tuple[Box, tuple[int, ...]], ...]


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
        layouts.append(Holders(dtype, shape, tuple((box, tuple(ranks)) for box, (ranks, _) in replicas.items())))
    return {key: number for key, number in layout_of.items() if key not in ties}, layouts, ties
