"""What a save notes about a state beside its data, so that a load can rebuild it as it was, or say how it differs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class Hints:
    """The notes of one rank, or in a manifest those of all ranks. A checkpoint of an earlier release has none."""

    orders: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each plain tensor that is not row-major, its dimensions from the outermost in memory to the innermost."""
    lengths: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For a list that holds tensors, its length on each rank. A manifest has only those on which ranks differ."""
    buffers: dict[str, str] = field(default_factory=dict)
    """For each buffer that its module does not save, its form and a digest of its values."""
    like: dict[str, str] = field(default_factory=dict)
    """For a sharded tensor in an optimizer's own layout, the name of a parameter that is sharded alike."""
    kinds: dict[str, Any] = field(default_factory=dict)
    """For a dict or tuple of a special type that holds tensors, the typed JSON of one like it that holds None."""
    frozen: dict[str, str] = field(default_factory=dict)
    """For each tensor that a `Trainable` left out, its fingerprint. Rank 0 has those of all ranks."""
    layouts: dict[str, str] = field(default_factory=dict)
    """For a model whose tensors are named and laid out as in another tool's files, that tool. A conversion keeps it."""


def merged(by_rank: Sequence[Hints | None]) -> Hints:
    """The hints for the manifest, from those of each rank. None stands for a rank that has no hints."""
    present = [hints for hints in by_rank if hints is not None]
    if len(present) == 1:  # It may be another checkpoint's, which this process rewrites.
        (only,) = present
        return replace(only, lengths={key: own for key, own in only.lengths.items() if own[1:]})
    seen = {(key, own) for hints in present for key, own in hints.lengths.items()}
    buffers = {item for hints in present for item in hints.buffers.items()}
    disputed = _repeated([key for key, _ in buffers])
    return Hints(
        orders={key: order for hints in reversed(present) for key, order in hints.orders.items()},
        lengths={
            key: tuple(hints.lengths.get(key, (0,))[0] if hints else 0 for hints in by_rank)
            for key in sorted(_repeated([key for key, _ in seen]))
        },
        buffers={key: digest for key, digest in sorted(buffers) if key not in disputed},
        like={key: name for hints in reversed(present) for key, name in hints.like.items()},
        kinds={key: kind for hints in reversed(present) for key, kind in hints.kinds.items()},
        frozen=present[0].frozen if present else {},
        layouts={key: tool for hints in reversed(present) for key, tool in hints.layouts.items()},
    )


def _repeated(keys: list[str]) -> set[str]:
    return {key for key, count in Counter(keys).items() if count > 1}
