"""Writes and commits a checkpoint, whatever the backend. Nothing here uses a process group, so it can run in the
background."""

from __future__ import annotations

import json
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from ckpt.core.context import DEFAULT_TIMEOUT, Call, Timeout, context_for
from ckpt.core.errors import CheckpointError, MissingRankError, StorageError
from ckpt.core.manifest import Manifest, Path, StoredFile, TensorEntry, ValueEntry, checksum, rank_ranges
from ckpt.core.shard import ShardedTensor, is_main_replica
from ckpt.core.values import Encoded
from ckpt.storage import Storage, open_storage
from ckpt.storage.attempt import Attempt, new_attempt_id
from ckpt.storage.folder import marker_name
from ckpt.strategies.base import SAVE_IN_PROGRESS, Destination, SaveShardedStrategy, ShardedStateDict, shards_in
from ckpt.strategies.inventory import Inventory, Report
from ckpt.strategies.layout import Layout, plan_layout
from ckpt.strategies.safetensors.file import write_blobs

_INLINE_BYTES = 16 << 10

Write = Callable[[Sequence[ShardedTensor], Destination], list[StoredFile]]


@dataclass(frozen=True, slots=True)
class Outline:
    """The state tree of all ranks together."""

    paths: Mapping[str, Path] = field(default_factory=dict)
    tuples: tuple[Path, ...] = ()
    ties: Mapping[str, str] = field(default_factory=dict)
    sharded: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Contents:
    """What one rank brings to a save. The outline, the attachments, the step and the metrics are rank 0's."""

    shards: Sequence[ShardedTensor]
    values: Mapping[str, Encoded] = field(default_factory=dict)
    """Values that all their holders agree on, and that this rank writes for them."""
    own_values: Mapping[str, Encoded] = field(default_factory=dict)
    outline: Outline = Outline()
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    values_of_absent_ranks: Iterable[Mapping[str, Encoded]] = ()
    """When one process rewrites the checkpoint of several ranks: the own values of rank 1, rank 2, and so on."""
    inventory: Inventory | None = None
    """That of the shards, if it is at hand."""


class Receipt(NamedTuple):
    """What one rank has made durable."""

    files: list[StoredFile]
    workload: tuple[int, int]
    inline: dict[str, Any]
    stored: list[str]
    own: list[str]


class _Seal(NamedTuple):
    """What a keeper needs to commit."""

    manifest: Manifest
    placements: Mapping[StoredFile, bytes]
    attachments: Mapping[str, bytes]


class CommittingSaveStrategy(SaveShardedStrategy):
    """A backend: it implements `write_shards`, and its `save` is that inside a commit."""

    timeout: Timeout = DEFAULT_TIMEOUT

    @abstractmethod
    def write_shards(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        """Durably write these shards, none of them empty, and return the files to list in the manifest."""

    def write(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        if type(self).save is not CommittingSaveStrategy.save:  # A subclass that overrides it expects it to be called.
            return super().write(shards, destination)
        return self._write_main_replicas(shards, destination)

    def _write_main_replicas(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        return self.write_shards(_to_write(shards), destination)

    def save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Any) -> None:
        if in_progress := SAVE_IN_PROGRESS.get():
            destination, files = in_progress
            if files or str(checkpoint_dir) != destination.storage.url:
                raise CheckpointError(
                    "A strategy may delegate to a backend only once, and with its own checkpoint_dir."
                )
            files += self._write_main_replicas(shards_in(sharded_state_dict), destination)
            return
        with context_for().ranks("save", self.timeout) as ranks:
            ranks.context.wait()
            storage = open_storage(checkpoint_dir)
            ranks.call = f"save to {storage.url}"
            shards = [
                s.with_data(s.data if s.data is None else s.data.detach(), s.replica_id)
                for s in shards_in(sharded_state_dict)
            ]
            commit(self, Contents(self.elect(shards, ranks)), storage, ranks, self._write_main_replicas)


def commit(
    strategy: SaveShardedStrategy,
    contents: Contents,
    storage: Storage,
    ranks: Call,
    write: Write | None = None,
    keepers: Sequence[int] = (0,),
) -> int:
    """Write and commit, and return the checkpoint's size. Call it inside `with ranks:`.

    A keeper writes the marker and the manifest. Where each node has its own `storage`, each has its own keeper.
    """
    inventory = contents.inventory or Inventory.of_shards(contents.shards)

    def plan(reports: list[Report]) -> tuple[None, list[Layout | None]]:
        return None, [plan_layout(reports), *[None] * (ranks.size - 1)]

    cache = ranks.context.plans["layout"]
    _, layout = cache.get(ranks, "checking the shards", inventory, inventory.report_of_mains, plan)
    if layout and cache.derived.get("outline") is not contents.outline:
        cache.derived.update(outline=contents.outline, tensors=_tensor_entries(layout, contents.outline))
    tensors: dict[str, TensorEntry] = cache.derived["tensors"] if layout else {}
    folders = tuple(strategy.folders(tensors))

    def seal(receipts: list[Receipt]) -> tuple[int, list[_Seal | None]]:
        assert layout is not None
        for rank, values in enumerate(contents.values_of_absent_ranks, len(receipts)):
            named = {f"value:{key}": value.to_bytes() for key, value in values.items()}
            files = [write_blobs(storage, attempt.id, rank, named)] if named else []
            receipts.append(Receipt(files, (0, 0), {}, [], list(values)))
        manifest = build_manifest(strategy, contents, layout, tensors, receipts, attempt.id)
        index = _placements_file(layout, attempt.id)
        listed = {file.name for file in manifest.files}
        unlisted = tuple(name for name in folders if name not in listed)
        manifest = manifest.model_copy(update={"folders": unlisted, "files": (*manifest.files, *index)})
        sealed = _Seal(manifest, index, contents.attachments)
        return manifest.nbytes, [sealed if rank in keepers else None for rank in range(ranks.size)]

    attempt = Attempt(storage, ranks.broadcast("starting", new_attempt_id), claim=strategy.fixed_names)
    sealed = None
    try:
        with ranks.guard():
            if ranks.rank in keepers:
                _begin(attempt, folders)
            ranks.barrier("marking the folder")
            if ranks.rank not in keepers:
                _check_shared(storage, marker_name(attempt.id, strategy.fixed_names))
            ranks.barrier("checking the storage")
            values = {**contents.values, **contents.own_values}
            destination = Destination(storage, attempt.id, ranks, tensors, values, contents.outline.paths)
            receipt = _write(write or strategy.write, contents, destination)
            nbytes, sealed = ranks.scatter("writing", receipt, seal)
            if sealed is not None:
                for file, data in sealed.placements.items():
                    storage.put(file.name, data)
                attempt.commit(sealed.manifest, sealed.attachments)
            ranks.barrier("committing")
    except BaseException as error:
        if ranks.rank in keepers:
            stopped = isinstance(error, Exception) and not isinstance(error, MissingRankError)
            needed_elsewhere = sealed is not None and len(keepers) > 1  # Another keeper may have committed.
            attempt.abandon(writers_stopped=stopped and not needed_elsewhere)
        raise
    return nbytes


def _begin(attempt: Attempt, folders: Sequence[str]) -> None:
    attempt.begin()
    if folders:
        storage = attempt.storage
        # A kill can leave a folder that was made but never filled.
        filled = {name for name in set(folders) & set(storage.folders()) if storage.child(name).walk()}
        if taken := filled | (set(folders) & storage.files().keys()):
            raise CheckpointError(
                f"{storage.describe(min(taken))} is in the way of this save. Delete it, or save elsewhere."
            )
        attempt.own(folders)


def build_manifest(
    strategy: SaveShardedStrategy,
    contents: Contents,
    layout: Layout,
    tensors: dict[str, TensorEntry],
    receipts: Sequence[Receipt],
    attempt: str,
) -> Manifest:
    """Raises unless every rank's receipt matches the plan."""
    paths = contents.outline.paths
    values: dict[str, ValueEntry] = {}
    owners: dict[str, list[int]] = {}
    for rank, (receipt, planned) in enumerate(zip_longest(receipts, layout.workloads)):
        if receipt.workload != (planned or (0, 0)):
            raise CheckpointError(
                f"Rank {rank} wrote {receipt.workload} (shards, bytes) where the plan has {planned}, so nothing was "
                "committed. A strategy must not change the shards that it is given."
            )
        values |= {key: ValueEntry(paths[key], tree) for key, tree in receipt.inline.items()}
        values |= {key: ValueEntry(paths[key], ranks=((rank, rank + 1),)) for key in receipt.stored}
        for key in receipt.own:
            owners.setdefault(key, []).append(rank)
    values |= {key: ValueEntry(paths[key], ranks=rank_ranges(own), per_rank=True) for key, own in owners.items()}
    if unwritten := [key for key in paths if key not in tensors and key not in values]:
        raise CheckpointError(f"No rank wrote {unwritten[0]!r}, so nothing was committed. Check the strategy.")
    return Manifest(
        backend=strategy.backend,
        backend_version=strategy.version,
        attempt=attempt,
        created=time.time(),
        world_size=len(receipts),
        step=contents.step,
        metrics=dict(contents.metrics),
        tensors=tensors,
        values={key: values[key] for key in paths if key in values},
        tuples=contents.outline.tuples,
        placements=layout.regular,
        files=tuple(file for receipt in receipts for file in receipt.files),
        attachments=tuple(contents.attachments),
    )


def _tensor_entries(layout: Layout, outline: Outline) -> dict[str, TensorEntry]:
    if not outline.paths:
        return layout.tensors
    tensors = {}
    for key, path in outline.paths.items():
        if entry := layout.tensors.get(outline.ties.get(key, key)):
            tied_to, sharded = outline.ties.get(key), key in outline.sharded
            tensors[key] = TensorEntry(path, entry.dtype, entry.shape, entry.placement, tied_to, sharded)
    return tensors


def _check_shared(storage: Storage, marker: str) -> None:
    try:
        storage.get(marker)
    except FileNotFoundError:
        raise StorageError(
            f"{storage.url} is not the same storage on all nodes: a file that rank 0 has just written is not there. "
            "Save to a shared file system or to object storage, and give a manager this path as its local_dir."
        ) from None


def _to_write(shards: Sequence[ShardedTensor]) -> list[ShardedTensor]:
    return [shard for shard in shards if is_main_replica(shard.replica_id) and 0 not in shard.box.shape]


def _write(write: Write, contents: Contents, destination: Destination) -> Receipt:
    mine = _to_write(contents.shards)
    files = write(contents.shards, destination)
    inline, blobs = {}, {}
    for key, value in contents.values.items():
        if value.raw or len(value.to_bytes()) > _INLINE_BYTES:
            blobs[key] = value
        else:
            inline[key] = value.tree
    named = {f"value:{key}": value.to_bytes() for key, value in {**blobs, **contents.own_values}.items()}
    if destination.ranks.rank == 0:
        named |= {f"file:{name}": data for name, data in contents.attachments.items()}
    if named:
        files.append(write_blobs(destination.storage, destination.attempt, destination.ranks.rank, named))
    workload = len(mine), sum(shard.nbytes for shard in mine)
    return Receipt(files, workload, inline, list(blobs), list(contents.own_values))


def _placements_file(layout: Layout, attempt: str) -> dict[StoredFile, bytes]:
    """The placements that are too long for the manifest, if any."""
    if not layout.irregular:
        return {}
    data = json.dumps(layout.irregular, separators=(",", ":")).encode()
    return {StoredFile(f"placements-{attempt}.json", "placements", 0, len(data), len(data), 0, checksum(data)): data}
