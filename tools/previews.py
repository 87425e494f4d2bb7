"""Plain values as short text, read without torch.

`decode_value` rebuilds the real objects, which takes torch and the user's codecs. A listing only has to show them.
"""

from __future__ import annotations

import contextlib
import json
import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from rich.filesize import decimal

from ckpt.core.errors import CheckpointError, CorruptCheckpointError
from ckpt.core.manifest import Manifest, StoredFile
from ckpt.storage import Storage
from ckpt.strategies.data_file import DataFile

_MOST_BYTES, _MOST_READS, _MOST_DEPTH = 4 << 20, 100, 24
_MOST_LOCAL_READS = 2000
_STRUCT_CODES = {
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "int32": "i",
    "int64": "q",
    "bool": "?",
    "<f2": "e",
    "<f4": "f",
    "<f8": "d",
    "<i4": "i",
    "<i8": "q",
    "|b1": "?",
}

Fetch = Callable[[str], tuple[object, bytes]]
"""Gives the typed JSON and the raw bytes of the value with this key, as the first rank saved it."""


class Form(NamedTuple):
    """The form of a tensor that is stored as a value."""

    dtype: str
    shape: list[int]
    nbytes: int


class Remark(str):
    """Words that stand in the place of a value, such as "float32 [3]". They are printed without quotes."""


_NOT_READ = Remark("(not read; try the command show)")


class Previews:
    """The outlines of one checkpoint's values. Failing to read one does not fail the listing."""

    def __init__(self, manifest: Manifest, fetch: Fetch | None, storage: Storage) -> None:
        """`fetch` is for another tool's format. Without it, the values come from ckpt's own manifest and files."""
        self._manifest, self._storage, self._fetch = manifest, storage, fetch
        self._known: dict[str, object] = {}
        self._forms: dict[str, Form] = {}
        self._reads = 0
        self._open: Callable[[StoredFile], DataFile] = cache(lambda file: DataFile(storage, file, manifest.block_bytes))

    def __getitem__(self, key: str) -> object:
        if key not in self._known:
            self._known[key] = self._read(key)
        return self._known[key]

    def per_rank_tensors(self) -> tuple[dict[str, Form], int]:
        """The first rank's tensors among the values that are stored per rank, and how many of those were too many."""
        keys = [key for key, entry in self._manifest.values.items() if entry.per_rank and entry.ranks and key != "rng"]
        most = _MOST_LOCAL_READS if self._storage.is_local and self._fetch is None else _MOST_READS
        self._known |= {key: self._stored(key) for key in keys[:most] if key not in self._known}
        return {key: self._forms[key] for key in keys[:most] if key in self._forms}, len(keys[most:])

    def _read(self, key: str) -> object:
        if self._fetch is None and not self._manifest.values[key].ranks:
            return outline(self._manifest.values[key].tree)
        self._reads += 1
        return self._stored(key) if self._reads <= _MOST_READS else _NOT_READ

    def _stored(self, key: str) -> object:
        try:
            return self._outline(key, *self._fetch(key)) if self._fetch else self._from_file(key)
        except CorruptCheckpointError:
            return Remark("(damaged; run verify)")
        except (CheckpointError, OSError):
            return _NOT_READ

    def _outline(self, key: str, tree: Any, raw: bytes) -> object:
        match tree:
            case {"tensor": ["dense", str(dtype), list(shape), {"raw": [_, int(size)]}]} if 0 <= size <= len(raw):
                self._forms[key] = Form(dtype, shape, size)
        return outline(tree, raw)

    def _from_file(self, key: str) -> object:
        rank = self._manifest.values[key].holder_for(0)
        for file in (self._open(file) for file in self._manifest.files if file.rank == rank and file.has_values):
            if (size := file.extent(f"value:{key}").nbytes) > _MOST_BYTES:
                return Remark(f"a value of {decimal(size)}")
            text, _, raw = file.read_whole(f"value:{key}").partition(b"\n")
            with contextlib.suppress(ValueError, RecursionError):
                return self._outline(key, json.loads(text), raw)
        raise CorruptCheckpointError(f"{self._storage.url} does not hold the value {key!r}.")


def outline(tree: Any, raw: bytes = b"") -> object:
    """Typed JSON as plain JSON. Containers become lists and dicts, and what has no such form a `Remark`."""

    def visit(node: Any, depth: int) -> object:
        if not isinstance(node, list | dict):
            return node
        if depth > _MOST_DEPTH:
            return Remark("...")
        if isinstance(node, list):
            return [visit(item, depth + 1) for item in node]
        ((tag, payload),) = node.items()
        match tag, payload:
            case "int", str():
                return int(payload, 16) if len(payload) < 100 else Remark("a very large int")
            case "float", str():
                return float(payload)
            case "dict", dict():
                return {name: visit(item, depth + 1) for name, item in payload.items()}
            case "pairs" | "OrderedDict", list():
                return {_name(visit(name, depth + 1)): visit(item, depth + 1) for name, item in payload}
            case ("defaultdict", [_, items]) | ("deque", [items, _]):
                return visit(items, depth + 1)
            case "instance", [_, _, value, attributes]:
                return visit(attributes if value is None else value, depth + 1)
            case "raw", [_, int(size)]:
                return Remark(f"({decimal(size)})")
            case ("tensor", ["dense", dtype, list(shape), {"raw": [start, size]}]) | (
                "ndarray" | "numpy_scalar",
                [dtype, list(shape), {"raw": [start, size]}],
            ):
                code = _STRUCT_CODES.get(str(dtype))
                if code and not shape:
                    return struct.unpack(f"<{code}", raw[start : start + size])[0]
                return Remark(f"{dtype} {shape}" if tag == "tensor" else f"array {shape}")
            case "tensor", _:
                return Remark("a sparse or quantized tensor")
            case "range" | "slice" | "complex" | "timedelta" | "date" | "time" | "datetime", _:
                return Remark(f"{tag} {brief(visit(payload, depth + 1), 120)}")
        return visit(payload, depth + 1)

    try:
        return visit(tree, 0)
    except (ValueError, TypeError, OverflowError, RecursionError, struct.error):
        return Remark("(malformed)")


def _name(key: object) -> str:
    """A dict's key as text. A container is cut short, since each level of nesting would double the escapes in it."""
    return brief(key, 120) if isinstance(key, list | dict) else str(key)


def brief(value: object, width: int) -> str:
    """An outline on one line of at most `width` characters."""
    text = ""
    for piece in _pieces(value):
        text += piece
        if len(text) > width:
            return f"{text[: width - 3]}..."
    return text


def _pieces(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for index, (name, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(name, ensure_ascii=False)}: "
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _pieces(item)
        yield "]"
    elif type(value) is str:
        yield json.dumps(value, ensure_ascii=False)
    else:
        yield f"{value:.6g}" if isinstance(value, float) and not value.is_integer() else str(value)
