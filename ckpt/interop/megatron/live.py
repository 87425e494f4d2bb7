"""A live Megatron model as boxes of Hugging Face's weights, on the model's own memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.extras import import_extra
from ckpt.core.memory import DTYPE_NAME
from ckpt.interop.megatron.families import OUTSIDE_LAYERS, Rule
from ckpt.interop.megatron.geometry import Geometry, TensorParallelRank
from ckpt.interop.megatron.state.classes import wrappers_of
from ckpt.interop.megatron.state.meaning import check_meaning, meaning_of
from ckpt.interop.weights.maps import chunks_of
from ckpt.state.tensors import LocalTensor, mapped_views, memory

_LAYER = re.compile(r"(?:decoder|model)\.layers\.(\d+)\.(.+)")
VALUE_HEAD = re.compile(r"(?:output_layer|lm_head)\.(weight|bias)")


class Weight(NamedTuple):
    """One of the model's parameters."""

    name: str
    parameter: torch.Tensor
    views: dict[str, LocalTensor]
    """What it holds of each weight, by Hugging Face's names."""
    padding: torch.Tensor | None = None


class LiveModel:
    """This rank's chunks, as GPTModels or in verl's layout."""

    def __init__(self, chunks: Any, geometry: Geometry, value_head: bool) -> None:
        self.chunks = chunks_of(chunks)
        self._bare = [wrappers_of(chunk)[-1] for chunk in self.chunks]
        self._geometry, self._value_head = geometry, value_head
        self._groups = import_extra("megatron.core.parallel_state", "megatron", "A Megatron model")
        if not self._groups.model_parallel_is_initialized():
            raise CheckpointError("Megatron's groups do not exist. Call parallel_state.initialize_model_parallel().")
        self.shares_embedding = any(getattr(bare, "share_embeddings_and_output_weights", False) for bare in self._bare)

    def weights(self) -> Iterator[Weight]:
        rank, count = (getattr(self._groups, f"get_tensor_model_parallel_{what}")() for what in ("rank", "world_size"))
        for position, bare in enumerate(self._bare):
            is_core = hasattr(bare, "decoder")
            numbers = self._core_layers(bare) if is_core else self._verl_layers(bare, position)
            outside, inside = (_by_name(rules, is_core) for rules in (OUTSIDE_LAYERS, self._geometry.layer_rules))
            for name, parameter in bare.named_parameters(remove_duplicate=False):
                data, layer = memory(parameter, name), _LAYER.fullmatch(name)
                if self._value_head and (head := VALUE_HEAD.fullmatch(name)):
                    if data.shape[0] != 1:
                        raise CheckpointError(f"{name!r} has {len(data)} rows, and a value model's head has one.")
                    whole = LocalTensor(data.dtype, tuple(data.shape), [(Box.whole(data.shape), data)])
                    yield Weight(name, parameter, {f"lm_head.{head[1]}": whole})
                    continue
                if (rule := inside.get(layer[2]) if layer else outside.get(name)) is None:
                    raise CheckpointError(
                        f"The model's {name!r} is no weight of the architecture in the config. Check that the config "
                        "is this model's, and merge any adapters first."
                    )
                prefix = f"model.layers.{numbers[int(layer[1])]}." if layer else ""
                yield self._weight(name, parameter, rule, prefix, TensorParallelRank(rank, count, interleaved=is_core))

    def other_constants(self) -> Iterator[str]:
        """Where the model computes otherwise than the config says. The weights fit all the same."""
        bare = self._bare[0]
        own = {"rope_theta": getattr(bare, "rotary_base", None)}
        own["rms_norm_eps"] = getattr(getattr(bare, "config", None), "layernorm_epsilon", None)
        for name, value in self._geometry.constants.items():
            if None not in (value, own[name]) and value != own[name]:
                yield f"The config has {name}={value}, but the model was built with {own[name]}, so its outputs differ."

    def _weight(self, name: str, parameter: torch.Tensor, rule: Rule, prefix: str, share: TensorParallelRank) -> Weight:
        data = parameter.detach()
        weights = self._geometry.map(rule, share, prefix, name, DTYPE_NAME[data.dtype], tuple(data.shape))
        views = mapped_views(weights, {name: data})
        rows = sum(box.shape[0] for view in views.values() for box, _ in view.pieces)
        padding = data[rows:] if rule.split == "vocabulary" else None
        return Weight(name, parameter, views, padding)

    def _core_layers(self, bare: Any) -> list[int]:
        own = {"num_layers": bare.config.num_layers, **meaning_of(bare)}
        check_meaning(
            own, {"num_layers": self._geometry.layers, **self._geometry.meaning}, "model", "Hugging Face config"
        )
        return [layer.layer_number - 1 for layer in bare.decoder.layers]

    def _verl_layers(self, bare: nn.Module, position: int) -> range:
        stage, stages = (getattr(self._groups, f"get_pipeline_model_parallel_{w}")() for w in ("rank", "world_size"))
        total, chunks = self._geometry.layers, len(self._bare)
        own = len({layer[1] for name, _ in bare.named_parameters() if (layer := _LAYER.fullmatch(name))})
        if own * stages * chunks != total:
            raise CheckpointError(
                f"The config's {total} layers cannot be split over {stages} stages of {chunks} chunks, when "
                f"'model.layers' of this chunk has {own}. Check the config and the pipeline sizes."
            )
        first = position * (total // chunks) + stage * own
        return range(first, first + own)


def _by_name(rules: tuple[Rule, ...], is_core: bool) -> dict[str, Rule]:
    return {name: rule for rule in rules for name in (rule.core if is_core else (rule.verl,))}
