"""Copies each node's files of a step to other nodes, over a gloo group of its own, and verifies them as they arrive.

A copy lies in the step's folder under the file's own name, so a resume and retention treat it like any other file.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import secrets
import string
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ckpt.core.buffers import page_buffer
from ckpt.core.errors import name_ranks
from ckpt.core.manifest import StoredFile, group_by_rank
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.store_client import StoreClient
from ckpt.distributed.transport.group import Addressed, OwnGroup, patience
from ckpt.manager.steps import RunFolder
from ckpt.manager.tiers.queue import Offer
from ckpt.pipeline.event import Event
from ckpt.storage import Storage
from ckpt.storage.whole_files import missing_is_corrupt
from ckpt.strategies.data_file import DataFile
from ckpt.strategies.folder import read_manifest
from ckpt.strategies.safetensors.baseline import Baseline

_CHUNK_BYTES = 4 << 20
_CHECK_IN = 256  # All ranks meet every so many messages, so that the deadline of one that has few is never up.

FilesByRank = Mapping[int, Sequence[StoredFile]]


class _Message(NamedTuple):
    """A file goes as its index, with no offset, and then as its data in chunks."""

    file: StoredFile
    offset: int | None
    size: int


class PeerCopier:
    """Sends this rank's files of a step to its receivers, and stores the files that other ranks send it."""

    def __init__(
        self, local: RunFolder, receivers: Mapping[int, Sequence[int]], client: StoreClient, may_reuse: bool
    ) -> None:
        """Only rank 0 has the `receivers` of each rank's files. If it `may_reuse`, a copy it has is linked again."""
        self._local, self._receivers, self._client, self._may_reuse = local, receivers, client, may_reuse
        self._group: OwnGroup | None = None
        self._last: dict[int, Baseline] = {}

    def copy(self, offer: Offer, ranks: Coordinator, on_progress: Callable[[], object]) -> Event:
        started, folder = time.perf_counter(), self._local.folder(offer.step)

        def assign(_: object) -> tuple[tuple[int, int], list[FilesByRank]]:
            manifest = read_manifest(offer.source)
            incoming: list[dict[int, Sequence[StoredFile]]] = [{} for _ in range(ranks.size)]
            # Each node has written the placements for itself.
            for rank, files in group_by_rank(file for file in manifest.files if file.role != "placements").items():
                for receiver in self._receivers[rank]:
                    incoming[receiver][rank] = files
            return (manifest.nbytes, manifest.block_bytes), list(incoming)

        sizes, assigned = ranks.scatter("assigning", None, assign)
        lacking: FilesByRank = {
            rank: [file for file in files if not self._last.get(rank, Baseline()).provide(file, folder, on_progress)]
            for rank, files in assigned.items()
        }
        agreed, outgoing = ranks.scatter("asking", (lacking, self._group is not None), _invert)
        (nbytes, block_bytes), (count, is_connected) = sizes, agreed
        try:
            group = self._group if is_connected and self._group else self._connect(ranks)
            _exchange(group, folder, outgoing, lacking, block_bytes, _turns(count, ranks, on_progress))
            folder.settle_names()
            ranks.barrier("copying")
        except BaseException:
            if self._group is not None:
                self._group.abort()
                self._group = None
            raise
        for rank, files in assigned.items() if self._may_reuse else ():
            self._last.setdefault(rank, Baseline()).advance(folder, files, rank)
        return Event("protected", offer.step, folder.url, nbytes, 0.0, time.perf_counter() - started)

    def close(self) -> None:
        if self._group is not None:
            self._group.close()
            self._group = None

    def _connect(self, ranks: Coordinator) -> OwnGroup:
        self.close()
        self._group = OwnGroup(self._client, f"group/{ranks.unique_name()}", torch.device("cpu"))
        self._group.connect(time.monotonic() + patience(ranks.timeout))
        return self._group


def _invert(reports: list[tuple[FilesByRank, bool]]) -> tuple[tuple[int, bool], list[FilesByRank]]:
    """Turn what each rank lacks into what each sends, and count the most messages between any two ranks."""
    outgoing: list[dict[int, Sequence[StoredFile]]] = [{} for _ in reports]
    for receiver, (lacking, _) in enumerate(reports):
        for sender, files in lacking.items():
            outgoing[sender][receiver] = files
    count = max((len(_messages(files)) for own in outgoing for files in own.values()), default=0)
    return (count, all(is_connected for _, is_connected in reports)), list(outgoing)


def _messages(files: Sequence[StoredFile]) -> list[_Message]:
    messages = []
    for file in files:
        stop = file.size - file.tail
        messages.append(_Message(file, None, file.head + file.tail))
        messages += [_Message(file, at, min(_CHUNK_BYTES, stop - at)) for at in range(file.head, stop, _CHUNK_BYTES)]
    return messages


def _with_buffers(files: Sequence[StoredFile]) -> list[tuple[_Message, memoryview]]:
    """Each message with its buffer. Two take turns, so that one is on the wire while the other is worked on."""
    messages = _messages(files)
    buffers = [memoryview(page_buffer(max((message.size for message in messages), default=0))) for _ in range(2)]
    return [(message, buffer[: message.size]) for message, buffer in zip(messages, itertools.cycle(buffers))]


def _read(folder: Storage, files: Sequence[StoredFile]) -> Iterator[memoryview]:
    in_memory = {file.name for file in files if folder.in_memory(file.name)}
    for (file, offset, size), data in _with_buffers(files):
        with missing_is_corrupt(folder, file.name):
            if offset is None:
                folder.read_into(file.name, 0, [data[: file.head]])
                folder.read_into(file.name, file.size - file.tail, [data[file.head :]])
            elif file.name in in_memory:
                data = _mapped(folder.describe(file.name), offset, size)
            else:
                folder.read_into(file.name, offset, [data])
        yield data


def _mapped(path: str, offset: int, size: int) -> memoryview:
    """A part of a file, mapped. Only the kernel reads it, so a file that shrinks fails the send, with no SIGBUS."""
    before = offset % mmap.ALLOCATIONGRANULARITY
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < offset + size:
            raise EOFError(path)
        return memoryview(mmap.mmap(file.fileno(), before + size, access=mmap.ACCESS_COPY, offset=offset - before))[
            before:
        ]


def _store(folder: Storage, files: Sequence[StoredFile], block_bytes: int) -> Generator[None, memoryview, None]:
    """A generator that is sent each message as it arrives, verifies it, and writes it to its file."""
    for file in files:
        index = bytes((yield))
        check = DataFile(folder, file, block_bytes, index).checker()
        # A file has its full size from the start, so it gets its name only once it is whole.
        draft = f"{file.name}.{''.join(secrets.choice(string.ascii_lowercase) for _ in range(8))}.arriving"
        try:
            with folder.deferring_names().create(draft, file.size) as writer:
                writer.write(memoryview(index)[: file.head])
                for _ in _messages([file])[1:]:
                    check(data := (yield))
                    writer.write(data)
                writer.write(memoryview(index)[file.head :])
            os.replace(folder.describe(draft), folder.describe(file.name))
        except BaseException:
            with contextlib.suppress(OSError):
                folder.delete([draft])
            raise
    yield


def _exchange(
    group: OwnGroup,
    folder: Storage,
    outgoing: FilesByRank,
    incoming: FilesByRank,
    block_bytes: int,
    turns: Iterator[float],
) -> None:
    """In each turn, which comes with its deadline, one message passes between each pair that has any left."""

    def next_of(streams: Mapping[int, Iterator[memoryview]]) -> dict[int, memoryview]:
        return {peer: data for peer, stream in streams.items() if (data := next(stream, None)) is not None}

    def addressed(messages: Mapping[int, memoryview]) -> list[Addressed]:
        return [(torch.frombuffer(data, dtype=torch.uint8), peer) for peer, data in messages.items()]

    sources = {peer: _read(folder, files) for peer, files in outgoing.items()}
    places = {peer: iter([buffer for _, buffer in _with_buffers(files)]) for peer, files in incoming.items()}
    sinks = {peer: _store(folder, files, block_bytes) for peer, files in incoming.items()}
    with contextlib.ExitStack() as unfinished:
        for sink in sinks.values():
            next(unfinished.enter_context(contextlib.closing(sink)))
        sends, arrived = next_of(sources), dict[int, memoryview]()
        for deadline in turns:
            receives = next_of(places)
            who = name_ranks(sorted({*sends, *receives})) if sends or receives else ""
            group.send_and_receive(addressed(sends), addressed(receives), deadline, who)
            for peer, data in arrived.items():
                sinks[peer].send(data)
            sends, arrived = next_of(sources), receives
            group.wait(deadline, who)


def _turns(count: int, ranks: Coordinator, on_progress: Callable[[], object]) -> Iterator[float]:
    """The deadline of each turn. There is one turn more than there are messages, in which the last is stored."""
    for number in range(1, count + 2):
        yield time.monotonic() + patience(ranks.timeout)
        ranks.note_progress()
        on_progress()
        if number % _CHECK_IN == 0:
            ranks.barrier("copying")
