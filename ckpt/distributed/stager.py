"""The copy of a rank's shards that a background save writes while training goes on."""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import xxhash

from ckpt.core.box import Shape
from ckpt.core.compat.threads import start_thread
from ckpt.core.devices import device_of, devices_of, on_device, pinned
from ckpt.core.memory import (
    aligned,
    block_views,
    bytes_of,
    carve,
    copy_each,
    flat_bytes,
    host_bytes,
    is_dense,
    storage_address,
)
from ckpt.core.shard import ShardedTensor, is_main_replica

_Pairs = list[tuple[torch.Tensor, torch.Tensor]]
_STRIDED_BYTES = 16 << 20
_TAIL_BYTES = 64


class StagedCopies:
    """Copies into a staging buffer. Those from an accelerator begin at once, on a side stream."""

    def __init__(self, pairs: _Pairs, streams: dict[torch.device, torch.Stream], is_watched: bool = False) -> None:
        self.slots, self.sources = [slot for slot, _ in pairs], [source for _, source in pairs]
        self._streams: list[torch.Stream] = []
        self._tails: dict[torch.Stream, tuple[torch.Tensor, list[torch.Tensor]]] = {}
        for device in devices_of(self.sources):
            own = [pair for pair in pairs if pair[1].device == device]
            with on_device(device):
                if device not in streams:
                    streams[device] = torch.Stream(device)
                self._streams.append(stream := streams[device])
                if is_watched and (dense := [pair for pair in own if is_dense(pair[1])]):
                    self._tails[stream] = _tails(source for _, source in dense), [slot for slot, _ in dense]
                stream.wait_stream(torch.accelerator.current_stream(device))
                with stream:
                    _copy(list(_in_small_parts(own)))

    def finish(self) -> None:
        """Make the copies from host memory, and wait for all."""
        if not self._streams:
            copy_each(self.slots, self.sources)
            return
        _copy([pair for pair in zip(self.slots, self.sources, strict=True) if pair[1].is_cpu])
        _wait_for(self._streams)

    def were_overtaken(self) -> bool:
        """Whether the finished copy of a watched tensor on an accelerator ends in other bytes than it had at first."""
        for stream, (expected, slots) in self._tails.items():
            with on_device(stream.device), stream:
                if not torch.equal(expected.cpu(), _tails(slots)):
                    return True
        return False

    def drop(self) -> None:
        """Let go of the tensors. Copies that have not begun are never made."""
        self.slots, self.sources, self._tails = [], [], {}


def _copy(pairs: _Pairs) -> None:
    copy_each([slot for slot, _ in pairs], [source for _, source in pairs], non_blocking=True)


def _in_small_parts(pairs: _Pairs) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The same copies, with large strided sources cut up.

    A device makes a strided tensor dense before it copies it, in memory that a side stream has to allocate anew.
    """
    for slot, source in pairs:
        if slot.nbytes <= _STRIDED_BYTES or is_dense(source):
            yield slot, source
            continue
        max_numel = _STRIDED_BYTES // slot.itemsize
        yield from zip(block_views(slot, max_numel), block_views(source, max_numel), strict=True)


def _tails(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The last bytes of each tensor. They are copied last, so a write that overtakes the copy shows in them."""
    return torch.cat([flat_bytes(tensor)[-_TAIL_BYTES:] for tensor in tensors])


def _wait_for(streams: Iterable[torch.Stream]) -> None:
    for stream in streams:
        with on_device(stream.device):
            stream.synchronize()


class Stager:
    """The host buffer into which background saves copy. It is reused, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._pin: contextlib.ExitStack | None = None
        self._reserved: tuple[threading.Event, torch.device] | None = None
        self._layout: list[tuple[torch.dtype, Shape]] = []
        self._slots: list[torch.Tensor] = []
        self._streams: dict[torch.device, torch.Stream] = {}
        self._largest_source: Callable[[], torch.UntypedStorage | None] = lambda: None

    def may_have_staged(self, tensors: Callable[[], Sequence[torch.Tensor]]) -> bool:
        """Whether the last state staged may be this one. It is not if its largest tensor lives on, elsewhere."""
        known = self._largest_source()
        return known is None or known.data_ptr() in map(storage_address, tensors())

    def reserve(self, size: int, tensors: Sequence[torch.Tensor]) -> None:
        """Have a thread fetch the pages for a share of `size` bytes of these tensors, if any is on an accelerator."""
        if (device := device_of(tensors)) is None or (self._buffer is not None and len(self._buffer) >= size):
            return
        self._note_largest(tensors)
        pages, is_done = self._allocate(size).numpy()[:: mmap.PAGESIZE], threading.Event()

        def touch() -> None:
            pages[:] = 0
            is_done.set()

        start_thread("ckpt-reserve", touch)
        self._reserved = is_done, device

    def pin_reserved(self) -> bool:
        """Pin the reserved pages if they are there, and return whether nothing is left to do.

        The thread leaves this to the training's own, where it cannot fall into the capture of a graph and fail it.
        """
        if self._reserved is not None and self._reserved[0].is_set():
            self._pin_for(self._reserved[1])
            self._reserved = None
        return self._reserved is None

    def holds(self, shards: Sequence[ShardedTensor]) -> bool:
        """Whether the buffer has the very values that staging these shards would put there."""
        mine = [shard for shard in shards if is_main_replica(shard.replica_id)]
        if [(shard.dtype, shard.box.shape) for shard in mine] != self._layout:
            return False
        digest = xxhash.xxh3_128_digest
        return all(
            digest(bytes_of(s.view())) == digest(bytes_of(slot)) for s, slot in zip(mine, self._slots, strict=True)
        )

    def as_staged(self, shards: Sequence[ShardedTensor]) -> list[ShardedTensor]:
        """The same shards, on the buffer as it is. Those that this rank does not write have no data."""
        slots = iter(self._slots)
        return [s.with_data(next(slots) if is_main_replica(s.replica_id) else None, s.replica_id) for s in shards]

    def stage(
        self, shards: Sequence[ShardedTensor], can_wait: Callable[[torch.Tensor], bool] | None = None
    ) -> tuple[list[ShardedTensor], StagedCopies]:
        """Copy the shards into the buffer, and return them `as_staged`.

        Also returns the copies of the tensors that `can_wait`, which the caller must finish before they are written.
        """
        mine = [shard for shard in shards if is_main_replica(shard.replica_id)]
        sources = [shard.view() for shard in mine]
        if (layout := [(shard.dtype, shard.box.shape) for shard in mine]) != self._layout:
            self._lay_out(mine)
            self._layout = layout
        if self._reserved is not None:
            self._reserved[0].wait()
            self._reserved = None
        self._pin_for(device_of(sources))
        self._note_largest([shard.data for shard in shards if shard.data is not None])
        now: _Pairs = []
        later: _Pairs = []
        for pair in zip(self._slots, sources, strict=True):
            (later if can_wait is not None and can_wait(pair[1]) else now).append(pair)
        StagedCopies(now, self._streams).finish()
        return self.as_staged(shards), StagedCopies(later, self._streams, is_watched=True)

    def free(self) -> None:
        if self._pin is not None:
            if busy := [stream for stream in self._streams.values() if not stream.query()]:
                # A failed save has left copies under way, on a device that may be stuck.
                self._pin.callback(_wait_for, busy)
                start_thread("ckpt-unpin", self._pin.close)
            else:
                self._pin.close()
        self._buffer, self._pin, self._reserved, self._layout, self._slots = None, None, None, [], []

    def _note_largest(self, tensors: Sequence[torch.Tensor]) -> None:
        largest = max(tensors, key=torch.Tensor.numel, default=None)
        self._largest_source = (lambda: None) if largest is None else weakref.ref(largest.untyped_storage())

    @torch.inference_mode(False)
    def _allocate(self, size: int) -> torch.Tensor:
        if self._buffer is None or len(self._buffer) < size:
            self.free()
            self._buffer = host_bytes(size)
        return self._buffer

    def _pin_for(self, device: torch.device | None) -> None:
        if self._pin is None and self._buffer is not None and device is not None:
            self._pin = contextlib.ExitStack()
            self._pin.enter_context(pinned(self._buffer, device))

    @torch.inference_mode(False)
    def _lay_out(self, shards: Sequence[ShardedTensor]) -> None:
        self._layout, self._slots = [], []
        buffer = self._allocate(sum(aligned(shard.nbytes) for shard in shards))
        slots, start = [], 0
        for shard in shards:
            slots.append(carve(buffer, start, shard.dtype, shard.box.shape))
            start += aligned(shard.nbytes)
        self._slots = slots
