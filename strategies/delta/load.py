"""Reads a version, by taking each block from what the target holds already, or else from the versions before."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
import xxhash

from ckpt.core.box import Box
from ckpt.core.buffers import in_batches, page_buffer
from ckpt.core.compat.threads import ThreadPool
from ckpt.core.errors import CorruptCheckpointError, NoCheckpointError
from ckpt.core.manifest import Manifest, checksum
from ckpt.core.memory import TORCH_DTYPE, as_integers, bytes_of, copy, is_dense
from ckpt.core.shard import ShardedTensor, deliver
from ckpt.storage import Storage
from ckpt.strategies.data_file import DataFile, shard_name
from ckpt.strategies.delta.index import BACKEND, Record, read_index
from ckpt.strategies.delta.patch import apply_patch
from ckpt.strategies.folder import read_manifest, step_name
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint

_BATCH_BYTES = 32 << 20

Ledger = dict[object, tuple[str, str]]
"""A target that holds only a part of a block, or holds it in another dtype, cannot compute the block's checksum. For
each such part, this has the digest of what was last put there, and the checksum of the block that it came from."""


class _Step(NamedTuple):
    """Bytes of a file that are a whole block, or a patch."""

    file: DataFile
    offset: int
    size: int
    checksum: str
    is_patch: bool


@dataclass(slots=True)
class _Block:
    """A stored block that is wanted, the parts of the target that it covers, and the steps that update them."""

    key: str
    box: Box
    dtype: torch.dtype
    rank: int
    parts: list[ShardedTensor] = field(default_factory=list)
    held: str | None = None
    """The checksum of the block whose values the parts have now, if that is known."""
    result: str = ""
    steps: list[_Step] = field(default_factory=list)
    """The latest first."""

    @property
    def is_exact(self) -> bool:
        """Whether the target's bytes are the block's."""
        return [(part.box, part.view().dtype) for part in self.parts] == [(self.box, self.dtype)]

    @property
    def label(self) -> object:
        return self.key, self.box, self.dtype, *[(part.box, part.view().dtype) for part in self.parts]

    def digest(self) -> str:
        digest = xxhash.xxh3_64()
        for part in self.parts:
            digest.update(bytes_of(part.view()))
        return digest.hexdigest()


class DeltaCheckpoint(SafetensorsCheckpoint):
    """The reader of one version of published weights."""

    reads_may_overlap = False

    def __init__(
        self,
        storage: Storage,
        manifest: Manifest,
        ledger: Ledger | None = None,
        folder_of: Callable[[int], Storage] | None = None,
    ) -> None:
        """Only with a `ledger` is a target's present content looked at. `folder_of` finds the other versions."""
        super().__init__(storage, manifest)
        self._ledger = ledger
        self._folder_of = folder_of or (lambda version: storage.sibling(step_name(version)))
        self._indexes: dict[int, tuple[DataFile, dict[str, Record]]] = {}

    def check_stored(self, nbytes: int, what: str) -> None:
        """Check nothing, since the size of a version's files says nothing about that of the weights."""

    @torch.no_grad()
    def read(self, shards: Sequence[ShardedTensor]) -> None:
        blocks = self._blocks_of(shards)
        self.on_progress(0, sum(part.nbytes for block in blocks for part in block.parts))
        self._plan(blocks)
        for batch, fetched in _prefetched(blocks, self.storage.read_threads):
            for block in batch:
                self._bring_up_to_date(block, fetched)
                self.on_progress(sum(part.nbytes for part in block.parts), 0)

    def _blocks_of(self, shards: Sequence[ShardedTensor]) -> list[_Block]:
        found: dict[tuple[str, Box], _Block] = {}
        for shard in shards:
            self.check_wanted(shard)
            shard.init_data()
            entry = self.manifest.tensors[shard.key]
            key = entry.tied_to or shard.key
            for stored in self._stored_in(self.manifest.tensors[key], shard) if shard.box.numel else ():
                for box, _ in stored.blocks:
                    if common := box.intersect(shard.box):
                        block = found.setdefault((key, box), _Block(key, box, TORCH_DTYPE[entry.dtype], stored.rank))
                        block.parts.append(shard.narrow(common))
        for block in found.values() if self._ledger is not None else ():
            block.held = self._held(block)
        return list(found.values())

    def _held(self, block: _Block) -> str | None:
        if block.is_exact:
            return block.digest()
        digest, origin = (self._ledger or {}).get(block.label, ("", ""))
        return origin if digest and digest == block.digest() else None

    def _plan(self, blocks: Sequence[_Block]) -> None:
        """Go back from version to version, until each block is one that the target holds, or is stored whole."""
        version, pending = self, [(block, "") for block in blocks]
        while True:
            version._open_indexes({block.rank for block, _ in pending})
            earlier = []
            for block, wanted in pending:
                file, index = version._indexes[block.rank]
                record = index.get(shard_name(block.key, block.box))
                if record is None or wanted not in ("", record.result):
                    raise CorruptCheckpointError(f"{file.url} lacks the {block.key!r} that {self.storage.url} needs.")
                block.result = block.result or record.result
                if record.result == block.held:
                    continue
                is_next = record.patch is not None and record.base == block.held
                if record.whole is not None and not is_next:
                    size = block.box.numel * block.dtype.itemsize
                    block.steps.append(_Step(file, len(file.head) + record.whole, size, record.result, False))
                    continue
                if record.patch is not None:
                    if record.patch[1] > block.box.numel * block.dtype.itemsize:
                        raise CorruptCheckpointError(f"{file.url} has a patch that is larger than {block.key!r}.")
                    block.steps.append(_Step(file, len(file.head) + record.patch[0], *record.patch[1:], True))
                if not is_next:
                    earlier.append((block, record.base or "none"))
            if not (pending := earlier):
                return
            version = version._previous

    @cached_property
    def _previous(self) -> DeltaCheckpoint:
        number = (self.manifest.step or 0) - 1
        try:
            manifest = read_manifest(folder := self._folder_of(number))
        except NoCheckpointError:
            manifest = None
        if manifest is None or (manifest.backend, manifest.step) != (BACKEND, number):
            raise CorruptCheckpointError(
                f"{self.storage.url} holds only the changes since version {number}, which is not beside it. To move a "
                "version, make a whole copy with `ckpt-inspect convert`."
            )
        return DeltaCheckpoint(folder, manifest, None, self._folder_of)

    def _open_indexes(self, ranks: Collection[int]) -> None:
        def open_one(rank: int) -> tuple[DataFile, dict[str, Record]]:
            return (file := self.data_file("tensors", rank)), read_index(file)

        if unopened := sorted(set(ranks) - self._indexes.keys()):
            self._files.look_up(unopened)
            with ThreadPool(self.storage.read_threads) as pool:
                self._indexes.update(zip(unopened, pool.map(open_one, unopened), strict=True))

    def _bring_up_to_date(self, block: _Block, fetched: dict[_Step, memoryview]) -> None:
        if not block.steps:
            return
        own = block.parts[0].view()
        is_in_place = block.is_exact and own.is_cpu and is_dense(own)
        data = own if is_in_place else torch.empty(block.box.shape, dtype=block.dtype, device="cpu")
        memory, from_target = bytes_of(data), block.steps[-1].is_patch
        for part in block.parts if from_target and not is_in_place else ():
            copy(data[part.box.slices(block.box)], part.view())
        for step in reversed(block.steps):
            try:
                if checksum(fetched[step]) != step.checksum:
                    raise ValueError("it fails its checksum")
                if step.is_patch:
                    apply_patch(fetched[step], memory, block.dtype.itemsize)
                else:
                    memory[:] = fetched[step]
            except ValueError as error:
                raise CorruptCheckpointError(f"{step.file.url} is damaged in {block.key!r}: {error}.") from None
        is_known_whole = block.is_exact or not from_target
        if is_known_whole and block.steps[0].is_patch and checksum(memory) != block.result:
            raise CorruptCheckpointError(f"The patches of {self.storage.url} do not give the right {block.key!r}.")
        if not is_in_place:
            deliver(block.box, data, block.parts)
        if self._ledger is not None and not block.is_exact and all(_is_kept(block, data, p) for p in block.parts):
            self._ledger[block.label] = block.digest(), block.result


def _is_kept(block: _Block, data: torch.Tensor, part: ShardedTensor) -> bool:
    """Whether the part has lost nothing of the block's values by its dtype, so that a patch can start from it."""
    if part.view().dtype == block.dtype:
        return True
    return torch.equal(as_integers(part.view().to("cpu", block.dtype)), as_integers(data[part.box.slices(block.box)]))


def _prefetched(blocks: Sequence[_Block], threads: int) -> Iterator[tuple[list[_Block], dict[_Step, memoryview]]]:
    """The blocks in batches, each with the bytes of its steps. The next batch is fetched while one is used."""
    in_order = sorted(blocks, key=lambda block: (block.rank, block.steps[-1].offset if block.steps else 0))
    batches = list(in_batches(in_order, lambda block: sum(step.size for step in block.steps), _BATCH_BYTES))
    with ThreadPool(1, thread_name_prefix="ckpt-read") as pool:
        coming = [pool.submit(_fetch, batch, threads) for batch in batches[:1]]
        for number, batch in enumerate(batches, 1):
            fetched = coming.pop().result()
            coming += [pool.submit(_fetch, following, threads) for following in batches[number : number + 1]]
            yield batch, fetched


def _fetch(blocks: Sequence[_Block], threads: int) -> dict[_Step, memoryview]:
    """Read the bytes of all the blocks' steps. Steps that follow each other in a file take one read."""
    steps = sorted((step for block in blocks for step in block.steps), key=lambda step: (step.file.url, step.offset))
    runs: list[list[_Step]] = []
    fetched: dict[_Step, memoryview] = {}
    rest = memoryview(page_buffer(sum(step.size for step in steps)))
    for step in steps:
        fetched[step], rest = rest[: step.size], rest[step.size :]
        last = runs[-1][-1] if runs else None
        if last is None or (last.file, last.offset + last.size) != (step.file, step.offset):
            runs.append([])
        runs[-1].append(step)
    with ThreadPool(threads, thread_name_prefix="ckpt-read") as pool:
        list(pool.map(lambda run: run[0].file.read_into(run[0].offset, [fetched[step] for step in run]), runs))
    return fetched
