"""Mixtures of experts between transformers and Megatron. transformers' logits and files are the oracle."""

import copy
import json
import warnings

import pytest
import safetensors.torch
import torch
from megatron.core import parallel_state
from torch import nn

import ckpt
from ckpt.interop.megatron import load_weights, stream_weights
from ckpt.interop.vllm import sync_model_weights
from ckpt.tools.main import main
from tests.support.engines import RecordingEngine
from tests.support.megatron_models import TOKENS, gpt_chunks, pipeline_logits, tiny_model, use_layout, weights_of
from tests.support.megatron_training import assert_identical, save_with_megatron
from tests.support.ranks import run_ranks

_SMALL = {"num_hidden_layers": 4, "num_experts_per_tok": 2}
_QWEN = {**_SMALL, "num_experts": 4, "moe_intermediate_size": 12}
_DEEPSEEK = {
    **_SMALL,
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 12,
    "first_k_dense_replace": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 14,
}
MODELS = {
    "qwen3_moe": ("qwen3_moe", {**_QWEN, "head_dim": 12, "norm_topk_prob": True}),
    "qwen2_moe": ("qwen2_moe", {**_QWEN, "shared_expert_intermediate_size": 20, "mlp_only_layers": [2]}),
    "mixtral": ("mixtral", {**_SMALL, "num_local_experts": 4}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
    "moonlight": ("deepseek_v3", {**_DEEPSEEK, "q_lora_rank": None}),
}
COMPUTING = {"ep 1": {}, "ep 2": {"ep": 2}, "ep 2, pp 2": {"ep": 2, "pp": 2}}
FIRST, SECOND = {"tp": 2, "ep": 2}, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}


def loaded(source, config, **options):
    chunks = gpt_chunks(config, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ckpt.CheckpointWarning)
        warnings.filterwarnings("ignore", ".*dropped as padding")
        load_weights(chunks, source, config)
    return chunks


def streamed(chunks, config, **options):
    return {name: tensor.clone() for name, tensor in stream_weights(chunks, config=config, **options)}


def grouped(chunks, stacked):
    """With the parameters of Transformer Engine's grouped experts and fused latent attention, which need a GPU."""
    for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
        if experts := getattr(layer.mlp, "experts", None):
            layer.mlp.experts = nn.Module()
            for name in ("linear_fc1", "linear_fc2"):
                weights = [getattr(expert, name).weight for expert in experts.local_experts]
                apart = {f"weight{number}": weight for number, weight in enumerate(weights)}
                layer.mlp.experts.add_module(
                    name, nn.ParameterDict({"weight": torch.stack(weights)} if stacked else apart)
                )
        if stacked and hasattr(attention := layer.self_attention, "linear_q_down_proj"):
            fused = torch.cat([attention.linear_q_down_proj.weight, attention.linear_kv_down_proj.weight])
            attention.linear_qkv_down_proj = nn.ParameterDict({"weight": fused})
            del attention.linear_q_down_proj, attention.linear_kv_down_proj
    return chunks


def job(root, configs, state_dicts):
    found = {name: {} for name in configs}
    for label, layout in COMPUTING.items():
        use_layout(**layout)
        for name, config in configs.items():
            found[name][label] = pipeline_logits(loaded(root / name / "original", config))
    use_layout(**FIRST)
    for name, config in configs.items():
        chunks = loaded(root / name / "original", config)
        found[name]["first"] = streamed(chunks, config)
        given = state_dicts[name] if torch.distributed.get_rank() == 1 else None
        assert_identical(weights_of(loaded(given, config)), weights_of(chunks))
        for stacked in (False, True):
            load_weights(other := grouped(gpt_chunks(config), stacked), root / name / "original", config)
            assert_identical(weights_of(other), weights_of(grouped(loaded(root / name / "original", config), stacked)))
        ckpt.save({"model": chunks}, root / name / "first")
        narrow = loaded(root / name / "original", config, dtype=torch.bfloat16)
        found[name]["narrow"] = streamed(narrow, config, dtype=torch.bfloat16)
        for label, metadata in {"own": {}, "singleton": {"singleton_local_shards": True}}.items():
            metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
            save_with_megatron({"model": chunks[0].sharded_state_dict(metadata=metadata)}, root / name / label)
    use_layout(**SECOND)
    for name, config in configs.items():
        ckpt.load({"model": (chunks := gpt_chunks(config))}, root / name / "first")
        assert_identical(weights_of(loaded(root / name / "first", config)), weights_of(chunks))
        found[name]["second"] = streamed(chunks, config)
        ckpt.save({"model": chunks}, root / name / "second")
    return found


@pytest.fixture(scope="module")
def models():
    return {name: tiny_model(model_type, **settings) for name, (model_type, settings) in MODELS.items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory, models):
    root = tmp_path_factory.mktemp("experts")
    for name, model in models.items():
        model.save_pretrained(root / name / "original")
    return root


@pytest.fixture(scope="module")
def outcomes(root, models):
    configs = {name: model.config for name, model in models.items()}
    return run_ranks(4, job, root, configs, {name: model.state_dict() for name, model in models.items()}, timeout=280)


def files_of(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("layout", COMPUTING)
@pytest.mark.parametrize("name", MODELS)
def test_megatron_computes_the_logits_of_transformers(name, layout, models, outcomes):
    expected = models[name](TOKENS).logits
    for found in outcomes:
        torch.testing.assert_close(found[name][layout][..., : expected.shape[-1]], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_every_rank_streams_the_original_files_from_one_layout_and_the_next(name, root, outcomes):
    for found in outcomes:
        assert_identical(found[name]["first"], files_of(root / name / "original"))
        assert_identical(found[name]["second"], files_of(root / name / "original"))


@pytest.mark.parametrize("saved", ["second", "own", "singleton"])
@pytest.mark.parametrize("name", MODELS)
def test_the_export_is_the_original_folder(name, saved, root, outcomes, tmp_path):
    original = root / name / "original"
    assert main(["export", str(root / name / saved), str(tmp_path / "out"), "--hf-config", str(original)]) == 0
    assert_identical(files_of(tmp_path / "out"), files_of(original))


def test_the_router_bias_keeps_its_precision_in_a_bf16_model(root, outcomes):
    expected = {
        name: tensor if "correction_bias" in name else tensor.bfloat16()
        for name, tensor in files_of(root / "deepseek_v3" / "original").items()
    }
    assert_identical(outcomes[0]["deepseek_v3"]["narrow"], expected)


def test_the_config_of_a_quantized_original_exports_as_that_of_plain_weights(root, outcomes, tmp_path):
    config = json.loads((root / "deepseek_v3" / "original" / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source, out = root / "deepseek_v3" / "second", tmp_path / "out"
    assert main(["export", str(source), str(out), "--hf-config", str(tmp_path / "config.json")]) == 0
    assert "quantization_config" not in json.loads((out / "config.json").read_text())


def test_fp8_weights_have_the_block_size_of_their_own_folder_and_other_settings_are_named(root, models, tmp_path):
    """12 rows with two scales would pass for blocks of 6."""
    config, weights = copy.deepcopy(models["deepseek_v3"].config), files_of(root / "deepseek_v3" / "original")
    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    codes, scales = weights[name].to(torch.float8_e4m3fn), torch.arange(1.0, 9).view(2, 4)
    further = {"model.layers.4.enorm.weight": torch.ones(32)}
    safetensors.torch.save_file(
        {**weights, name: codes, f"{name}_scale_inv": scales, **further}, tmp_path / "model.safetensors"
    )
    quantization = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}}
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | quantization))

    def job():
        use_layout()
        chunks, other = gpt_chunks(config), {"norm_topk_prob": False, "topk_group": 2, "num_nextn_predict_layers": 1}
        with pytest.warns(ckpt.CheckpointWarning) as caught:
            load_weights(chunks, tmp_path, config.to_dict() | other)
        return streamed(chunks, config)[name], " ".join(str(warning.message) for warning in caught)

    ((found, told),) = run_ranks(1, job)
    assert_identical(found, codes.float() * scales.repeat_interleave(8, 0).repeat_interleave(8, 1)[:12])
    assert "norm_topk_prob=False" in told and "moe_router_group_topk=2" in told


def test_a_sync_knows_which_layers_of_the_engines_model_are_dense():
    def job():
        use_layout()
        model_type, settings = MODELS["qwen2_moe"]
        model = tiny_model(model_type, **settings)
        chunks, llm = loaded(model.state_dict(), model.config), RecordingEngine(model)
        sync_model_weights(llm, chunks)
        assert_identical(llm.weights, streamed(chunks, model.config))

    run_ranks(1, job)
