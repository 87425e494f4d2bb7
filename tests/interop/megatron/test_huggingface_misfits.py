"""Sources that do not match a Megatron model one for one: value heads, ties, and what must be refused."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import ckpt
from ckpt.interop.megatron import load_state_dict_to_megatron_qwen2
from tests.support.megatron_models import gpt_chunks, tiny_model, use_layout, verl_chunks, weights_of
from tests.support.ranks import run_ranks

TARGETS = {"gpt": gpt_chunks, "verl": verl_chunks}
SOURCES = {"gpt": ("folder", "dict on rank 0"), "verl": ("dict",)}
HEAD = {"gpt": (1, "output_layer.weight"), "verl": (1, "lm_head.weight")}
ROW, OTHER_ROW = torch.arange(32.0).view(1, 32), -torch.arange(32.0).view(1, 32)

# What is changed in the source, where None removes a tensor. The error must name it.
BAD_TENSORS = {
    "missing weight": ("model.layers.7.mlp.up_proj.weight", None),
    "missing bias": ("model.layers.2.self_attn.k_proj.bias", None),
    "missing norm": ("model.norm.weight", None),
    "missing head of an untied model": ("lm_head.weight", None),
    "too many rows": ("model.layers.5.self_attn.v_proj.weight", torch.ones(32, 32)),
    "too many columns": ("model.layers.0.mlp.down_proj.weight", torch.ones(32, 50)),
    "transposed": ("model.layers.3.mlp.gate_proj.weight", torch.ones(32, 48)),
    "shape that would broadcast": ("model.layers.6.input_layernorm.weight", torch.ones(1)),
    "short vocabulary": ("model.embed_tokens.weight", torch.ones(96, 32)),
    "long vocabulary": ("lm_head.weight", torch.ones(120, 32)),
    "one-row head of a language model": ("lm_head.weight", ROW),
    "extra layer": ("model.layers.8.input_layernorm.weight", torch.ones(32)),
    "bias that the model lacks": ("model.layers.1.self_attn.o_proj.bias", torch.ones(32)),
}
# What is changed in the source, and the row that the head must get.
VALUE_HEADS = {
    "lm_head": ({"lm_head.weight": ROW}, ROW),
    "reward_head": ({"lm_head.weight": None, "reward_head.weight": ROW}, ROW),
    "reward_head beside a language model's head": ({"reward_head.weight": ROW}, ROW),
    "both": ({"lm_head.weight": ROW, "reward_head.weight": OTHER_ROW}, ROW),
}
NO_VALUE_HEADS = {
    "a language model's head": {},
    "no head": {"lm_head.weight": None},
    "a reward_head of two rows": {"reward_head.weight": torch.ones(2, 32)},
}


def attempt(source, chunks, config, **options):
    before, error = weights_of(chunks), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            load_state_dict_to_megatron_qwen2(source, chunks, config, torch.float32, **options)
        except ckpt.CheckpointError as refusal:
            error = str(refusal)
    after = weights_of(chunks)
    return SimpleNamespace(
        error=error,
        warnings=[str(warning.message) for warning in caught if warning.category is ckpt.CheckpointWarning],
        unchanged={key for key in before if torch.equal(before[key], after[key])},
        changed={key for key in before if not torch.equal(before[key], after[key])},
        heads={key: after[key] for key in HEAD.values() if key in after},
    )


def with_settings(config, **settings):
    config = copy.copy(config)
    vars(config).update(settings)
    return config


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen2")


@pytest.fixture(scope="module")
def outcomes(model, tmp_path_factory):
    """What each rank saw of each attempt, at TP2 x PP2 x VPP2 unless the attempt says otherwise."""
    root, config, whole = tmp_path_factory.mktemp("sources"), model.config, model.state_dict()
    edits = {name: dict([edit]) for name, edit in BAD_TENSORS.items()}
    edits |= {name: edit for name, (edit, _) in VALUE_HEADS.items()} | NO_VALUE_HEADS
    dicts = {name: {k: v for k, v in (whole | edit).items() if v is not None} for name, edit in edits.items()}
    for name, weights in dicts.items():
        (root / name).mkdir()
        safetensors.torch.save_file(weights, root / name / "model.safetensors")
    six_groups = tiny_model("qwen2", num_attention_heads=12, num_key_value_heads=6, hidden_size=48)
    six_groups_config, six_groups_weights = six_groups.config, six_groups.state_dict()

    def source(name, kind):
        if kind == "folder":
            return root / name
        return dicts[name] if kind == "dict" or dist.get_rank() == 0 else None

    def job():
        use_layout(2, 2, 2)
        results, tied = {}, with_settings(config, tie_word_embeddings=True)
        for target, build in TARGETS.items():
            chunks = build(config)
            for kind in SOURCES[target]:
                for name in BAD_TENSORS:
                    results[name, target, kind] = attempt(source(name, kind), chunks, config)
                for name in (*VALUE_HEADS, *NO_VALUE_HEADS):
                    critic = build(config, value_head=True)
                    results[name, target, kind] = attempt(source(name, kind), critic, config, is_value_model=True)
            results["tied critic", target] = attempt(
                dicts["no head"], build(tied, value_head=True), tied, is_value_model=True, tie_word_embeddings=True
            )
            results["critic lacks a weight", target] = attempt(
                dicts["missing weight"], build(config, value_head=True), config, is_value_model=True
            )
            results["a chunk is left out", target] = attempt(whole, chunks[:1], config)
            results["no rank has the dict", target] = attempt(None, chunks, config)
            results["no such folder", target] = attempt(root / "absent", chunks, config)
            narrow = build(with_settings(config, intermediate_size=40))
            results["narrower model", target] = attempt(whole, narrow, config)
            small = build(with_settings(config, vocab_size=64))
            results["smaller vocabulary", target] = attempt(whole, small, config)
            if dist.get_rank() == 3:
                chunks[1].register_parameter("stray", torch.nn.Parameter(torch.ones(3)))
            results["stray parameter", target] = attempt(whole, chunks, config)
        use_layout(4)
        results["six KV heads on four ranks"] = attempt(
            six_groups_weights, verl_chunks(six_groups_config), six_groups_config
        )
        return results

    ranks = run_ranks(4, job)
    return {case: [results[case] for results in ranks] for case in ranks[0]}


def assert_refused(ranks, *any_of):
    for rank in ranks:
        assert rank.error and any(name in rank.error for name in any_of), rank.error
        assert not rank.changed


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fault", BAD_TENSORS)
def test_a_tensor_that_does_not_fit_is_named_on_all_ranks_before_any_weight_changes(fault, target, outcomes):
    for source in SOURCES[target]:
        assert_refused(outcomes[fault, target, source], BAD_TENSORS[fault][0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("fault", "names"),
    [
        ("critic lacks a weight", ["model.layers.7.mlp.up_proj.weight"]),
        ("a chunk is left out", ["layer", "chunk"]),
        ("no rank has the dict", ["state dict", "state_dict"]),
        ("no such folder", ["absent"]),
        ("narrower model", ["linear_fc", "gate_up_proj", "gate_proj", "down_proj"]),
        ("smaller vocabulary", ["word_embeddings", "embed_tokens"]),
        ("stray parameter", ["stray"]),
    ],
)
def test_a_model_or_source_that_does_not_fit_is_refused_on_all_ranks(fault, names, target, outcomes):
    assert_refused(outcomes[fault, target], *names)


def test_a_split_that_would_cut_a_head_in_two_is_refused(outcomes):
    assert_refused(outcomes["six KV heads on four ranks"], "qkv_proj", "k_proj")


def last_stage(ranks):
    assert [bool(rank.heads) for rank in ranks] == [False, False, True, True]
    return ranks[2:]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", VALUE_HEADS)
def test_a_value_head_takes_the_one_row_tensor(case, target, outcomes):
    for source in SOURCES[target]:
        ranks = outcomes[case, target, source]
        assert [(rank.error, rank.unchanged) for rank in ranks] == [(None, set())] * 4
        assert all(torch.equal(rank.heads[HEAD[target]], VALUE_HEADS[case][1]) for rank in last_stage(ranks))


def assert_only_the_head_was_left(ranks, target):
    assert [(rank.error, rank.unchanged) for rank in ranks] == [(None, set())] * 2 + [(None, {HEAD[target]})] * 2
    assert all(any("head" in warning for warning in rank.warnings) for rank in last_stage(ranks))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", NO_VALUE_HEADS)
def test_a_value_head_that_nothing_fits_stays_as_it_is_with_a_warning(case, target, outcomes):
    for source in SOURCES[target]:
        assert_only_the_head_was_left(outcomes[case, target, source], target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_value_head_of_a_tied_model_does_not_get_the_embedding(target, outcomes):
    assert_only_the_head_was_left(outcomes["tied critic", target], target)
