"""Load a Hugging Face folder into megatron-core's GPTModel: 4 ranks at TP2 x PP2."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist

from benchmarks import page_cache
from benchmarks.gauges import extra_memory
from benchmarks.ranks import interleave, run_on_ranks, timed
from benchmarks.suite import Options, Results, Suite, Target, Timing
from ckpt.interop.megatron import load_weights

TP, PP, DTYPE = 2, 2, torch.bfloat16
# Qwen2.5-0.5B's shapes, 1.26 GB with a head of its own: Megatron needs CUDA to tie one across stages.
VOCABULARY, HIDDEN, INTERMEDIATE, LAYERS, HEADS, KV_HEADS = 151_936, 896, 4864, 24, 14, 2

TIME, MEMORY, EXTRA = "Qwen2.5-0.5B", "Qwen2.5-0.5B's memory", "MB extra on the fullest rank"
CACHES = {"cold load": page_cache.evict, "warm load": page_cache.warm}


def _with_ckpt(folder: Path, model: torch.nn.Module, config: Any) -> None:
    load_weights([model], folder, config)


def _by_slicing(backend: str, folder: Path, model: torch.nn.Module, config: Any) -> None:
    whole = safetensors.torch.load_file(folder / "model.safetensors", backend=backend)
    for name, part in _slices(whole):
        model.get_parameter(name).data.copy_(part)


CONTENDERS: dict[str, Callable[[Path, torch.nn.Module, Any], None]] = {
    "ckpt": _with_ckpt,
    "whole-dict": partial(_by_slicing, "pread"),
    # Reads only the pages that its slices touch. They count as its memory, though the kernel can take them back.
    "mapped-dict": partial(_by_slicing, "mmap"),
}
TARGETS = (
    *(Target(TIME, measure, "within", 1, ("mapped-dict",)) for measure in CACHES),
    Target(MEMORY, EXTRA, "within", 0.25, ("mapped-dict",)),
)


def run(options: Options) -> Results:
    import transformers

    config = transformers.Qwen2Config(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        tie_word_embeddings=False,
    )
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in transformers.Qwen2ForCausalLM(config).named_parameters()}
    config.save_pretrained(options.scratch)
    safetensors.torch.save_file(
        {name: torch.empty(shape, dtype=DTYPE).uniform_(-1, 1) for name, shape in shapes.items()},
        options.scratch / "model.safetensors",
    )
    return Results(run_on_ranks(TP * PP, partial(_measure, options, config)), TARGETS)


def _measure(options: Options, config: Any) -> list[Timing]:
    model, folder = _build_model(config), options.scratch
    # Copies, since a file's mapped pages cannot be evicted.
    expected = {name: part.clone() for name, part in _slices(safetensors.torch.load_file(folder / "model.safetensors"))}
    seconds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    megabytes: defaultdict[str, list[float]] = defaultdict(list)
    for name in interleave(options.contenders, options.repeats):
        for measure, prepare in CACHES.items():
            for parameter in model.parameters():
                parameter.data.fill_(torch.nan)
            prepare(folder)
            with extra_memory(megabytes[name]), timed(seconds[name, measure]):
                CONTENDERS[name](folder, model, config)
            if wrong := [key for key, value in model.named_parameters() if not torch.equal(value, expected[key])]:
                raise AssertionError(f"{name} loaded wrong values into {len(wrong)} tensors, such as {wrong[0]!r}")
    return [
        *(Timing(TIME, name, measure, values) for (name, measure), values in seconds.items()),
        *(Timing(MEMORY, name, EXTRA, values) for name, values in megabytes.items()),
    ]


def _build_model(config: Any) -> torch.nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron lists the GPU libraries that it lacks.
        from megatron.core import parallel_state
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.transformer import TransformerConfig

        parallel_state.initialize_model_parallel(TP, PP)
        settings = TransformerConfig(
            num_layers=LAYERS,
            hidden_size=HIDDEN,
            ffn_hidden_size=INTERMEDIATE,
            num_attention_heads=HEADS,
            num_query_groups=KV_HEADS,
            normalization="RMSNorm",
            layernorm_epsilon=config.rms_norm_eps,
            gated_linear_unit=True,
            add_bias_linear=False,
            add_qkv_bias=True,
            tensor_model_parallel_size=TP,
            pipeline_model_parallel_size=PP,
            params_dtype=DTYPE,
            pipeline_dtype=DTYPE,
            use_cpu_initialization=True,
            perform_initialization=False,
        )
        model: torch.nn.Module = GPTModel(
            settings,
            get_gpt_layer_local_spec(normalization="RMSNorm"),
            VOCABULARY,
            max_sequence_length=128,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type="rope",
        )
    return model.to(DTYPE)


def _slices(whole: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """This rank's parameters under Megatron's names, cut from whole tensors one at a time."""
    stage, tp_rank = divmod(dist.get_rank(), TP)

    def mine(name: str, dim: int = 0) -> torch.Tensor:
        return whole[name].chunk(TP, dim)[tp_rank]

    if stage == 0:
        yield "embedding.word_embeddings.weight", mine("model.embed_tokens.weight")
    for index in range(LAYERS // PP):
        source, target = f"model.layers.{stage * LAYERS // PP + index}", f"decoder.layers.{index}"
        for kind in ("weight", "bias"):
            groups = [mine(f"{source}.self_attn.{p}_proj.{kind}").unflatten(0, (KV_HEADS // TP, -1)) for p in "qkv"]
            yield f"{target}.self_attention.linear_qkv.{kind}", torch.cat(groups, 1).flatten(0, 1)
        yield f"{target}.self_attention.linear_proj.weight", mine(f"{source}.self_attn.o_proj.weight", 1)
        gate_and_up = [mine(f"{source}.mlp.{part}_proj.weight") for part in ("gate", "up")]
        yield f"{target}.mlp.linear_fc1.weight", torch.cat(gate_and_up)
        yield f"{target}.mlp.linear_fc2.weight", mine(f"{source}.mlp.down_proj.weight", 1)
        yield f"{target}.input_layernorm.weight", whole[f"{source}.input_layernorm.weight"]
        yield f"{target}.pre_mlp_layernorm.weight", whole[f"{source}.post_attention_layernorm.weight"]
    if stage == PP - 1:
        yield "decoder.final_layernorm.weight", whole["model.norm.weight"]
        yield "output_layer.weight", mine("lm_head.weight")


SUITE = Suite(run, list(CONTENDERS))
