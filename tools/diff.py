"""`diff`: how two checkpoints differ, whatever their layouts and formats."""

from __future__ import annotations

import json
import math
from typing import Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.memory import as_integers
from ckpt.core.shard import ShardedTensor
from ckpt.interop.slabs import batches, unread
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.tools.contents import matches
from ckpt.tools.numbers import widened
from ckpt.tools.terminal import Report, line, progress, table

_MOST_ROWS = 40


def diff(a: Checkpoint, b: Checkpoint, pattern: str | None) -> Report:
    in_a, in_b = ([k for k in (*c.manifest.tensors, *c.manifest.values) if matches(k, pattern)] for c in (a, b))
    ours, theirs = a.manifest.tensors, b.manifest.tensors
    common = set(in_a) & set(in_b)
    if pattern is not None and not in_a and not in_b:
        raise CheckpointError(f"--match {pattern!r} matches no key in either checkpoint.")
    tensors = [key for key in in_a if key in common and key in ours and key in theirs]
    shapes = {key: [ours[key].shape, theirs[key].shape] for key in tensors if ours[key].shape != theirs[key].shape}
    data: dict[str, Any] = {
        "only_in_a": [key for key in in_a if key not in common and not _is_tied_to(a, key, common)],
        "only_in_b": [key for key in in_b if key not in common and not _is_tied_to(b, key, common)],
        "shapes": shapes,
        "dtypes": {
            key: [ours[key].dtype, theirs[key].dtype] for key in tensors if ours[key].dtype != theirs[key].dtype
        },
        "tensors": _largest_differences(a, b, [key for key in tensors if key not in shapes]),
        "values": sorted(key for key in common.difference(tensors) if not _same_value(a, b, key)),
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


def _is_tied_to(checkpoint: Checkpoint, key: str, keys: set[str]) -> bool:
    """Hugging Face files leave out the second name of a tied tensor, which is no difference."""
    entry = checkpoint.manifest.tensors.get(key)
    return entry is not None and entry.tied_to in keys


def _same_value(a: Checkpoint, b: Checkpoint, key: str) -> bool:
    if key not in a.manifest.values or key not in b.manifest.values:
        return False
    ranks = max(c.manifest.world_size if c.manifest.values[key].per_rank else 1 for c in (a, b))
    for rank in range(ranks):
        x, y = a.encoded(key, rank), b.encoded(key, rank)
        if (json.dumps(x.tree, sort_keys=True), x.raw) != (json.dumps(y.tree, sort_keys=True), y.raw):
            return False
    return True


def _largest_differences(a: Checkpoint, b: Checkpoint, keys: list[str]) -> dict[str, float]:
    found: dict[str, float] = {}
    with progress("Comparing", sum(a.manifest.tensors[key].nbytes for key in keys)) as a.on_progress:
        for batch in batches(unread(a, key) for key in keys):
            others = [unread(b, shard.key, shard.box) for shard in batch]
            a.read(batch)
            b.read(others)
            for x, y in zip(batch, others, strict=True):
                if (difference := _difference(x, y)) is not None:
                    found[x.key] = max(found.get(x.key, 0.0), difference)
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _difference(x: ShardedTensor, y: ShardedTensor) -> float | None:
    """None if equal. A NaN against a number counts as infinite."""
    if x.dtype == y.dtype and torch.equal(as_integers(x.view()), as_integers(y.view())):
        return None
    largest = 0.0
    for p, q in zip(widened(x.view()), widened(y.view()), strict=True):
        gaps = (p - q).abs().nan_to_num(math.inf, math.inf).masked_fill((p == q) | (p.isnan() & q.isnan()), 0)
        largest = max(largest, float(gaps.max()))
    return largest if largest or x.dtype == y.dtype else None
