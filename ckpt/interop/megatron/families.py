"""For each family of models, which Hugging Face weights make up each of Megatron's. Both directions read this."""

from __future__ import annotations

from typing import Literal, NamedTuple

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Rule(NamedTuple):
    parts: dict[str, tuple[str, ...]]
    """The Hugging Face weights, in the order in which they are fused, each with the names of its dimensions."""
    split: Literal["not", "rows", "columns", "vocabulary", "heads"]
    """How tensor parallelism splits it."""
    core: tuple[str, ...]
    """Its name in GPTModel: with local layers, and with Transformer Engine's if that is another."""
    fused: str | None = None
    """Its name in verl's layout, which keeps Hugging Face's for a weight of one part."""
    only_if: str | None = None
    """The setting of the config on which it depends."""

    @property
    def verl(self) -> str:
        return self.fused or next(iter(self.parts))

    def bias(self, only_if: str | None = None) -> Rule:
        def renamed(name: str) -> str:
            return name.removesuffix("weight") + "bias"

        parts = {renamed(name): dims[:1] for name, dims in self.parts.items()}
        split = "not" if self.split == "columns" else self.split
        return Rule(parts, split, tuple(map(renamed, self.core)), self.fused and renamed(self.fused), only_if)


OUTSIDE_LAYERS = (
    Rule({EMBEDDING: ("vocabulary", "hidden")}, "vocabulary", ("embedding.word_embeddings.weight",)),
    Rule({"model.norm.weight": ("hidden",)}, "not", ("decoder.final_layernorm.weight",)),
    Rule({HEAD: ("vocabulary", "hidden")}, "vocabulary", ("output_layer.weight",)),
)

_QKV = Rule(
    {
        "self_attn.q_proj.weight": ("queries", "hidden"),
        "self_attn.k_proj.weight": ("keys", "hidden"),
        "self_attn.v_proj.weight": ("keys", "hidden"),
    },
    "heads",
    ("self_attention.linear_qkv.weight",),
    "self_attn.qkv_proj.weight",
)
_OUTPUT = Rule({"self_attn.o_proj.weight": ("hidden", "queries")}, "columns", ("self_attention.linear_proj.weight",))
_GATE_UP = Rule(
    {"mlp.gate_proj.weight": ("intermediate", "hidden"), "mlp.up_proj.weight": ("intermediate", "hidden")},
    "rows",
    ("mlp.linear_fc1.weight",),
    "mlp.gate_up_proj.weight",
)
_DOWN = Rule({"mlp.down_proj.weight": ("hidden", "intermediate")}, "columns", ("mlp.linear_fc2.weight",))
_LAYER = (
    Rule(
        {"input_layernorm.weight": ("hidden",)},
        "not",
        ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
    ),
    _QKV,
    _OUTPUT,
    Rule(
        {"post_attention_layernorm.weight": ("hidden",)},
        "not",
        ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
    ),
    _GATE_UP,
    _DOWN,
)
_ATTENTION_BIASES = (_QKV.bias("attention_bias"), _OUTPUT.bias("attention_bias"))

FAMILIES: dict[str, tuple[Rule, ...]] = {
    "qwen2": (*_LAYER, _QKV.bias()),
    "qwen3": (
        *_LAYER,
        *_ATTENTION_BIASES,
        Rule({"self_attn.q_norm.weight": ("head",)}, "not", ("self_attention.q_layernorm.weight",)),
        Rule({"self_attn.k_norm.weight": ("head",)}, "not", ("self_attention.k_layernorm.weight",)),
    ),
    "llama": (*_LAYER, *_ATTENTION_BIASES, _GATE_UP.bias("mlp_bias"), _DOWN.bias("mlp_bias")),
}
"""The weights of one layer, by the config's `model_type`."""
