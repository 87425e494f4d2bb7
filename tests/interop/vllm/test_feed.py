"""What an engine is given, where that is not simply what the source holds."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckpt
from ckpt.interop.vllm import sync_model_weights
from ckpt.interop.weights import stream_weights
from tests.support.engines import RecordingEngine, assert_weights
from tests.support.tiny_models import tiny_model

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}


def llama(heads):
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=heads, num_key_value_heads=heads // 2)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("from_folder", [False, True])
def test_experts_arrive_as_they_are_in_a_file(path, tied, from_folder):
    config = transformers.MixtralConfig(
        **SIZES, num_attention_heads=2, num_key_value_heads=1, num_local_experts=2, tie_word_embeddings=tied
    )
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(path)
    engine = RecordingEngine(model)
    sync_model_weights(engine, path if from_folder else model)
    assert_weights(engine.weights.items(), load_file(path / "model.safetensors"))


@pytest.mark.parametrize("name", ["sarvam_moe", "glm4_moe", "qwen3_next", "qwen3_vl_moe", "kimi_k25"])
@pytest.mark.parametrize("from_folder", [False, True])
def test_fused_and_converted_weights_arrive_whole_and_once_converted(path, name, from_folder):
    (model := tiny_model(name)).save_pretrained(path)
    sync_model_weights(engine := RecordingEngine(model), path if from_folder else model, bucket_bytes=1024)
    assert_weights(engine.weights.items(), load_file(path / "model.safetensors"))


@pytest.mark.parametrize(("name", "kept"), [("glm4_moe", "e_score_correction_bias"), ("qwen3_next", "A_log")])
@pytest.mark.parametrize("kind", ["model", "state dict", "folder"])
def test_what_an_engine_holds_in_float32_is_not_rounded(path, name, kept, kind):
    (model := tiny_model(name)).save_pretrained(path)
    source = {"model": model, "state dict": model.state_dict(), "folder": path}[kind]
    sync_model_weights(engine := RecordingEngine(model, torch.bfloat16), source)
    expected = {name: tensor for name, tensor in model.state_dict().items() if name.endswith(kept)}
    assert expected and engine.weights["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert_weights(((name, engine.weights[name]) for name in expected), expected)


def test_a_stream_does_not_round_what_its_model_keeps_in_float32(path):
    (model := tiny_model("glm4_moe")).save_pretrained(path)
    for source in (model, path):
        wide = [name for name, tensor in stream_weights(source, dtype=torch.bfloat16) if tensor.itemsize == 4]
        assert any(name.endswith("e_score_correction_bias") for name in wide) and all(".gate." in name for name in wide)


def test_weights_of_the_right_shapes_that_mean_something_else_are_refused(path):
    engine, other = RecordingEngine(llama(heads=2)), llama(heads=4)
    other.save_pretrained(path)
    for source in (other, path):
        with pytest.raises(ckpt.CheckpointError, match="num_attention_heads=4"):
            sync_model_weights(engine, source)
    codes = {name: weight.to(torch.int8) for name, weight in other.state_dict().items()}
    with pytest.raises(ckpt.CheckpointError, match="not in floating point"):
        sync_model_weights(engine, codes)
    assert not engine.calls
