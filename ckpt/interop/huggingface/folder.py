"""Writes a Hugging Face folder, one slab at a time."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ckpt.core.buffers import in_batches
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE, bytes_of
from ckpt.interop.huggingface.files import FLOATS
from ckpt.pipeline.slabs import slabs, unread
from ckpt.storage import Storage
from ckpt.storage.output import new_folder
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.data_file import encode_header
from ckpt.strategies.huggingface.load import DTYPE_OF_CODE, INDEX, SINGLE

_CODE_OF_DTYPE = {name: code for code, name in DTYPE_OF_CODE.items()}


class Weight(NamedTuple):
    """A tensor to write. `source` has it under the same name."""

    source: Checkpoint
    name: str
    dtype: torch.dtype
    """As it is written."""

    @staticmethod
    def of(source: Checkpoint, name: str, cast: torch.dtype | None) -> Weight:
        dtype = TORCH_DTYPE[source.manifest.tensors[name].dtype]
        if DTYPE_NAME[dtype] not in _CODE_OF_DTYPE:
            raise CheckpointError(f"{name!r} has the dtype {DTYPE_NAME[dtype]}, which safetensors cannot hold.")
        return Weight(source, name, cast if cast and dtype in FLOATS else dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.source.manifest.tensors[self.name].shape)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Folder:
    """What an export is to hold."""

    weights: Mapping[str, Sequence[Weight]]
    """By the name of their file."""
    files: Mapping[str, bytes]
    """The other files, in the order of writing. The config comes last, since without it nothing loads."""
    notes: Sequence[str] = field(default_factory=list)

    def write(self, output: Storage) -> None:
        with new_folder(output) as storage:
            try:
                for name, weights in self.weights.items():
                    write_weights(weights, storage, name)
                for name, content in self.files.items():
                    storage.put(name, content)
            except BaseException:
                storage.delete([*self.weights, *self.files])
                raise


def in_shards(weights: Sequence[Weight], max_bytes: int) -> tuple[dict[str, Sequence[Weight]], dict[str, bytes]]:
    """A model's weights by file, and the index if there are several."""
    groups = list(in_batches(weights, lambda weight: weight.nbytes, max_bytes))
    if len(groups) == 1:
        return {SINGLE: groups[0]}, {}
    shards = {f"model-{number:05d}-of-{len(groups):05d}.safetensors": group for number, group in enumerate(groups, 1)}
    weight_map = {weight.name: name for name, group in shards.items() for weight in group}
    index = {"metadata": {"total_size": sum(weight.nbytes for weight in weights)}, "weight_map": weight_map}
    return dict(shards), {INDEX: as_json(index)}


def as_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def write_weights(weights: Sequence[Weight], storage: Storage, name: str) -> None:
    """Stream weights into one safetensors file. The library's own writer wants them all in memory at once."""
    weights = sorted(weights, key=lambda weight: -weight.dtype.itemsize)
    header: dict[str, Mapping[str, object]] = {"__metadata__": {"format": "pt"}}
    size = 0
    for weight in weights:
        start, size = size, size + weight.nbytes
        code = _CODE_OF_DTYPE[DTYPE_NAME[weight.dtype]]
        header[weight.name] = {"dtype": code, "shape": tuple(weight.shape), "data_offsets": (start, size)}
    head = encode_header(header)
    with storage.create(name, len(head) + size) as file:
        file.write(memoryview(head))
        for weight in weights:
            for slab in slabs(weight.source, [unread(weight.source, weight.name)]):
                cast = (part := slab.view()).to(weight.dtype)
                if cast is not part and (cast.isinf() & part.isfinite()).any():
                    raise CheckpointError(
                        f"{weight.name!r} overflows {DTYPE_NAME[weight.dtype]}. Choose another --dtype."
                    )
                file.write(bytes_of(cast))
