"""What a checkpoint holds, from its manifest alone."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

from rich.filesize import decimal

from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.manifest import Manifest, TensorEntry
from ckpt.core.placement import expand
from ckpt.tools.runs import timestamp
from ckpt.tools.terminal import Report, line, table

_BAR, _MOST_BARS = 40, 64


def matches(key: str, pattern: str | None) -> bool:
    return pattern is None or fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")


def describe_contents(manifest: Manifest, url: str, pattern: str | None) -> Report:
    chosen = {key: entry for key, entry in manifest.tensors.items() if matches(key, pattern)}
    grids = {number: _grid(manifest, number) for number in {entry.placement for entry in chosen.values()}}
    tensors = {
        key: {
            "dtype": e.dtype,
            "shape": e.shape,
            "bytes": e.nbytes,
            "sharding": grids[e.placement],
            "tied_to": e.tied_to,
        }
        for key, e in chosen.items()
    }
    values = {key: {"per_rank": entry.per_rank} for key, entry in manifest.values.items() if matches(key, pattern)}
    per_rank = _bytes_per_rank(manifest)
    data = {
        "path": url,
        "backend": manifest.backend,
        "step": manifest.step,
        "time": timestamp(manifest.created),
        "ranks": manifest.world_size,
        "bytes": manifest.nbytes,
        "metrics": manifest.metrics,
        "metadata": manifest.metadata,
        "lineage": manifest.lineage and asdict(manifest.lineage),
        "tensors": tensors,
        "values": values,
        "attachments": manifest.attachments,
        "bytes_per_rank": per_rank,
    }
    facts = [
        manifest.backend,
        decimal(manifest.nbytes),
        f"{len(manifest.tensors)} tensors",
        f"{manifest.world_size} ranks",
    ]
    facts += [f"{name} {data[name]}" for name in ("step", "time") if data[name] is not None]
    facts += [f"{name}={value:.6g}" for name, value in manifest.metrics.items()]
    leaves = {
        key: (e.dtype, str(list(e.shape)), _sharding(e, grids), 0 if e.tied_to else e.nbytes)
        for key, e in chosen.items()
    }
    leaves |= {key: ("value", "", "per rank" if value["per_rank"] else "", 0) for key, value in values.items()}
    view: list[Any] = [line(url, "bold"), line(", ".join(facts)), line("")]
    view.append(
        table(("key", "dtype", "shape", "sharding", "size"), _rows(_folded(leaves)))
        if leaves
        else line("No key matches.")
    )
    if manifest.metadata is not None:
        text = json.dumps(manifest.metadata, indent=2, ensure_ascii=False)
        view += [line(""), *map(line, f"Metadata: {text}".split("\n"))]
    if manifest.attachments:
        view += [line(""), line(f"Files: {', '.join(manifest.attachments)}")]
    if any(per_rank):
        view += [line(""), table(("rank", "bytes", ""), _bars(per_rank))]
    return Report(data, view)


def _grid(manifest: Manifest, number: int) -> str:
    """How a placement cuts its tensor, such as "4 x 1"."""
    if number >= len(manifest.placements):
        return "irregular" if manifest.placements else ""
    offsets = [box.offset for box, _ in expand(manifest.placements[number])]
    cuts = [len(set(starts)) for starts in zip(*offsets, strict=False)]
    if len(offsets) <= 1:
        return "whole"
    return " x ".join(map(str, cuts)) if math.prod(cuts) == len(offsets) else f"{len(offsets)} pieces"


def _sharding(entry: TensorEntry, grids: dict[int, str]) -> str:
    return "tied" if entry.tied_to else grids[entry.placement]


def _bytes_per_rank(manifest: Manifest) -> list[int]:
    sizes: Counter[int] = Counter()
    for file in manifest.files:
        sizes[file.rank] += file.size
    if manifest.folders:  # The backend's own files are not listed, but the placements say who wrote what.
        stored = Counter((e.placement, ITEMSIZE[e.dtype]) for e in manifest.tensors.values() if not e.tied_to)
        for (number, itemsize), count in stored.items():
            for box, rank in expand(manifest.placements[number] if number < len(manifest.placements) else ()):
                sizes[rank] += count * box.numel * itemsize
    return [sizes[rank] for rank in range(manifest.world_size)]


def _bars(sizes: Sequence[int]) -> Iterator[tuple[str, str, str]]:
    """With many ranks, a bar stands for the busiest of several."""
    width = -(-len(sizes) // _MOST_BARS)
    for first in range(0, len(sizes), width):
        size, last = max(sizes[first : first + width]), min(first + width, len(sizes)) - 1
        yield f"{first}-{last}" if last > first else str(first), decimal(size), "█" * round(_BAR * size / max(sizes))


def _folded(leaves: dict[str, tuple[str, str, str, int]]) -> dict[Any, Any]:
    """The keys as a tree, in which numbered siblings with equal contents are one branch."""
    root: dict[Any, Any] = {}
    for key, leaf in leaves.items():
        node = root
        for part in key.split(".", 100):
            node = node.setdefault(part, {})
        node[None] = leaf

    def fold(node: dict[Any, Any]) -> dict[Any, Any]:
        groups: dict[object, tuple[list[Any], Any]] = {}
        for name, child in node.items():
            child = child if name is None else fold(child)
            numbered = name is not None and name.isascii() and name.isdigit() and len(name) < 10
            groups.setdefault((repr(child),) if numbered else name, ([], child))[0].append(name)
        return {
            None if names == [None] else (_spans(names) if len(names) > 1 else names[0], len(names)): child
            for names, child in groups.values()
        }

    return fold(root)


def _spans(names: Sequence[str]) -> str:
    spans: list[list[int]] = []
    for number in sorted(map(int, names)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return "{" + ",".join(f"{a}..{b}" if b > a else str(a) for a, b in spans) + "}"


def _size(node: dict[Any, Any]) -> int:
    return sum(child[3] if name is None else name[1] * _size(child) for name, child in node.items())


def _rows(node: dict[Any, Any], depth: int = 0, copies: int = 1) -> Iterator[tuple[str, ...]]:
    for (label, count), child in ((name, child) for name, child in node.items() if name is not None):
        count *= copies
        while len(child) == 1 and None not in child:  # A chain without branches is one name.
            (((inner, more), child),) = child.items()
            label, count = f"{label}.{inner}", count * more
        size = count * _size(child)
        yield "  " * depth + label, *child.get(None, ("", "", ""))[:3], decimal(size) if size else ""
        yield from _rows(child, depth + 1, count)
