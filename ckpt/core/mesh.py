"""Which boxes of a tensor a rank holds, when the dimensions of a device mesh cut it one after the other."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckpt.core.box import Box, Shape

Span = tuple[int, int]


class Cut(NamedTuple):
    """The tensor's dimension `dim` is cut into `chunks`, of which the rank keeps number `chunk`."""

    dim: int
    chunks: int
    chunk: int
    split_factor: int = 1
    """A strided shard first splits into this many groups, and keeps its chunk of each."""


def local_layout(shape: Shape, cuts: Iterable[Cut], dealt: bool = False) -> tuple[Shape, list[tuple[Box, Box]]]:
    """The local shape, and each global box with its place in the local tensor. None of them is empty.

    `dealt` is the rule of `distribute_tensor` before torch 2.10: a strided shard is cut once, into as many pieces as
    there are groups times chunks, and those are dealt out in turn. It differs only for uneven sizes.
    """
    spans: list[list[Span]] = [[(0, size)] for size in shape]
    for dim, count, index, split_factor in cuts:
        if dealt:
            kept = [_chunk(spans[dim], count * split_factor, index + i * count) for i in range(split_factor)]
        else:
            kept = [_chunk(_chunk(spans[dim], split_factor, i), count, index) for i in range(split_factor)]
        spans[dim] = [span for part in kept for span in part]
    axes = [_with_local_positions(held) for held in spans]
    pieces = []
    for combination in itertools.product(*axes):
        starts, sizes, positions = (tuple(span[i] for span in combination) for i in range(3))
        pieces.append((Box(starts, sizes), Box(positions, sizes)))
    return tuple(sum(size for _, size, _ in axis) for axis in axes), pieces


def _chunk(spans: Sequence[Span], count: int, index: int) -> list[Span]:
    """`torch.chunk` on the indices that the `(start, size)` spans list."""
    length = -(-sum(size for _, size in spans) // count)
    first, last, position, result = index * length, (index + 1) * length, 0, []
    for start, size in spans:
        low, high = max(first, position), min(last, position + size)
        if low < high:
            result.append((start + low - position, high - low))
        position += size
    return result


def _with_local_positions(spans: Sequence[Span]) -> list[tuple[int, int, int]]:
    """Each span's start, size and position in the local tensor, with neighbours joined."""
    result: list[tuple[int, int, int]] = []
    position = 0
    for start, size in spans:
        if result and result[-1][0] + result[-1][1] == start:
            result[-1] = result[-1][0], result[-1][1] + size, result[-1][2]
        elif size:
            result.append((start, size, position))
        position += size
    return result
