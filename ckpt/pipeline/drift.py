"""Measures how far replicas have drifted apart, from a bounded part of them that goes through the store."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE, as_integers, block_views, sample
from ckpt.distributed.coordinator import Coordinator
from ckpt.pipeline.digests import on_host, summed
from ckpt.planning.replicas import Pair
from ckpt.state.flatten import FlatState

T = TypeVar("T")
R = TypeVar("R")

_CLOSER_LOOKS = 4
_BLOCK_NUMEL, _BLOCKS = 1 << 16, 8
_PHASE = "measuring replicas"


class Difference(NamedTuple):
    """How far apart the two copies of a pair are."""

    size: float
    """The largest absolute difference of two elements."""
    scale: float
    """The largest absolute value among the elements that were looked at."""
    pair: Pair


def largest_difference(flat: FlatState, pairs: Sequence[Pair], ranks: Coordinator) -> Difference:
    """Compares a sample of every pair, and then blocks that differ in the worst few, which a sample may miss."""
    mine = {pair: _box_of(flat, pair) for pair in pairs if ranks.rank in pair.ranks}

    def worst(elements: dict[Pair, list[torch.Tensor]]) -> list[Difference]:
        data = iter(on_host([part for parts in elements.values() for part in parts]))
        report = {p: (DTYPE_NAME[mine[p].dtype], b"".join(next(data) for _ in parts)) for p, parts in elements.items()}
        return ranks.decide(_PHASE, report, lambda reports: _worst(_by_pair(reports, _difference)))

    sampled = worst({pair: [sample(data)] for pair, data in mine.items()})
    blocks = {pair: block_views(mine[pair], _BLOCK_NUMEL) for _, _, pair in sampled if pair in mine}
    digests = iter(summed([block for own in blocks.values() for block in own]))
    report = {pair: [next(digests) for _ in own] for pair, own in blocks.items()}
    differing = ranks.decide(_PHASE, report, lambda reports: _by_pair(reports, _differing_blocks))
    closer = worst({pair: [own[i] for i in differing[pair]] for pair, own in blocks.items() if differing[pair]})
    return max([*closer, *sampled], key=lambda difference: difference.size)


def _box_of(flat: FlatState, pair: Pair) -> torch.Tensor:
    tensor = next(data for box, data in flat.pieces(pair.key) if box.offset == pair.offset)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _by_pair(reports: Sequence[dict[Pair, T]], judge: Callable[[Pair, T, T], R]) -> dict[Pair, R]:
    pairs = dict.fromkeys(pair for report in reports for pair in report)
    return {pair: judge(pair, reports[pair.ranks[0]][pair], reports[pair.ranks[1]][pair]) for pair in pairs}


def _worst(differences: dict[Pair, Difference]) -> list[Difference]:
    """The pairs that deserve a closer look: the worst, then those whose sample shows nothing, then the others."""
    ranked = sorted(differences.values(), key=lambda difference: -difference.size)
    unseen = [difference for difference in ranked[1:] if not difference.size]
    return list(dict.fromkeys([*ranked[:1], *unseen, *ranked]))[:_CLOSER_LOOKS]


def _differing_blocks(pair: Pair, ours: list[bytes], theirs: list[bytes]) -> list[int]:
    found = [number for number, (one, other) in enumerate(zip(ours, theirs, strict=True)) if one != other]
    return found[:: len(found) // (_BLOCKS + 1) + 1][:_BLOCKS]


def _difference(pair: Pair, ours: tuple[str, bytes], theirs: tuple[str, bytes]) -> Difference:
    one, other = (_numbers(*side) for side in (ours, theirs))
    gaps = (one - other)[as_integers(one) != as_integers(other)].abs().nan_to_num(math.inf, math.inf)
    return Difference(float(gaps.max()) if len(gaps) else 0.0, float(one.abs().nan_to_num(0, 0).max()), pair)


def _numbers(dtype: str, data: bytes) -> torch.Tensor:
    elements = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(TORCH_DTYPE[dtype])
    try:
        return elements.double()
    except RuntimeError:  # Torch cannot convert its packed and sub-byte dtypes.
        return as_integers(elements).double()
