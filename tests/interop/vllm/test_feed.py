"""What an engine is given, where that is not simply what the source holds."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckpt
from ckpt.interop.vllm import sync_model_weights
from tests.support.engines import RecordingEngine, assert_weights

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
