"""Which parts of the weights a rank looks after, so that all are covered once and none has to travel."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.core.box import Box

_TINY_NUMEL = 16 << 10  # Replicas of so small a tensor may differ, as running statistics do. The main one counts.
_LARGE_NUMEL = 4 << 20


def own_parts(box: Box, holders: Sequence[int], rank: int, turn: int) -> list[Box]:
    """The parts of a replicated box that fall to `rank`. Its holders take turns at small boxes and split large ones."""
    if box.numel >= _LARGE_NUMEL:
        place = holders.index(rank)
        return box.split(len(holders))[place : place + 1]
    return [box] if holders[0 if box.numel <= _TINY_NUMEL else turn % len(holders)] == rank else []
