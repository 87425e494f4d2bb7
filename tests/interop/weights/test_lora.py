"""Adapters are merged as PEFT merges them, or refused."""

import copy

import pytest
import torch

import ckpt
from ckpt.interop.vllm import stream_weights
from tests.support.engines import assert_weights, sharded_by_layer, weights_of
from tests.support.ranks import on_ranks


def adapted(kind="LoraConfig", tied=False, **settings):
    import peft

    from tests.support.language_models import tiny_qwen

    if kind == "LoraConfig":
        settings = {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "down_proj"]} | settings
    return randomized(peft.get_peft_model(tiny_qwen(tied), getattr(peft, kind)(**settings)))


def randomized(model):
    """A new adapter adds nothing, so dropping it would not show."""
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def merged(model, dtype=None):
    return weights_of(copy.deepcopy(model).merge_and_unload(), dtype)


@on_ranks(2)
def test_lora_is_merged_and_the_model_is_left_as_it_was():
    from torch.distributed.fsdp import FullyShardedDataParallel

    def fsdp1(model):
        return FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))

    for wrap in (lambda model: model, sharded_by_layer, fsdp1):
        for settings in ({}, {"use_rslora": True, "tied": True, "rank_pattern": {"q_proj": 5}}):
            expected = merged(model := adapted(**settings))
            model = wrap(model)
            for bucket_bytes in (4096, 1 << 20):
                assert_weights(stream_weights(model, bucket_bytes=bucket_bytes), expected, settings, tolerance=1e-6)


@on_ranks(2)
def test_lora_is_merged_before_the_cast():
    model = adapted().double()  # In which the order of the additions cannot show in a bfloat16.
    expected = merged(model, torch.bfloat16)
    assert_weights(stream_weights(sharded_by_layer(model), dtype=torch.bfloat16), expected)


@on_ranks(2)
def test_only_the_adapters_that_the_forward_pass_uses_are_merged():
    import peft

    from tests.support.language_models import tiny_qwen

    model = adapted()
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    randomized(model)
    for active in (["other"], ["default", "other"], ["default"]):
        model.base_model.set_adapter(active)
        assert_weights(stream_weights(model), merged(model), active, tolerance=1e-6)
    with model.disable_adapter():
        assert_weights(stream_weights(model), weights_of(tiny_qwen()))
    expected = merged(model)
    model.merge_adapter()
    assert_weights(stream_weights(model), expected, "merged already")


@on_ranks(2)
def test_other_adapters_are_refused():
    for model in (
        adapted(use_dora=True),
        adapted(lora_bias=True, target_modules=["q_proj"]),
        adapted(target_modules=["embed_tokens"]),
        adapted(modules_to_save=["lm_head"]),
        adapted(target_modules=["lm_head"], tied=True),
        adapted(trainable_token_indices=[1, 2]),
        adapted("IA3Config", target_modules=["down_proj"], feedforward_modules=["down_proj"]),
        adapted("LoHaConfig", target_modules=["q_proj"]),
        adapted("PromptTuningConfig", task_type="CAUSAL_LM", num_virtual_tokens=2),
    ):
        with pytest.raises(ckpt.CheckpointError, match="adapter"):
            next(stream_weights(model))


@on_ranks(2)
def test_a_state_dict_or_checkpoint_with_lora_is_refused_since_it_lacks_the_scale(tmp_path):
    model = sharded_by_layer(adapted())
    ckpt.save({"model": model}, tmp_path / "saved")
    for source in (model.state_dict(), tmp_path / "saved"):
        with pytest.raises(ckpt.CheckpointError, match="merge_and_unload"):
            next(stream_weights(source))
