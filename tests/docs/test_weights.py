"""The code of the pages on Megatron, vLLM and verl runs as written, and does what they say."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

import ckpt
from ckpt import CheckpointManager
from tests.docs.given import language_model, runs, save_step_500
from tests.support.pages import ROOT, Page, snippets
from tests.support.ranks import run_ranks
from tests.support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def follow_the_vllm_page(page):
    from tests.support.engines import RecordingEngine, assert_weights, sharded_by_layer, weights_of

    expected, model = weights_of(language_model()), sharded_by_layer(language_model())
    llm, prompts = RecordingEngine(language_model()), torch.full((2, 3), dist.get_rank())

    def generate(engine, batch):
        assert len(batch) == 4
        assert_weights(engine.weights.items(), expected)
        return batch + 10

    def mesh_on_cpu(device, *shape, **options):
        return init_device_mesh("cpu", *shape, **options)

    names = {"model": model, "dp": 1, "tp": 2, "prompts": prompts, "generate": generate}
    assert_same(page.run("with rollout", llm=llm, init_device_mesh=mesh_on_cpu, **names)["outputs"], prompts + 10)

    save_step_500(saved := language_model(seed=1))
    llm = RecordingEngine(language_model())
    last = page.run("sync_model_weights(", llm=llm, model=model, torch=torch)
    assert_weights(llm.weights.items(), weights_of(saved))
    assert_same(last["tensor"], expected[last["name"]].bfloat16())


def assert_the_rest_is_run_with_the_real_vllm(page):
    test = (ROOT / "tests/interop/vllm/engine/test_following.py").read_text()
    phrases = "update_server", "weight_source"
    assert page.name in test and all(f'.run("{phrase}"' in test for phrase in phrases)
    lines = [line for phrase in phrases for _, line, text in snippets(page.name) if phrase in text]
    assert sorted(page.left) == lines and len(lines) == len(phrases)


def follow_the_megatron_page(page):
    from megatron.core import dist_checkpointing

    from tests.interop.megatron.test_releases import save_as_megatron_lm
    from tests.support import megatron_training
    from tests.support.megatron_cpu import cuda_stand_ins

    layout = megatron_training.Layout(tp=2).enter()
    first, second, third = (megatron_training.MegatronJob(layout, seed, num_layers=1) for seed in range(3))
    for job in (first, second):
        # Only the first of the 500 steps trains, to keep this quick. The second job resumes with none left.
        steps = iter([0])
        names = {"chunks": job.model, "optimizer": job.optimizer, "opt_param_scheduler": job.scheduler}
        names["train_step"] = lambda job=job, steps=steps: job.train(*steps)
        page.run("every=500", total_steps=500, **names)
    assert_same(second.pieces(), first.pieces())

    save_as_megatron_lm(first, Path("runs/megatron"), 7)
    moved = page.run("start_from", CheckpointManager=CheckpointManager, **names)
    assert (moved["iteration"], moved["progress"]) == (7, {"consumed_train_samples": 56})

    Path("megatron").mkdir(exist_ok=True)
    names = {"dist_checkpointing": dist_checkpointing, "folder": "megatron"}
    with cuda_stand_ins():
        loaded = page.run("SaveStrategy()", model=third.bare[0], **names)
    second.bare[0].load_state_dict(loaded["state_dict"])
    assert_same(megatron_training.weight_pieces(second.bare), megatron_training.weight_pieces(third.bare))


def follow_its_section_on_weights(page):
    from tests.support import megatron_models

    config = language_model().config
    chunks = megatron_models.gpt_chunks(config, dtype=torch.bfloat16)
    page.run("Qwen2.5-7B", chunks=chunks)
    ckpt.save({"model": chunks}, "runs/a/step_00000500")


@runs("docs/publishing.md")
def test_publishing(page):
    model, generator = language_model(), language_model().bfloat16()
    names = page.run("WeightPublisher", torch=torch, model=model, train_one_step=lambda: None)
    model.lm_head.weight.data[0, 0] = 7
    names["publisher"].publish()

    following = page.run("WeightFollower", generator=generator)
    assert following["version"] == 2
    assert_same(generator.state_dict(), model.bfloat16().state_dict())
    generator.lm_head.weight.data.zero_()
    with pytest.raises(InterruptedError):
        page.run("follow()", **following, generate=mock.Mock(side_effect=InterruptedError))
    assert_same(generator.state_dict(), model.state_dict())
    assert page.command("verify").count(": good") == 2
    page.command("export")
    assert_same(type(model).from_pretrained("version-2", dtype=torch.bfloat16).state_dict(), model.state_dict())


@runs("docs/verl.md")
def test_verl(page):
    model = language_model()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    page.run("FSDPCheckpointManager", model=model, optimizer=optimizer, scheduler=scheduler)
    page.command("export")

    assert_same(ckpt.read("runs/a/global_step_40/actor")["model"], dict(model.state_dict()))
    assert_same(type(model).from_pretrained("my-model").state_dict(), model.state_dict())


@runs("docs/megatron.md", "docs/vllm.md")
def test_megatron_and_vllm(page, tmp_path):
    """They share a launch, since the ranks spend most of their time on imports."""
    language_model().bfloat16().save_pretrained("Qwen2.5-7B")
    (tmp_path / "vllm").mkdir()

    def follow_both():
        os.chdir(tmp_path / "vllm")
        follow_the_vllm_page(vllm := Page("docs/vllm.md"))
        assert_the_rest_is_run_with_the_real_vllm(vllm)
        os.chdir(tmp_path)
        follow_the_megatron_page(page)
        follow_its_section_on_weights(page)
        return page.left

    page.left = set.union(*run_ranks(2, follow_both))
    page.command("export")

    assert_same(load_file("my-model/model.safetensors"), load_file("Qwen2.5-7B/model.safetensors"))
