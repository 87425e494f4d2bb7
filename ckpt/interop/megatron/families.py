"""For each family of models, which Hugging Face weights make up each of Megatron's. Both directions read this.

A new family is an entry of `FAMILIES`, with any new dimensions in `SIZES`. No other file knows a family.
"""

from __future__ import annotations

from collections.abc import Callable

from ckpt.interop.megatron.rules import Config, Family, Rule

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FURTHER_TOKENS = "mtp."
"""Megatron's layers for multi-token prediction, which transformers' models do not have."""


def _size(*names: str) -> Callable[[Config], int]:
    return lambda config: config.size(*names)


def _for_all_heads(*names: str) -> Callable[[Config], int]:
    return lambda config: SIZES["heads"](config) * sum(map(config.size, names))


SIZES: dict[str, Callable[[Config], int]] = {
    "one": lambda c: 1,
    "hidden": _size("hidden_size"),
    "vocabulary": _size("vocab_size"),
    "layers": _size("num_hidden_layers"),
    "heads": _size("num_attention_heads"),
    "groups": _size("num_key_value_heads", "num_attention_heads"),
    "head": lambda c: c.size("head_dim", default=SIZES["hidden"](c) // SIZES["heads"](c)),
    "queries": lambda c: SIZES["heads"](c) * SIZES["head"](c),
    "keys": lambda c: SIZES["groups"](c) * SIZES["head"](c),
    "intermediate": _size("intermediate_size"),
    "experts": _size("num_experts", "n_routed_experts", "num_local_experts"),
    "expert width": _size("moe_intermediate_size", "intermediate_size"),
    "shared width": _size("shared_expert_intermediate_size"),
    "shared widths": lambda c: c.size("n_shared_experts") * SIZES["expert width"](c),
    "query latent": _size("q_lora_rank"),
    "latent": _size("kv_lora_rank"),
    "latent and rotary": lambda c: c.size("kv_lora_rank") + c.size("qk_rope_head_dim"),
    "latent queries": _for_all_heads("qk_nope_head_dim", "qk_rope_head_dim"),
    "keys and values": _for_all_heads("qk_nope_head_dim", "v_head_dim"),
    "values": _for_all_heads("v_head_dim"),
}
"""The named dimensions."""

OUTSIDE_LAYERS = (
    Rule({EMBEDDING: ("vocabulary", "hidden")}, "vocabulary", ("embedding.word_embeddings.weight",)),
    Rule({"model.norm.weight": ("hidden",)}, "not", ("decoder.final_layernorm.weight",)),
    Rule({HEAD: ("vocabulary", "hidden")}, "vocabulary", ("output_layer.weight",)),
)


def _norm(name: str, size: str, own: str, *before: str) -> Rule:
    """Transformer Engine makes a norm a part of the linear layer that it comes `before`."""
    core = (f"{own}.weight", *(f"{linear}.layer_norm_weight" for linear in before))
    return Rule({f"{name}.weight": (size,)}, "not", core)


def _mlp(name: str, width: str, core: str) -> tuple[Rule, Rule]:
    gate_up = {f"{name}.{part}_proj.weight": (width, "hidden") for part in ("gate", "up")}
    return (
        Rule(gate_up, "rows", (f"{core}.linear_fc1.weight",), f"{name}.gate_up_proj.weight"),
        Rule({f"{name}.down_proj.weight": ("hidden", width)}, "columns", (f"{core}.linear_fc2.weight",)),
    )


def _routed(block: str = "mlp", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> list[Rule]:
    def core(linear: str) -> tuple[str, ...]:
        live = (f"local_experts.{{expert}}.{linear}.weight", f"{linear}.weight{{expert}}", f"{linear}.weight")
        stored = (f"experts.{linear}.weight", f"experts.{{expert}}.{linear}.weight")
        return tuple(f"mlp.experts.{name}" for name in (*stored, *live))

    expert = f"{block}.experts.{{expert}}"
    first = {f"{expert}.{part}.weight": ("expert width", "hidden") for part in (gate, up)}
    second = {f"{expert}.{down}.weight": ("hidden", "expert width")}
    return [
        Rule(
            {f"{block}.gate.weight": ("experts", "hidden")}, "not", ("mlp.router.weight",), in_memory="mlp.gate.weight"
        ),
        Rule(first, "rows", core("linear_fc1"), in_memory="mlp.experts.gate_up_proj"),
        Rule(second, "columns", core("linear_fc2"), in_memory="mlp.experts.down_proj"),
    ]


# Attention.

_NORMS = (
    _norm(
        "input_layernorm",
        "hidden",
        "input_layernorm",
        "self_attention.linear_qkv",
        "self_attention.linear_qkv_down_proj",
    ),
    _norm("post_attention_layernorm", "hidden", "pre_mlp_layernorm", "mlp.linear_fc1"),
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
_ATTENTION = (*_NORMS, _QKV, _OUTPUT)
_LLAMA = (*_ATTENTION, _QKV.bias("attention_bias"), _OUTPUT.bias("attention_bias"))
_QWEN2 = (*_ATTENTION, _QKV.bias("qkv_bias"))
_QWEN3 = (
    *_LLAMA,
    _norm("self_attn.q_norm", "head", "self_attention.q_layernorm"),
    _norm("self_attn.k_norm", "head", "self_attention.k_layernorm"),
)
_HEADS = {"num_attention_heads": SIZES["heads"], "num_query_groups": SIZES["groups"], "kv_channels": SIZES["head"]}

_QUERY_DOWN = {"self_attn.q_a_proj.weight": ("query latent", "hidden")}
_KEYS_DOWN = {"self_attn.kv_a_proj_with_mqa.weight": ("latent and rotary", "hidden")}
_LATENT_QUERIES = (
    Rule(_QUERY_DOWN, "rows or not", ("self_attention.linear_q_down_proj.weight",)),
    _norm("self_attn.q_a_layernorm", "query latent", "self_attention.q_layernorm", "self_attention.linear_q_up_proj"),
    Rule(
        {"self_attn.q_b_proj.weight": ("latent queries", "query latent")},
        "rows",
        ("self_attention.linear_q_up_proj.weight",),
    ),
)
_LATENT = (
    *_NORMS,
    *(rule._replace(only_if=lambda c: c["q_lora_rank"]) for rule in _LATENT_QUERIES),
    Rule(
        {"self_attn.q_proj.weight": ("latent queries", "hidden")},
        "rows",
        ("self_attention.linear_q_proj.weight",),
        only_if=lambda c: not c["q_lora_rank"],
    ),
    Rule(_KEYS_DOWN, "rows or not", ("self_attention.linear_kv_down_proj.weight",)),
    _norm("self_attn.kv_a_layernorm", "latent", "self_attention.kv_layernorm", "self_attention.linear_kv_up_proj"),
    Rule(
        {"self_attn.kv_b_proj.weight": ("keys and values", "latent")},
        "rows",
        ("self_attention.linear_kv_up_proj.weight",),
    ),
    _OUTPUT._replace(parts={"self_attn.o_proj.weight": ("hidden", "values")}),
)

# Feed-forward layers.

_MLP = _mlp("mlp", "intermediate", "mlp")
_TOP_K = {"moe_router_topk": lambda c: c["num_experts_per_tok"]}
_QWEN_ROUTER = {**_TOP_K, "moe_router_pre_softmax": lambda c: not c["norm_topk_prob"]}


def _is_sparse_in_qwen(config: Config, layer: int) -> bool:
    return layer not in (config["mlp_only_layers"] or ()) and not (layer + 1) % config.size(
        "decoder_sparse_step", default=1
    )


FAMILIES: dict[str, Family] = {
    "qwen2": Family(_QWEN2, _MLP, defaults={"qkv_bias": True}, meaning=_HEADS),
    "qwen3": Family(_QWEN3, _MLP, meaning=_HEADS),
    "llama": Family(_LLAMA, (*_MLP, *(rule.bias("mlp_bias") for rule in _MLP)), meaning=_HEADS),
    "qwen2_moe": Family(
        _QWEN2,
        _MLP,
        (
            *_routed(),
            *_mlp("mlp.shared_expert", "shared width", "mlp.shared_experts"),
            Rule({"mlp.shared_expert_gate.weight": ("one", "hidden")}, "not", ("mlp.shared_experts.gate_weight",)),
        ),
        _is_sparse_in_qwen,
        defaults={"qkv_bias": True},
        meaning=_HEADS,
        constants=_QWEN_ROUTER,
    ),
    "qwen3_moe": Family(_QWEN3, _MLP, (*_routed(),), _is_sparse_in_qwen, meaning=_HEADS, constants=_QWEN_ROUTER),
    "mixtral": Family(
        _ATTENTION,
        (),
        (*_routed("block_sparse_moe", gate="w1", up="w3", down="w2"),),
        meaning=_HEADS,
        constants={**_TOP_K, "moe_router_pre_softmax": lambda c: False},
    ),
    "deepseek_v3": Family(
        _LATENT,
        _MLP,
        (
            *_routed(),
            Rule({"mlp.gate.e_score_correction_bias": ("experts",)}, "not", ("mlp.router.expert_bias",)),
            *(
                rule._replace(only_if=lambda c: c["n_shared_experts"])
                for rule in _mlp("mlp.shared_experts", "shared widths", "mlp.shared_experts")
            ),
        ),
        lambda c, layer: layer >= c["first_k_dense_replace"],
        fusions=(
            Rule(
                {**_QUERY_DOWN, **_KEYS_DOWN},
                "rows or not",
                ("self_attention.linear_qkv_down_proj.weight",),
                only_if=lambda c: c["q_lora_rank"],
            ),
        ),
        defaults={"first_k_dense_replace": 3},
        meaning={
            "num_attention_heads": SIZES["heads"],
            "qk_head_dim": _size("qk_nope_head_dim"),
            "qk_pos_emb_head_dim": _size("qk_rope_head_dim"),
            "v_head_dim": _size("v_head_dim"),
        },
        constants={
            **_TOP_K,
            "moe_router_score_function": lambda c: "sigmoid",
            "moe_router_topk_scaling_factor": lambda c: c["routed_scaling_factor"],
            "moe_router_num_groups": lambda c: c["n_group"],
            "moe_router_group_topk": lambda c: c["topk_group"],
            "rotary_scaling_factor": lambda c: (c["rope_parameters"] or c["rope_scaling"] or {}).get("factor"),
        },
        fixed={"rope_interleave": True, "norm_topk_prob": True},
    ),
}
"""By the config's `model_type`."""
