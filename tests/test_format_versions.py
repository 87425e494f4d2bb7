"""Checkpoints that earlier versions wrote must stay loadable."""

import json

import torch
import torch.distributed as dist

import ckpt
from tests.fixtures import make_variants_1
from tests.fixtures.make_format_1 import FOLDER, whole_state
from tests.support.ranks import on_ranks
from tests.support.states import assert_same, distributed, mesh_of


def test_format_1_is_read_whole():
    assert json.loads((FOLDER / "manifest.json").read_text())["version"] == 1
    assert_same(ckpt.read(FOLDER, select=list(whole_state())), whole_state())


@on_ranks(2)
def test_format_1_loads_into_another_layout_with_each_ranks_own_value():
    target = {"columns": distributed(torch.zeros(2, 6, dtype=torch.int64), mesh_of()), "cursor": ckpt.PerRank(None)}

    ckpt.load(target, FOLDER, select=list(target))

    assert_same(target["columns"], whole_state()["columns"])
    assert target["cursor"].value == 100 + dist.get_rank()


def test_zarr_without_compression_is_read_whole():
    assert_same(ckpt.read(make_variants_1.PLAIN_ZARR), make_variants_1.whole_state())


def test_a_checkpoint_with_reused_files_is_read_whole():
    assert len(list(make_variants_1.REUSED.glob("rank0-*.safetensors"))) > 1
    assert_same(ckpt.read(make_variants_1.REUSED), make_variants_1.whole_state())
