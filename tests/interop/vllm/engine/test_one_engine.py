"""One engine on one rank, fed from models and from checkpoints."""

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt import CheckpointError
from ckpt.interop.vllm import sync_model_weights
from tests.interop.vllm.engine.oracle import PROMPTS, engine_for, engine_tokens, generate, model_tokens, tiny_qwen2
from tests.support.ranks import on_ranks

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "model.layers.1.self_attn.k_proj.weight"


@on_ranks(1, timeout=280)
def test_smollm2_generates_as_in_transformers_after_a_sync():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support.vllm_cpu import engine

    texts = ["The president of the United States is", "The capital of France is", "The future of AI is"]
    prompts = AutoTokenizer.from_pretrained(SMOLLM2)(texts).input_ids
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    expected = model_tokens(model, prompts, 32)
    llm = engine(SMOLLM2)
    assert engine_tokens(llm, prompts, 2) != [tokens[:2] for tokens in expected]
    sync_model_weights(llm, model)
    assert engine_tokens(llm, prompts, 32) == expected


@on_ranks(1, fresh=True)
def test_weights_that_do_not_fit_are_refused_and_change_nothing(tmp_path):
    model = tiny_qwen2()
    llm = engine_for(model, tmp_path)
    sync_model_weights(llm, model)
    other = tiny_qwen2(seed=1).state_dict()
    for name, weights in [
        (KEY, {name: weight for name, weight in other.items() if name != KEY}),
        ("lm_head.weight", {name: weight for name, weight in other.items() if name != "lm_head.weight"}),
        (KEY, other | {KEY: other[KEY].repeat(2, 1)}),
        (KEY, other | {KEY: other[KEY][:-1]}),
        ("value_head.weight", other | {"value_head.weight": torch.ones(1, 128)}),
    ]:
        with pytest.raises(CheckpointError, match=name):
            sync_model_weights(llm, weights)
    assert engine_tokens(llm) == model_tokens(model)


@on_ranks(1, fresh=True)
def test_a_tied_model_feeds_a_tied_and_an_untied_one_does_not(tmp_path):
    tied = tiny_qwen2(tie_word_embeddings=True)
    llm = engine_for(tied, tmp_path)
    with pytest.raises(CheckpointError, match="tie"):
        sync_model_weights(llm, tiny_qwen2(seed=1))
    sync_model_weights(llm, tied)
    assert engine_tokens(llm) == model_tokens(tied)


@on_ranks(1, fresh=True)
def test_a_tied_model_fills_the_head_of_an_untied_engine(tmp_path):
    llm = engine_for(tiny_qwen2(), tmp_path)
    tied = tiny_qwen2(tie_word_embeddings=True)
    sync_model_weights(llm, tied)
    assert engine_tokens(llm) == model_tokens(tied)


@on_ranks(1, fresh=True)
def test_lora_adapters_are_merged_in(tmp_path):
    import peft

    base = tiny_qwen2()
    llm, without = engine_for(base, tmp_path), model_tokens(base)
    settings = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(base, settings)
    sync_model_weights(llm, adapted)
    assert engine_tokens(llm) == model_tokens(adapted) != without
    with pytest.raises(CheckpointError, match=r"(?i)lora|adapter"):
        sync_model_weights(llm, adapted.state_dict())


@on_ranks(1, fresh=True)
def test_a_sleeping_engine_is_refused(tmp_path):
    model = tiny_qwen2()
    llm = engine_for(model, tmp_path, enable_sleep_mode=True)
    llm.sleep()
    with pytest.raises(CheckpointError, match="asleep"):
        sync_model_weights(llm, model)


@on_ranks(1, fresh=True)
def test_a_good_sync_mends_one_that_failed_midway(tmp_path):
    good, other = tiny_qwen2(), tiny_qwen2(seed=1)
    llm = engine_for(good, tmp_path / "config")
    sync_model_weights(llm, good)
    # The query has arrived by then, so vLLM is left in the middle of its fused layer.
    broken = save_with_a_flipped_byte(other, tmp_path / "broken", KEY)
    with pytest.raises(CheckpointError, match="mix of weights"):
        sync_model_weights(llm, broken, bucket_bytes=1024)
    assert engine_tokens(llm) != model_tokens(good)
    sync_model_weights(llm, good)
    assert engine_tokens(llm) == model_tokens(good)


@on_ranks(1, fresh=True)
def test_an_engine_in_other_processes_takes_checkpoints_without_insecure_serialization(tmp_path):
    from vllm import envs

    dist.destroy_process_group()  # As in a plain script.
    llm = engine_for(tiny_qwen2(), tmp_path / "config", multiprocess=True)
    assert type(llm.llm_engine.engine_core).__name__ == "SyncMPClient"
    assert not envs.VLLM_ALLOW_INSECURE_SERIALIZATION
    (scratch := tmp_path / "scratch").mkdir()
    options = {"scratch_dir": scratch, "bucket_bytes": 1 << 16}
    for seed in range(2):
        model = tiny_qwen2(seed)
        ckpt.save({"model": model}, tmp_path / str(seed))
        sync_model_weights(llm, tmp_path / str(seed), **options)
        assert engine_tokens(llm) == model_tokens(model)
        assert generate(llm, PROMPTS[-1:])[0].num_cached_tokens > 0

    broken = save_with_a_flipped_byte(tiny_qwen2(seed=2), tmp_path / "broken", KEY)
    with pytest.raises(CheckpointError):
        sync_model_weights(llm, broken, **options)
    assert engine_tokens(llm) == model_tokens(model)
    assert not list(scratch.iterdir())
    assert llm.collective_rpc("model_path") == [str(tmp_path / "config")]


@on_ranks(1, fresh=True)
def test_a_parameter_that_the_engine_does_not_load_fails_even_the_first_sync(tmp_path):
    llm = engine_for(model := tiny_qwen2(), tmp_path)
    llm.apply_model(lambda inner: inner.model.register_parameter("gain", torch.nn.Parameter(torch.ones(1))))

    with pytest.raises(CheckpointError, match=r"loaded nothing into its parameters 'model.gain'"):
        sync_model_weights(llm, model)


def save_with_a_flipped_byte(model, path, name):
    ckpt.save({"model": model}, path)
    weight = model.state_dict()[name].numpy().tobytes()
    [file] = [file for file in path.rglob("*.safetensors") if weight in file.read_bytes()]
    content = bytearray(file.read_bytes())
    content[content.index(weight)] ^= 1
    file.write_bytes(content)
    return path
