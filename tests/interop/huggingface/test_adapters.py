"""LoRA in and out. PEFT's own logits and folders are the oracle."""

import contextlib
import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import ckpt
from ckpt import CheckpointManager
from tests.support.language_models import tiny_qwen
from tests.support.pretrained import assert_equal, config_of, empty_like, export, files_of, logits, sharded
from tests.support.ranks import on_ranks
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("error::ckpt.CheckpointWarning")


def tiny_gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=32))


SETUPS = {
    "plain": (tiny_qwen, {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
    "dora": (tiny_qwen, {"target_modules": ["q_proj"], "use_dora": True}),
    "scales": (tiny_qwen, {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "rank_pattern": {"v_proj": 2}}),
    "biases": (tiny_qwen, {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "whole modules": (tiny_qwen, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied embedding": (lambda: tiny_qwen(tied=True), {"target_modules": ["embed_tokens", "o_proj"]}),
    "tokens": (tiny_qwen, {"target_modules": ["q_proj"], "trainable_token_indices": [4, 5]}),
    "conv1d": (tiny_gpt2, {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "experts": (
        lambda: tiny_model("mixtral"),
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


def with_lora(base, **settings):
    return peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))


def trained(model):
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.add_(torch.randn(parameter.shape) * 0.1)
    return model


def pretrained(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@pytest.fixture(params=SETUPS)
def setup(request, tmp_path):
    """A model with a trained adapter, whose base is in the folder "base"."""
    make, settings = SETUPS[request.param]
    make().save_pretrained(tmp_path / "base")
    return trained(with_lora(pretrained(tmp_path / "base"), **settings)), settings


def test_a_folder_of_pefts_is_merged_and_exported(setup, tmp_path):
    model, _ = setup
    model.save_pretrained(tmp_path / "theirs")
    export(tmp_path / "theirs", tmp_path / "adapter")
    assert_equal(files_of(tmp_path / "adapter"), files_of(tmp_path / "theirs"))
    export(tmp_path / "theirs", tmp_path / "merged", "--merge", "--base", tmp_path / "base")
    torch.testing.assert_close(logits(pretrained(tmp_path / "merged")), logits(model), atol=1e-4, rtol=1e-4)
    with pytest.raises(ckpt.CheckpointError, match="holds an adapter, and this model has none"):
        ckpt.load(pretrained(tmp_path / "base"), tmp_path / "theirs")


def with_a_new_head(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=0)


def with_more_tokens(folder):
    model = pretrained(folder)
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    return model


@pytest.mark.parametrize(
    ("start", "settings"),
    [
        (with_a_new_head, {"task_type": "SEQ_CLS"}),
        (with_more_tokens, {}),
        (with_more_tokens, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_a_base_with_new_random_weights_resumes_exports_and_merges(tmp_path, start, settings):
    tiny_qwen().save_pretrained(base := tmp_path / "base")
    model = trained(with_lora(start(base), **settings))
    ckpt.save(ckpt.Trainable(model), tmp_path / "step")
    ckpt.load(ckpt.Trainable(again := with_lora(start(base), **settings)), tmp_path / "step")
    assert torch.equal(logits(again), logits(model))

    export(tmp_path / "step", tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(start(base), tmp_path / "adapter")), logits(model))
    model.save_pretrained(tmp_path / "theirs")
    ckpt.load(again := with_lora(start(base), **settings), tmp_path / "theirs")
    assert torch.equal(logits(again), logits(model))

    export(tmp_path / "step", tmp_path / "merged", "--merge", "--base", base)
    merged = type(model.get_base_model()).from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=1e-4)


@on_ranks(2)
def test_an_adapter_from_the_meta_device_is_reset_as_the_docs_say(tmp_path):
    base = tiny_qwen()
    base.save_pretrained(tmp_path / "base")
    dist.barrier()
    model = empty_like(base, with_lora)
    for layer in (layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)):
        layer.reset_lora_parameters("default", True)
    ckpt.load(model, tmp_path / "base")
    assert torch.equal(logits(model), logits(base))


@pytest.mark.parametrize("wrap", [ckpt.Trainable, lambda model: model], ids=["adapter alone", "whole"])
def test_an_adapter_and_a_merged_model_give_pefts_logits(setup, wrap, tmp_path):
    model, _ = setup
    CheckpointManager(wrap(model)).save_checkpoint(tmp_path / "step")
    export(tmp_path / "step", tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(logits(loaded), logits(model))
    model.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    ours, theirs = files_of(tmp_path / "adapter"), files_of(tmp_path / "theirs")
    assert_equal({name: ours[name] for name in ours if "embed_tokens.base_layer" not in name}, theirs)

    base = ["--base", tmp_path / "base"] if wrap is ckpt.Trainable else []
    export(tmp_path / "step", tmp_path / "merged", "--merge", *base)
    torch.testing.assert_close(logits(pretrained(tmp_path / "merged")), logits(model))
    assert files_of(tmp_path / "merged").keys() - files_of(tmp_path / "base").keys() <= {"lm_head.weight"}


def test_a_base_and_then_an_adapters_folder_load_into_a_peft_model(setup, tmp_path):
    saved, settings = setup
    saved.save_pretrained(tmp_path / "adapter")
    model = with_lora(empty_like(saved.get_base_model()), **settings)
    with pytest.warns(ckpt.CheckpointWarning, match="DoRA") if "use_dora" in settings else contextlib.nullcontext():
        ckpt.load(model, tmp_path / "base")
    ckpt.load({"model": model}, tmp_path / "adapter")
    assert torch.equal(logits(model), logits(saved))


@on_ranks(2)
def test_a_sharded_run_stores_its_adapter_alone_and_is_exported_from_its_root(tmp_path):
    tiny_qwen().save_pretrained(tmp_path / "base", is_main_process=dist.get_rank() == 0)
    dist.barrier()
    model = sharded(trained(with_lora(tiny_qwen(seed=1), init_lora_weights=False)))
    with CheckpointManager(ckpt.Trainable(model), root=tmp_path / "run", every=1, handle_signals=False) as manager:
        manager.load_checkpoint(tmp_path / "base", select="model")
        manager.step()
    assert all("lora_" in name for name in ckpt.read(ckpt.Run(tmp_path / "run").path(1), select="model")["model"])
    expected = logits(model)
    if dist.get_rank() == 0:
        export(tmp_path / "run", tmp_path / "merged", "--merge", "--base", tmp_path / "base")
        torch.testing.assert_close(logits(pretrained(tmp_path / "merged")), expected)


def test_a_base_that_only_start_from_has_loaded_is_saved(tmp_path):
    tiny_qwen().save_pretrained(tmp_path / "base")

    def job(seed):
        model = with_lora(tiny_qwen(seed=seed))
        with CheckpointManager(ckpt.Trainable(model), root=tmp_path / "run", every=1) as manager:
            manager.resume(start_from=tmp_path / "base", select="model")
            manager.step()
        return logits(model)

    assert torch.equal(job(seed=1), job(seed=2))


def test_a_base_loads_from_a_step_of_the_plain_model(path):
    ckpt.save({"model": (base := tiny_qwen())}, path)
    ckpt.load(model := with_lora(tiny_qwen(seed=1)), path)
    assert torch.equal(logits(model), logits(base))


def test_an_adapter_that_to_empty_has_spoilt_is_named(path):
    (base := tiny_qwen()).save_pretrained(path)
    model = empty_like(base, with_lora)
    with pytest.warns(ckpt.CheckpointWarning, match=r"lora_B.*to_empty"):
        ckpt.load(model, path)


def test_a_base_that_peft_has_changed_is_not_overwritten(path):
    tiny_qwen().save_pretrained(path)
    with pytest.raises(ckpt.CheckpointError, match=r"pissa.*Load the base first"):
        ckpt.load(with_lora(tiny_qwen(), init_lora_weights="pissa"), path)


@pytest.mark.parametrize(
    ("other", "complaint"),
    [({"lora_alpha": 99}, "lora_alpha=8"), ({"r": 2}, "Wrong shape"), ({"target_modules": ["k_proj"]}, "k_proj")],
)
def test_an_adapter_with_other_settings_is_refused(path, other, complaint):
    with_lora(tiny_qwen()).save_pretrained(path)
    with pytest.raises(ckpt.CheckpointError, match=complaint):
        ckpt.load(with_lora(tiny_qwen(), **other), path)


def test_the_base_must_be_named_and_be_the_right_one(cli, tmp_path, path):
    ckpt.save({"model": ckpt.Trainable(trained(with_lora(tiny_qwen())))}, path)
    assert "--base" in cli("export", path, tmp_path / "out", "--merge").refusal()
    tiny_qwen(seed=1).save_pretrained(tmp_path / "other")
    assert "not the base" in cli("export", path, tmp_path / "out", "--merge", "--base", tmp_path / "other").refusal()
    assert "--merge" in cli("export", path, tmp_path / "out", "--base", tmp_path / "other").refusal()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("stored", "in_training"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_the_base_is_merged_in_the_dtype_of_the_training(tmp_path, path, stored, in_training):
    tiny_qwen().to(stored).save_pretrained(tmp_path / "base")
    ckpt.save(ckpt.Trainable(model := trained(with_lora(pretrained(tmp_path / "base", dtype=in_training)))), path)
    export(path, tmp_path / "ours", "--merge", "--base", tmp_path / "base")
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    assert_equal(files_of(tmp_path / "ours"), files_of(tmp_path / "theirs"))
    assert config_of(tmp_path / "ours") == config_of(tmp_path / "theirs")


def test_an_adapter_that_was_merged_at_the_save_is_not_merged_twice(tmp_path, path):
    (model := trained(with_lora(tiny_qwen()))).merge_adapter()
    ckpt.save(model, path)
    export(path, tmp_path / "merged", "--merge")
    assert torch.equal(logits(pretrained(tmp_path / "merged")), logits(model))


def test_the_active_adapter_is_the_folders_and_others_lie_inside(tmp_path, path):
    model = trained(with_lora(tiny_qwen()))
    first = logits(model)
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False))
    model.set_adapter("second")
    ckpt.save(model, path)
    export(path, out := tmp_path / "out")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny_qwen(), out)), logits(model))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny_qwen(), out / "default")), first)


def test_a_weight_that_trains_beside_the_adapter_is_exported_with_it(tmp_path, path):
    (model := with_lora(tiny_qwen())).get_base_model().model.norm.weight.requires_grad_()
    ckpt.save(trained(model), path)
    export(path, tmp_path / "out")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny_qwen(), tmp_path / "out")), logits(model))


def test_an_adapter_that_transformers_added(tmp_path, path):
    def make():
        (model := tiny_qwen()).add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
        return model

    tiny_qwen().save_pretrained(tmp_path / "base")
    ckpt.save(ckpt.Trainable(saved := trained(make())), path)
    export(path, tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny_qwen(), tmp_path / "adapter")), logits(saved))
    ckpt.load(model := make(), tmp_path / "adapter")
    assert torch.equal(logits(model), logits(saved))
    export(path, tmp_path / "merged", "--merge", "--base", tmp_path / "base")
    torch.testing.assert_close(logits(pretrained(tmp_path / "merged")), logits(saved))


@pytest.mark.parametrize(
    "make", [lambda: peft.IA3Config(task_type="CAUSAL_LM"), lambda: peft.LoHaConfig(target_modules=["q_proj"])]
)
def test_other_methods_of_peft(tmp_path, path, make):
    ckpt.save(model := trained(peft.get_peft_model(tiny_qwen(), make())), path)
    export(path, tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny_qwen(), tmp_path / "adapter")), logits(model))
    export(path, tmp_path / "merged", "--merge")
    torch.testing.assert_close(logits(pretrained(tmp_path / "merged")), logits(model))


def test_a_prompt_is_refused_by_name(cli, tmp_path, path):
    ckpt.save(
        peft.get_peft_model(tiny_qwen(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), path
    )
    assert "PROMPT_TUNING" in cli("export", path, tmp_path / "out").refusal()


def test_an_adapter_on_a_plain_module_is_exported(tmp_path, path):
    base = nn.Sequential(nn.Linear(4, 4))
    ckpt.save(model := trained(with_lora(copy.deepcopy(base), target_modules=["0"])), path)
    export(path, tmp_path / "out")
    assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path / "out")(torch.ones(4)), model(torch.ones(4)))
