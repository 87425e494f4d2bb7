"""A live Megatron model as boxes of Hugging Face's weights, on the model's own memory."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError
from ckpt.core.extras import import_extra
from ckpt.core.memory import DTYPE_NAME
from ckpt.core.weight_map import MappedWeight
from ckpt.interop.megatron.families import FURTHER_TOKENS, OUTSIDE_LAYERS
from ckpt.interop.megatron.geometry import Geometry, TensorParallelRank
from ckpt.interop.megatron.rules import EXPERT, Rule
from ckpt.interop.megatron.state.classes import is_a, wrappers_of
from ckpt.interop.megatron.state.meaning import check_meaning, meaning_of
from ckpt.interop.weights.maps import chunks_of
from ckpt.state.tensors import LocalTensor, mapped_views, memory

_LAYER = re.compile(r"(?:decoder|model)\.layers\.(\d+)\.(.+)")
VALUE_HEAD = re.compile(r"(?:output_layer|lm_head)\.(weight|bias)")


class Weight(NamedTuple):
    """One of the model's parameters, or a buffer that Hugging Face stores as a weight."""

    name: str
    parameter: torch.Tensor
    views: dict[str, LocalTensor]
    """What it holds of each weight, by Hugging Face's names."""
    padding: torch.Tensor | None = None


class _Place(NamedTuple):
    """Where a rule's parts lie in a parameter: all over it, or at this index of a stack of experts."""

    rule: Rule
    at: Shape = ()
    is_of_expert: bool = False


class LiveModel:
    """This rank's chunks: GPTModels, or older verl releases' own models, which keep Hugging Face's names."""

    def __init__(self, chunks: Any, geometry: Geometry, value_head: bool) -> None:
        self.chunks = chunks_of(chunks)
        self._bare = [wrappers_of(chunk)[-1] for chunk in self.chunks]
        self._geometry, self._value_head = geometry, value_head
        self._groups = import_extra("megatron.core.parallel_state", "megatron", "A Megatron model")
        if not self._groups.model_parallel_is_initialized():
            raise CheckpointError("Megatron's groups do not exist. Call parallel_state.initialize_model_parallel().")
        self.shares_embedding = any(getattr(bare, "share_embeddings_and_output_weights", False) for bare in self._bare)

    def weights(self) -> Iterator[Weight]:
        for position, bare in enumerate(self._bare):
            is_core = hasattr(bare, "decoder")
            numbers = self._core_layers(bare) if is_core else self._verl_layers(bare, position)
            outside = _by_name(OUTSIDE_LAYERS, is_core)
            inside = [
                _by_name(self._geometry.rules(number, self._geometry.family.fusions), is_core, _experts_of(bare, own))
                for own, number in enumerate(numbers)
            ]
            for name, parameter in (*bare.named_parameters(remove_duplicate=False), *_router_biases(bare)):
                if name.startswith(FURTHER_TOKENS):
                    continue
                data, layer = memory(parameter, name), _LAYER.fullmatch(name)
                if self._value_head and (head := VALUE_HEAD.fullmatch(name)):
                    if data.shape[0] != 1:
                        raise CheckpointError(f"{name!r} has {len(data)} rows, and a value model's head has one.")
                    whole = LocalTensor(data.dtype, tuple(data.shape), [(Box.whole(data.shape), data)])
                    yield Weight(name, parameter, {f"lm_head.{head[1]}": whole})
                    continue
                if (places := inside[int(layer[1])].get(layer[2]) if layer else outside.get(name)) is None:
                    raise CheckpointError(
                        f"The model's {name!r} is no weight of the architecture in the config. Check that the config "
                        "is this model's, and merge any adapters first."
                    )
                prefix = f"model.layers.{numbers[int(layer[1])]}." if layer else ""
                yield self._weight(name, parameter, places, prefix, is_core)

    def other_constants(self) -> Iterator[str]:
        bare = self._bare[0]
        settings = getattr(getattr(bare, "config", None), "__dict__", {})  # Latent attention has a base of its own.
        if any(getattr(bare, "mtp_process", False) for bare in self._bare):
            yield "The layers for multi-token prediction are not loaded, and stay as they are."
        yield from self._geometry.other_constants({"rotary_base": getattr(bare, "rotary_base", None), **settings})

    def _weight(self, name: str, parameter: torch.Tensor, places: list[_Place], prefix: str, is_core: bool) -> Weight:
        data, weights = parameter.detach(), dict[str, MappedWeight]()
        kind = "expert_tensor" if places[0].is_of_expert else "tensor_model"
        rank, count = (getattr(self._groups, f"get_{kind}_parallel_{what}")() for what in ("rank", "world_size"))
        share = TensorParallelRank(rank, count, interleaved=is_core)
        for rule, index, _ in places:
            shape = tuple(data.shape[len(index) :])
            weights |= self._geometry.map(rule, share, prefix, name, DTYPE_NAME[data.dtype], shape, index)
        views = mapped_views(weights, {name: data})
        rows = sum(box.shape[0] for view in views.values() for box, _ in view.pieces)
        return Weight(name, parameter, views, data[rows:] if places[0].rule.split == "vocabulary" else None)

    def _core_layers(self, bare: Any) -> list[int]:
        own = {"num_layers": bare.config.num_layers, **meaning_of(bare)}
        check_meaning(
            own, {"num_layers": self._geometry.size("layers"), **self._geometry.meaning}, "model", "Hugging Face config"
        )
        return [layer.layer_number - 1 for layer in bare.decoder.layers]

    def _verl_layers(self, bare: nn.Module, position: int) -> range:
        stage, stages = (getattr(self._groups, f"get_pipeline_model_parallel_{w}")() for w in ("rank", "world_size"))
        total, chunks = self._geometry.size("layers"), len(self._bare)
        own = len({layer[1] for name, _ in bare.named_parameters() if (layer := _LAYER.fullmatch(name))})
        if own * stages * chunks != total:
            raise CheckpointError(
                f"The config's {total} layers cannot be split over {stages} stages of {chunks} chunks, when "
                f"'model.layers' of this chunk has {own}. Check the config and the pipeline sizes."
            )
        first = position * (total // chunks) + stage * own
        return range(first, first + own)


def _by_name(rules: Sequence[Rule], is_core: bool, experts: Sequence[int] = ()) -> dict[str, list[_Place]]:
    """`experts` are the numbers of this rank's, which its parameters' names count from 0."""
    places: dict[str, list[_Place]] = {}
    for rule in rules:
        for name in rule.core if is_core else (rule.verl,):
            if not rule.is_per_expert:
                places[name] = [_Place(rule)]
            for own, expert in enumerate(experts if rule.is_per_expert else ()):
                place = _Place(rule.of_expert(expert), () if EXPERT in name else (own,), is_of_expert=True)
                places.setdefault(name.format(expert=own), []).append(place)
    return places


def _experts_of(bare: Any, layer: int) -> Sequence[int]:
    return getattr(bare.decoder.layers[layer].mlp, "local_expert_indices", ()) if hasattr(bare, "decoder") else ()


def _router_biases(bare: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A cast of the model rounds them, and Megatron makes them float32 again only when it next uses them."""
    for name, module in bare.named_modules():
        router: Any = module
        if is_a(router, "TopKRouter") and router.expert_bias is not None:
            router._maintain_float32_expert_bias()
            yield f"{name}.expert_bias", router.expert_bias
