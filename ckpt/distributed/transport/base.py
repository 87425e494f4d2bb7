"""The interface that every transport implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ckpt.core.box import Box
from ckpt.core.shard import ShardedTensor


class Transfer(NamedTuple):
    """A box to be sent or received, and the local shards that it comes from or goes to."""

    box: Box
    dtype: torch.dtype
    shards: Sequence[ShardedTensor]

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.dtype.itemsize


class Transport(ABC):
    """Moves boxes of tensors between the ranks of one call. Every wait ends at a deadline, with a TransferError."""

    @abstractmethod
    def swap(self, outgoing: Mapping[int, Sequence[Transfer]], incoming: Mapping[int, Sequence[Transfer]]) -> None:
        """Send and receive, by peer. The two ends of a pair list the same boxes in the same order."""

    @abstractmethod
    def broadcast(self, transfers: Iterable[tuple[int, Transfer]]) -> None:
        """One broadcast for each `(source, transfer)`. All ranks list them all, with no shards if they have no use."""
