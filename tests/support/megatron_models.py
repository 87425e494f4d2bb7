"""Megatron's counterparts of Hugging Face models, at any layout, and what they compute."""

import contextlib
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from torch import nn

from tests.support.megatron_cpu import cuda_stand_ins

TOKENS = torch.tensor([[0, 96, 48, 55, 56, 3], [95, 7, 64, 31, 32, 1]])
"""From both ends of the tiny vocabulary, and from where ranks' shares of it meet."""

_TINY = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}


def tiny_model(model_type, **settings):
    """A transformers model in which no two weights are alike: norms of one and biases of zero would hide a mix-up."""
    import transformers  # Here, since ranks that only build Megatron's models would spend a second on it.

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_TINY | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, mean=1.0 if "norm" in name else 0.0, std=0.1)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            nn.init.normal_(buffer, std=0.1)
    return model.eval()


def use_layout(tp=1, pp=1, vpp=None, ep=1, etp=None):
    """Arrange all ranks anew. Those that are left over become data-parallel replicas."""
    layout = (tp, pp, vpp)
    if parallel_state.model_parallel_is_initialized() and (*layout, ep, etp or tp) == (*_layout(), *_expert_layout()):
        return
    # Megatron only forgets its groups, and the threads of each would go on polling.
    groups = {id(group): group for group in vars(parallel_state).values() if isinstance(group, dist.ProcessGroup)}
    dist.barrier()
    with cuda_stand_ins():
        parallel_state.destroy_model_parallel()
        for group in groups.values():
            with contextlib.suppress(ValueError):  # It has destroyed this one itself.
                dist.destroy_process_group(group)
        parallel_state.initialize_model_parallel(
            *layout, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp, create_gloo_process_groups=False
        )


def gpt_chunks(config, *, dtype=torch.float32, transformer_engine_names=False, value_head=False, vocab_multiple=8):
    """This rank's `GPTModel`s for a transformers config, with random weights."""
    settings = _settings(config, dtype)
    chunks = []
    for vp_stage, first, last in _stages():
        if settings.num_moe_experts:
            spec = get_gpt_decoder_block_spec(settings, False, normalization="RMSNorm", vp_stage=vp_stage)
            for layer in spec.layer_specs if settings.multi_latent_attention else ():
                layer.submodules.self_attention.submodules.core_attention = _CausalAttention
        else:
            spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=settings.qk_layernorm)
        with cuda_stand_ins():
            chunk = GPTModel(
                settings,
                spec,
                _padded_vocabulary(config, vocab_multiple),
                config.max_position_embeddings,
                pre_process=first,
                post_process=last,
                parallel_output=False,
                share_embeddings_and_output_weights=config.tie_word_embeddings and not value_head,
                position_embedding_type="rope",
                rotary_base=config.rope_parameters["rope_theta"],
                vp_stage=vp_stage,
            )
        if value_head and last:
            chunk.output_layer = nn.Linear(config.hidden_size, 1, bias=False)
        if transformer_engine_names:
            for layer in chunk.decoder.layers:
                _fuse_norm(layer, "input_layernorm", layer.self_attention.linear_qkv)
                _fuse_norm(layer, "pre_mlp_layernorm", layer.mlp.linear_fc1)
        chunks.append(_randomised(chunk, dtype))
    return chunks


def verl_chunks(config, *, dtype=torch.float32, value_head=False, vocab_multiple=8):
    """This rank's modules with the names and shapes of verl's models. They hold weights, and cannot be run."""
    (tp, pp, vpp), hidden, head_dim = _layout(), config.hidden_size, _head_dim(config)
    vocabulary, biased = _padded_vocabulary(config, vocab_multiple), getattr(config, "mlp_bias", False)
    shared = {"config": ModelParallelConfig(**_parallel_settings(dtype)), "init_method": nn.init.normal_}

    def column(rows, bias, **options):
        return ColumnParallelLinear(hidden, rows, bias=bias, **shared, **options)

    def row(columns):
        return RowParallelLinear(columns, hidden, bias=biased, input_is_parallel=True, skip_bias_add=False, **shared)

    def layer():
        heads, kv_heads = config.num_attention_heads, max(config.num_key_value_heads, tp)
        attention = _module(
            qkv_proj=column((heads + 2 * kv_heads) * head_dim, biased or config.model_type == "qwen2"),
            o_proj=row(heads * head_dim),
        )
        if config.model_type == "qwen3":
            attention.q_norm, attention.k_norm = nn.RMSNorm(head_dim), nn.RMSNorm(head_dim)
        mlp = _module(
            gate_up_proj=column(2 * config.intermediate_size, biased),
            down_proj=row(config.intermediate_size),
        )
        return _module(
            input_layernorm=nn.RMSNorm(hidden),
            self_attn=attention,
            post_attention_layernorm=nn.RMSNorm(hidden),
            mlp=mlp,
        )

    chunks = []
    for _, first, last in _stages():
        with cuda_stand_ins():
            layers = nn.ModuleList(layer() for _ in range(config.num_hidden_layers // (pp * (vpp or 1))))
            chunk = _module(model=_module(layers=layers))
            chunk.share_embeddings_and_output_weights = config.tie_word_embeddings and not value_head
            if first:
                chunk.model.embed_tokens = VocabParallelEmbedding(vocabulary, hidden, **shared)
            if last:
                chunk.model.norm = nn.RMSNorm(hidden)
                borrowed = first and config.tie_word_embeddings
                chunk.lm_head = (
                    nn.Linear(hidden, 1, bias=False)
                    if value_head
                    else column(vocabulary, False, skip_weight_param_allocation=borrowed)
                )
        chunks.append(_randomised(chunk, dtype))
    return chunks


def pipeline_logits(chunks, tokens=TOKENS):
    """Run every stage of every chunk in turn. Collective; all ranks get the logits, with the vocabulary's padding."""
    group = parallel_state.get_pipeline_model_parallel_group()
    batch, length = tokens.shape
    positions = torch.arange(length).expand(batch, length)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    passed = [None]
    for chunk in chunks:
        for rank in dist.get_process_group_ranks(group):
            if rank == dist.get_rank():
                chunk.set_input_tensor(passed[0])
                with cuda_stand_ins(), _tracker_on_loan(), torch.no_grad():
                    passed = [chunk.eval()(tokens, positions, future)]
            dist.broadcast_object_list(passed, src=rank, group=group)
    return passed[0]


def weights_of(chunks):
    """A copy of this rank's parameters, by chunk number and name."""
    return {
        (index, name): parameter.detach().clone()
        for index, chunk in enumerate(chunks)
        for name, parameter in chunk.named_parameters()
    }


@contextlib.contextmanager
def _tracker_on_loan():
    """Attention wants a seeded RNG tracker even with no dropout. ckpt must not, so the seed does not outlast it."""
    tracker = get_cuda_rng_tracker()
    if tracker.is_initialized():
        yield
        return
    tracker.add("model-parallel-rng", 0)
    try:
        yield
    finally:
        tracker.reset()


def _layout():
    return (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_virtual_pipeline_model_parallel_world_size(),
    )


def _expert_layout():
    return parallel_state.get_expert_model_parallel_world_size(), parallel_state.get_expert_tensor_parallel_world_size()


def _stages():
    """For each chunk of this rank: its virtual stage, whether it starts the model, and whether it ends it."""
    (_, pp, vpp), stage = _layout(), parallel_state.get_pipeline_model_parallel_rank()
    for index in range(vpp or 1):
        yield index if vpp else None, (index, stage) == (0, 0), (index + 1, stage + 1) == (vpp or 1, pp)


def _padded_vocabulary(config, multiple):
    step = multiple * parallel_state.get_tensor_model_parallel_world_size()
    return math.ceil(config.vocab_size / step) * step


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _parallel_settings(dtype):
    tp, pp, vpp = _layout()
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "use_cpu_initialization": True,
        "perform_initialization": False,
    }


def _settings(config, dtype):
    dense = dict(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=_head_dim(config),
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        qk_layernorm=config.model_type in ("qwen3", "qwen3_moe", "deepseek_v3"),
        gated_linear_unit=True,
        activation_func=F.silu,
        add_qkv_bias=config.model_type in ("qwen2", "qwen2_moe"),
        add_bias_linear=getattr(config, "mlp_bias", False),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **_parallel_settings(dtype),
    )
    kind = MLATransformerConfig if config.model_type == "deepseek_v3" else TransformerConfig
    return kind(**dense | _settings_of_experts(config))


def _settings_of_experts(config):
    if not hasattr(config, "num_experts_per_tok"):
        return {}
    layers, (ep, etp) = range(config.num_hidden_layers), _expert_layout()
    settings = {
        "num_moe_experts": getattr(config, "num_experts", None) or config.num_local_experts,
        "moe_ffn_hidden_size": getattr(config, "moe_intermediate_size", config.intermediate_size),
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not getattr(config, "norm_topk_prob", True),
        "moe_token_dispatcher_type": "alltoall",
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
    }
    if getattr(config, "mlp_only_layers", None):
        settings["moe_layer_freq"] = [int(layer not in config.mlp_only_layers) for layer in layers]
    if config.model_type == "qwen2_moe":
        width = config.shared_expert_intermediate_size
        settings |= {"moe_shared_expert_intermediate_size": width, "moe_shared_expert_gate": True}
    if config.model_type == "deepseek_v3":
        settings |= {
            "moe_layer_freq": [int(layer >= config.first_k_dense_replace) for layer in layers],
            "moe_shared_expert_intermediate_size": config.n_shared_experts * config.moe_intermediate_size,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": config.routed_scaling_factor,
            "moe_router_num_groups": config.n_group,
            "moe_router_group_topk": config.topk_group,
            "q_lora_rank": config.q_lora_rank,
            "kv_lora_rank": config.kv_lora_rank,
            "qk_head_dim": config.qk_nope_head_dim,
            "qk_pos_emb_head_dim": config.qk_rope_head_dim,
            "v_head_dim": config.v_head_dim,
            "kv_channels": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "rope_type": "rope",
            "rotary_base": config.rope_parameters["rope_theta"],
            "rotary_scaling_factor": 1.0,
        }
    return settings


class _CausalAttention(nn.Module):
    """Only Transformer Engine's kernel takes values of another width than the keys. It has no weights."""

    def __init__(self, softmax_scale, **options):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *args, **kwargs):
        heads = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        return F.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale).permute(2, 0, 1, 3).flatten(2)


def _fuse_norm(layer, name, linear):
    """Transformer Engine, which needs a GPU, keeps a norm inside the linear layer that follows it."""
    norm = getattr(layer, name)
    setattr(layer, name, IdentityOp())
    linear.layer_norm_weight = norm.weight
    linear.register_forward_pre_hook(
        lambda self, inputs: (F.rms_norm(inputs[0], norm.normalized_shape, self.layer_norm_weight, norm.eps),)
    )


def _module(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def _randomised(chunk, dtype):
    for parameter in chunk.to(dtype).parameters():
        nn.init.uniform_(parameter, -1, 1)
    return chunk
