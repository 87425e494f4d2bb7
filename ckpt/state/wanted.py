"""The tensors that a load is to fill, checked against the checkpoint before any of them is touched."""

from __future__ import annotations

import torch

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Manifest
from ckpt.core.memory import DTYPE_NAME, as_integers
from ckpt.core.shard import ShardedTensor
from ckpt.state.tensors import LocalTensor
from ckpt.strategies.exchange import deliver


class WantedTensors:
    def __init__(self, manifest: Manifest) -> None:
        self._stored = manifest.tensors
        self.shards: list[ShardedTensor] = []
        self.casts: dict[str, tuple[str, str]] = {}
        self.wrong_shapes: dict[str, tuple[Shape, Shape]] = {}
        self._filled_from: dict[object, str] = {}
        self._absent: list[tuple[str, LocalTensor]] = []
        self._twins: list[tuple[str, str, torch.Tensor, torch.Tensor]] = []
        self._loaded: list[tuple[torch.Tensor, list[ShardedTensor]]] = []

    def add(self, key: str, local: LocalTensor) -> None:
        entry = self._stored.get(key)
        if entry is None:
            self._absent.append((key, local))
            return
        if not self._fits(key, local, entry.dtype, entry.shape) or not local.pieces:
            return
        source, identity = entry.tied_to or key, local.identity()
        if (twin := self._filled_from.get(identity)) is None:
            self._filled_from[identity] = source
            self.shards += local.shards(source)
        elif twin != source:
            # Tied here but stored apart: whichever was read last would win, so both are read and compared.
            for shard in local.shards(source):
                second = torch.empty_like(shard.view())
                self.shards.append(shard.with_data(second, 0))
                self._twins.append((twin, key, shard.view(), second))

    def add_loaded(self, key: str, local: LocalTensor, value: torch.Tensor) -> None:
        """A tensor that was stored as a plain value, and is therefore already in memory."""
        if self._fits(key, local, DTYPE_NAME[value.dtype], tuple(value.shape)):
            self._loaded.append((value, local.shards(key)))

    def missing(self) -> list[str]:
        """A tensor that is filled under another of its names is not missing."""
        return [key for key, local in self._absent if not local.pieces or local.identity() not in self._filled_from]

    def finish(self) -> None:
        for first_key, second_key, first, second in self._twins:
            if not torch.equal(as_integers(first), as_integers(second)):
                raise CheckpointError(
                    f"{first_key!r} and {second_key!r} are one tied tensor here, but differ in the checkpoint. "
                    "The target is now partly overwritten. Untie them, and load again."
                )
        with torch.inference_mode():
            for value, shards in self._loaded:
                deliver(Box.whole(value.shape), value, shards)

    def _fits(self, key: str, local: LocalTensor, dtype: str, shape: Shape) -> bool:
        if shape != local.shape:
            self.wrong_shapes[key] = shape, local.shape
            return False
        if dtype != DTYPE_NAME[local.dtype]:
            self.casts[key] = dtype, DTYPE_NAME[local.dtype]
        return True
