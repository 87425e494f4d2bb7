"""A frozen 4-bit base, as in QLoRA."""

import pytest
import torch
from torch import nn

import ckpt
from tests.support.states import noise


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_trainable_leaves_out_a_quantized_base_with_its_scales(path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # bitsandbytes would fetch a kernel.
    from bitsandbytes.nn import Linear4bit

    def adapted(base, head):
        torch.manual_seed(base)
        model = nn.Sequential(Linear4bit(64, 64, False, torch.float32, quant_type="nf4"), nn.Linear(64, 2)).to("cpu")
        model[0].requires_grad_(False), model[1].weight.data.fill_(head)
        return ckpt.Trainable(model)

    ckpt.save({"model": (saved := adapted(0, 1))}, path)
    ckpt.load({"model": (fresh := adapted(0, 2))}, path)

    assert list(ckpt.read(path)["model"]) == ["1.weight", "1.bias"]
    assert torch.equal(fresh(noise(2, 64)), saved(noise(2, 64)))
    with pytest.raises(ckpt.CheckpointError, match="frozen base"):
        ckpt.load({"model": adapted(1, 2)}, path)
