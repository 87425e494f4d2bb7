"""Inputs on which a command could call something good, whole or equal that is not."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2ForCausalLM

import ckpt
from ckpt.storage import open_storage
from ckpt.strategies.registry import open_checkpoint
from ckpt.tools.main import main


def qwen(layers=1):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": layers}
    return Qwen2ForCausalLM(Qwen2Config(**sizes, num_attention_heads=2, num_key_value_heads=1))


def test_an_adapter_beside_hugging_face_weights_is_not_dropped(tmp_path, capsys):
    qwen().save_pretrained(tmp_path / "hf")
    save_file({"lora_A.weight": torch.ones(1)}, tmp_path / "hf" / "adapter_model.safetensors")

    assert main(["export", tmp_path / "hf", tmp_path / "out"]) == 2
    assert "merge_and_unload" in capsys.readouterr().err


def test_one_shard_of_several_is_no_model_unless_it_is_named(tmp_path):
    save_file({"w": torch.ones(1)}, file := tmp_path / "model-00001-of-00003.safetensors")

    with pytest.raises(ckpt.CheckpointError, match="Restore the index"):
        ckpt.read(tmp_path)
    assert ckpt.read(file)["model"]["w"] == 1


def test_a_given_config_is_checked_and_brings_its_tokenizer(tmp_path):
    for name, layers in (("hf", 1), ("same", 1), ("deeper", 2)):
        qwen(layers).save_pretrained(tmp_path / name)
    (tmp_path / "same" / "source.spm").write_text("pieces")

    assert main(["export", tmp_path / "hf", tmp_path / "out", "--hf-config", tmp_path / "deeper"]) == 2
    assert main(["export", tmp_path / "hf", tmp_path / "out", "--hf-config", tmp_path / "same"]) == 0
    assert (tmp_path / "out" / "source.spm").read_text() == "pieces"


def test_mixed_dtypes_are_not_rounded_by_from_pretrained(tmp_path):
    model = qwen()
    model.model.embed_tokens.bfloat16()
    ckpt.CheckpointManager(model).save_checkpoint(tmp_path / "saved")

    assert main(["export", tmp_path / "saved", tmp_path / "out"]) == 0
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight, model.lm_head.weight)


def test_verify_checks_the_copies_that_other_tools_read(tmp_path, capsys):
    ckpt.CheckpointManager(qwen()).save_checkpoint(tmp_path)
    (tmp_path / "huggingface" / "config.json").write_text("{}")

    assert main(["verify", tmp_path]) == 1
    assert "config.json is not what was committed" in capsys.readouterr().out


def test_finite_looks_into_each_ranks_own_values(tmp_path):
    ckpt.save({"x": ckpt.PerRank({"t": torch.tensor([torch.nan])})}, tmp_path)

    assert (main(["verify", tmp_path]), main(["verify", tmp_path, "--finite"])) == (0, 1)


def test_verifying_a_run_covers_renamed_steps_and_other_tools(tmp_path, capsys):
    with ckpt.CheckpointManager(torch.nn.Linear(2, 2), root=tmp_path) as manager:
        manager.save(1)
    shutil.copytree(tmp_path / "step_00000001", tmp_path / "step_00000002")
    dcp.save({"w": torch.ones(9)}, checkpoint_id=tmp_path / "step_00000003")
    (tmp_path / "step_00000003" / "__0_0.distcp").write_bytes(b"")

    assert main(["verify", tmp_path, "--json"]) == 1
    assert [step["state"] for step in json.loads(capsys.readouterr().out)["steps"]] == ["good", "damaged", "damaged"]


def test_a_per_rank_folder_without_its_model_is_damaged(tmp_path, capsys):
    torch.save({"lr_scheduler": {}}, tmp_path / "extra_state_world_size_1_rank_0.pt")

    assert main(["verify", tmp_path]) == 1
    assert "model_world_size_1_rank_0.pt" in capsys.readouterr().out


def test_diff_sees_a_missing_tied_key_and_looks_past_how_a_tensor_is_stored(tmp_path):
    tied = torch.ones(2)
    for name, state in {
        "both": {"e": tied, "h": tied},
        "one": {"e": tied},
        "as a value": {"e": ckpt.PerRank(tied)},
    }.items():
        ckpt.save(state, tmp_path / name)

    assert main(["diff", tmp_path / "both", tmp_path / "one"]) == 1
    assert main(["diff", tmp_path / "one", tmp_path / "as a value"]) == 0


def test_integers_that_differ_never_differ_by_zero(tmp_path, capsys):
    for name, value in (("a", 2**60), ("b", 2**60 + 1)):
        ckpt.save({"n": torch.tensor(value)}, tmp_path / name)

    assert main(["diff", tmp_path / "a", tmp_path / "b", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["tensors"] == {"n": 1}


def test_the_index_of_another_format_stands_for_its_folder(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / "dcp")
    qwen().save_pretrained(tmp_path / "hf", max_shard_size=500)

    assert ckpt.read(tmp_path / "dcp" / ".metadata")["w"] == 1
    assert main(["diff", tmp_path / "hf", tmp_path / "hf" / "model.safetensors.index.json"]) == 0


@pytest.mark.parametrize("backend", ["safetensors", "zarr", "torch_dist"])
def test_a_per_rank_folder_converts_with_each_ranks_own_state(tmp_path, backend):
    (source := tmp_path / "source").mkdir()
    for rank in range(2):
        torch.save({"w": torch.arange(4.0)}, source / f"model_world_size_2_rank_{rank}.pt")
        torch.save({"rng": {"cpu": torch.tensor([rank])}}, source / f"extra_state_world_size_2_rank_{rank}.pt")

    assert main(["convert", source, tmp_path / "out", "--backend", backend]) == 0
    assert main(["diff", source, tmp_path / "out"]) == 0
    assert open_checkpoint(open_storage(tmp_path / "out")).value("rng", 1)["cpu"] == 1
