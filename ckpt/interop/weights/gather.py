"""Gives every rank all of a set of sharded tensors, one bucket at a time, while the caller uses the one before."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ckpt.core.box import Box
from ckpt.core.buffers import MADV_HUGEPAGE, in_batches
from ckpt.core.devices import device_of
from ckpt.core.errors import CheckpointError, name_ranks
from ckpt.core.memory import TORCH_DTYPE, aligned, carve, copy_each
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.transport.messages import Transfer
from ckpt.distributed.transport.network import Network, open_network, sending_device
from ckpt.distributed.transport.slices import Slices
from ckpt.interop.weights.share import own_parts
from ckpt.planning.gather import Holders, plan_gather
from ckpt.planning.metadata import RankMetadata

BUCKET_BYTES = 64 << 20
_HUGE_PAGE_BYTES = 2 << 20
_STACK_BYTES = 256 << 10  # Smaller tensors that are laid out alike travel as one, since each costs more than its bytes.

Pieces = Mapping[str, Sequence[tuple[Box, torch.Tensor]]]
Stream = Generator[tuple[str, torch.Tensor], None, None]
Cast = Callable[[str, torch.dtype], torch.dtype]
"""Maps a weight's name and its own dtype to the dtype in which it is streamed."""


class _Stack(NamedTuple):
    """Tensors of one layout, side by side on a new first axis."""

    keys: list[str]
    layout: Holders
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return aligned(len(self.keys) * math.prod(self.layout.shape) * self.dtype.itemsize)


class _BufferPool:
    """Hands out buckets, and reuses one that no tensor views: clearing fresh memory takes as long as filling it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: deque[mmap.mmap] = deque(maxlen=1)

    def take(self, size: int) -> torch.Tensor:
        if self._device.type != "cpu" or size < _HUGE_PAGE_BYTES:
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) != size:
            # Not a page_buffer, which would read as zeros in an engine that is forked later.
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                memory.madvise(MADV_HUGEPAGE)
        lease = memoryview(memory)  # The tensor's storage holds the only reference to it.
        weakref.finalize(lease, self._give_back, weakref.ref(self), memory).atexit = False
        return torch.frombuffer(lease, dtype=torch.uint8)

    @staticmethod
    def _give_back(owner: weakref.ref[_BufferPool], memory: mmap.mmap) -> None:
        if (buckets := owner()) is not None:
            buckets._spare.append(memory)


def vote(ranks: Coordinator, stopping: bool) -> None:
    """Tell the other ranks whether this one leaves the stream here. That is an error unless all ranks do."""

    def count(votes: list[bool]) -> None:
        if any(votes) and not all(votes):
            gone = name_ranks(rank for rank, vote in enumerate(votes) if vote)
            raise CheckpointError(f"The weights were not taken to the end on {gone}. See the error there.")

    ranks.decide("streaming", stopping, count)


class Gather:
    """A planned gather, which all ranks build together. It knows `shapes` and `ties`, and `run` moves the data."""

    def __init__(self, metadata: RankMetadata, pieces: Pieces, ranks: Coordinator) -> None:
        self._pieces, self._ranks = pieces, ranks
        (self._layout_of, self._layouts, self.ties), _ = ranks.context.plans.get(
            ranks, "planning", metadata, metadata.packed, lambda reports: (plan_gather(reports), [None] * ranks.size)
        )
        self.shapes = {key: self._layouts[number].shape for key, number in self._layout_of.items()}
        self.dtypes = {key: TORCH_DTYPE[self._layouts[number].dtype] for key, number in self._layout_of.items()}
        self._accelerator = device_of(data for held in pieces.values() for _, data in held)
        self._device = self._accelerator or torch.device("cpu")

    def own_parts(self) -> Iterator[tuple[str, Box, torch.Tensor]]:
        """Yield this rank's part of what it holds, so that the ranks together cover each tensor exactly once."""
        holders = [dict(layout.holders) for layout in self._layouts]
        turns = [itertools.count() for _ in self._layouts]
        for key, number in self._layout_of.items():
            turn = next(turns[number])
            for box, data in self._pieces.get(key, ()):
                for part in own_parts(box, holders[number][box], self._ranks.rank, turn):
                    yield key, part, data[part.slices(box)]

    def run(self, cast: Cast, bucket_bytes: int) -> Stream:
        """Yield each whole tensor. Its memory is not used again while it lives, so the caller may keep it.

        Three loads can be alive: one arriving, one being handed out, and the one of the caller's last tensor. With
        each at half a bucket, and another half for the exchange, that makes two buckets.

        Collectives are launched from this thread, so they keep one order with the caller's own on every rank.
        """
        ranks, loads = self._ranks, self._loads(cast, bucket_bytes // 2)
        sizes = [sum(stack.nbytes for stack in stacks) for stacks, _ in loads]
        usual = max((size for size in sizes if size <= bucket_bytes // 2), default=0)
        sizes, buckets = [max(size, usual) for size in sizes], _BufferPool(self._device)
        limit = bucket_bytes * 3 // 2 + max(sizes, default=0)

        def start(number: int) -> dict[str, torch.Tensor]:
            with torch.inference_mode(False):
                bucket = buckets.take(sizes[number])
            vote(ranks, stopping=False)  # No rank waits for data from one that has failed.
            return self._start(loads[number][0], bucket, network)

        def finish() -> None:
            if network is not None:
                network.finish()
            if self._accelerator is not None:  # The caller may use the tensors on any stream, or in another process.
                torch.accelerator.current_stream(self._accelerator).synchronize()

        with self._connected(bucket_bytes // 2) as network:
            arriving = None
            for number, (_, keys) in enumerate(loads):
                tensors, arriving = arriving or start(number), None
                finish()
                if number + 1 < len(loads) and sum(sizes[max(number - 1, 0) : number + 2]) <= limit:
                    arriving = start(number + 1)
                    if network is not None:
                        network.leave()
                try:
                    for key in keys:
                        yield key, tensors.pop(key)
                except GeneratorExit:
                    finish()  # The other ranks may be waiting for this one's part.
                    return
            vote(ranks, stopping=False)

    def _connected(self, bucket_bytes: int) -> contextlib.AbstractContextManager[Network | None]:
        ranks = self._ranks
        if all(len(holders) == ranks.size for layout in self._layouts for _, holders in layout.holders):
            return contextlib.nullcontext()
        is_on_it = ranks.decide("choosing the way", self._accelerator is not None, all)
        device = sending_device(ranks, self._accelerator, is_on_it)
        return open_network(ranks, device, bucket_bytes=bucket_bytes, keep=True)

    def _loads(self, cast: Cast, limit: int) -> list[tuple[list[_Stack], list[str]]]:
        stored = [(TORCH_DTYPE[layout.dtype], math.prod(layout.shape)) for layout in self._layouts]
        dtypes = {key: cast(key, stored[number][0]) for key, number in self._layout_of.items()}
        sizes = {key: stored[number][1] * dtypes[key].itemsize for key, number in self._layout_of.items()}
        loads = []
        for keys in in_batches(sizes, sizes.__getitem__, limit):
            stacks: dict[object, _Stack] = {}
            for key in keys:
                number = self._layout_of[key]
                name = (number, dtypes[key]) if sizes[key] < _STACK_BYTES else key
                stacks.setdefault(name, _Stack([], self._layouts[number], dtypes[key])).keys.append(key)
            loads.append((list(stacks.values()), keys))
        return loads

    @torch.inference_mode(False)
    @torch.no_grad()
    def _start(
        self, stacks: Sequence[_Stack], bucket: torch.Tensor, network: Network | None
    ) -> dict[str, torch.Tensor]:
        """Put this rank's parts in place, and launch the collectives that bring the others."""
        sliced: list[Slices] = []
        by_source: dict[int, list[Transfer]] = {}
        tensors: dict[str, torch.Tensor] = {}
        start = 0
        for stack in stacks:
            shape = (len(stack.keys), *stack.layout.shape)
            whole = ShardedTensor("", carve(bucket, start, stack.dtype, shape), stack.dtype, shape, Box.whole(shape))
            start += stack.nbytes
            # The tensors of a stack list their boxes in one order.
            for position, (box, _) in enumerate(self._pieces.get(stack.keys[0], ())):
                own = [self._pieces[key][position][1] for key in stack.keys]
                copy_each(whole.view(_stacked(box, shape[0])).unbind(), own)
            tensors |= zip(stack.keys, whole.view().unbind(), strict=True)
            if network is not None and network.can_all_gather and (slicing := stack.layout.slicing):
                sliced.append(Slices(whole.view(), slicing.dim + 1, slicing.step))
                continue
            for box, holders in stack.layout.holders:
                if len(holders) < self._ranks.size:  # Other holders take it too, or drift would mix the replicas.
                    by_source.setdefault(holders[0], []).append(Transfer(_stacked(box, shape[0]), stack.dtype, [whole]))
        if network is not None:
            network.start_all_gathers(sliced)
            network.start_broadcasts(by_source)
        return tensors


def _stacked(box: Box, count: int) -> Box:
    return Box((0, *box.offset), (count, *box.shape))
