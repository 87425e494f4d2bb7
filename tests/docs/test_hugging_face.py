"""The code of the page on Hugging Face models runs as written, and does what it says."""

import pytest
import torch
import torch.distributed as dist

import ckpt
from tests.docs.given import language_model, runs
from tests.support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@runs("docs/huggingface.md")
def test_hugging_face(page):
    import peft

    (pretrained := language_model()).save_pretrained("models/base")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        names = page.run("to_empty", device="cpu")
        assert_same(names["model"].state_dict(), pretrained.state_dict())
    finally:
        ckpt.release()
        dist.destroy_process_group()

    steps = []
    for seed in (1, 2):
        given = {"model": language_model(seed), "total_steps": 501, "train_one_step": lambda: steps.append(None)}
        page.run("start_from", ckpt=ckpt, torch=torch, **given)
        assert_same(given["model"].state_dict(), pretrained.state_dict())
    assert len(steps) == 502

    page.command("tuned")
    page.run("LoraConfig", ckpt=ckpt, AutoModelForCausalLM=names["AutoModelForCausalLM"], config=pretrained.config)
    page.command("adapter")
    page.command("--merge")
    assert peft.PeftConfig.from_pretrained("models/adapter").peft_type == "LORA"
    assert_same(type(pretrained).from_pretrained("models/merged").state_dict(), pretrained.state_dict())
    assert_same(type(pretrained).from_pretrained("models/tuned").state_dict(), pretrained.bfloat16().state_dict())
