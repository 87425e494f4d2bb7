"""Checkpoints under the names of published Hugging Face folders: Megatron's, and those of a model in memory."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.weight_map import MappedWeight, WeightMap
from ckpt.interop.huggingface.hub import CONFIG
from ckpt.interop.huggingface.quantized import block_size, dequantized, scales_in
from ckpt.interop.megatron.families import FURTHER_TOKENS, HEAD, OUTSIDE_LAYERS
from ckpt.interop.megatron.geometry import Geometry, TensorParallelRank
from ckpt.interop.megatron.rules import EXPERT, Rule
from ckpt.interop.megatron.state.meaning import MEANING, check_meaning, meaning_in
from ckpt.pipeline.slabs import model_prefix
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.foreign import parsing
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.mapped import MappedCheckpoint, weights_of
from ckpt.strategies.megatron.load import saved_arguments

_PARTS = ("embedding.", "decoder.", "output_layer.")
_CHECK = "Check that the config is this model's."


class _Spot(NamedTuple):
    """A name under which a weight may be stored, and its index along each dimension that stacks it with others."""

    name: str
    at: Mapping[str, int] = MappingProxyType({})


class StoredModel:
    """The tensors of a Megatron model, whose keys begin with `prefix`."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, geometry: Geometry) -> None:
        self._checkpoint, self._prefix, self._geometry = checkpoint, prefix, geometry
        self._saved, self._url = checkpoint.manifest.tensors, checkpoint.storage.url

    def mapped(self) -> MappedCheckpoint:
        checkpoint, prefix, geometry = self._checkpoint, self._prefix, self._geometry
        if prefix + MEANING in checkpoint.manifest.values:
            check_meaning(checkpoint.value(prefix + MEANING), geometry.meaning, "checkpoint", "Hugging Face config")
        arguments = saved_arguments(checkpoint)
        check_meaning(meaning_in(arguments), geometry.meaning, "checkpoint", "Hugging Face config")
        weights: dict[str, MappedWeight] = {}
        for rule in OUTSIDE_LAYERS:
            if HEAD not in rule.parts or prefix + rule.core[0] in self._saved or not geometry.tied:
                weights |= self._find(rule, "", [*map(_Spot, rule.core)])
        for layer, expert, rule in geometry.all_rules():
            weights |= self._find(rule, f"model.layers.{layer}.", [*_spots(rule, layer, expert)])
        further = {key for key in self._saved if key.startswith(prefix + FURTHER_TOKENS)}
        used = further | {segment.source for weight in weights.values() for segment in weight.segments}
        if left := [key for key in self._saved if key.startswith(prefix or _PARTS) and key not in used]:
            raise CheckpointError(
                f"{self._url} has {enumerate_some(left, 4)}, for which the config has no place. {_CHECK}"
            )
        padding = self._saved[prefix + OUTSIDE_LAYERS[0].core[0]].shape[0] - geometry.size("vocabulary")
        notes = [f"{padding} rows beyond the config's vocabulary were dropped as padding."] if padding else []
        notes += ["The layers for multi-token prediction were left out."] if further else []
        mapped = MappedCheckpoint(checkpoint, weights, [*notes, *geometry.other_constants(arguments)])
        if geometry.family.sparse:  # Its experts lie as in a folder, which is not as in a model of transformers.
            hints = replace(checkpoint.manifest.hints, layouts={"model": "huggingface"})
            mapped.manifest = mapped.manifest.model_copy(update={"hints": hints})
        return mapped

    def _find(self, rule: Rule, under: str, spots: list[_Spot]) -> WeightMap:
        for name, index in spots:
            if (key := self._prefix + name) in self._saved:
                if HEAD in rule.parts and (entry := self._saved[key]).shape[:1] == (1,):  # A value model's.
                    return {HEAD: MappedWeight.of(key, entry.dtype, entry.shape)}
                return _map(self._checkpoint, self._geometry, rule, under, _Spot(key, index))
            if len(rule.parts) == 2 and f"{key}_w" in self._saved:  # With singleton_local_shards nothing is fused.
                gate, up = (rule._replace(parts=dict([part])) for part in rule.parts.items())
                halves = self._find(gate, under, [_Spot(f"{name}_w", index)])
                return {**halves, **self._find(up, under, [_Spot(f"{name}_v", index)])}
        raise CheckpointError(
            f"{self._url} lacks {self._prefix + spots[0].name!r}, which would give "
            f"{under + next(iter(rule.parts))!r}. {_CHECK}"
        )


def as_published(checkpoint: Checkpoint, geometry: Geometry) -> Checkpoint:
    """Hugging Face's weights with a tensor for each expert, which transformers 5 stacks, and with no FP8 codes."""
    prefix = model_prefix(checkpoint.manifest)
    saved = weights_of(checkpoint, prefix)
    weights = dequantized(saved, _block_size(checkpoint, geometry)) if scales_in(saved) else dict(saved)
    for layer, expert, rule in geometry.all_rules() if geometry.family.sparse else ():
        under = f"model.layers.{layer}."
        if rule.in_memory and rule.in_memory not in rule.parts and (name := under + rule.in_memory) in saved:
            weights.pop(name, None)
            spot = _Spot(prefix + name, {} if expert is None else {"experts": expert})
            weights |= _map(checkpoint, geometry, rule, under, spot)
    return checkpoint if weights.keys() == saved.keys() else MappedCheckpoint(checkpoint, weights, prefix=prefix)


def _block_size(checkpoint: Checkpoint, geometry: Geometry) -> list[int] | None:
    """The source's own config knows it best, since the one for training is often stripped of it."""
    own = None
    if (name := f"{FOLDER}/{CONFIG}") in checkpoint.manifest.attachments:
        with parsing(checkpoint.storage.describe(CONFIG)):
            own = json.loads(checkpoint.attachment(name)).get("quantization_config")
    return block_size(own or geometry.config["quantization_config"])


def _spots(rule: Rule, layer: int, expert: int | None) -> Iterator[_Spot]:
    for name in rule.core:
        index = {} if expert is None or EXPERT in name else {"experts": expert}
        yield _Spot(f"decoder.layers.{name.format(expert=expert)}", {"layers": layer, **index})
        yield _Spot(f"decoder.layers.{layer}.{name.format(expert=expert)}", index)


def _map(checkpoint: Checkpoint, geometry: Geometry, rule: Rule, under: str, spot: _Spot) -> WeightMap:
    entry = checkpoint.manifest.tensors[spot.name]
    for axis, dimension in enumerate(spot.at):
        if entry.shape[axis : axis + 1] != (size := geometry.size(dimension),):
            raise CheckpointError(
                f"{spot.name!r} has the shape {entry.shape}, and so not the config's {size} {dimension}. {_CHECK}"
            )
    index = tuple(spot.at.values())
    return geometry.map(rule, TensorParallelRank(), under, spot.name, entry.dtype, entry.shape[len(index) :], index)
