"""What transformers loads from an export is the model that was trained."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckpt
from ckpt import CheckpointManager
from ckpt.storage import open_storage
from tests.support.disk import before, data_files, disk_full, extents, names
from tests.support.language_models import TOKENS, logits, tiny_qwen
from tests.support.ranks import run_ranks
from tests.support.runs import files_under, flip_a_weight

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "exported"


def pretrained(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def train(model, optimizer):
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train_with_fsdp2(model, path, tokenizer=None):
    """Take a step, save, and return the logits from before and after."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer, untrained = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), logits(model)
    train(model, optimizer)
    CheckpointManager(model, optimizer, None, tokenizer).save_checkpoint(path)
    return untrained, logits(model)


def assert_exported(folder, untrained, trained):
    assert not torch.allclose(untrained, trained, atol=1e-3)
    torch.testing.assert_close(logits(pretrained(folder)), trained, rtol=1e-4, atol=1e-4)


def test_smollm2_gives_the_logits_that_it_was_trained_to(cli, path, out):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)

    def job():
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        return train_with_fsdp2(model, path, transformers.AutoTokenizer.from_pretrained(SMOL))

    results = run_ranks(2, job, timeout=280)
    assert cli("export", path, out, "--max-shard-size", "200MB").code == 0
    assert len(list(out.glob("*.safetensors"))) == 3
    assert_exported(out, *results[0])
    chat = [{"role": "user", "content": "Héllo"}]
    exported = transformers.AutoTokenizer.from_pretrained(out)
    assert exported.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
    for folder in (path, out):
        shutil.rmtree(folder)


def test_qwen2_gives_its_logits_tied_and_untied(cli, tmp_path):
    def job():
        return [train_with_fsdp2(tiny_qwen(tied), tmp_path / f"saved-{tied}") for tied in (False, True)]

    for tied, results in zip((False, True), run_ranks(2, job)[0], strict=True):
        out = tmp_path / f"exported-{tied}"
        assert cli("export", tmp_path / f"saved-{tied}", out).code == 0
        assert_exported(out, *results)
        assert ("lm_head.weight" in safetensors.torch.load_file(out / "model.safetensors")) != tied


def test_the_index_lists_shards_that_keep_to_their_size(cli, path, out):
    CheckpointManager(model := tiny_qwen()).save_checkpoint(path)
    assert cli("export", path, out, "--max-shard-size", "20KB").code == 0
    shards = {file.name: safetensors.torch.load_file(file) for file in out.glob("*.safetensors")}
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {key: name for name, tensors in shards.items() for key in tensors}
    assert index["metadata"]["total_size"] == sum(p.nbytes for p in model.parameters())
    assert all(sum(t.nbytes for t in tensors.values()) <= 20_000 for tensors in shards.values())
    assert torch.equal(logits(pretrained(out)), logits(model))


def test_dtype_casts_the_weights_and_is_written_to_the_config(cli, path, out):
    CheckpointManager(model := tiny_qwen()).save_checkpoint(path)
    assert cli("export", path, out, "--dtype", "bfloat16").code == 0
    torch.testing.assert_close(pretrained(out).state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


def test_a_cast_that_overflows_is_refused(cli, path, out):
    nn.init.constant_((model := tiny_qwen()).model.norm.weight, 1e6)
    CheckpointManager(model).save_checkpoint(path)
    outcome = cli("export", path, out, "--dtype", "float16")
    assert outcome.code != 0 and "norm.weight" in outcome.err
    assert names(out.parent) == {path.name}


def test_a_head_that_was_untied_in_training_is_not_tied_again(cli, path, out):
    model = tiny_qwen(tied=True)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    CheckpointManager(model).save_checkpoint(path)
    assert cli("export", path, out).code == 0
    assert torch.equal(logits(pretrained(out)), logits(model))


def test_a_head_that_was_tied_against_its_config_is_kept(cli, path, out):
    model = tiny_qwen(tied=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    CheckpointManager(model).save_checkpoint(path)
    assert cli("export", path, out).code == 0
    assert torch.equal(logits(pretrained(out)), logits(model))


def test_lora_without_its_config_is_refused_and_the_advice_works(cli, path, out):
    model = peft.get_peft_model(tiny_qwen(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    ckpt.save({"model": model.state_dict()}, path)
    line = cli("export", path, out).refusal()
    assert "LoRA" in line and "merge" in line
    assert not out.exists()
    CheckpointManager(merged := model.merge_and_unload()).save_checkpoint(path)
    assert cli("export", path, out).code == 0
    assert torch.equal(logits(pretrained(out)), logits(merged))


def test_a_model_inside_a_wrapper_is_not_exported_under_names_that_transformers_would_ignore(cli, path, out):
    CheckpointManager(nn.ModuleDict({"policy": tiny_qwen(), "value_head": nn.Linear(32, 1)})).save_checkpoint(path)
    outcome = cli("export", path, out)
    assert outcome.code == 2 and "policy" in outcome.err
    assert not out.exists()


def test_no_optimizer_bytes_are_read(cli, path, out):
    optimizer = torch.optim.AdamW((model := tiny_qwen()).parameters())
    train(model, optimizer)
    CheckpointManager(model, optimizer).save_checkpoint(path)
    reads = []

    def record(name, offset, buffers):
        reads.append((name, offset, offset + sum(memoryview(buffer).nbytes for buffer in buffers)))

    with before("read_into", record):
        assert cli("export", path, out).code == 0
    touched = {
        key.partition(".")[0]
        for file in data_files(path)
        for key, extent in extents(file).items()
        if any(name == file.name and start < extent.stop and extent.start < stop for name, start, stop in reads)
    }
    assert "model" in touched and "optimizer" not in touched


def test_an_existing_output_is_left_alone(cli, path, out):
    CheckpointManager(tiny_qwen()).save_checkpoint(path)
    out.mkdir()
    (out / "config.json").write_text("mine")
    assert str(out) in cli("export", path, out).refusal()
    assert files_under(out) == {out / "config.json": b"mine"}


def test_damage_leaves_no_output(cli, path, out):
    CheckpointManager(tiny_qwen()).save_checkpoint(path)
    flip_a_weight(path, "model.model.norm.weight")
    assert "norm.weight" in cli("export", path, out, "--max-shard-size", "20KB").refusal(1)
    assert names(out.parent) == {path.name}


def test_a_full_disk_leaves_no_output(cli, path, out):
    CheckpointManager(tiny_qwen()).save_checkpoint(path)
    with before("put", disk_full):
        outcome = cli("export", path, out)
    assert outcome.code != 0 and "No space" in outcome.err
    assert names(out.parent) == {path.name}


def test_a_checkpoint_with_no_model_is_refused(cli, path, out):
    ckpt.save({"ema": torch.ones(2)}, path)
    assert "model" in cli("export", path, out).refusal()


def test_a_config_is_asked_for_if_none_was_saved(cli, tmp_path, path, out):
    ckpt.save({"model": (model := tiny_qwen())}, path)
    assert "--hf-config" in cli("export", path, out).refusal()
    model.save_pretrained(tmp_path / "base")
    assert cli("export", path, out, "--hf-config", tmp_path / "base").code == 0
    assert torch.equal(logits(pretrained(out)), logits(model))


@pytest.mark.parametrize("change", [{"vocab_size": 50}, {"architectures": 5}])
def test_a_config_that_does_not_fit_is_refused(cli, tmp_path, path, out, change):
    CheckpointManager(tiny_qwen()).save_checkpoint(path)
    config = json.loads((path / "huggingface" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    outcome = cli("export", path, out, "--hf-config", tmp_path / "config.json")
    assert "config" in outcome.refusal()


def test_an_empty_config_is_not_replaced_by_the_stored_one(cli, tmp_path, path, out):
    CheckpointManager(tiny_qwen()).save_checkpoint(path)
    (tmp_path / "config.json").touch()
    assert "not valid JSON" in cli("export", path, out, "--hf-config", tmp_path).refusal()


def test_gpt2_with_its_own_name_for_the_embedding_is_exported(cli, path, out):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=8))
    CheckpointManager(model).save_checkpoint(path)
    assert cli("export", path, out).code == 0
    assert torch.equal(logits(pretrained(out)), logits(model))


def test_a_mixture_of_experts_is_exported(cli, path, out):
    sizes = {"vocab_size": 97, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_attention_heads=8))
    CheckpointManager(model).save_checkpoint(path)
    assert cli("export", path, out).code == 0
    assert torch.equal(logits(pretrained(out)), logits(model))


@pytest.mark.parametrize("option", ["--dtype=int8", "--dtype=nope", "--max-shard-size=big", "--max-shard-size=0"])
def test_a_bad_option_is_a_wrong_call(cli, path, out, option):
    CheckpointManager(tiny_qwen()).save_checkpoint(path)
    assert option.partition("=")[2] in cli("export", path, out, option).refusal()


def test_a_hugging_face_folder_survives_conversion_and_export(cli, tmp_path, path, out):
    (model := tiny_qwen(tied=True)).save_pretrained(tmp_path / "original", max_shard_size="30KB")
    assert cli("convert", tmp_path / "original", path).code == 0
    assert cli("export", path, out).code == 0
    assert cli("diff", tmp_path / "original", out).code == 0
    assert torch.equal(logits(pretrained(out)), logits(model))


def test_export_reads_and_writes_s3(cli, s3_url, out):
    CheckpointManager(model := tiny_qwen()).save_checkpoint(f"{s3_url}/saved")
    assert cli("export", f"{s3_url}/saved", f"{s3_url}/exported").code == 0
    assert cli("export", f"{s3_url}/saved", f"{s3_url}/exported").code == 2
    remote = open_storage(f"{s3_url}/exported")
    for name in remote.files():
        open_storage(out).put(name, remote.get(name))
    assert torch.equal(logits(pretrained(out)), logits(model))


def test_an_adapter_that_differed_between_ranks_is_exported_with_a_note(cli, path, out):
    def save():
        base = tiny_qwen()
        torch.manual_seed(dist.get_rank())
        ckpt.save(ckpt.Trainable(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))), path)

    run_ranks(2, save)
    outcome = cli("export", path, out)
    assert outcome.code == 0
    assert "lora_A.default.weight' differed between ranks. The export has the first rank's." in outcome.out
