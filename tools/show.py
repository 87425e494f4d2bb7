"""`show`: one value, or a slice of one tensor with its statistics."""

from __future__ import annotations

import difflib
import json
import math
import pprint
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Manifest
from ckpt.core.memory import DTYPE_NAME
from ckpt.pipeline.progress import progress_bar
from ckpt.pipeline.slabs import read_box, slabs, unread
from ckpt.state.tree import is_container, items_of
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.tools.keys import keys_of
from ckpt.tools.numbers import widened
from ckpt.tools.terminal import Report, inert, line, table, terminal_width

_PREVIEW, _MOST_KEYS, _MOST_BYTES = 256, 100, 64


def show(checkpoint: Checkpoint, key: str, index: str | None, rank: int) -> Report:
    manifest = checkpoint.manifest
    if key not in manifest.tensors and key not in manifest.values and key.endswith("]") and index is None:
        key, _, index = key[:-1].rpartition("[")
    if not 0 <= rank < manifest.world_size:
        raise CheckpointError(f"--rank must be from 0 to {manifest.world_size - 1}.")
    if key in manifest.tensors:
        entry = manifest.tensors[key]
        box = _box(index, entry.shape)
        with progress_bar(checkpoint, inert(key), box.numel * unread(checkpoint, key).dtype.itemsize):
            statistics = _statistics(slab.view() for slab in slabs(checkpoint, [unread(checkpoint, key, box)]))
        start = read_box(checkpoint, key, _corner(box))
        report, notes = _tensor_report(key, entry.dtype, entry.shape, box, statistics, start), []
    else:
        report, notes = _value_report(key, value_at(checkpoint, key, rank), index), _whose(manifest, key, rank)
    return Report(report.data | {"notes": notes}, [*report.view, *(line(note, "yellow") for note in notes)])


def _whose(manifest: Manifest, key: str, rank: int) -> list[str]:
    """Notes on the per-rank values that the key names, lies in or has below it."""
    by_holder: dict[int, list[str]] = {}
    for stored, entry in manifest.values.items() if manifest.world_size > 1 else ():
        if entry.per_rank and entry.ranks and (f"{key}.".startswith(f"{stored}.") or stored.startswith(f"{key}.")):
            by_holder.setdefault(entry.holder_for(rank), []).append(stored)
    return [
        f"{enumerate_some(keys)} differed between ranks. This is rank {holder}'s, and --rank chooses another."
        for holder, keys in by_holder.items()
    ]


def _value_report(key: str, value: Any, index: str | None) -> Report:
    if isinstance(value, torch.Tensor) and value.dtype in DTYPE_NAME and not value.is_sparse:
        whole, box = Box.whole(value.shape), _box(index, tuple(value.shape))
        statistics = _statistics([value[box.slices(whole)]])
        return _tensor_report(
            key, DTYPE_NAME[value.dtype], whole.shape, box, statistics, value[_corner(box).slices(whole)]
        )
    if index is not None:
        raise CheckpointError(f"{key!r} is a plain value, and only a tensor can be sliced.")
    try:
        as_json = json.loads(json.dumps(value))
    except (TypeError, ValueError):
        as_json = repr(value)
    text = pprint.pformat(_abbreviated(value), width=min(terminal_width(), 100), sort_dicts=False)
    return Report({"key": key, "value": as_json}, [line(row) for row in text.split("\n")])


@dataclass(frozen=True)
class _LongBytes:
    size: int

    def __repr__(self) -> str:
        return f"<{self.size:,} bytes; --json prints them>"


def _abbreviated(value: Any) -> Any:
    """The value with long bytes, such as a generator's state, replaced by their size. It is changed in place."""
    if isinstance(value, bytes | bytearray) and len(value) > _MOST_BYTES:
        return _LongBytes(len(value))
    if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(map(_abbreviated, value))
    if isinstance(value, dict | list | deque):
        for index, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (short := _abbreviated(item)) is not item:
                value[index] = short
    elif is_dataclass(value):
        for name in (field.name for field in fields(value) if hasattr(value, field.name)):
            object.__setattr__(value, name, _abbreviated(getattr(value, name)))
    return value


def value_at(checkpoint: Checkpoint, key: str, rank: int) -> Any:
    """The value of that key. It may lie inside a stored dict or list, or be a small branch such as `extra`."""
    manifest = checkpoint.manifest

    def within(value: Any, at: str) -> list[Any]:
        if at == key or not (key.startswith(f"{at}.") and is_container(value)):
            return [value] if at == key else []
        return [found for index, item in items_of(value) for found in within(item, f"{at}.{index}")]

    for stored in manifest.values:
        if f"{key}.".startswith(f"{stored}.") and (found := within(checkpoint.value(stored, rank), stored)):
            return found[0]
    keys = keys_of(manifest)
    if len(below := [name for name in keys if name.startswith(f"{key}.")]) > _MOST_KEYS:
        raise CheckpointError(
            f"{key!r} is a branch of {len(below)} keys. Pass one of them, such as {below[0]!r}, or list them with "
            f"`ckpt-inspect CHECKPOINT --match {key}`."
        )
    if below:
        forms = {name: f"<{e.dtype} {list(e.shape)}>" for name in below if (e := manifest.tensors.get(name))}
        return {name[len(key) + 1 :]: forms.get(name) or checkpoint.value(name, rank) for name in below}
    if key.partition(".")[0] == "metadata" and manifest.metadata is not None:
        for value in within(manifest.metadata, "metadata"):
            return value
    near = difflib.get_close_matches(key, keys[:5000], 1)
    advice = f"Did you mean {near[0]!r}?" if near else "ckpt-inspect CHECKPOINT lists the keys."
    raise CheckpointError(f"{checkpoint.storage.url} has no key {key!r}. {advice}")


def _box(index: str | None, shape: Shape) -> Box:
    parts = index.strip("[]").split(",") if index else []
    spans = []
    try:
        if len(parts) > len(shape):
            raise ValueError
        for part, size in zip([*parts, *[":"] * len(shape)], shape, strict=False):
            if ":" in part:
                start, stop = (int(end) if end.strip() else None for end in part.split(":"))
                spans.append(range(size)[start:stop])
            else:
                spans.append(range(position := range(size)[int(part)], position + 1))
    except (ValueError, IndexError):
        raise CheckpointError(f"{index!r} is not a slice of a tensor of shape {shape}. Write it like 0:4,2.") from None
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _corner(box: Box) -> Box:
    """As much of the box's start as is worth printing."""
    if box.numel <= _PREVIEW:
        return box
    return Box(
        box.offset, tuple(min(size, 8 if dim >= len(box.shape) - 2 else 1) for dim, size in enumerate(box.shape))
    )


def _statistics(tensors: Iterable[torch.Tensor]) -> dict[str, float | None]:
    """The count of NaNs, and the min, max and mean of the other elements. Complex ones count by magnitude."""
    low, high, total, count, nans = math.inf, -math.inf, 0.0, 0, 0
    for part in (part for tensor in tensors for part in widened(tensor)):
        numbers = part.abs() if part.is_complex() else part
        numbers = numbers[~numbers.isnan()]
        nans += len(part) - len(numbers)
        if len(numbers):
            low, high = min(low, float(numbers.min())), max(high, float(numbers.max()))
            total, count = total + float(numbers.sum()), count + len(numbers)
    if not count:
        return {"min": None, "max": None, "mean": None, "nan": nans}
    return {"min": low, "max": high, "mean": total / count, "nan": nans}


def _tensor_report(
    key: str, dtype: str, shape: Shape, box: Box, statistics: dict[str, Any], start: torch.Tensor
) -> Report:
    if start.is_complex() or start.dtype not in (
        torch.bool,
        torch.int64,
        torch.int32,
        torch.int16,
        torch.int8,
        torch.uint8,
    ):
        start = torch.cat(list(widened(start))).view(start.shape)
    values = torch.view_as_real(start).tolist() if start.is_complex() else start.tolist()
    data = {"key": key, "dtype": dtype, "shape": shape, "slice": str(box), **statistics, "values": values}
    shown = Box(box.offset, tuple(start.shape))
    view: list[Any] = [
        line(f"{key}{box if shape else ''}: {dtype} {list(shape)}", "bold"),
        table(("min", "max", "mean", "NaN"), [["" if x is None else f"{x:.8g}" for x in statistics.values()]]),
        *([] if shown == box else [line(f"The start, {shown}:")]),
        *map(line, np.array2string(start.numpy(), min(terminal_width(), 120)).split("\n")),
    ]
    return Report(data, view)
