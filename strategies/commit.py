"""The commit that every backend shares. Nothing here uses a process group, so it can run in the background."""

from __future__ import annotations

import json
import pickle
import time
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from ckpt.core.errors import CheckpointError, MissingRankError
from ckpt.core.hints import Hints, merged
from ckpt.core.manifest import Lineage, Manifest, StoredFile, ValueEntry, rank_ranges
from ckpt.core.shard import ShardedTensor, is_main_replica
from ckpt.core.values import Encoded
from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout, context_for
from ckpt.distributed.coordinator import Coordinator
from ckpt.planning.layout import Layout, Outline, plan_layout
from ckpt.storage import Storage, open_storage
from ckpt.strategies.attempt import Attempt
from ckpt.strategies.base import (
    SAVE_IN_PROGRESS,
    Destination,
    SaveShardedStrategy,
    ShardedStateDict,
    describe_shards,
    shards_in,
)
from ckpt.strategies.data_file import write_blobs
from ckpt.strategies.listed_files import listing_of

_INLINE_BYTES = 16 << 10

Write = Callable[[Sequence[ShardedTensor], Destination], list[StoredFile]]
NewAttempt = Callable[[Storage, str, bool], Attempt]


@dataclass(frozen=True, slots=True, kw_only=True)
class Annotations:
    """What a checkpoint holds beside the state. Rank 0's are stored."""

    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    lineage: Lineage | None = None
    metadata: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SaveContents:
    """What one rank brings to a save."""

    shards: Sequence[ShardedTensor]
    layout: Layout | None
    """Only rank 0 has it."""
    values: Mapping[str, Encoded] = field(default_factory=dict)
    """Values that all their holders agree on, and that this rank writes for them."""
    own_values: Mapping[str, Encoded] = field(default_factory=dict)
    annotations: Annotations = field(default_factory=Annotations)
    hints: Hints = field(default_factory=Hints)
    values_of_absent_ranks: Iterable[Mapping[str, Encoded]] = ()
    """When one process rewrites the checkpoint of several ranks: the own values of rank 1, rank 2, and so on."""
    is_snapshot: bool = False


class Receipt(NamedTuple):
    """What one rank reports to rank 0 once its files are durable.

    `workload` is the number of shards and of bytes. `inline` has the values that go into the manifest. `stored` and
    `own` are the keys of the values in the rank's file: those that it wrote for all holders, and its own.
    """

    files: list[StoredFile]
    workload: tuple[int, int]
    inline: dict[str, Any]
    stored: list[str]
    own: list[str]
    hints: Hints | None = None


class _Seal(NamedTuple):
    """What a node leader needs to commit."""

    manifest: Manifest
    placements: Mapping[StoredFile, bytes]
    attachments: Mapping[str, bytes]


class CommittingSaveStrategy(SaveShardedStrategy):
    """The base class of a backend's writer. Subclass it and implement `write_shards`.

    ckpt checks that the shards cover each tensor exactly once, stores the plain values, and commits the files. Pass
    the subclass to `register_backend` to give it a name for `backend=`.

    Args:
        backend: The name of the format. It is recorded in the manifest, and chooses the reader at a load.
        version: The version of that format, which is recorded too.

    Attributes:
        fixed_names: Set it to False if every file is named `rank{R}-{attempt}.{letters and dots}`. A save can then
            replace a checkpoint atomically. By default a save refuses a path that holds a checkpoint.
        timeout: How long a rank waits for the others in each phase of a direct call of `save`, in seconds or as a
            timedelta. `ckpt.save` has a timeout of its own.
    """

    timeout: Timeout = DEFAULT_TIMEOUT

    @abstractmethod
    def write_shards(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        """Write this rank's shards durably.

        Every rank calls it, even one without shards, and perhaps on another thread. It may agree with the other ranks
        through `destination.ranks`, but must not use the process group.

        Args:
            shards: The shards that this rank was chosen to write. None of them is empty.
            destination: Where to write.

        Returns:
            The files to list in the manifest.
        """

    def write(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        """Pass the main replicas to `write_shards`, and return its files. An override of `save` is called instead."""
        if type(self).save is not CommittingSaveStrategy.save:  # A subclass that overrides it expects it to be called.
            return super().write(shards, destination)
        return self._write_main_replicas(shards, destination)

    def _write_main_replicas(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        return self.write_shards(_to_write(shards), destination)

    def save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Any) -> None:
        """Write the shards that are main replicas, and commit them. Every rank calls it.

        A strategy of your own may call it once from its `save`, with the `checkpoint_dir` that it was given. The
        files then join the commit that is under way.

        Args:
            sharded_state_dict: `ShardedTensor`s in any nesting of dicts and lists. Each is stored under its own `key`.
            checkpoint_dir: A path or a URL.

        Raises:
            CheckpointError: On every rank, if any fails, or if the main replicas overlap or leave a gap.
        """
        if in_progress := SAVE_IN_PROGRESS.get():
            destination, files = in_progress
            if files or str(checkpoint_dir) != destination.storage.url:
                raise CheckpointError(
                    "A strategy may delegate to a backend only once, and with its own checkpoint_dir."
                )
            files += self._write_main_replicas(shards_in(sharded_state_dict), destination)
            return
        context = context_for()
        with context.preparing("save", self.timeout):
            context.wait()
            storage = open_storage(checkpoint_dir)
        with context.ranks(f"save to {storage.url}", self.timeout) as ranks:
            given = shards_in(sharded_state_dict)
            shards = self.elect(
                [s.with_data(s.data if s.data is None else s.data.detach(), s.replica_id) for s in given], ranks
            )
            contents = SaveContents(shards=shards, layout=agree_on_layout(shards, None, ranks))
            with Commit(self, contents, storage, ranks) as commit:
                commit.seal(commit.write(self._write_main_replicas))


def agree_on_layout(shards: Sequence[ShardedTensor], outline: Outline | None, ranks: Coordinator) -> Layout | None:
    """On rank 0, the layout of shards whose writers are already chosen. Raises on gaps and overlaps."""
    metadata = describe_shards(
        shard for shard in shards if is_main_replica(shard.replica_id) or 0 in shard.global_shape
    )
    return ranks.context.plans.get(
        ranks,
        "checking the shards",
        (metadata, outline),
        metadata.packed,
        lambda got: (None, [plan_layout(got, outline)]),
    )[1]


class Commit:
    """One attempt on all ranks: entering marks the folder, `write` fills it, and `seal` writes the manifest.

    Use it inside `with ranks:`, after at least one round. The next round tells whether it was committed everywhere.
    A node leader writes the marker and the manifest: rank 0, or where each node has its own `storage`, one of each.
    Rank 0 is given all `node_leaders`. Any other rank needs only rank 0 among them, and itself if it is one.
    """

    def __init__(
        self,
        strategy: SaveShardedStrategy,
        contents: SaveContents,
        storage: Storage,
        ranks: Coordinator,
        node_leaders: Sequence[int] = (0,),
        new_attempt: NewAttempt = Attempt,
    ) -> None:
        self._strategy, self._contents, self._ranks, self._leaders = strategy, contents, ranks, set(node_leaders)
        self._attempt = new_attempt(storage, ranks.unique_name(), strategy.fixed_names)
        self._folders = tuple(strategy.folders(contents.layout.tensors if contents.layout else {}))
        self._is_sealed = False

    def __enter__(self) -> Self:
        try:
            if self._ranks.rank in self._leaders:
                self._attempt.begin(self._folders)
            self._ranks.barrier("marking the folder")
            if self._ranks.rank not in self._leaders:
                self._attempt.check_shared(self._ranks.timeout)
        except BaseException as error:
            self._give_up(error)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._give_up(error)

    def write(self, write: Write | None = None) -> Receipt:
        """Make this rank's shards and values durable."""
        contents, storage, rank, layout = self._contents, self._attempt.storage, self._ranks.rank, self._contents.layout
        tensors, paths = (layout.tensors, layout.outline.paths) if layout else ({}, {})
        values, mine = {**contents.values, **contents.own_values}, _to_write(contents.shards)
        large = [key for key, value in contents.values.items() if value.raw or len(value.to_bytes()) > _INLINE_BYTES]
        blobs = {f"value:{key}": values[key].to_bytes() for key in (*large, *contents.own_values)}
        inline = {key: value.tree for key, value in contents.values.items() if f"value:{key}" not in blobs}
        if rank == 0:
            blobs |= {f"file:{name}": data for name, data in contents.annotations.attachments.items()}
        # Another backend may have ours write its tensors, and its own reader then expects nothing else among them.
        offered = blobs if self._strategy.backend == "safetensors" else {}
        destination = Destination(
            storage, self._attempt.id, self._ranks, tensors, values, paths, offered, contents.is_snapshot
        )
        files = (write or self._strategy.write)(contents.shards, destination)
        if blobs and not any(file.has_values for file in files):
            files += [write_blobs(storage, self._attempt.id, rank, blobs)]
        workload, hints = (len(mine), sum(shard.nbytes for shard in mine)), contents.hints
        return Receipt(files, workload, inline, large, list(contents.own_values), None if hints == Hints() else hints)

    def seal(self, receipt: Receipt) -> int:
        """Check all ranks' receipts against the layout, and commit. Returns the checkpoint's size."""
        board = self._ranks.board()

        def decide(receipts: list[Receipt]) -> tuple[int, list[_Seal | None]]:
            seal = self._seal_for(receipts)
            if len(self._leaders) > 1:  # One copy for all leaders, since each is as long as the list of files.
                board.post({"seal": zlib.compress(pickle.dumps(seal), 1)})
            return seal.manifest.nbytes, [seal]

        nbytes, seal = self._ranks.scatter("writing", receipt, decide)
        if self._ranks.rank in self._leaders:
            self._is_sealed = True
            if seal is None:
                posted = board.get(["seal"])
                assert posted is not None
                seal = pickle.loads(zlib.decompress(posted[0]))
            for file, data in seal.placements.items():
                self._attempt.storage.put(file.name, data)
            self._attempt.commit(seal.manifest, seal.attachments, self._ranks.timeout)
        return nbytes

    def _seal_for(self, receipts: list[Receipt]) -> _Seal:
        contents, attempt = self._contents, self._attempt
        assert contents.layout is not None
        for rank, values in enumerate(contents.values_of_absent_ranks, len(receipts)):
            named = {f"value:{key}": value.to_bytes() for key, value in values.items()}
            files = [write_blobs(attempt.storage, attempt.id, rank, named)] if named else []
            receipts.append(Receipt(files, (0, 0), {}, [], list(values)))
        manifest = build_manifest(self._strategy, contents.layout, contents.annotations, receipts, attempt.id)
        index = placements_file(contents.layout, attempt.id)
        listed = {file.name for file in manifest.files}
        unlisted = tuple(name for name in self._folders if name not in listed)
        manifest = manifest.model_copy(update={"folders": unlisted, "files": (*manifest.files, *index)})
        return _Seal(manifest, index, contents.annotations.attachments)

    def _give_up(self, error: BaseException) -> None:
        """Abandon the attempt and raise. The ranks agree on the failure first, which shows that all stopped writing."""
        try:
            with self._ranks.guard():
                raise self._attempt.explain(error) if self._ranks.rank in self._leaders else error
        except BaseException as agreed:
            if self._ranks.rank in self._leaders:
                stopped = isinstance(agreed, Exception) and not isinstance(agreed, MissingRankError)
                needed_elsewhere = self._is_sealed and len(self._leaders) > 1  # Another leader may have committed.
                self._attempt.abandon(writers_stopped=stopped and not needed_elsewhere)
            raise


def build_manifest(
    strategy: SaveShardedStrategy,
    layout: Layout,
    annotations: Annotations,
    receipts: Sequence[Receipt],
    attempt: str,
) -> Manifest:
    """The manifest of a save, from the plan and all ranks' receipts. Raises unless each receipt matches the plan."""
    paths, tensors = layout.outline.paths, layout.tensors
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
    files = tuple(file for receipt in receipts for file in receipt.files)
    return Manifest(
        version=2 if any(file.value_bytes for file in files) else 1,  # The oldest that can say it.
        backend=strategy.backend,
        backend_version=strategy.version,
        attempt=attempt,
        created=time.time(),
        world_size=len(receipts),
        step=annotations.step,
        metrics=dict(annotations.metrics),
        lineage=annotations.lineage,
        metadata=annotations.metadata,
        tensors=tensors,
        values={key: values[key] for key in paths if key in values},
        tuples=layout.outline.tuples,
        hints=merged([receipt.hints for receipt in receipts]),
        placements=layout.regular,
        files=files,
        attachments=tuple(annotations.attachments),
    )


def _to_write(shards: Sequence[ShardedTensor]) -> list[ShardedTensor]:
    return [shard for shard in shards if is_main_replica(shard.replica_id) and 0 not in shard.box.shape]


def placements_file(layout: Layout, attempt: str) -> dict[StoredFile, bytes]:
    """The entry and the content of the file for placements that are too long for the manifest, if there are any."""
    if not layout.irregular:
        return {}
    data = json.dumps(layout.irregular, separators=(",", ":")).encode()
    return {listing_of(f"placements-{attempt}.json", data, 0, "placements"): data}
