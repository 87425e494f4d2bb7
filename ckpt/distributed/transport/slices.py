"""Tensors that are split as `torch.chunk` splits them, whose slices go to and from an all-gather in two copies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ckpt.core.box import Box
from ckpt.core.memory import copy


class Slices(NamedTuple):
    """A tensor that is cut along `dim` into slices of `step`, of which rank `r` holds number `r`, if there is one."""

    tensor: torch.Tensor
    dim: int
    step: int

    def cuts(self, max_bytes: int) -> Iterator[Cut]:
        count, rest = divmod(self.tensor.shape[self.dim], self.step)
        full, last = self.tensor.split([count * self.step, rest], self.dim)
        full = full.unflatten(self.dim, (count, self.step)).movedim(self.dim, 0)
        whole = Box.whole(full.shape[1:])
        for box in whole.blocks(max_bytes // self.tensor.itemsize):
            yield Cut(full[:, *box.slices(whole)], last[box.slices(whole)])


class Cut(NamedTuple):
    """The same box of every slice: of those that are full, stacked, and of the last, which may be short or empty."""

    full: torch.Tensor
    last: torch.Tensor

    @property
    def nbytes(self) -> int:
        """The bytes that each rank contributes."""
        return self.full[0].nbytes

    def pack(self, rows: torch.Tensor, rank: int) -> None:
        if rank < len(self.full):
            copy(self._slots(rows)[rank], self.full[rank], non_blocking=True)
        elif rank == len(self.full) and self.last.numel():
            copy(self._last_slot(rows), self.last, non_blocking=True)

    def unpack(self, rows: torch.Tensor) -> None:
        copy(self.full, self._slots(rows)[: len(self.full)], non_blocking=True)
        if self.last.numel():
            copy(self.last, self._last_slot(rows), non_blocking=True)

    def _slots(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[:, : self.nbytes].view(self.full.dtype).view(len(rows), *self.full.shape[1:])

    def _last_slot(self, rows: torch.Tensor) -> torch.Tensor:
        return self._slots(rows)[len(self.full)][tuple([slice(size) for size in self.last.shape])]
