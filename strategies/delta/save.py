"""Finds what has changed in a rank's share since its last version, and writes that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, NoReturn

import torch

from ckpt.core.box import Box, ShardId
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import BLOCK_BYTES, StoredFile, checksum
from ckpt.core.memory import bytes_of, carve, copy
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.base import Destination, SaveShardedStrategy, ShardedStateDict
from ckpt.strategies.data_file import shard_name
from ckpt.strategies.delta.index import BACKEND, INDEX, PATCHES, Record, pack_index
from ckpt.strategies.delta.patch import make_patch
from ckpt.strategies.safetensors.save import write_tensors


class Changes(NamedTuple):
    """The changes from one version of a rank's share to the next. A patch's offset counts within `patches`."""

    shards: list[ShardedTensor]
    records: dict[str, Record]
    patches: bytearray
    has_base: bool
    """Whether the version before had the same shards."""


class Mirror:
    """A rank's share as it was last published, in host memory."""

    def __init__(self) -> None:
        self._shards: dict[tuple[ShardId, object], ShardedTensor] = {}
        self._checksums: dict[str, str] = {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def advance(self, share: Iterable[ShardedTensor], has_base: bool) -> Changes:
        """Take on the share's values, in each shard's `dtype`. Without `has_base`, the old ones count for nothing."""
        earlier, bases = self._shards, self._checksums if has_base else {}
        self._shards, self._checksums = {}, {}
        records, patches = dict[str, Record](), bytearray()
        buffer = torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        for shard in share:
            form = shard.id, (shard.dtype, shard.global_shape)
            is_known = form in earlier
            own = self._shards[form] = earlier.pop(form) if is_known else shard.with_data(None, 0)
            own.init_data()
            has_base &= is_known
            for box in _blocks(shard):
                name, old, patch = shard_name(shard.key, box), own.view(box), None
                if base := bases.get(name) if is_known else None:
                    new = copy(carve(buffer, 0, shard.dtype, box.shape), shard.view(box))
                    patch = make_patch(bytes_of(old), bytes_of(new), shard.dtype.itemsize)
                if patch != b"":
                    copy(old, new if base else shard.view(box))
                result = self._checksums[name] = base if base and patch == b"" else checksum(bytes_of(old))
                where = (len(patches), len(patch), checksum(patch)) if patch else None
                records[name] = Record(base, result, patch=where)
                patches += patch or b""
        return Changes(list(self._shards.values()), records, patches, has_base and not earlier)


def write_changes(changes: Changes, is_whole: bool, destination: Destination) -> list[StoredFile]:
    """Write a rank's file. A whole version holds the patches too, so that a follower in step needs only those."""
    if not changes.records:
        return []
    records, stored = dict(changes.records), list[ShardedTensor]()
    for shard in sorted(changes.shards, key=lambda shard: -shard.dtype.itemsize):  # The order of the file.
        dense = [box for box in _blocks(shard) if _is_dense(records[shard_name(shard.key, box)])]
        stored += [shard] if is_whole and shard.nbytes else map(shard.narrow, dense)
    offset = 0
    for shard in stored:
        for box in _blocks(shard):
            name = shard_name(shard.key, box)
            records[name] = records[name]._replace(whole=offset)
            offset += box.numel * shard.dtype.itemsize
    for name, record in records.items():
        if record.patch:
            records[name] = record._replace(patch=(offset + record.patch[0], *record.patch[1:]))
    stored += _as_shards({PATCHES: changes.patches, INDEX: bytearray(pack_index(records))})
    return [write_tensors(stored, destination, f"rank{destination.ranks.rank}-{destination.attempt}.safetensors", {})]


class DeltaSaveStrategy(SaveShardedStrategy):
    """The writer of one version, whose changes a publisher has found."""

    fixed_names = False

    def __init__(self, changes: Changes | None = None, is_whole: bool = True) -> None:
        super().__init__(BACKEND, 1)
        self._changes, self._is_whole = changes or _refuse(), is_whole

    def save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: object) -> None:
        _refuse()

    def write(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        return write_changes(self._changes, self._is_whole, destination)


def _refuse() -> NoReturn:
    raise CheckpointError(f"Only ckpt.WeightPublisher writes the backend {BACKEND!r}. Use that, or another backend.")


def _blocks(shard: ShardedTensor) -> list[Box]:
    return shard.box.blocks(BLOCK_BYTES // shard.dtype.itemsize)


def _is_dense(record: Record) -> bool:
    return record.patch is None and record.base != record.result


def _as_shards(blobs: dict[str, bytearray]) -> list[ShardedTensor]:
    tensors = {key: torch.frombuffer(data, dtype=torch.uint8) for key, data in blobs.items() if data}
    return [ShardedTensor.from_rank_offsets(key, tensor) for key, tensor in tensors.items()]
