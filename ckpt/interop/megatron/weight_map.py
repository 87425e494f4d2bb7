"""Importing this registers the map between Megatron's tensors and Hugging Face's weights. It needs no megatron-core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ckpt.core.box import Shape
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.weight_map import MappedWeight, WeightMap
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.megatron.families import EMBEDDING, HEAD, OUTSIDE_LAYERS, Rule
from ckpt.interop.megatron.geometry import Geometry, TensorParallelRank
from ckpt.interop.megatron.live import VALUE_HEAD, LiveModel
from ckpt.interop.megatron.state.classes import is_model, wrappers_of
from ckpt.interop.megatron.state.meaning import MEANING, check_meaning
from ckpt.interop.megatron.state.model import finish_gathering
from ckpt.interop.weights.maps import WEIGHT_MAPPERS, MappedModel
from ckpt.state.tensors import LocalTensor
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.mapped import MappedCheckpoint

_EMBEDDING = OUTSIDE_LAYERS[0].core[0]
_PARTS = ("embedding.", "decoder.", "output_layer.", "mtp.")


class MegatronMapper:
    def map_live(self, chunks: Sequence[nn.Module], config: Any, ranks: Coordinator) -> MappedModel | None:
        if not all(map(is_model, chunks)):
            return None
        finish_gathering(chunks, ranks.barrier)
        geometry = Geometry.of(getattr(wrappers_of(chunks[0])[-1], "config", None) if config is None else config)
        heads = (p for chunk in chunks for name, p in chunk.named_parameters() if VALUE_HEAD.search(name))
        model = LiveModel(chunks, geometry, value_head=any(len(head) == 1 for head in heads))
        views: dict[str, LocalTensor] = {}
        seen, tied = set(), False
        for weight in model.weights():
            if HEAD in weight.views and (id(weight.parameter) in seen or model.shares_embedding):
                tied = True
            else:
                views |= weight.views
            seen.add(id(weight.parameter))
        tied |= model.shares_embedding and HEAD not in views
        required = geometry.names() - ({HEAD} if tied or geometry.tied else set())
        return MappedModel(views, required, {HEAD: EMBEDDING} if ranks.decide("comparing ties", tied, any) else {})

    def map_stored(self, checkpoint: Checkpoint, config: Callable[[], Any]) -> MappedCheckpoint | None:
        saved = checkpoint.manifest.tensors
        if (prefix := next((start for start in ("", "model.") if start + _EMBEDDING in saved), None)) is None:
            return None
        geometry, url = Geometry.of(config()), checkpoint.storage.url
        if prefix + MEANING in checkpoint.manifest.values:
            check_meaning(checkpoint.value(prefix + MEANING), geometry.meaning, "checkpoint", "Hugging Face config")

        def mapped(rule: Rule, under: str, candidates: list[tuple[str, Shape]]) -> WeightMap:
            found = [(prefix + name, layer) for name, layer in candidates if prefix + name in saved]
            if not found:
                raise CheckpointError(
                    f"{url} lacks {prefix + candidates[0][0]!r}, which would give {under + next(iter(rule.parts))!r}. "
                    "Check that the config is this model's."
                )
            (key, layer), entry = found[0], saved[found[0][0]]
            if layer and entry.shape[:1] != (geometry.layers,):
                raise CheckpointError(
                    f"{key!r} has the shape {entry.shape}, and so not the config's {geometry.layers} layers. "
                    "Check that the config is this model's."
                )
            if HEAD in rule.parts and entry.shape[:1] == (1,):  # A value model's.
                return {HEAD: MappedWeight.of(key, entry.dtype, entry.shape)}
            return geometry.map(rule, TensorParallelRank(), under, key, entry.dtype, entry.shape[len(layer) :], layer)

        weights: dict[str, MappedWeight] = {}
        for rule in OUTSIDE_LAYERS:
            if HEAD not in rule.parts or prefix + rule.core[0] in saved or not geometry.tied:
                weights |= mapped(rule, "", [(name, ()) for name in rule.core])
        for layer in range(geometry.layers):
            for rule in geometry.layer_rules:
                stacked = [(f"decoder.layers.{name}", (layer,)) for name in rule.core]
                single = [(f"decoder.layers.{layer}.{name}", ()) for name in rule.core]
                weights |= mapped(rule, f"model.layers.{layer}.", [*stacked, *single])
        used = {segment.source for weight in weights.values() for segment in weight.segments}
        if left := [key for key in saved if key.startswith(prefix or _PARTS) and key not in used]:
            raise CheckpointError(
                f"{url} has {enumerate_some(left, 4)}, for which the config has no place. "
                "Check that the config is this model's."
            )
        padding = saved[prefix + _EMBEDDING].shape[0] - geometry.sizes["vocabulary"]
        notes = [f"{padding} rows beyond the config's vocabulary were dropped as padding."] if padding else []
        return MappedCheckpoint(checkpoint, weights, notes)


WEIGHT_MAPPERS.add(MegatronMapper())
