"""The copy of a rank's shards that a background save writes while training goes on."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import torch

from ckpt.core.box import Shape
from ckpt.core.compat.runtime import empty_pinned_cache
from ckpt.core.memory import aligned, carve, copy_each, host_bytes, storage_address
from ckpt.core.shard import ShardedTensor, is_main_replica

_Pairs = list[tuple[torch.Tensor, torch.Tensor]]


class StagedCopies:
    """Copies into a staging buffer. Those from an accelerator begin at once, on a side stream."""

    def __init__(self, pairs: _Pairs, streams: dict[torch.device, torch.Stream]) -> None:
        self.slots, self.sources = [slot for slot, _ in pairs], [source for _, source in pairs]
        self._events: list[torch.Event] = []
        for device in {source.device for source in self.sources if not source.is_cpu}:
            if device not in streams:
                streams[device] = torch.Stream(device)
            streams[device].wait_stream(torch.accelerator.current_stream(device))
            with streams[device]:
                self._copy_from(device)
            self._events.append(streams[device].record_event())

    def finish(self) -> None:
        """Make the copies from host memory, and wait for all."""
        if not self._events:
            copy_each(self.slots, self.sources)
            return
        self._copy_from(torch.device("cpu"))
        for event in self._events:
            event.synchronize()

    def drop(self) -> None:
        """Let go of the tensors. Copies that have not begun are never made."""
        self.slots, self.sources = [], []

    def _copy_from(self, device: torch.device) -> None:
        pairs = [pair for pair in zip(self.slots, self.sources, strict=True) if pair[1].device == device]
        copy_each([slot for slot, _ in pairs], [source for _, source in pairs], non_blocking=True)


class Stager:
    """One host buffer, reused from save to save: fresh pages would cost more than the copy itself."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._pinned = False
        self._layout: list[tuple[torch.dtype, Shape]] = []
        self._slots: list[torch.Tensor] = []
        self._streams: dict[torch.device, torch.Stream] = {}
        self._largest_source: Callable[[], torch.UntypedStorage | None] = lambda: None

    def may_have_staged(self, tensors: Callable[[], Sequence[torch.Tensor]]) -> bool:
        """Whether the last state staged may be this one. It is not if its largest tensor lives on, elsewhere."""
        known = self._largest_source()
        return known is None or known.data_ptr() in map(storage_address, tensors())

    def stage(
        self, shards: Sequence[ShardedTensor], can_wait: Callable[[torch.Tensor], bool] | None = None
    ) -> tuple[list[ShardedTensor], StagedCopies]:
        """The same shards, in the buffer. Those that this rank does not write have no data.

        Also returns the copies of the tensors that `can_wait`, which the caller must finish before they are written.
        """
        is_written = [shard.replica_id == 0 or is_main_replica(shard.replica_id) for shard in shards]
        mine = [shard for shard, written in zip(shards, is_written, strict=True) if written]
        sources = [shard.view() for shard in mine]
        pinned = any(not source.is_cpu for source in sources)
        if (layout := [(shard.dtype, shard.box.shape) for shard in mine]) != self._layout or pinned > self._pinned:
            self._lay_out(mine, pinned)
            self._layout = layout
        largest = max([s.data for s in shards if s.data is not None], key=torch.Tensor.numel, default=None)
        self._largest_source = (lambda: None) if largest is None else weakref.ref(largest.untyped_storage())
        now: _Pairs = []
        later: _Pairs = []
        for pair in zip(self._slots, sources, strict=True):
            (later if can_wait is not None and can_wait(pair[1]) else now).append(pair)
        StagedCopies(now, self._streams).finish()
        slots = iter(self._slots)
        staged = [
            s.with_data(next(slots) if ours else None, s.replica_id) for s, ours in zip(shards, is_written, strict=True)
        ]
        return staged, StagedCopies(later, self._streams)

    def free(self) -> None:
        self._buffer, self._layout, self._slots = None, [], []
        if self._pinned:
            empty_pinned_cache()
        self._pinned = False

    @torch.inference_mode(False)
    def _lay_out(self, shards: Sequence[ShardedTensor], pinned: bool) -> None:
        self._layout, self._slots = [], []
        size = sum(aligned(shard.nbytes) for shard in shards)
        if self._buffer is None or len(self._buffer) < size or pinned > self._pinned:
            self.free()
            self._buffer, self._pinned = host_bytes(size, pinned), pinned
        slots, start = [], 0
        for shard in shards:
            slots.append(carve(self._buffer, start, shard.dtype, shard.box.shape))
            start += aligned(shard.nbytes)
        self._slots = slots
