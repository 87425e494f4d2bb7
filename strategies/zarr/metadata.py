"""The `zarr.json` documents. The group's repeats all the arrays', so its one checksum covers them too."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt.core import limits
from ckpt.core.box import Box
from ckpt.core.dtypes import ITEMSIZE
from ckpt.strategies.zarr.compression import LEVELS
from ckpt.strategies.zarr.grid import Grid

METADATA = "zarr.json"

# Zarr's core data types, which torch names alike. Any other is stored as the unsigned integer with the same bits.
_FILL_VALUE: dict[str, object] = {
    "bool": False,
    **{f"{kind}{bits}": 0 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 0.0 for bits in (16, 32, 64)},
    **{f"complex{bits}": [0.0, 0.0] for bits in (64, 128)},
}


@dataclass(frozen=True, slots=True)
class Array:
    """How one tensor is stored."""

    key: str
    name: str
    dtype: str
    grid: Grid
    zstd_level: int | None

    @property
    def metadata_file(self) -> str:
        return f"{self.name}/{METADATA}"

    def chunk_file(self, chunk: Box) -> str:
        index = (f".{start // step}" for start, step in zip(chunk.offset, self.grid.chunk, strict=True))
        return f"{self.name}/c{''.join(index)}"

    def document(self) -> dict[str, Any]:
        data_type = self.dtype if self.dtype in _FILL_VALUE else f"uint{8 * ITEMSIZE[self.dtype]}"
        codecs: list[object] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        if self.zstd_level is not None:
            codecs.append({"name": "zstd", "configuration": {"level": self.zstd_level, "checksum": False}})
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.grid.shape,
            "data_type": data_type,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.grid.chunk}},
            # With dots an array is one folder, rather than a tree of them that must each be made and synced.
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": _FILL_VALUE[data_type],
            "codecs": codecs,
            "attributes": {"key": self.key, "dtype": self.dtype},
        }

    @classmethod
    def from_document(cls, name: str, document: Any) -> Array:
        chunk, dtype = document["chunk_grid"]["configuration"]["chunk_shape"], document["attributes"]["dtype"]
        grid = Grid(limits.checked_shape(document["shape"]), limits.checked_shape(chunk))
        if len(grid.chunk) != len(grid.shape) or 0 in grid.chunk:
            raise ValueError(f"{name} has the chunk shape {grid.chunk}")
        if grid.count:
            limits.check(grid.count, limits.BOXES, f"The array {name}", "chunks")
            limits.check(
                math.prod(chunk) * ITEMSIZE[dtype], limits.BLOCK_BYTES, f"The array {name}", "bytes in a chunk"
            )
        level = next((codec["configuration"]["level"] for codec in document["codecs"] if codec["name"] == "zstd"), None)
        if level is not None and (type(level) is not int or level not in LEVELS):
            raise ValueError(f"{name} has the zstd level {level!r}")
        return cls(document["attributes"]["key"], name, dtype, grid, level)


def group_document(arrays: Iterable[Array], ties: Mapping[str, str]) -> dict[str, Any]:
    # With consolidated metadata, zarr neither lists the folder nor warns of the files in it that are no nodes.
    members = {array.name: array.document() for array in arrays}
    return {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {"tied": ties},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": members},
    }


def serialize(document: Mapping[str, Any]) -> bytes:
    """A document's bytes. They must never change, since an array's file is checked against its copy in the group's."""
    return json.dumps(document, separators=(",", ":")).encode()
