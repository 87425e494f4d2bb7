"""`diff`: how two checkpoints differ, whatever their layouts and formats."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import xxhash

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import as_integers
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import Encoded, encode_value
from ckpt.pipeline.progress import progress_bar
from ckpt.pipeline.slabs import batches, read_box, unread
from ckpt.state.tree import items_of
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.tools.contents import matches
from ckpt.tools.numbers import widened
from ckpt.tools.terminal import Report, line, table

_MOST_ROWS = 40


def diff(a: Checkpoint, b: Checkpoint, pattern: str | None) -> Report:
    values_a, values_b = _values(a, pattern), _values(b, pattern)
    in_a = [key for key in (*a.manifest.tensors, *values_a) if matches(key, pattern)]
    in_b = [key for key in (*b.manifest.tensors, *values_b) if matches(key, pattern)]
    ours, theirs = a.manifest.tensors, b.manifest.tensors
    common = set(in_a) & set(in_b)
    if pattern is not None and not in_a and not in_b:
        raise CheckpointError(f"--match {pattern!r} matches no key in either checkpoint.")
    tensors = [key for key in in_a if key in common and key in ours and key in theirs]
    shapes = {key: [ours[key].shape, theirs[key].shape] for key in tensors if ours[key].shape != theirs[key].shape}
    data: dict[str, Any] = {
        "only_in_a": [key for key in in_a if key not in common and not _is_implied(a, b, key, common)],
        "only_in_b": [key for key in in_b if key not in common and not _is_implied(b, a, key, common)],
        "shapes": shapes,
        "dtypes": {
            key: [ours[key].dtype, theirs[key].dtype] for key in tensors if ours[key].dtype != theirs[key].dtype
        },
        "tensors": _largest_differences(a, b, [key for key in tensors if key not in shapes]),
        "values": sorted(
            key for key in common.difference(tensors) if _digests(a, values_a, key) != _digests(b, values_b, key)
        ),
    }
    rows = [(key, "only in A") for key in data["only_in_a"]] + [(key, "only in B") for key in data["only_in_b"]]
    rows += [(key, f"shape {list(x)} against {list(y)}") for key, (x, y) in shapes.items()]
    rows += [(key, f"dtype {x} against {y}") for key, (x, y) in data["dtypes"].items()]
    rows += [(key, "another value") for key in data["values"]]
    largest = [(key, f"{difference:.6g}") for key, difference in data["tensors"].items()]
    view: list[Any] = []
    for heading, listed in (("difference", rows), ("largest difference", largest)):
        view += [table(("key", heading), listed[:_MOST_ROWS])] if listed else []
        view += [line(f"and {len(listed) - _MOST_ROWS} more; --json lists all")] if len(listed) > _MOST_ROWS else []
    same = not view
    return Report({"same": same, **data}, view or [line(f"The same: {len(common)} keys.")], same)


def _is_implied(checkpoint: Checkpoint, other: Checkpoint, key: str, keys: set[str]) -> bool:
    """Hugging Face files leave out the second name of a tied tensor, which is no difference."""
    entry = checkpoint.manifest.tensors.get(key)
    return entry is not None and entry.tied_to in keys and other.manifest.backend == "huggingface"


def _values(checkpoint: Checkpoint, pattern: str | None) -> dict[str, dict[int, bytes]]:
    """A digest of each plain value: rank 0's, and that of each rank which has another."""
    digests: dict[str, dict[int, bytes]] = {}
    literal = re.split(r"[*?[]", pattern or "")[0]
    for stored, entry in checkpoint.manifest.values.items():
        if not (stored.startswith(literal) or literal.startswith(f"{stored}.")):
            continue  # Nothing in it can match, and it may not be readable.
        for rank in range(checkpoint.manifest.world_size if entry.per_rank else 1):
            for key, encoded in _encoded_leaves(checkpoint, stored, rank):
                digest = xxhash.xxh3_128_digest(encoded.to_bytes())
                if digests.setdefault(key, {}).get(0) != digest:
                    digests[key][rank] = digest
    return digests


def _digests(checkpoint: Checkpoint, values: dict[str, dict[int, bytes]], key: str) -> dict[int, bytes]:
    """What one format stores as a tensor, another may have inside a value."""
    if key in values:
        return values[key]
    tensor = read_box(checkpoint, key, Box.whole(checkpoint.manifest.tensors[key].shape))
    return {0: xxhash.xxh3_128_digest(encode_value(tensor, key).to_bytes())}


def _encoded_leaves(checkpoint: Checkpoint, stored: str, rank: int) -> list[tuple[str, Encoded]]:
    try:
        return [(key, encode_value(value, key)) for key, value in _leaves(stored, checkpoint.value(stored, rank))]
    except CheckpointError:  # A codec of the user's is not registered here. Damage is raised again by this read.
        return [(stored, checkpoint.encoded(stored, rank))]


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """One format stores a dict whole and another item by item, so they are compared item by item."""
    holds_dicts = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if holds_dicts or (isinstance(value, dict) and value):
        for index, item in items_of(value):
            yield from _leaves(f"{key}.{index}", item)
    else:
        yield key, value


def _largest_differences(a: Checkpoint, b: Checkpoint, keys: list[str]) -> dict[str, float]:
    found: dict[str, float] = {}
    with progress_bar(a, "Comparing", sum(a.manifest.tensors[key].nbytes for key in keys)):
        for batch in batches(unread(a, key) for key in keys):
            others = [unread(b, shard.key, shard.box) for shard in batch]
            a.read(batch)
            b.read(others)
            for x, y in zip(batch, others, strict=True):
                if (difference := _difference(x, y)) is not None:
                    found[x.key] = max(found.get(x.key, 0.0), difference)
                x.data = y.data = None
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _difference(x: ShardedTensor, y: ShardedTensor) -> float | None:
    """None if equal. A NaN against a number counts as infinite."""
    if x.dtype == y.dtype and torch.equal(as_integers(x.view()), as_integers(y.view())):
        return None
    largest = 0.0 if x.dtype != y.dtype or x.dtype.is_floating_point or x.dtype.is_complex else 1.0  # Beyond 2**53.
    for p, q in zip(widened(x.view()), widened(y.view()), strict=True):
        gaps = (p - q).abs().nan_to_num(math.inf, math.inf).masked_fill((p == q) | (p.isnan() & q.isnan()), 0)
        largest = max(largest, float(gaps.max()))
    return largest if largest or x.dtype == y.dtype else None
