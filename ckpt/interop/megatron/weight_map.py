"""Importing this registers the map between Megatron's tensors and Hugging Face's weights. It needs no megatron-core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.megatron.families import EMBEDDING, HEAD, OUTSIDE_LAYERS
from ckpt.interop.megatron.geometry import Geometry
from ckpt.interop.megatron.live import VALUE_HEAD, LiveModel
from ckpt.interop.megatron.state.classes import is_model, wrappers_of
from ckpt.interop.megatron.state.model import finish_gathering
from ckpt.interop.megatron.stored import StoredModel
from ckpt.interop.weights.maps import WEIGHT_MAPPERS, MappedModel
from ckpt.state.tensors import LocalTensor
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.mapped import MappedCheckpoint

_EMBEDDING = OUTSIDE_LAYERS[0].core[0]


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
        prefix = next((start for start in ("", "model.") if start + _EMBEDDING in checkpoint.manifest.tensors), None)
        return None if prefix is None else StoredModel(checkpoint, prefix, Geometry.of(config())).mapped()


WEIGHT_MAPPERS.add(MegatronMapper())
