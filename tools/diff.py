"""`diff`: how two checkpoints differ, whatever their layouts and formats."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import xxhash
from rich.filesize import decimal

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Manifest
from ckpt.core.memory import as_integers
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import Encoded, encode_value
from ckpt.pipeline.progress import progress_bar
from ckpt.pipeline.slabs import batches, read_box, unread
from ckpt.state.tree import items_of
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.tools.keys import is_number, matches, optimizer_fields, spans
from ckpt.tools.numbers import widened
from ckpt.tools.previews import brief, outline
from ckpt.tools.show import value_at
from ckpt.tools.terminal import Report, counted, line, table

_MOST_ROWS, _VALUE_WIDTH = 40, 40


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
    same = not any(data.values())
    if same:
        return Report({"same": same, **data}, [line(f"The same: {counted(len(common), 'key')}.")])
    forms = {key: f"shape {list(x)} against {list(y)}" for key, (x, y) in shapes.items()}
    for key, (x, y) in data["dtypes"].items():
        forms[key] = ", ".join(filter(None, (forms.get(key), f"dtype {x} against {y}")))
    values = [(key, _two_values(a, b, key) if i < _MOST_ROWS else "") for i, key in enumerate(data["values"])]
    gaps: dict[str, float] = {}
    fields = optimizer_fields(a.manifest) if pattern is None else {}
    for key, gap in data["tensors"].items():  # They come with the largest first.
        gaps.setdefault(fields.get(key, key), gap)
    sections = {
        ("only in A", ""): _branches(data["only_in_a"], a.manifest, in_b),
        ("only in B", ""): _branches(data["only_in_b"], b.manifest, in_a),
        ("another shape or dtype", ""): [(name, forms[keys[0]]) for name, keys in _by_number(forms).items()],
        ("another value", ""): values,
        ("other elements", "largest difference"): [(name, f"{gap:.6g}") for name, gap in gaps.items()],
    }
    view: list[Any] = [line(f"A: {a.storage.url}"), line(f"B: {b.storage.url}"), line("")]
    for headings, rows in ((headings, rows) for headings, rows in sections.items() if rows):
        more = [line(f"and {len(rows) - _MOST_ROWS} more; --json lists all")] if len(rows) > _MOST_ROWS else []
        view += [table(headings, rows[:_MOST_ROWS]), *more, line("")]
    differing = len({*forms, *data["tensors"], *data["values"]})
    both = f"They have {counted(len(common), 'key')} in common, and differ in {differing or 'none'} of them."
    return Report({"same": same, **data}, [*view, line(both if common else "They have no key in common.")], same)


def _branches(keys: Sequence[str], manifest: Manifest, others: Sequence[str]) -> list[tuple[str, str]]:
    """A row for each largest branch that the other side has nothing of, with what is in that branch."""
    theirs = {start for key in others for start in _starts(key)} if keys else set()
    fields = optimizer_fields(manifest)
    members: dict[str, list[str]] = {}
    for key in keys:
        branch = next((start for start in _starts(key) if start not in theirs), key)
        members.setdefault(fields.get(key, key) if branch == key else branch, []).append(key)
    rows = []
    for label, names in _by_number(dict.fromkeys(members, "")).items():
        inside = [key for name in names for key in members[name]]
        tensors = [manifest.tensors[key] for key in inside if key in manifest.tensors]
        counts = {"tensor": len(tensors), "value": len(inside) - len(tensors)}
        contents = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
        size = sum(entry.nbytes for entry in tensors if not entry.tied_to)
        rows.append((label if inside[1:] else inside[0], f"{contents}, {decimal(size)}" if size else contents))
    return rows


def _starts(key: str) -> Iterator[str]:
    """The branches that a key is in, from the top down, and then the key."""
    yield from (key[: dot.start()] for dot in itertools.islice(re.finditer(r"\.", key), 100))
    yield key


def _by_number(remarks: dict[str, str]) -> dict[str, list[str]]:
    """Groups the names that have one remark and differ only in their first number, as `layers.{0..11}.bias`."""
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    for name, remark in remarks.items():
        parts = name.split(".")
        if (at := next((index for index, part in enumerate(parts) if is_number(part)), None)) is None:
            groups[name,] = {"": name}
        else:
            around = "".join(f"{part}." for part in parts[:at]), "".join(f".{part}" for part in parts[at + 1 :])
            groups.setdefault((*around, remark), {})[parts[at]] = name
    labelled = ((group, numbers, list(numbers.values())) for group, numbers in groups.items())
    return {f"{g[0]}{spans(numbers)}{g[1]}" if names[1:] else names[0]: names for g, numbers, names in labelled}


def _two_values(a: Checkpoint, b: Checkpoint, key: str) -> str:
    """Both sides' values in short, if that shows how they differ."""
    with contextlib.suppress(CheckpointError):
        encoded = (encode_value(value_at(side, key, 0), key) for side in (a, b))
        ours, theirs = (brief(outline(one.tree, one.raw), _VALUE_WIDTH) for one in encoded)
        if ours != theirs:
            return f"{ours} against {theirs}"
    return "differs"


def _is_implied(checkpoint: Checkpoint, other: Checkpoint, key: str, keys: set[str]) -> bool:
    """Whether the key is the second name of a tied tensor, which the other side's Hugging Face files leave out."""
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
    """A key's digests as a value. What one format stores as a tensor, another may have inside a value."""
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
    """The items at the ends of a value's dicts, since one format stores a dict whole and another item by item."""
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
    """The largest difference between two blocks, or None if they are equal. A NaN against a number is infinite."""
    if x.dtype == y.dtype and torch.equal(as_integers(x.view()), as_integers(y.view())):
        return None
    largest = 0.0 if x.dtype != y.dtype or x.dtype.is_floating_point or x.dtype.is_complex else 1.0  # Beyond 2**53.
    for p, q in zip(widened(x.view()), widened(y.view()), strict=True):
        gaps = (p - q).abs().nan_to_num(math.inf, math.inf).masked_fill((p == q) | (p.isnan() & q.isnan()), 0)
        largest = max(largest, float(gaps.max()))
    return largest if largest or x.dtype == y.dtype else None
