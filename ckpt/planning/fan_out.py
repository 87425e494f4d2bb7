"""The tree along which a block spreads over a route, which is a row of stops with one rank at each.

A stop talks only to those that are a power of two away. So it has about 2 log2(n) peers, whichever stop is the root.
Each subtree is a run of neighbours, so the parts of a block that it wants tend to lie side by side.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Hop(NamedTuple):
    """One edge of the tree. Taking the longest first, a stop has received the block before it has to send it."""

    length: int
    sender: int
    receiver: int


def subtree(stop: int, root: int, stops: int) -> range:
    """The stops that get the block by way of this one, itself included."""
    if stop == root:
        return range(stops)
    reach = _lowest_bit(stop - root)
    return range(stop, min(stop + reach, stops)) if stop > root else range(max(stop - reach + 1, 0), stop + 1)


def hops(stop: int, root: int, stops: int) -> Iterator[Hop]:
    """The hop on which a stop receives, unless it is the root, and those on which it sends."""
    if stop != root:
        length = _lowest_bit(stop - root)
        yield Hop(length, stop - length if stop > root else stop + length, stop)
    below = subtree(stop, root, stops)
    for length in (1 << power for power in range(len(below).bit_length())):
        yield from (Hop(length, stop, child) for child in (stop - length, stop + length) if child in below)


def _lowest_bit(number: int) -> int:
    return number & -number
