"""The copy of a rank's shards that a background save writes while training goes on."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ckpt.core.box import Shape
from ckpt.core.buffers import page_buffer
from ckpt.core.memory import aligned, carve, copy
from ckpt.core.shard import ShardedTensor, is_main_replica


class Snapshot:
    """One host buffer, reused from save to save: fresh pages would cost more than the copy itself."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._layout: list[tuple[torch.dtype, Shape]] = []
        self._slots: list[torch.Tensor] = []

    def capture(self, shards: Sequence[ShardedTensor]) -> list[ShardedTensor]:
        """The same shards, no longer on live memory. Those that this rank does not write lose their data."""
        mine = [shard for shard in shards if is_main_replica(shard.replica_id)]
        sources = [shard.view() for shard in mine]
        devices = {source.device for source in sources if not source.is_cpu}
        if (layout := [(shard.dtype, shard.box.shape) for shard in mine]) != self._layout:
            self._lay_out(mine, pinned=bool(devices))
            self._layout = layout
        for slot, source in zip(self._slots, sources, strict=True):
            copy(slot, source, non_blocking=True)
        for device in devices:
            torch.accelerator.current_stream(device).synchronize()
        slots = iter(self._slots)
        return [s.with_data(next(slots) if is_main_replica(s.replica_id) else None, s.replica_id) for s in shards]

    @torch.inference_mode(False)
    def _lay_out(self, shards: Sequence[ShardedTensor], pinned: bool) -> None:
        self._layout, self._slots = [], []
        size = sum(aligned(shard.nbytes) for shard in shards)
        if self._buffer is None or len(self._buffer) < size:
            self._buffer = None  # Free the old one first.
            if pinned:
                self._buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            else:
                self._buffer = torch.frombuffer(page_buffer(size), dtype=torch.uint8)
        slots, start = [], 0
        for shard in shards:
            slots.append(carve(self._buffer, start, shard.dtype, shard.box.shape))
            start += aligned(shard.nbytes)
        self._slots = slots
