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
from ckpt.interop.megatron.families import HEAD, OUTSIDE_LAYERS, Rule
from ckpt.interop.megatron.geometry import Geometry, Share
from ckpt.state.megatron.classes import wrappers_of
from ckpt.state.megatron.meaning import check_meaning, meaning_of
from ckpt.state.tensors import LocalTensor, memory

_LAYER = re.compile(r"(?:decoder|model)\.layers\.(\d+)\.(.+)")
_VALUE_HEAD = re.compile(r"(?:output_layer|lm_head)\.(weight|bias)")


class Weight(NamedTuple):
    name: str
    parameter: torch.Tensor
    views: dict[str, LocalTensor]
    """By Hugging Face's names."""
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
                if self._value_head and (head := _VALUE_HEAD.fullmatch(name)):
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
                yield self._weight(name, parameter, rule, prefix, Share(rank, count, interleaved=is_core))

    def other_constants(self) -> Iterator[str]:
        """Where the model computes otherwise than the config says. The weights fit all the same."""
        bare = self._bare[0]
        own = {"rope_theta": getattr(bare, "rotary_base", None)}
        own["rms_norm_eps"] = getattr(getattr(bare, "config", None), "layernorm_epsilon", None)
        for name, value in self._geometry.constants.items():
            if None not in (value, own[name]) and value != own[name]:
                yield f"The config has {name}={value}, but the model was built with {own[name]}, so its outputs differ."

    def _weight(self, name: str, parameter: torch.Tensor, rule: Rule, prefix: str, share: Share) -> Weight:
        data = parameter.detach()
        runs = self._geometry.runs(rule, share, name, tuple(data.shape))
        views = {prefix + part: LocalTensor(data.dtype, self._geometry.shape_of(rule, part), []) for part in rule.parts}
        for run in runs:
            views[prefix + run.part].pieces.append((run.box, data[run.at.slices(Box.whole(data.shape))]))
        padding = data[sum(run.at.shape[0] for run in runs) :] if rule.split == "vocabulary" else None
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


def chunks_of(models: Any) -> list[nn.Module]:
    chunks = list(models) if isinstance(models, list | tuple | nn.ModuleList) else [models]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise CheckpointError(f"Pass a model or the list of this rank's chunks, not {models!r:.80}.")
    return chunks


def huggingface_views(chunks: list[nn.Module], config: Any) -> tuple[dict[str, LocalTensor], set[str], bool]:
    """What this rank holds of each weight, the names that must be on some rank, and whether the head is tied."""
    geometry = Geometry.of(getattr(wrappers_of(chunks[0])[-1], "config", None) if config is None else config)
    heads = (p for chunk in chunks for name, p in chunk.named_parameters() if _VALUE_HEAD.search(name))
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
    return views, geometry.names() - ({HEAD} if tied or geometry.tied else set()), tied


def _by_name(rules: tuple[Rule, ...], is_core: bool) -> dict[str, Rule]:
    return {name: rule for rule in rules for name in (rule.core if is_core else (rule.verl,))}
