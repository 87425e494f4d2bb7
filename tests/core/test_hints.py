"""The hints of all ranks become one set in the manifest."""

import dataclasses
import json

import pytest
import torch.distributed as dist
from safetensors.torch import save_file

import ckpt
from ckpt.core.hints import Hints, merged
from tests.support.ranks import gather, on_ranks
from tests.support.runs import folder_of
from tests.support.states import noise


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Hints) if field.name != "lengths"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hint_that_all_ranks_give_is_kept(name, ranks):
    hints = Hints(**{name: {"model": "the same"}})

    assert merged([hints] * ranks) == hints


@on_ranks(2)
def test_weights_that_several_ranks_publish_from_a_hugging_face_folder_are_marked_as_laid_out_like_it(tmp_path):
    if dist.get_rank() == 0:
        (tmp_path / "hf").mkdir()
        save_file({"weight": noise(4, 4)}, tmp_path / "hf/model.safetensors")
    gather(None)

    ckpt.WeightPublisher(tmp_path / "hf", tmp_path / "weights").publish()

    manifest = json.loads((folder_of(tmp_path / "weights", 1) / "manifest.json").read_text())
    assert manifest["hints"] == {"layouts": {"model": "huggingface"}}
