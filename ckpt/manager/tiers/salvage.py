"""Makes one sound copy of each file from those that several nodes have, after a load has met damage."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpt.core.buffers import span_of
from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import Manifest, StoredFile
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.tiered_storage import TieredStorage
from ckpt.manager.tiers.base import name_on_nodes
from ckpt.manager.tiers.holders import Nodes
from ckpt.storage import FileInfo, Storage
from ckpt.storage.parallel import in_parallel
from ckpt.storage.whole_files import check_whole_file
from ckpt.strategies.data_file import DataFile

_MOST_PATCH_BYTES = 256 << 20  # They pass through the job's key-value store.

Flaws = list[tuple[int, int]] | None
"""The offset and the size of each damaged block of a copy, or None if its index is damaged."""


class _Patch(NamedTuple):
    name: str
    offset: int
    size: int

    @property
    def key(self) -> str:
        return f"{self.name}@{self.offset}"


class _Part(NamedTuple):
    """What one node does: the copies that it must not read, the blocks that it gives, and those that it takes."""

    distrusted: list[str]
    given: list[_Patch]
    taken: list[_Patch]


class SalvagedStorage(TieredStorage):
    """A node's folder without its distrusted files, and with other nodes' blocks in place of its damaged ones."""

    def __init__(self, local: Storage, distrusted: Collection[str], patches: Mapping[_Patch, bytes]) -> None:
        super().__init__(local.url, local, None, {}, {})
        self._distrusted, self._patches = distrusted, patches

    def get(self, name: str) -> bytes:
        return self._local.get(self._trusted(name))

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self._local.read_into(self._trusted(name), offset, buffers)
        for patch, data in self._patches.items():
            rest = memoryview(data if patch.name == name else b"")[max(offset - patch.offset, 0) :]
            for piece in span_of(buffers, max(patch.offset - offset, 0), len(rest)):
                piece[:], rest = rest[: len(piece)], rest[len(piece) :]

    def files(self) -> dict[str, FileInfo]:
        return {name: info for name, info in self._local.files().items() if name not in self._distrusted}

    def _trusted(self, name: str) -> str:
        if name in self._distrusted:
            raise FileNotFoundError(self.describe(name))
        return name


def salvage(
    local: Storage,
    manifest: Callable[[], Manifest],
    holders: Mapping[str, Sequence[int]],
    nodes: Nodes,
    ranks: Coordinator,
) -> Storage:
    """This node's folder of a step, as it is to be read. Only rank 0 uses the manifest, the holders and the nodes."""
    board = ranks.board()

    def assign(_: object) -> tuple[int, list[list[StoredFile]]]:
        stored, to_scan = manifest(), list[list[StoredFile]]([] for _ in range(ranks.size))
        for file in stored.files:
            leaders = [rank for rank in holders.get(file.name, ()) if rank in nodes]
            for leader in leaders if len(leaders) > 1 else ():
                to_scan[leader].append(replace(file, name=name_on_nodes(stored, file.name)))
        return stored.block_bytes, to_scan

    block_bytes, files = ranks.scatter("listing the copies", None, assign)
    found = in_parallel(lambda file: (file.name, _flaws_in(local, file, block_bytes)), files, local.read_threads)
    _, own = ranks.scatter("verifying the copies", dict(found), lambda flaws: (None, _plan(flaws, nodes)))
    for patch in own.given if ranks.rank in nodes else ():
        data = bytearray(patch.size)
        with contextlib.suppress(OSError, EOFError):  # Its reader verifies it.
            local.read_into(patch.name, patch.offset, [memoryview(data)])
        board.post({patch.key: bytes(data)})
    ranks.barrier("sharing blocks")
    patches = {patch: posted[0] for patch in own.taken if (posted := board.get([patch.key]))}
    return SalvagedStorage(local, set(own.distrusted), patches)


def _flaws_in(local: Storage, file: StoredFile, block_bytes: int) -> Flaws:
    try:
        if file.role in ("tensors", "values"):
            return DataFile(local, file, block_bytes).damaged_blocks()
        check_whole_file(local, file)
    except (CorruptCheckpointError, OSError):
        return None
    return []


def _plan(flaws: Sequence[Mapping[str, Flaws]], nodes: Nodes) -> list[_Part]:
    """A file is read from its sound copies. If it has none, the least damaged takes the others' blocks."""
    copies: dict[str, dict[int, Flaws]] = {}
    for leader in nodes:
        for name, own in flaws[leader].items():
            copies.setdefault(name, {})[leader] = own
    parts, room = {leader: _Part([], [], []) for leader in nodes}, _MOST_PATCH_BYTES
    for name, by_leader in copies.items():
        readable = {leader: own for leader, own in by_leader.items() if own is not None}
        best = min(readable, key=lambda leader: len(readable[leader]), default=None)
        for leader, own in by_leader.items():
            if best not in (None, leader) and own != []:
                parts[leader].distrusted.append(name)
        for block in () if best is None else readable[best]:
            donors = [leader for leader, own in by_leader.items() if block not in (own or ())]
            if donors and best is not None and (room := room - block[1]) >= 0:
                parts[max(donors, key=readable.__contains__)].given.append(patch := _Patch(name, *block))
                parts[best].taken.append(patch)
    by_rank = {rank: parts[leader] for leader, members in nodes.items() for rank in members}
    return [by_rank[rank] for rank in range(len(flaws))]
