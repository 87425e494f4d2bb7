"""An export is what `save_pretrained` writes. tests/tools/test_export.py has the command's options and failures."""

import json
import textwrap

import peft
import pytest
import torch
import transformers
from torch import nn

import ckpt
from ckpt import CheckpointManager
from tests.support.language_models import tiny_qwen
from tests.support.pretrained import assert_equal, config_of, empty_like, export, files_of, logits
from tests.support.ranks import run_ranks
from tests.support.tiny_models import tiny_model


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("as_state", [lambda model: model, nn.Module.state_dict], ids=["model", "state dict"])
def test_a_model_that_was_the_whole_state_keeps_its_head(tmp_path, path, out, tied, as_state):
    (model := tiny_qwen(tied)).save_pretrained(tmp_path / "theirs")
    ckpt.save(as_state(model), path)
    export(path, out, *(["--hf-config", tmp_path / "theirs"] if as_state is nn.Module.state_dict else []))
    assert_equal(files_of(out), files_of(tmp_path / "theirs"))
    assert config_of(out) == config_of(tmp_path / "theirs")


def test_a_run_stands_for_its_newest_step_that_is_not_abandoned(path, out):
    with CheckpointManager(model := tiny_qwen(), root=path, every=1) as manager:
        for step in range(3):
            nn.init.constant_(model.model.norm.weight, step + 1)
            manager.step()
        manager.rollback(2)
    export(path, out)
    assert files_of(out)["model.norm.weight"].unique().tolist() == [2]


@pytest.mark.parametrize("source", ["step", "folder"])
def test_a_routers_bias_is_not_rounded_and_the_config_has_the_dtype_of_the_bulk(path, out, source):
    model = tiny_model("deepseek_v3")
    ckpt.save(model, path) if source == "step" else model.save_pretrained(path)
    export(path, out, "--dtype", "bfloat16")
    wide = {name: tensor for name, tensor in files_of(out).items() if tensor.dtype != torch.bfloat16}
    assert any(name.endswith("e_score_correction_bias") for name in wide) and all(".gate." in name for name in wide)
    assert_equal(wide, {name: model.state_dict()[name] for name in wide})

    for name, tensor in model.bfloat16().state_dict(keep_vars=True).items():
        tensor.data = wide.get(name, tensor.data)
    ckpt.save(model, path / "mixed")
    export(path / "mixed", out / "again")
    assert_equal(files_of(out / "again"), files_of(out))
    assert config_of(out)["dtype"] == config_of(out / "again")["dtype"] == "bfloat16"


def test_weights_that_the_configs_dtype_would_round_are_named(cli, path, out):
    (model := tiny_qwen().bfloat16()).model.norm.float()
    ckpt.save(model, path)
    assert "model.norm.weight" in cli("export", path, out).out


@pytest.mark.transformers_5
def test_a_head_apart_in_a_class_that_always_ties_survives(tmp_path, path, out):
    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    (model := transformers.T5ForConditionalGeneration(config)).lm_head.weight = nn.Parameter(torch.randn(32, 8))
    ckpt.save(model, path)
    export(path, out)
    model.save_pretrained(tmp_path / "theirs")
    assert_equal(files_of(out), files_of(tmp_path / "theirs"))
    assert torch.equal(logits(type(model).from_pretrained(out)), logits(model))

    with pytest.warns(ckpt.CheckpointWarning, match="lm_head.weight.*untied"):
        ckpt.load(loaded := empty_like(model), out)
    assert torch.equal(logits(loaded), logits(model))
    optimizer = torch.optim.SGD((tied := empty_like(model)).parameters())
    with pytest.raises(ckpt.CheckpointError, match=r"Nothing was loaded.*lm_head.weight = "):
        ckpt.load({"model": tied, "optimizer": optimizer}, out, select="model")


@pytest.mark.parametrize("change", [{"num_hidden_layers": 10**9}, {"text_config": {"depths": [1, 10**6]}}])
def test_a_vast_number_of_layers_is_refused(cli, tmp_path, path, out, change):
    ckpt.save(tiny_qwen(), path)
    (tmp_path / "config.json").write_text(json.dumps(config_of(path / "huggingface") | change))
    assert "2,048 layers" in cli("export", path, out, "--hf-config", tmp_path / "config.json").refusal()


def test_a_vast_number_of_other_parts_is_refused(cli, tmp_path, path, out):
    ckpt.save(tiny_qwen(), path)
    config = {"architectures": ["SwitchTransformersModel"], "num_experts": 10**7}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "far more weights" in cli("export", path, out, "--hf-config", tmp_path / "config.json").refusal()


REMOTE_CODE = {
    "configuration_toy.py": """
        from transformers import PretrainedConfig

        class ToyConfig(PretrainedConfig):
            model_type = "toy"
    """,
    "parts.py": "WIDTH = 4",
    "modeling_toy.py": """
        import torch
        from torch import nn
        from transformers import PreTrainedModel
        from .configuration_toy import ToyConfig
        from .parts import WIDTH

        class Toy(PreTrainedModel):
            config_class = ToyConfig
            _keep_in_fp32_modules_strict = ["gate"]

            def __init__(self, config):
                super().__init__(config)
                self.gate, self.proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 64)
                self.post_init()

            def forward(self, x):
                return self.proj(self.gate(x))
    """,
}


def test_remote_code_is_exported_with_its_model(tmp_path, path, out, monkeypatch):
    (remote := tmp_path / "remote").mkdir()
    for name, code in REMOTE_CODE.items():
        (remote / name).write_text(textwrap.dedent(code))
    classes = {"AutoConfig": "configuration_toy.ToyConfig", "AutoModel": "modeling_toy.Toy"}
    (remote / "config.json").write_text(json.dumps({"model_type": "toy", "auto_map": classes}))

    def job():
        transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / "modules")
        settings = transformers.AutoConfig.from_pretrained(remote, trust_remote_code=True)
        CheckpointManager(
            model := transformers.AutoModel.from_config(settings, trust_remote_code=True)
        ).save_checkpoint(path)
        remote.rename(tmp_path / "gone")
        export(path, out, "--dtype", "bfloat16")
        assert {name for name, tensor in files_of(out).items() if tensor.itemsize == 4} == {"gate.weight", "gate.bias"}
        assert torch.equal(
            transformers.AutoModel.from_pretrained(out, trust_remote_code=True).gate.weight, model.gate.weight
        )

        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["proj"], init_lora_weights=False))
        ckpt.save(adapted, path)
        export(path, out / "merged", "--merge")
        merged = transformers.AutoModel.from_pretrained(out / "merged", trust_remote_code=True)
        torch.testing.assert_close(merged(torch.ones(4)), adapted(torch.ones(4)))

    run_ranks(1, job)


def test_a_processor_is_exported(path, out):
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    CheckpointManager(tiny_qwen(), processing_class=processor).save_checkpoint(path)
    export(path, out)
    exported = type(processor).from_pretrained(out)
    assert exported.feature_extractor.to_dict() == processor.feature_extractor.to_dict()
    assert exported.tokenizer("Héllo") == processor.tokenizer("Héllo")


def test_the_bases_generation_config_survives_a_start_a_resume_and_an_export(tmp_path, path, out):
    base = tiny_qwen()
    base.generation_config.update(eos_token_id=[2, 7], do_sample=True, temperature=0.6)
    base.save_pretrained(tmp_path / "base")
    for _ in range(2):
        with CheckpointManager(tiny_qwen(), root=path, every=1) as manager:
            manager.resume(tmp_path / "base", select="model")
            manager.step()
    export(path, out)
    assert transformers.GenerationConfig.from_pretrained(out) == base.generation_config

    (own := tiny_qwen()).generation_config.max_new_tokens = 5
    ckpt.load(own, tmp_path / "base")
    assert (own.generation_config.max_new_tokens, own.generation_config.eos_token_id) != (None, [2, 7])


def test_a_tokenizer_is_added_without_its_folders_config(tmp_path, path, out):
    tiny_qwen().save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "tokenizer.json").write_text("{}")
    (model := tiny_qwen()).config.rms_norm_eps = 0.25
    ckpt.save(model, path)
    export(path, out, "--tokenizer", tmp_path / "base")
    assert config_of(out)["rms_norm_eps"] == 0.25 and config_of(out, "tokenizer.json") == {}


def test_a_config_that_is_no_json_does_not_cost_the_save(path, caplog):
    (model := tiny_qwen()).config.class_weights = torch.ones(3)
    ckpt.save(model, path)
    assert "config is not stored" in caplog.text
    assert_equal(ckpt.read(path), model.state_dict())


def test_a_dequantized_model_is_not_exported_as_quantized(path, out):
    (model := tiny_qwen()).config.quantization_config = {"quant_method": "fp8"}
    ckpt.save(model, path)
    export(path, out)
    assert "quantization_config" not in config_of(out)
