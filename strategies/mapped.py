"""Reads weights through a weight map, and shows a checkpoint as it would be if it held those weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ckpt.core.box import Box
from ckpt.core.manifest import Manifest, TensorEntry
from ckpt.core.memory import TORCH_DTYPE, copy
from ckpt.core.shard import ShardedTensor
from ckpt.core.weight_map import MappedWeight, Piecewise, Result, WeightMap
from ckpt.strategies.checkpoint import Checkpoint

_PIECE_NUMEL = 2 << 20


class WeightReader:
    """Fills memory with boxes of weights. `fill` does the same for the named tensors that they are made of."""

    def __init__(self, fill: Callable[[list[tuple[str, Box, torch.Tensor]]], None]) -> None:
        self._fill = fill
        self._last: tuple[object, Mapping[str, torch.Tensor]] = None, {}

    def read(self, weight: MappedWeight, box: Box) -> torch.Tensor:
        data = torch.empty(box.shape, dtype=TORCH_DTYPE[weight.dtype], device="cpu")
        named, compute = self.split([(weight, box, data)])
        self._fill(named)
        compute()
        return data

    def split(
        self, wanted: Sequence[tuple[MappedWeight, Box, torch.Tensor]]
    ) -> tuple[list[tuple[str, Box, torch.Tensor]], Callable[[], None]]:
        """The parts of the wanted memory that are boxes of named tensors, and the function that computes the rest."""
        named, computed = [], dict[object, list[Callable[[], None]]]()
        for weight, box, data in wanted:
            for part in filter(None, (segment.narrow(box) for segment in weight.segments)):
                view, source = part.as_source(data[part.box.slices(box)]), part.source
                if isinstance(source, str):
                    named.append((source, part.at, view))
                else:  # The results of one function are taken together, so that it runs once.
                    step = partial(self._compute, source, part.at, view)
                    computed.setdefault(source.function if isinstance(source, Result) else source, []).append(step)

        def compute() -> None:
            for steps in computed.values():
                for step in steps:
                    step()

        return named, compute

    @torch.no_grad()
    def _compute(self, source: Piecewise | Result, box: Box, data: torch.Tensor) -> None:
        if isinstance(source, Piecewise):
            for piece in box.blocks(_PIECE_NUMEL):
                copy(data[piece.slices(box)], source.compute(self.read, piece))
            return
        if self._last[0] is not source.function:
            self._last = None, {}  # Before the next results take memory.
            inputs = {name: self.read(weight, Box.whole(weight.shape)) for name, weight in source.inputs.items()}
            self._last = source.function, source.function(inputs)
        result = self._last[1][source.name]
        copy(data, result[box.slices(Box.whole(result.shape))])


def weights_of(checkpoint: Checkpoint, prefix: str) -> dict[str, MappedWeight]:
    """The tensors whose keys begin with `prefix`, under the rest of their keys."""
    stored: dict[str, MappedWeight] = {}
    return {
        key.removeprefix(prefix): stored.setdefault(first, MappedWeight.of(first, entry.dtype, entry.shape))
        for key, entry in checkpoint.manifest.tensors.items()
        if key.startswith(prefix) and (first := entry.tied_to or key)
    }


class MappedCheckpoint(Checkpoint):
    """A view of a checkpoint that holds a weight map's weights under `prefix`.

    `notes` tell the user what the map leaves out. With `keeps_the_rest`, the view also holds the source's values, and
    its tensors outside the prefix.
    """

    def __init__(
        self,
        source: Checkpoint,
        weights: WeightMap,
        notes: Sequence[str] = (),
        *,
        prefix: str = "model.",
        keeps_the_rest: bool = False,
    ) -> None:
        self.source, self.notes, saved = source, notes, source.manifest
        self._weights = {prefix + name: weight for name, weight in weights.items()}
        tensors = {key: entry for key, entry in saved.tensors.items() if keeps_the_rest and not key.startswith(prefix)}
        # A key inside the prefix is now the map's, so a tie to it no longer holds.
        tensors |= {
            key: replace(e, tied_to=None) for key, e in tensors.items() if e.tied_to and e.tied_to not in tensors
        }
        root, firsts = (prefix[:-1],) if prefix else (), dict[int, str]()
        for name, weight in weights.items():
            first = firsts.setdefault(id(weight), key := prefix + name)
            tensors[key] = TensorEntry(
                (*root, name), weight.dtype, weight.shape, tied_to=None if first == key else first
            )
        fields = {name: getattr(saved, name) for name in Manifest.model_fields if name != "files"}
        fields |= {"tensors": tensors, "values": saved.values if keeps_the_rest else {}}
        super().__init__(source.storage, Manifest.model_construct(**fields))
        self.has_checksums = source.has_checksums
        self._reader = WeightReader(lambda named: source.read(self._shards(named)))

    def origins(self, key: str) -> set[str]:
        """The source's keys that a key is made of."""
        return self._weights[key].origins() if key in self._weights else {key}

    def as_saved(self, shards: Sequence[ShardedTensor]) -> tuple[list[ShardedTensor], Callable[[], None]]:
        """Shards of the source on the same memory, and the function that computes what they leave unfilled."""
        wanted = [(shard.key, shard.box, shard.init_data()) for shard in shards]
        own = [(self._weights[key], box, data) for key, box, data in wanted if key in self._weights]
        named, compute = self._reader.split(own)
        return self._shards([item for item in wanted if item[0] not in self._weights] + named), compute

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        for shard in shards:
            self.check_wanted(shard)
        saved, compute = self.as_saved(shards)
        self.source.read(saved)
        compute()

    def value(self, key: str, rank: int = 0) -> Any:
        return self.source.value(key, rank)

    def attachment(self, name: str) -> bytes:
        return self.source.attachment(name)

    def check_stored(self, nbytes: int, what: str) -> None:
        self.source.check_stored(nbytes, what)

    def _shards(self, named: list[tuple[str, Box, torch.Tensor]]) -> list[ShardedTensor]:
        entries = [self.source.manifest.tensors[key] for key, _, _ in named]
        return [
            ShardedTensor(entry.tied_to or key, data, data.dtype, entry.shape, box)
            for entry, (key, box, data) in zip(entries, named, strict=True)
        ]
