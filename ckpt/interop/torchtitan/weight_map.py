"""Hugging Face's names for the weights in torchtitan's checkpoints of Llama and of dense Qwen3 models."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.weight_map import MappedWeight, Result, Segment
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.weights.maps import WEIGHT_MAPPERS
from ckpt.pipeline.slabs import model_prefix
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.mapped import MappedCheckpoint, weights_of

_NOT_WEIGHTS = ("optimizer.", "lr_scheduler.", "dataloader.", "train_state.", "ema.")
_OUTSIDE_LAYERS = {
    "tok_embeddings.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "lm_head.weight": "lm_head.weight",
    "output.weight": "lm_head.weight",
}
_IN_LAYERS = {
    **{f"attention.{inner}w{kind}": f"self_attn.{kind}_proj" for kind in "qkvo" for inner in ("", "qkv_linear.")},
    **{f"attention.{kind}_norm": f"self_attn.{kind}_norm" for kind in "qk"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_ROTATES_PAIRS = {"llama": True, "qwen3": False}
"""Whether torchtitan's rotary embedding takes neighbours for a pair, where transformers' takes the two halves."""


class TorchtitanMapper:
    """Gives a stored torchtitan model Hugging Face's names for an export. It maps no live model."""

    def map_live(self, chunks: Sequence[nn.Module], config: Any, ranks: Coordinator) -> None:
        return None

    def map_stored(self, checkpoint: Checkpoint, config: Callable[[], Any]) -> MappedCheckpoint | None:
        prefix = model_prefix(checkpoint.manifest)
        if (
            not {f"{prefix}tok_embeddings.weight", f"{prefix}layers.0.attention_norm.weight"}
            <= checkpoint.manifest.tensors.keys()
        ):
            return None
        settings = config()
        if (kind := settings.get("model_type")) not in _ROTATES_PAIRS:
            return None
        heads, mapped = settings["num_attention_heads"], dict[str, MappedWeight]()
        size = settings.get("head_dim") or settings["hidden_size"] // heads
        unknown = []
        for name, weight in weights_of(checkpoint, prefix).items():
            found = dict(_translated(name, weight, size, heads // (settings.get("num_key_value_heads") or heads)))
            unknown += [] if found or name.startswith(_NOT_WEIGHTS) else [name]
            for new, own in found.items():
                is_rotated = _ROTATES_PAIRS[kind] and re.search(r"\.[qk]_proj\.", new)
                mapped[new] = _with_halves(own, size) if is_rotated else own
        if unknown:
            raise CheckpointError(
                f"A {kind} model has no place for torchtitan's {enumerate_some(unknown, 3)}. Export it with "
                "torchtitan's last_save_in_hf."
            )
        return MappedCheckpoint(checkpoint, mapped)


def _translated(name: str, weight: MappedWeight, head: int, queries: int) -> Iterator[tuple[str, MappedWeight]]:
    """Hugging Face's weights for one of torchtitan's. `head` is a head's size, and `queries` the heads for each key."""
    if name in _OUTSIDE_LAYERS:
        yield _OUTSIDE_LAYERS[name], weight
    if not (match := re.fullmatch(r"layers\.(\d+)\.(.+)\.weight", name)):
        return
    named, (segment,) = f"model.layers.{match[1]}.{{}}.weight".format, weight.segments
    if match[2] in _IN_LAYERS:
        yield named(_IN_LAYERS[match[2]]), weight
    elif match[2] == "feed_forward.w13":
        whole = Box.whole(shape := weight.shape[1:])
        for index, part in enumerate(("gate", "up")):
            at = Box((index, 0, 0), (1, *shape))
            yield named(f"mlp.{part}_proj"), MappedWeight(weight.dtype, shape, [Segment(whole, segment.source, at)])
    elif match[2] == "attention.qkv_linear.wqkv":
        (rows, columns), group = weight.shape, (queries + 2) * head
        for part, first, count in (("q", 0, queries), ("k", queries, 1), ("v", queries + 1, 1)):
            size = count * head, columns
            boxes = [
                (Box((n * size[0], 0), size), Box((n * group + first * head, 0), size)) for n in range(rows // group)
            ]
            segments = [Segment(box, segment.source, at) for box, at in boxes]
            yield named(f"self_attn.{part}_proj"), MappedWeight(weight.dtype, (len(boxes) * size[0], columns), segments)


def _with_halves(weight: MappedWeight, head: int) -> MappedWeight:
    """The weight with each head's rows reordered from neighbouring pairs into two halves."""

    def reorder(tensors: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return {"weight": tensors["weight"].unflatten(0, (-1, head // 2, 2)).transpose(1, 2).flatten(0, 2)}

    return MappedWeight.of(Result({"weight": weight}, reorder, "weight"), weight.dtype, weight.shape)


WEIGHT_MAPPERS.add(TorchtitanMapper())
