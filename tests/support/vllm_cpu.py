"""Lets vLLM's official wheel, whose compiled kernels are all for CUDA, run on a CPU. Import this before vLLM.

Only kernels are replaced, by plain torch. The models, weight loaders, tensor parallelism, scheduler and prefix cache
are vLLM's own. Its CPU worker accepts `sleep` and `wake_up`, but frees nothing.
"""

import os

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "WARNING"),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
os.environ.update(ENVIRONMENT)

import torch  # noqa: E402
from vllm import LLM, ModelRegistry, _custom_ops  # noqa: E402
from vllm.platforms.cpu import CpuPlatform  # noqa: E402
from vllm.v1.worker.block_table import BlockTable  # noqa: E402

_OPERATORS = torch.library.Library("_C", "FRAGMENT")


class StandIns:
    """Adds nothing to a worker, but makes one in another process import this module."""


def engine(model, *, multiprocess=False, **options):
    """A `vllm.LLM` in fp32 that starts from dummy weights. `options` are those of `LLM`, and override these."""
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING=str(int(multiprocess)))
    defaults = {
        "load_format": "dummy",
        "dtype": "float32",
        "max_model_len": 512,
        "kv_cache_memory_bytes": 1 << 27,
        "enforce_eager": True,
        "worker_extension_cls": f"{__name__}.StandIns",
        "compilation_config": {"custom_ops": ["none"]},
    }
    return LLM(str(model), **defaults | options)


def _nothing(*args, **kwargs):
    pass


def _gated_silu(result, gate_and_up):
    width = result.shape[-1]
    torch.mul(torch.nn.functional.silu(gate_and_up[..., :width]), gate_and_up[..., width:], out=result)


def _draw(scores, seeds):
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    rows = zip(scores.softmax(-1), generators, strict=True)
    return torch.cat([torch.multinomial(row, 1, generator=generator) for row, generator in rows])


def _assign_slots(table, request_count, starts, positions):
    """Where in the cache each scheduled token goes."""
    requests = torch.repeat_interleave(starts[: request_count + 1].diff().long())
    positions = positions[: len(requests)]
    blocks = table.block_table.gpu[requests, positions // table.block_size]
    table.slot_mapping.gpu[: len(requests)] = positions % table.block_size + blocks.long() * table.block_size


def _remember(keys, values, key_cache, value_cache, slots, *args, **kwargs):
    """A cache is [block, head, token of the block, channel]."""
    for new, cache in ((keys, key_cache), (values, value_cache)):
        by_token = cache.transpose(1, 2)
        by_token[slots // by_token.shape[1], slots % by_token.shape[1]] = new[: len(slots)]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    extras = (options["alibi_slopes"], options["s_aux"], options["softcap"] or None)
    if not options["causal"] or options["sliding_window"] != -1 or any(extra is not None for extra in extras):
        raise NotImplementedError("The stand-in has plain causal attention only.")
    block_size, heads_per_key = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[request : request + 2].tolist())
        seen = torch.arange(length)
        blocks = block_table[request, seen // block_size]
        keys, values = (
            cache[blocks, :, seen % block_size].repeat_interleave(heads_per_key, dim=1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhc,khc->hqk", query[rows], keys) * scale
        is_later = seen > seen[length - scores.shape[1] :, None]
        output[rows] = torch.einsum("hqk,khc->qhc", scores.masked_fill(is_later, -torch.inf).softmax(-1), values)


def _install():
    for name, signature, function in (
        ("init_cpu_memory_env", "(int[] numa_nodes) -> ()", _nothing),
        ("greedy_argmax", "(Tensor scores) -> Tensor", lambda scores: torch.argmax(scores, dim=-1)),
        ("fused_gumbel_argmax", "(Tensor scores, Tensor seeds) -> Tensor", _draw),
        ("silu_and_mul", "(Tensor(r!) result, Tensor gate_and_up) -> ()", _gated_silu),
    ):
        _OPERATORS.define(name + signature)
        _OPERATORS.impl(name, function, "CompositeExplicitAutograd")
    _custom_ops.cpu_attn_get_scheduler_metadata = _nothing
    _custom_ops.cpu_attn_reshape_and_cache = _remember
    _custom_ops.cpu_attention_with_kv_cache = _attend
    BlockTable.compute_slot_mapping = _assign_slots
    CpuPlatform.is_sleep_mode_available = lambda self: True

    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.model_executor.models.qwen2 import Qwen2ForCausalLM

    # vLLM would start a new interpreter to inspect a model that it knows only by name.
    for model in (LlamaForCausalLM, Qwen2ForCausalLM):
        ModelRegistry.register_model(model.__name__, model)


_install()
