"""The tensors that a load is to fill, checked against the checkpoint before any of them is touched."""

from __future__ import annotations

import torch

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Manifest
from ckpt.core.memory import DTYPE_NAME, as_integers, copy, sample
from ckpt.core.shard import ShardedTensor, deliver
from ckpt.state.selection import Selection
from ckpt.state.tensors import LocalTensor


class ReadItems:
    """The shards that one rank is to read, with the casts, resizes and wrong shapes that were found among them."""

    def __init__(self, manifest: Manifest, resize: Selection | None) -> None:
        self._stored = manifest.tensors
        named = (entry.tied_to or key for key, entry in self._stored.items() if resize and resize.covers(key))
        self._resizable = set(named) if resize else set()
        self.resized: dict[str, tuple[Shape, Shape]] = {}
        self.shards: list[ShardedTensor] = []
        self.casts: dict[str, tuple[str, str]] = {}
        self.wrong_shapes: dict[str, tuple[Shape, Shape]] = {}
        self._padding: list[torch.Tensor] = []
        self._filled_from: dict[int, list[tuple[str, LocalTensor]]] = {}
        self._absent: list[tuple[str, LocalTensor]] = []
        self._overlapping: list[tuple[ShardedTensor, torch.Tensor]] = []
        self._watched: list[tuple[str, torch.Tensor]] = []
        self._loaded: list[tuple[torch.Tensor, list[ShardedTensor]]] = []

    def add(self, key: str, local: LocalTensor) -> None:
        entry = self._stored.get(key)
        if entry is None:
            self._absent.append((key, local))
            return
        if entry.shape != local.shape and len(entry.shape) == len(local.shape) and self.may_resize(key):
            self.resized[key] = entry.shape, local.shape
            overlaps = ((box.intersect(Box.whole(entry.shape)), box, data) for box, data in local.pieces)
            pieces = [(common, data[common.slices(box)]) for common, box, data in overlaps if common]
            local = LocalTensor(local.dtype, entry.shape, pieces)
        if not self._fits(key, local, entry.dtype, entry.shape) or not local.pieces:
            return
        source = entry.tied_to or key
        same_start = self._filled_from.setdefault(local.pieces[0][1].data_ptr(), [])
        if not same_start or source not in self._sources_of(local):
            same_start.append((source, local))
            self.shards += local.shards(source)

    def may_resize(self, key: str) -> bool:
        """Whether `resize` names this tensor, or one that is tied to it."""
        return key in self._stored and (self._stored[key].tied_to or key) in self._resizable

    def allow_resizing(self, key: str) -> None:
        self._resizable.add(self._stored[key].tied_to or key)

    def add_padding(self, padding: torch.Tensor) -> None:
        """Add memory for which the checkpoint has no values, and which is to be zeroed."""
        self._padding.append(padding)

    def separate_overlaps(self) -> None:
        """Have targets that share memory read elsewhere, to be compared: otherwise the last read would win."""
        spans = []
        for number, shard in enumerate(self.shards):
            data = shard.view()
            spans.append((data.get_device(), data.data_ptr(), data.nbytes if data.is_contiguous() else 1, number))
        overlapping, reach, farthest = set(), (-2, 0), 0
        for device, start, size, number in sorted(spans):
            if (device, start) < reach:
                overlapping |= {farthest, number}
            if (device, start + size) > reach:
                reach, farthest = (device, start + size), number
        for number in sorted(overlapping):
            shard = self.shards[number]
            self.shards[number] = shard.with_data(torch.empty_like(shard.view()), 0)
            self._overlapping.append((shard, self.shards[number].view()))

    def watch(self, key: str, local: LocalTensor) -> None:
        """Note a tensor that is filled in place, and whose owner's `load_state_dict` must then leave it alone."""
        self._watched += [(key, data) for _, data in local.pieces]

    def samples(self) -> list[torch.Tensor]:
        return [sample(data) for _, data in self._watched]

    def check_unchanged(self, samples: list[torch.Tensor]) -> None:
        for (key, data), before in zip(self._watched, samples, strict=True):
            if not torch.equal(sample(data), before):
                raise CheckpointError(
                    f"{key!r} was loaded in place, and then changed by its owner's load_state_dict. That method is "
                    "given the tensors that state_dict() returned: do not reset them there, or return copies."
                )

    def add_loaded(self, key: str, local: LocalTensor, value: torch.Tensor) -> None:
        """Add a tensor that was stored as a plain value, and is therefore already in memory."""
        if self._fits(key, local, DTYPE_NAME[value.dtype], tuple(value.shape)):
            self._loaded.append((value, local.shards(key)))

    def missing(self) -> list[str]:
        """The keys that the checkpoint lacks, but for tensors that are filled under another of their names."""
        return [key for key, local in self._absent if not local.pieces or not self._sources_of(local)]

    @torch.inference_mode()
    def finish(self) -> None:
        for padding in self._padding:
            padding.zero_()
        for shard, loaded in self._overlapping:
            copy(shard.view(), loaded)
        if any(not torch.equal(as_integers(s.view()), as_integers(loaded)) for s, loaded in self._overlapping):
            raise CheckpointError(
                f"{enumerate_some(shard.key for shard, _ in self._overlapping)} are tied or share memory here, but "
                "differ in the checkpoint. The target is now partly overwritten. Untie them, and load again."
            )
        for value, shards in self._loaded:
            deliver(Box.whole(value.shape), value, shards)

    def _sources_of(self, local: LocalTensor) -> list[str]:
        """The keys from which this very tensor is already being filled."""
        same_start = self._filled_from.get(local.pieces[0][1].data_ptr(), ())
        return [source for source, other in same_start if other.identity() == local.identity()]

    def _fits(self, key: str, local: LocalTensor, dtype: str, shape: Shape) -> bool:
        if shape != local.shape:
            self.wrong_shapes[key] = shape, local.shape
            return False
        if dtype != DTYPE_NAME[local.dtype]:
            self.casts[key] = dtype, DTYPE_NAME[local.dtype]
        return True
