"""Hugging Face weights reach every Megatron layout, and stream back out of it."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.module import Float16Module

import ckpt
from ckpt.interop.megatron import load_state_dict_to_megatron_qwen2, stream_weights
from tests.support.disk import counting_reads
from tests.support.megatron_cpu import cuda_stand_ins
from tests.support.megatron_models import (
    TOKENS,
    gpt_chunks,
    pipeline_logits,
    tiny_model,
    use_layout,
    verl_chunks,
    weights_of,
)
from tests.support.ranks import run_ranks

MODELS = {
    "qwen2": ("qwen2", {}),
    "tied qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 12}),
    "llama": ("llama", {"head_dim": 6}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "wide qwen2": ("qwen2", {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}),
}
BUILDERS = {
    "local": gpt_chunks,
    "transformer engine": functools.partial(gpt_chunks, transformer_engine_names=True),
    # Megatron's default, which leaves the second rank nothing but padding.
    "padded to 128": functools.partial(gpt_chunks, vocab_multiple=128),
    "verl": verl_chunks,
}
SOURCES = ("dict", "dict on rank 0", "dict on rank 3", "folder", "sharded folder", "checkpoint", "megatron checkpoint")


@dataclass(frozen=True, order=True)
class Case:
    """One load on four ranks."""

    tp: int
    pp: int = 1
    vpp: int = 1
    model: str = "qwen2"
    target: str = "local"
    source: str = "folder"

    def __str__(self):
        return f"{self.model}, {self.source} to {self.target}, tp{self.tp} pp{self.pp} vpp{self.vpp}"


GPT = [
    *(
        Case(*layout, model=model)
        for layout in ((1, 1, 1), (2, 1, 1), (2, 2, 2))
        for model in ("qwen2", "tied qwen2", "qwen3", "llama")
    ),
    Case(2, 2, 2, "llama with biases"),
    *(Case(*layout, model=model) for layout in ((1, 4, 2), (2, 2, 1), (4, 1, 1)) for model in ("qwen3", "tied qwen2")),
    *(Case(2, 2, 2, model, "transformer engine") for model in ("qwen2", "qwen3", "llama with biases")),
    *(Case(2, 2, 2, model, "padded to 128") for model in ("qwen2", "tied qwen2")),
    *(Case(2, 2, 2, source=source) for source in SOURCES),
    *(Case(2, 2, 2, "tied qwen2", source=source) for source in ("dict on rank 0", "checkpoint", "megatron checkpoint")),
    Case(2, source="dict on rank 0"),
]
VERL = [
    *(
        Case(*layout, model=model, target="verl")
        for layout in ((1, 1, 1), (2, 2, 2), (4, 1, 1))
        for model in ("qwen2", "tied qwen2", "qwen3")
    ),
    Case(1, 4, 2, target="verl"),
    Case(2, 2, 2, "llama with biases", "verl"),
    *(Case(4, target="verl", source=source) for source in ("dict on rank 0", "checkpoint", "megatron checkpoint")),
]
GPT, VERL = sorted(set(GPT)), sorted(set(VERL))
WIDE = [Case(2, 2, model="wide qwen2", source=source) for source in ("folder", "checkpoint")]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Each model as transformers has it, and the files that it is stored in."""
    found = {}
    for name, (model_type, settings) in MODELS.items():
        model, root = tiny_model(model_type, **settings), tmp_path_factory.mktemp("model")
        weights = model.state_dict()
        if model.config.tie_word_embeddings:
            del weights["lm_head.weight"]
        model.save_pretrained(root / "folder")
        model.save_pretrained(root / "sharded folder", max_shard_size=sum(w.nbytes for w in weights.values()) // 3)
        ckpt.save({"model": model}, root / "checkpoint")
        with torch.no_grad():
            found[name] = SimpleNamespace(config=model.config, weights=weights, logits=model(TOKENS).logits, root=root)
    return found


def load(source, chunks, config, dtype=torch.float32):
    load_state_dict_to_megatron_qwen2(source, chunks, config, dtype, tie_word_embeddings=config.tie_word_embeddings)


def source_of(case, original):
    if case.source == "dict":
        return original.weights
    if case.source == "dict on rank 0":
        return original.weights if dist.get_rank() == 0 else None
    if case.source == "dict on rank 3":
        return original.weights if dist.get_rank() == 3 else {}
    return original.root / case.source


def run_case(case, original):
    use_layout(case.tp, case.pp, case.vpp if case.vpp > 1 else None)
    chunks = BUILDERS[case.target](original.config)
    with counting_reads() as reads:
        load(source_of(case, original), chunks, original.config)
    return SimpleNamespace(
        tp_rank=parallel_state.get_tensor_model_parallel_rank(),
        stage=parallel_state.get_pipeline_model_parallel_rank(),
        bytes_read=sum(reads),
        weights=contents(weights_of(chunks).items()) if case in VERL else None,
        logits=pipeline_logits(chunks) if case in GPT else None,
        streamed=None if case in WIDE else streamed(chunks, original.config),
    )


def contents(named_tensors):
    """Tensors pickle slowly, and a view takes all of its bucket along."""
    return [(name, (t.dtype, t.shape, t.contiguous().view(torch.uint8).numpy().tobytes())) for name, t in named_tensors]


def streamed(chunks, config, **options):
    # Kept to the end, so that a bucket which was used again would show.
    return contents(list(stream_weights(chunks, config=config, **options)))


def run_wrapped_in_bfloat16(original):
    use_layout(2, 2, 2)
    chunks = gpt_chunks(original.config, dtype=torch.bfloat16)
    with cuda_stand_ins():
        wrapped = [
            DistributedDataParallel(chunk.config, DistributedDataParallelConfig(), Float16Module(chunk.config, chunk))
            for chunk in chunks
        ]
    load(str(original.root / "folder"), wrapped, original.config, torch.bfloat16)
    return streamed(wrapped, original.config), streamed(wrapped, original.config, dtype=torch.float32)


def run_tied_by_argument_alone(original):
    use_layout(2, 2, 2)
    chunks = verl_chunks(original.config)
    for chunk in chunks:
        del chunk.share_embeddings_and_output_weights
    load(original.weights, chunks, original.config)
    return streamed(chunks, original.config)


@pytest.fixture(scope="module")
def outcomes(originals):
    """What each rank had after each case. One launch serves all, since importing Megatron takes longer than a case."""

    def job():
        use_layout(2, 2)
        for original in (originals["qwen2"], originals["tied qwen2"]):
            load(original.weights, chunks := gpt_chunks(original.config), original.config)
            ckpt.save({"model": chunks}, original.root / "megatron checkpoint")
        results = {case: run_case(case, originals[case.model]) for case in sorted([*GPT, *VERL, *WIDE])}
        results["wrapped"] = run_wrapped_in_bfloat16(originals["qwen2"])
        results["tied by argument"] = run_tied_by_argument_alone(originals["tied qwen2"])
        return results

    ranks = run_ranks(4, job)
    return {case: [results[case] for results in ranks] for case in ranks[0]}


def assert_contents(actual, expected):
    actual, expected = dict(actual), dict(contents(expected.items()))
    assert actual.keys() == expected.keys()
    assert [name for name in expected if actual[name] != expected[name]] == []


@pytest.mark.parametrize("case", GPT, ids=str)
def test_megatron_computes_the_logits_of_transformers(case, originals, outcomes):
    expected = originals[case.model].logits
    for rank in outcomes[case]:
        real, padding = rank.logits.tensor_split([expected.shape[-1]], dim=-1)
        torch.testing.assert_close(real, expected, rtol=0, atol=1e-5)
        assert padding.numel() and not padding.any()


def verl_slices(original, case, tp_rank, stage):
    config, weights = original.config, original.weights
    layers, kv_heads = config.num_hidden_layers, config.num_key_value_heads

    def mine(tensor, dim=0):
        return tensor.chunk(case.tp, dim)[tp_rank]

    def my_kv(tensor):
        return mine(tensor) if kv_heads >= case.tp else tensor.chunk(kv_heads)[tp_rank * kv_heads // case.tp]

    def my_vocabulary(tensor):
        return mine(torch.cat([tensor, torch.zeros(-len(tensor) % (8 * case.tp), config.hidden_size)]))

    def layer(number):
        prefix = f"model.layers.{number}."
        whole = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        for kind in ("weight", "bias"):
            if f"self_attn.q_proj.{kind}" in whole:
                q, k, v = (whole.pop(f"self_attn.{part}_proj.{kind}") for part in "qkv")
                yield f"self_attn.qkv_proj.{kind}", torch.cat([mine(q), my_kv(k), my_kv(v)])
            if f"mlp.gate_proj.{kind}" in whole:
                gate, up = (whole.pop(f"mlp.{part}_proj.{kind}") for part in ("gate", "up"))
                yield f"mlp.gate_up_proj.{kind}", torch.cat([mine(gate), mine(up)])
        for name in ("self_attn.o_proj.weight", "mlp.down_proj.weight"):
            yield name, mine(whole.pop(name), dim=1)
        yield from whole.items()

    slices, per_chunk = {}, layers // (case.pp * case.vpp)
    for chunk in range(case.vpp):
        for index in range(per_chunk):
            for name, tensor in layer(chunk * (layers // case.vpp) + stage * per_chunk + index):
                slices[chunk, f"model.layers.{index}.{name}"] = tensor
    embedding = weights["model.embed_tokens.weight"]
    if stage == 0:
        slices[0, "model.embed_tokens.weight"] = my_vocabulary(embedding)
    if stage == case.pp - 1:
        slices[case.vpp - 1, "model.norm.weight"] = weights["model.norm.weight"]
        if case.pp > 1 or not config.tie_word_embeddings:
            slices[case.vpp - 1, "lm_head.weight"] = my_vocabulary(weights.get("lm_head.weight", embedding))
    return slices


@pytest.mark.parametrize("case", VERL, ids=str)
def test_each_rank_of_verls_layout_holds_its_slices(case, originals, outcomes):
    for rank in outcomes[case]:
        assert_contents(rank.weights, verl_slices(originals[case.model], case, rank.tp_rank, rank.stage))


@pytest.mark.parametrize("case", [*GPT, *VERL], ids=str)
def test_a_live_model_streams_each_original_weight_once_to_every_rank(case, originals, outcomes):
    weights, order = originals[case.model].weights, [name for name, _ in outcomes[case][0].streamed]
    assert len(order) == len(weights)
    for rank in outcomes[case]:
        assert [name for name, _ in rank.streamed] == order
        assert_contents(rank.streamed, weights)


def test_a_head_that_the_model_does_not_tie_gets_the_embedding_and_is_streamed_as_its_own(originals, outcomes):
    weights = originals["tied qwen2"].weights
    for stream in outcomes["tied by argument"]:
        assert_contents(stream, weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})


def test_wrapped_chunks_are_loaded_in_their_dtype_and_streamed_in_any(originals, outcomes):
    rounded = {name: tensor.bfloat16() for name, tensor in originals["qwen2"].weights.items()}
    for as_held, as_float32 in outcomes["wrapped"]:
        assert_contents(as_held, rounded)
        assert_contents(as_float32, {name: tensor.float() for name, tensor in rounded.items()})


@pytest.mark.parametrize("case", WIDE, ids=str)
def test_each_of_four_ranks_reads_about_a_quarter_of_the_files(case, originals, outcomes):
    size = sum(tensor.nbytes for tensor in originals[case.model].weights.values())
    shares = [rank.bytes_read / size for rank in outcomes[case]]
    assert 1 <= sum(shares) < 1.05 and max(shares) < 0.3, shares
