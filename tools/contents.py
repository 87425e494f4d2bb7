"""What a checkpoint holds, from its manifest and its plain values. Of tensors, only the per-rank ones are read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from rich.console import RenderableType
from rich.filesize import decimal

from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import enumerate_some
from ckpt.core.manifest import Manifest
from ckpt.core.placement import expand
from ckpt.storage import Storage
from ckpt.tools.highlights import highlights_of, summary
from ckpt.tools.keys import is_number, keys_of, matches, optimizer_fields, spans
from ckpt.tools.previews import Fetch, Form, Previews
from ckpt.tools.runs import timestamp
from ckpt.tools.sizes import shared_bytes
from ckpt.tools.terminal import Report, counted, line, table

_BAR, _MOST_BARS, _PREVIEW_WIDTH = 30, 64, 44


class _Leaf(NamedTuple):
    """A key's row in the tree. Numbered branches whose leaves are equal fold into one."""

    contents: str | None
    """None for a plain value, which is read only if it gets a row of its own."""
    sharding: str
    nbytes: int


def describe_contents(
    manifest: Manifest, storage: Storage, pattern: str | None, fetch: Fetch | None = None, notes: Sequence[str] = ()
) -> Report:
    """The highlights, the tree of keys and the bytes of each rank. With a `pattern`, only the keys that match.

    Args:
        fetch: Reads a plain value of another tool's format.
        notes: Sentences to end with.
    """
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
    values: dict[str, dict[str, object]] = {
        key: {"per_rank": entry.per_rank} for key, entry in manifest.values.items() if matches(key, pattern)
    }
    previews = Previews(manifest, fetch, storage)
    highlights = highlights_of(manifest, previews)
    forms, unread = previews.per_rank_tensors()
    listed = {key: form for key, form in forms.items() if key in values}
    for key, form in listed.items():
        values[key] |= {"dtype": form.dtype, "shape": form.shape, "bytes": form.nbytes}
    if unread:
        notes = [*notes, f"The count and the sizes leave out any tensors among {counted(unread, 'more per-rank key')}."]
    if pattern is not None and not tensors and not values:
        top = enumerate_some(dict.fromkeys(key.partition(".")[0] for key in keys_of(manifest)))
        notes = [*notes, f"No key matches {pattern!r}. The checkpoint holds {top or 'no keys'}."]
    per_rank, shared = _bytes_per_rank(manifest), shared_bytes(storage, manifest)
    data = {
        "path": storage.url,
        "backend": manifest.backend,
        "step": manifest.step,
        "time": timestamp(manifest.created),
        "ranks": manifest.world_size,
        "bytes": manifest.nbytes,
        "shared_bytes": shared,
        "learning_rates": highlights.learning_rates,
        "data_position": highlights.data_position,
        "metrics": manifest.metrics,
        "metadata": manifest.metadata,
        "lineage": manifest.lineage and asdict(manifest.lineage),
        "tensors": tensors,
        "values": values,
        "attachments": manifest.attachments,
        "bytes_per_rank": per_rank,
        "notes": notes,
    }
    leaves = {
        key: _Leaf(f"{e.dtype} {list(e.shape)}", *(("tied", 0) if e.tied_to else (grids[e.placement], e.nbytes)))
        for key, e in chosen.items()
    }
    leaves |= {key: _Leaf(None, "per rank" if value["per_rank"] else "", 0) for key, value in values.items()}
    leaves |= {key: _Leaf(f"{form.dtype} {form.shape}", "per rank", form.nbytes) for key, form in listed.items()}
    parts: list[list[RenderableType]] = [[line(storage.url, "bold"), *map(line, _facts(manifest, shared, len(forms)))]]
    if pattern is None:
        if rows := list(highlights.rows(manifest)):
            parts.append([table(("", ""), rows)])
        leaves = _by_field({key: leaf for key, leaf in leaves.items() if key not in highlights.own}, manifest, forms)
    if leaves:
        tree = _rows(_folded(leaves), previews, highlights.labels)
        parts.append([table(("key", "contents", "sharding", "size"), tree, spare=["sharding"])])
    if manifest.attachments:
        parts.append([line(f"Files: {', '.join(manifest.attachments)}")])
    if len(per_rank) > 1 and any(per_rank):
        parts.append([table(("rank", "bytes", ""), _bars(per_rank))])
    parts += [[line(note, "yellow")] for note in notes]
    return Report(data, [shown for part in parts for shown in (line(""), *part)][1:])


def _facts(manifest: Manifest, shared: int, per_rank: int) -> Iterator[str]:
    time = timestamp(manifest.created)
    saved = f"aved {f'{time} ' if time else ''}by {counted(manifest.world_size, 'rank')}"
    yield f"S{saved}" if manifest.step is None else f"Step {manifest.step}, s{saved}"
    size = decimal(manifest.nbytes) + (f" ({decimal(shared)} shared with other steps)" if shared else "")
    differing = f" ({per_rank:,} differed between ranks)" if per_rank and manifest.world_size > 1 else ""
    yield f"{counted(len(manifest.tensors) + per_rank, 'tensor')}{differing}, {size}, {manifest.backend}"
    if manifest.backend == "delta" and not manifest.metrics.get("whole"):
        yield "It stores only what has changed, and needs the versions before it."


def _by_field(leaves: dict[str, _Leaf], manifest: Manifest, forms: Mapping[str, Form]) -> dict[str, _Leaf]:
    """The leaves with each field of an optimizer's state as one, over all parameters."""
    fields = optimizer_fields(manifest)
    members: dict[str, list[str]] = {}
    for key in leaves:
        members.setdefault(fields.get(key, key), []).append(key)

    def joined(keys: list[str]) -> _Leaf:
        kinds = Counter(
            found.dtype if (found := manifest.tensors.get(key) or forms.get(key)) else "plain" for key in keys
        )
        contents = ", ".join(
            counted(count, "value" if kind == "plain" else f"{kind} tensor") for kind, count in kinds.items()
        )
        shardings = Counter(leaves[key].sharding for key in keys)
        if len(shardings) > 1 and (tied := shardings.pop("tied", 0)):  # DeepSpeed has one `step` for a whole group.
            contents += f" ({tied:,} tied)"
        sharding, *others = shardings
        return _Leaf(contents, "mixed" if others else sharding, sum(leaves[key].nbytes for key in keys))

    return {name: joined(keys) if keys != [name] else leaves[name] for name, keys in members.items()}


def _grid(manifest: Manifest, number: int) -> str:
    """How a placement cuts its tensor, such as "4 x 1"."""
    if number >= len(manifest.placements):
        return "irregular" if manifest.placements else ""
    offsets = [box.offset for box, _ in expand(manifest.placements[number])]
    cuts = [len(set(starts)) for starts in zip(*offsets, strict=False)]
    if len(offsets) <= 1:
        return "whole"
    return " x ".join(map(str, cuts)) if math.prod(cuts) == len(offsets) else f"{len(offsets)} pieces"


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
    """A row with a bar for each rank. With many ranks, a row stands for the busiest of several."""
    width = -(-len(sizes) // _MOST_BARS)
    for first in range(0, len(sizes), width):
        size, last = max(sizes[first : first + width]), min(first + width, len(sizes)) - 1
        yield f"{first}-{last}" if last > first else str(first), decimal(size), "█" * round(_BAR * size / max(sizes))


def _folded(leaves: dict[str, _Leaf]) -> dict[Any, Any]:
    """The keys as a tree, in which numbered siblings with equal contents are one branch.

    A node maps (label, how many siblings it stands for) to a child, and None to its own leaf.
    """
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
            numbered = name is not None and is_number(name)
            groups.setdefault((repr(child),) if numbered else name, ([], child))[0].append(name)
        return {
            None if names == [None] else (spans(names) if len(names) > 1 else names[0], len(names)): child
            for names, child in groups.values()
        }

    return fold(root)


def _size(node: dict[Any, Any]) -> int:
    return sum(child.nbytes if name is None else name[1] * _size(child) for name, child in node.items())


def _rows(
    node: dict[Any, Any], previews: Previews, labels: Mapping[str, str], above: tuple[str, ...] = (), copies: int = 1
) -> Iterator[tuple[str, str, str, str]]:
    for (label, count), child in ((name, child) for name, child in node.items() if name is not None):
        count *= copies
        while len(child) == 1 and None not in child:  # A chain without branches is one name.
            (((inner, more), child),) = child.items()
            label, count = f"{label}.{inner}", count * more
        contents, sharding, _ = child.get(None, _Leaf("", "", 0))
        if contents is None and count > 1:
            contents = counted(count, "value")
        elif contents is None:
            key = ".".join((*above, label))
            contents = labels.get(key) or summary(previews[key], _PREVIEW_WIDTH)
        size = count * _size(child)
        yield "  " * len(above) + label, contents, sharding, decimal(size) if size else ""
        yield from _rows(child, previews, labels, (*above, label), count)
