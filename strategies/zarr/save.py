"""Writes a rank's shards as chunk files, and an index of their checksums."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ckpt.core.box import Box
from ckpt.core.compat.threads import ThreadPool
from ckpt.core.devices import Scratch, devices_of, on_device, synchronize
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import BLOCK_BYTES, StoredFile, TensorEntry
from ckpt.core.memory import bytes_of, carve, copy
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.coordinator import Coordinator
from ckpt.planning.metadata import PackedMetadata, group_tensors
from ckpt.strategies.base import Destination, describe_shards
from ckpt.strategies.commit import CommittingSaveStrategy
from ckpt.strategies.listed_files import write_listed
from ckpt.strategies.zarr.compression import LEVELS, zstd
from ckpt.strategies.zarr.grid import Grid
from ckpt.strategies.zarr.metadata import METADATA, Array, group_document, serialize
from ckpt.strategies.zarr.names import node_names
from ckpt.strategies.zarr.regroup import regroup


def index_name(rank: int, attempt: str) -> str:
    return f"rank{rank}-{attempt}.chunks.json"


class ZarrSaveStrategy(CommittingSaveStrategy):
    """The writer of the zarr backend: a Zarr v3 group with one array for each tensor.

    Its files have fixed names, so it refuses a path that holds a checkpoint.

    Args:
        zstd_level: The level at which Zstandard compresses each chunk, from -131072 to 22, or None for raw chunks.
            Compression needs the `zarr` extra, to save and to load.

    Raises:
        CheckpointError: If the level is out of range, or the extra is not installed.
    """

    def __init__(self, zstd_level: int | None = None) -> None:
        super().__init__("zarr", 1)
        if zstd_level is not None and (type(zstd_level) is not int or zstd_level not in LEVELS):
            raise CheckpointError(
                f"zstd_level must be None or an int from {LEVELS[0]} to {LEVELS[-1]}, not {zstd_level!r}."
            )
        self._zstd_level = zstd_level
        self._codec = None if zstd_level is None else zstd(zstd_level)

    def elect(self, shards: Sequence[ShardedTensor], ranks: Coordinator) -> Sequence[ShardedTensor]:
        """Cut the shards so that each chunk has one writer. Ragged edges may be sent to another rank for that."""
        return regroup(shards, ranks)

    def folders(self, tensors: Mapping[str, TensorEntry]) -> Sequence[str]:
        """Name the group's `zarr.json` and each array's folder."""
        return [METADATA, *_names(tensors).values()]

    def write_shards(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        """Write this rank's chunks and their index. Rank 0 writes the group's `zarr.json` once all chunks are there."""
        storage, ranks = destination.storage, destination.ranks
        report = describe_shards(shards).packed()
        arrays = ranks.decide("choosing chunks", report, lambda reports: self._arrays(reports, destination.tensors))

        def write_chunk(task: tuple[ShardedTensor, Box]) -> StoredFile:
            shard, chunk = task
            with on_device(device):
                data = _padded_bytes(shard, chunk, scratch)
            stored = data if self._codec is None else self._codec.encode(data)
            return write_listed(storage, arrays[shard.key].chunk_file(chunk), stored, ranks.rank)

        def write_metadata(array: Array) -> StoredFile:
            return write_listed(storage, array.metadata_file, serialize(array.document()), ranks.rank)

        # An array's metadata falls to the writer of its first chunk, or to rank 0 if it has none.
        described = [arrays[shard.key] for shard in shards if not any(shard.box.offset)]
        described += [array for array in arrays.values() if ranks.rank == 0 and not array.grid.count]
        tasks = [(shard, chunk) for shard in shards for chunk in arrays[shard.key].grid.chunks(shard.box)]
        # The threads copy on their own streams, which must not overtake work that the caller has queued.
        synchronize(devices := devices_of(shard.data for shard in shards if shard.data is not None))
        device = next(iter(devices), None)
        with (
            Scratch(BLOCK_BYTES, device) as scratch,
            ThreadPool(storage.small_writes, thread_name_prefix="ckpt-write") as pool,
        ):
            index = {file.name: (file.size, file.checksum) for file in pool.map(write_chunk, tasks)}
            list(pool.map(write_metadata, described))
        files = []
        if index:
            files.append(
                write_listed(storage, index_name(ranks.rank, destination.attempt), serialize(index), ranks.rank)
            )

        # Zarr reads a missing chunk as zeros, so the group must not open before all are there.
        ranks.barrier("writing chunks")
        if ranks.rank == 0:
            ties = {key: arrays[t.tied_to].name for key, t in destination.tensors.items() if t.tied_to is not None}
            files.append(write_listed(storage, METADATA, serialize(group_document(arrays.values(), ties)), 0))
        return files

    def _arrays(self, reports: Sequence[PackedMetadata], tensors: Mapping[str, TensorEntry]) -> dict[str, Array]:
        grids: dict[str, Grid] = {}
        for group in group_tensors(reports):
            dtype, shape = group.layout()
            grid = Grid.along(list(group.replicas()), shape, BLOCK_BYTES // ITEMSIZE[dtype])
            grids |= dict.fromkeys(group.keys, grid)
        arrays = {}
        for key, name in _names(tensors).items():
            grid = grids.get(key) or Grid.along([], tensors[key].shape, 1)  # Nobody reports an empty tensor.
            arrays[key] = Array(key, name, tensors[key].dtype, grid, self._zstd_level)
        return arrays


def _names(tensors: Mapping[str, TensorEntry]) -> dict[str, str]:
    return node_names(key for key, entry in tensors.items() if entry.tied_to is None)


def _padded_bytes(shard: ShardedTensor, chunk: Box, scratch: Scratch) -> memoryview:
    """A chunk's bytes. Zarr stores every chunk at its full shape, so one that overhangs the array gets zeros."""
    inside = chunk.intersect(shard.box)
    assert inside is not None
    data = shard.view(inside)
    if not data.is_cpu:
        data = copy(carve(scratch.take(data.nbytes), 0, shard.dtype, inside.shape), data.detach())
    if inside == chunk:
        return bytes_of(data)
    zeros = torch.zeros(chunk.numel * shard.dtype.itemsize, dtype=torch.uint8, device="cpu")
    padded = carve(zeros, 0, shard.dtype, chunk.shape)
    copy(padded[inside.slices(chunk)], data.detach())
    return bytes_of(padded)
