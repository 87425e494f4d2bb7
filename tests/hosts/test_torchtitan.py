"""torchtitan's checkpoint config keeps its meaning. Its stock manager is the oracle."""

import json
import os
import types

import pytest
import torch
from safetensors.torch import load_file

import ckpt
from ckpt.tools.main import main
from tests.hosts.jobs import Job, sigterm_at
from tests.support.pages import Page


@pytest.fixture
def job(tmp_path):
    return Job("torchtitan", "fsdp2", tmp_path / "ours", steps=6, every=2)


def names_in(job):
    return sorted(path.name for path in job.folder.glob("checkpoint/step-*"))


def test_the_interval_the_retention_and_a_chosen_step_are_the_stock_ones(job):
    job = job.but(steps=7, options={"keep_latest_k": 3, "enable_first_step_checkpoint": True})
    unbroken = job.stock().run()
    job.run()
    assert names_in(job) == names_in(job.stock()) == ["step-4", "step-6", "step-7"]
    outcome = job.but(options={"load_step": 4, "load_only": True}).run()
    assert outcome.steps == [5, 6, 7] and ckpt.Run(job.folder / "checkpoint").steps() == [4, 6, 7]
    outcome.assert_equals(unbroken)
    assert job.but(steps=5, options={"load_step": 4}).run().steps == [5]
    assert names_in(job) == ["step-4", "step-5"]


def test_the_last_save_is_hugging_faces_an_export_equals_it_and_a_run_starts_from_it(job, tmp_path):
    trained = job.but(options={"last_save_model_only": True, "last_save_in_hf": True}).run()
    job.stock().run()
    (file,) = job.folder.glob("checkpoint/step-6/*.safetensors")
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 16, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(
        json.dumps(
            {
                "model_type": "llama",
                "architectures": ["LlamaForCausalLM"],
                "vocab_size": 2048,
                "tie_word_embeddings": False,
                **sizes,
            }
        )
    )
    for index, source in enumerate([job.folder / "checkpoint", job.stock().folder / "checkpoint" / "step-6"]):
        out = tmp_path / f"out{index}"
        assert main(["export", str(source), str(out), "--hf-config", str(tmp_path)]) == 0
        torch.testing.assert_close(load_file(out / "model.safetensors"), load_file(file), rtol=0, atol=0)

    start = {"initial_load_path": str(file.parent), "initial_load_in_hf": True}
    stock = job.stock("second stock").but(options=start).run()
    second = job.but(folder=tmp_path / "second", options=start)
    second.but(before_step=sigterm_at(3)).run()
    second.run().assert_equals(stock)
    third = job.but(
        folder=tmp_path / "third", options={"initial_load_path": str(job.folder / "checkpoint" / "step_00000006")}
    )
    third.run().assert_equals(stock)
    assert not torch.equal(*(torch.from_numpy(one.weights["norm.weight"]) for one in (trained, stock)))


@pytest.mark.parametrize("root", [None, "elsewhere"])
def test_the_final_model_keeps_its_name_also_when_the_job_is_run_again(job, tmp_path, root):
    job = job.but(steps=4, options={"last_save_model_only": True}, checkpointing=root and {"root": tmp_path / root})
    job.stock().but(checkpointing=None).run()
    job.run()
    job.run()
    final, stocks = (one.folder / "checkpoint" / "step-4" for one in (job, job.stock()))
    assert not final.is_symlink() and not list(final.parent.glob("replaced-*"))
    torch.testing.assert_close(ckpt.read(final), ckpt.read(stocks), rtol=0, atol=0)


def test_the_page(s3_url):
    import tests.hosts.jobs.torchtitan  # noqa: F401  It makes torchtitan importable on a CPU.

    config = Page("docs/torchtitan.md", s3_url).run("Config", config=types.SimpleNamespace())["config"]
    assert config.checkpointer.checkpointing == {"root": f"{s3_url}/run"} and config.checkpointer.interval == 500


def with_an_average(config):
    from torchtitan.components.optim import EMA

    config.optim.ema = EMA.Config(decays=[0.9])


def test_the_average_of_the_weights_goes_on_and_parts_can_be_left_out(job):
    job = job.but(options={"configure": with_an_average})
    job.but(before_step=sigterm_at(2)).run()
    job.run()
    job.but(folder=(whole := job.folder.with_name("whole"))).run()
    ours, unbroken = (ckpt.read(folder / "checkpoint" / "step-6", select="ema.own") for folder in (job.folder, whole))
    tensors = [
        {key: item for own in one["ema"]["own"].values() for key, item in own.items() if torch.is_tensor(item)}
        for one in (ours, unbroken)
    ]
    assert tensors[0]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)
    outcome = job.but(steps=8, options=job.options | {"exclude_from_loading": ["dataloader", "ema"]}).run(3)
    assert outcome.steps == [7, 8] and not any("dataloader" in message for message in outcome.warnings)


def test_a_stock_step_resumes_on_other_ranks_and_says_that_the_data_starts_again(job):
    job.but(is_stock=True, steps=4).run()
    outcome = job.run(3)
    assert outcome.steps == [5, 6] and "cannot keep its position" in outcome.warnings[0]
    assert ".metadata" in os.listdir(job.folder / "checkpoint" / "step-4")
