"""Writes a checkpoint that `torch.distributed.checkpoint.load` reads as one of its own."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from ckpt.core.box import Box, Shape
from ckpt.core.compat.dcp import empty_metadata, storage_info
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path, StoredFile, TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import Encoded, decode_value
from ckpt.strategies.base import Destination
from ckpt.strategies.commit import CommittingSaveStrategy
from ckpt.strategies.torch_dist.file import FOLDER, METADATA, VALUES, Chunk, data_name, write_data, write_whole
from ckpt.strategies.torch_dist.metadata import DcpPath

_Listing = tuple[list[Chunk], dict[str, Encoded]]


class TorchDistSaveStrategy(CommittingSaveStrategy):
    """Writes a `.distcp` file for each rank, a copy of the plain values for torch to read, and then `.metadata`."""

    def __init__(self) -> None:
        super().__init__("torch_dist", 1)

    def folders(self, tensors: Mapping[str, TensorEntry]) -> Sequence[str]:
        return [METADATA, FOLDER]

    def write_shards(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        storage, ranks = destination.storage, destination.ranks
        chunks: list[Chunk] = []
        files = []
        if shards:
            chunks, index = write_data(storage, destination.attempt, ranks.rank, shards)
            files.append(index)

        def first_holders(held: list[list[str]]) -> tuple[None, list[list[str]]]:
            first = {key: rank for rank, keys in reversed(list(enumerate(held))) for key in keys}
            return None, [[key for key in keys if first[key] == rank] for rank, keys in enumerate(held)]

        def to_rank_0(reports: list[_Listing]) -> tuple[None, list[list[_Listing]]]:
            return None, [reports, *[[]] * (ranks.size - 1)]

        # DCP has room for one value under a key, however many ranks had their own.
        _, mine = ranks.scatter("choosing values", list(destination.values), first_holders)
        _, reports = ranks.scatter("listing chunks", (chunks, {k: destination.values[k] for k in mine}), to_rank_0)
        if ranks.rank == 0:
            contents = _MetadataBuilder()
            contents.add_tensors(destination.tensors, [chunks for chunks, _ in reports])
            for _, values in reports:
                for key, encoded in values.items():
                    contents.add_value(key, destination.paths[key], decode_value(encoded, key))
            if contents.values.tell():
                files.append(write_whole(storage, VALUES, contents.values.getvalue(), 0))
            files.append(write_whole(storage, METADATA, pickle.dumps(contents.metadata), 0))
        return files


class _MetadataBuilder:
    """DCP's metadata, and the file of plain values that it refers to."""

    def __init__(self) -> None:
        self.metadata = empty_metadata()
        self.values = io.BytesIO()

    def add_tensors(self, tensors: Mapping[str, TensorEntry], chunks_by_rank: Sequence[Sequence[Chunk]]) -> None:
        stored: dict[str, list[tuple[Box, object]]] = {}
        for rank, chunks in enumerate(chunks_by_rank):
            name = data_name(rank)
            for key, box, offset, length in chunks:
                stored.setdefault(key, []).append((box, storage_info(name, offset, length)))
        for key, entry in tensors.items():
            self.metadata.planner_data[key] = _dcp_path(entry.path, key)
            self._add_tensor(key, TORCH_DTYPE[entry.dtype], entry.shape, stored.get(entry.tied_to or key, []))

    def add_value(self, key: str, path: Path, value: Any) -> None:
        for steps, leaf in _leaves(value, ()):
            name = ".".join(map(str, (key, *steps)))
            while name in self.metadata.state_dict_metadata:  # As with {"a.b": x, "a": {"b": y}}.
                name += ".#2"
            start = self.values.tell()
            try:
                torch.save(leaf, archive := io.BytesIO())
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise CheckpointError(
                    f"Cannot save {name!r} for DCP, which pickles values: {error}. Use another backend."
                ) from error
            place = storage_info(VALUES, start, self.values.write(archive.getbuffer()))
            self.metadata.planner_data[name] = (*_dcp_path(path, key), *steps)
            if isinstance(leaf, torch.Tensor):
                self._add_tensor(name, leaf.dtype, tuple(leaf.shape), [(Box.whole(leaf.shape), place)])
            else:
                self.metadata.state_dict_metadata[name] = dcp.BytesStorageMetadata()
                self.metadata.storage_data[dcp.MetadataIndex(name)] = place

    def _add_tensor(self, key: str, dtype: torch.dtype, shape: Shape, stored: Sequence[tuple[Box, object]]) -> None:
        chunks = [dcp.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)) for box, _ in stored]
        properties = dcp.TensorProperties(dtype)
        self.metadata.state_dict_metadata[key] = dcp.TensorStorageMetadata(properties, torch.Size(shape), chunks)
        for number, (box, place) in enumerate(stored):
            self.metadata.storage_data[dcp.MetadataIndex(key, box.offset, number)] = place


def _dcp_path(path: Path, key: str) -> DcpPath:
    """DCP has only strings for dict keys, so any other is taken as it is spelled in `key`."""
    steps: list[str | int] = []
    for name in path:
        steps.append(key.partition(".")[0] if isinstance(name, tuple) else name if steps else str(name))
        key = key[len(str(steps[-1])) + 1 :]
    return tuple(steps)


def _leaves(value: Any, steps: DcpPath) -> Iterator[tuple[DcpPath, Any]]:
    """The items that DCP's loader asks for when its target holds a value like this one."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, (*steps, str(name)))
    elif isinstance(value, list) and _is_itemized(value):
        for position, item in enumerate(value):
            yield from _leaves(item, (*steps, position))
    else:
        yield steps, value


def _is_itemized(value: object) -> bool:
    return isinstance(value, Mapping | torch.Tensor) or (isinstance(value, list) and any(map(_is_itemized, value)))
