"""The copy of a rank's shards that a background save writes while training goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ckpt.core.box import Shape
from ckpt.core.compat.runtime import empty_pinned_cache
from ckpt.core.memory import aligned, carve, copy_each, host_bytes
from ckpt.core.shard import ShardedTensor, is_main_replica


class Copies:
    """Those from an accelerator begin at once, on a side stream. `finish` makes the others, and waits for all."""

    def __init__(self, streams: dict[torch.device, torch.Stream]) -> None:
        self._streams = streams
        self.slots: list[torch.Tensor] = []
        self.sources: list[torch.Tensor] = []
        self._events: list[torch.Event] = []

    def start(self) -> Copies:
        for device in {source.device for source in self.sources if not source.is_cpu}:
            if device not in self._streams:
                self._streams[device] = torch.Stream(device)
            stream = self._streams[device]
            stream.wait_stream(torch.accelerator.current_stream(device))
            with stream:
                self._copy(lambda source, device=device: source.device == device)
            self._events.append(stream.record_event())
        return self

    def finish(self) -> None:
        if not self._events:
            copy_each(self.slots, self.sources)
            return
        self._copy(lambda source: source.is_cpu)
        for event in self._events:
            event.synchronize()

    def _copy(self, is_chosen: Callable[..., bool]) -> None:
        pairs = [pair for pair in zip(self.slots, self.sources, strict=True) if is_chosen(pair[1])]
        copy_each([slot for slot, _ in pairs], [source for _, source in pairs], non_blocking=True)


class Snapshot:
    """One host buffer, reused from save to save: fresh pages would cost more than the copy itself."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._pinned = False
        self._layout: list[tuple[torch.dtype, Shape]] = []
        self._slots: list[torch.Tensor] = []
        self._streams: dict[torch.device, torch.Stream] = {}

    def capture(
        self, shards: Sequence[ShardedTensor], can_wait: Callable[[torch.Tensor], bool] | None = None
    ) -> Copies:
        """Move the shards off live memory. Those that this rank does not write lose their data.

        Returns the copies of the tensors that `can_wait`, which the caller must finish before they are written.
        """
        mine = [shard for shard in shards if shard.replica_id == 0 or is_main_replica(shard.replica_id)]
        sources = [shard.view() for shard in mine]
        pinned = any(not source.is_cpu for source in sources)
        if (layout := [(shard.dtype, shard.box.shape) for shard in mine]) != self._layout or pinned > self._pinned:
            self._lay_out(mine, pinned)
            self._layout = layout
        now, later = Copies(self._streams), Copies(self._streams)
        for slot, source in zip(self._slots, sources, strict=True):
            copies = later if can_wait is not None and can_wait(source) else now
            copies.slots.append(slot)
            copies.sources.append(source)
        now.start().finish()
        for shard in shards if len(mine) < len(shards) else ():
            shard.data = None
        for shard, slot in zip(mine, self._slots, strict=True):
            shard.data = slot
        return later.start()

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
