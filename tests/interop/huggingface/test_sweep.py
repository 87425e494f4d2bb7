"""Every architecture in transformers' table of conversions, from `save_pretrained` through 3 ranks and back.

`make stress` tries them all. Otherwise it is the families that people train most, and one for each kind of conversion.
"""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist

import ckpt
from tests.support.pretrained import assert_equal, export, files_of, logits, on_meta, sharded, tensors_of, with_garbage
from tests.support.ranks import on_ranks
from tests.support.stress import STRESS
from tests.support.tiny_models import NotBuildable, architectures, tiny_model

FAMILIES = [
    "qwen3_moe",
    "qwen2_5_vl",
    "qwen3_vl_moe",
    "deepseek_v3",
    "glm4_moe",
    "mixtral",
    "gpt_oss",
    "gemma3",
    "llama4",
]
KINDS = ["vit", "sarvam_moe", "ernie4_5_vl_moe", "nemotron_h"]

INNER_PARTS = ["MaskFormerDetrDecoder", "UnlimitedOcrSamVisionEncoder", "UnlimitedOcrVisionEncoder"]
"""transformers does not offer these classes by name, so an export cannot build them."""


@pytest.fixture(params=architectures() if STRESS else FAMILIES + KINDS)
def name(request):
    return request.param


@pytest.fixture
def theirs(name, tmp_path):
    try:
        config = copy.deepcopy((model := tiny_model(name)).config)
    except NotBuildable as reason:
        pytest.skip(str(reason))
    model.save_pretrained(tmp_path / "theirs")
    return type(model), config


@pytest.mark.transformers_5
@on_ranks(3)
def test_a_model_comes_back_under_the_same_names_with_the_same_values(name, theirs, tmp_path):
    model_class, config = theirs
    expected = model_class.from_pretrained(tmp_path / "theirs", config=config)
    model = with_garbage(sharded(on_meta(model_class, config)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ckpt.CheckpointWarning)
        ckpt.load(model, tmp_path / "theirs")
    assert_equal(tensors_of(model), tensors_of(expected))
    ckpt.CheckpointManager(model).save_checkpoint(tmp_path / "step")
    if name in FAMILIES:
        torch.testing.assert_close(logits(model), logits(expected))

    if dist.get_rank() == 0:
        export(tmp_path / "step", tmp_path / "ours")
        saved = expected.state_dict() if name in INNER_PARTS else files_of(tmp_path / "theirs")
        assert_equal(files_of(tmp_path / "ours"), saved)
    if dist.get_rank() == 1:
        export(tmp_path / "step", tmp_path / "narrow", "--dtype", "bfloat16")
        ours, same = (model_class.from_pretrained(tmp_path / f, dtype=torch.bfloat16) for f in ("narrow", "theirs"))
        assert_equal(ours.state_dict(), same.state_dict())
