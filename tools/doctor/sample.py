"""The state that the doctor saves. Each value follows from its position, so any rank can check any layout by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch

from ckpt import ShardedTensor
from ckpt.core.box import Box

Layout = Literal["rows", "columns", "replicated"]

_TENSORS, _COLUMNS = 16, 512
UNIT = _TENSORS * _COLUMNS * 4 * 2
"""A share is a multiple of this: two rows of each tensor, since a lone process holds two parts."""

_GROUP = 8  # Columns are split among so many ranks, as in tensor parallelism, which keeps a large job's exchange small.
_SLAB_ROWS = 2048


class Sample:
    """A rank's `share` bytes in one layout, all zero at first.

    Rows and columns are two splits of the same tensors. Replicated ones are plain tensors, whole on every rank.
    """

    def __init__(self, layout: Layout, share: int, rank: int, ranks: int, device: torch.device) -> None:
        rows = share // (_TENSORS * _COLUMNS * 4)
        shape = (rows if layout == "replicated" else rows * ranks, _COLUMNS)
        self._pieces: list[tuple[int, Box, torch.Tensor]] = []
        self.state: dict[str, Any] = {"version": 0, "step": torch.zeros((), dtype=torch.int32, device=device)}
        for number in range(_TENSORS):
            key, shards = f"weight{number}", []
            for box in _boxes(layout, shape[0], rank, ranks):
                data = torch.zeros(box.shape, dtype=torch.int32, device=device)
                self._pieces.append((number, box, data))
                shards.append(ShardedTensor(key, data, data.dtype, shape, box))
            self.state[key] = data if layout == "replicated" else shards

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [data for _, _, data in self._pieces]

    def fill(self, version: int) -> None:
        self.state["version"] = version
        self.state["step"].fill_(version)
        for _, slab, values in self._slabs(version):
            slab.copy_(values)

    def erase(self) -> None:
        self.state["version"] = 0
        for tensor in (self.state["step"], *self.tensors):
            tensor.zero_()

    def wrong_keys(self, version: int) -> list[str]:
        wrong = [key for key in ("version", "step") if int(self.state[key]) != version]
        wrong += [f"weight{n}" for n, slab, values in self._slabs(version) if not torch.equal(slab.cpu(), values)]
        return list(dict.fromkeys(wrong))

    def _slabs(self, version: int) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """The data a few megabytes at a time, each beside the values that it should hold, which the CPU computes."""
        for number, box, data in self._pieces:
            salt = 2 * (version * _TENSORS + number)
            rows, columns = (_noise(box.offset[axis], box.shape[axis], salt + axis) for axis in (0, 1))
            for slab, part in zip(data.split(_SLAB_ROWS), rows.split(_SLAB_ROWS), strict=True):
                yield number, slab, part[:, None] ^ columns


def _noise(start: int, count: int, salt: int) -> torch.Tensor:
    """A hash of each position from `start` on."""
    mixed = torch.arange(start, start + count) + (salt << 40)
    for _ in range(2):
        mixed = mixed * 0x2545F4914F6CDD1D
        mixed ^= mixed >> 29
    return mixed.to(torch.int32)


def _boxes(layout: Layout, rows: int, rank: int, ranks: int) -> Sequence[Box]:
    if layout == "replicated":
        return [Box.whole((rows, _COLUMNS))]
    parts, mine = (2, [0, 1]) if ranks == 1 else (ranks, [rank])
    height = rows // parts
    if layout == "rows":
        return [Box((part * height, 0), (height, _COLUMNS)) for part in mine]
    boxes = []
    for part in mine:
        first = part - part % _GROUP
        members = min(_GROUP, parts - first)
        left, right = (_COLUMNS * (part - first + edge) // members for edge in (0, 1))
        # A group takes its rows from the other end, which another host has written.
        boxes.append(Box((rows - (first + members) * height, left), (members * height, right - left)))
    return boxes
