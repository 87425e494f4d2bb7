"""The checkpoint of a Megatron model, read as if it had Hugging Face's names. Needs no megatron-core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Manifest, TensorEntry
from ckpt.core.shard import ShardedTensor
from ckpt.interop.megatron.families import HEAD, OUTSIDE_LAYERS, Rule
from ckpt.interop.megatron.geometry import Geometry, Run, Share
from ckpt.state.megatron.meaning import MEANING, check_meaning
from ckpt.strategies.checkpoint import Checkpoint

_EMBEDDING = OUTSIDE_LAYERS[0].core[0]
_PARTS = ("embedding.", "decoder.", "output_layer.", "mtp.")


class _Source(NamedTuple):
    key: str
    layer: Shape
    """The index on the axis along which layers are stacked, if they are."""
    runs: list[Run]


def holds_megatron_model(manifest: Manifest) -> bool:
    return _EMBEDDING in manifest.tensors or f"model.{_EMBEDDING}" in manifest.tensors


class RenamedCheckpoint(Checkpoint):
    """Has the model alone, under "model", without the vocabulary's padding."""

    def __init__(self, stored: Checkpoint, config: Any) -> None:
        self._stored, self._geometry = stored, Geometry.of(config)
        self._saved = stored.manifest.tensors
        self._prefix = "" if _EMBEDDING in self._saved else "model."
        self._sources: dict[str, _Source] = {}
        self._entries: dict[str, TensorEntry] = {}
        self.padding = 0
        """The rows of the embedding beyond the config's vocabulary."""
        if (key := self._prefix + MEANING) in stored.manifest.values:
            check_meaning(stored.value(key), self._geometry.meaning, "checkpoint", "Hugging Face config")
        for rule in OUTSIDE_LAYERS:
            if HEAD not in rule.parts or self._prefix + rule.core[0] in self._saved or not self._geometry.tied:
                self._add(rule, "", [(name, ()) for name in rule.core])
        for layer in range(self._geometry.layers):
            for rule in self._geometry.layer_rules:
                stacked = [(f"decoder.layers.{name}", (layer,)) for name in rule.core]
                single = [(f"decoder.layers.{layer}.{name}", ()) for name in rule.core]
                self._add(rule, f"model.layers.{layer}.", [*stacked, *single])
        used = {source.key for source in self._sources.values()}
        if left := [key for key in self._saved if key.startswith(self._prefix or _PARTS) and key not in used]:
            raise CheckpointError(
                f"{stored.storage.url} has {enumerate_some(left, 4)}, for which the config has no place. "
                "Check that the config is this model's."
            )
        super().__init__(stored.storage, stored.manifest.model_copy(update={"tensors": self._entries, "values": {}}))

    def notes(self) -> list[str]:
        return [f"{self.padding} rows beyond the config's vocabulary were dropped as padding."] * bool(self.padding)

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        wanted = []
        for shard in shards:
            self.check_wanted(shard)
            shard.init_data()
            key, layer, runs = self._sources[shard.key]
            stored = self._saved[key].tied_to or key
            for run in runs:
                if common := run.box.intersect(shard.box):
                    shifts = zip(run.at.offset, common.offset, run.box.offset, strict=True)
                    view = shard.view(common)[(None,) * len(layer)]
                    box = Box((*layer, *(at + start - origin for at, start, origin in shifts)), tuple(view.shape))
                    wanted.append(ShardedTensor(stored, view, shard.dtype, self._saved[key].shape, box))
        self._stored.read(wanted)

    def attachment(self, name: str) -> bytes:
        return self._stored.attachment(name)

    def _add(self, rule: Rule, prefix: str, candidates: list[tuple[str, Shape]]) -> None:
        found = [(self._prefix + name, layer) for name, layer in candidates if self._prefix + name in self._saved]
        if not found:
            raise CheckpointError(
                f"{self._stored.storage.url} lacks {self._prefix + candidates[0][0]!r}, which would give "
                f"{prefix + next(iter(rule.parts))!r}. Check that the config is this model's."
            )
        key, layer = found[0]
        entry = self._saved[key]
        if layer and entry.shape[:1] != (self._geometry.layers,):
            raise CheckpointError(
                f"{key!r} has the shape {entry.shape}, and so not the config's {self._geometry.layers} layers. "
                "Check that the config is this model's."
            )
        shape = entry.shape[len(layer) :]
        shapes = {part: self._geometry.shape_of(rule, part) for part in rule.parts}
        if HEAD in rule.parts and shape[:1] == (1,):  # A value model's.
            shapes, runs = {HEAD: shape}, [Run(HEAD, Box.whole(shape), Box.whole(shape))]
        else:
            runs = self._geometry.runs(rule, Share(), key, shape)
        if _EMBEDDING in rule.core:
            self.padding = shape[0] - self._geometry.sizes["vocabulary"]
        for part, part_shape in shapes.items():
            name = prefix + part
            self._entries[f"model.{name}"] = TensorEntry(("model", name), entry.dtype, part_shape)
            self._sources[f"model.{name}"] = _Source(key, layer, [run for run in runs if run.part == part])
