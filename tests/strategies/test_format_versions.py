"""Checkpoints that earlier versions wrote must stay loadable."""

import json

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.storage import open_storage
from ckpt.strategies.registry import open_checkpoint
from tests.fixtures import version_1, version_2
from tests.fixtures.version_1 import SAFETENSORS, varied_state
from tests.support.ranks import on_ranks
from tests.support.states import assert_same, distributed, mesh_of


def test_format_1_is_read_whole():
    assert json.loads((SAFETENSORS / "manifest.json").read_text())["version"] == 1
    assert_same(ckpt.read(SAFETENSORS, select=list(varied_state())), varied_state())


@on_ranks(2)
def test_format_1_loads_into_another_layout_with_each_ranks_own_value():
    target = {"columns": distributed(torch.zeros(2, 6, dtype=torch.int64), mesh_of()), "cursor": ckpt.PerRank(None)}

    ckpt.load(target, SAFETENSORS, select=list(target))

    assert_same(target["columns"], varied_state()["columns"])
    assert target["cursor"].value == 100 + dist.get_rank()


def test_format_2_is_read_whole_with_each_ranks_own_value():
    checkpoint = open_checkpoint(open_storage(version_2.SAFETENSORS))
    checkpoint.verify()

    assert checkpoint.manifest.version == 2
    assert [checkpoint.value("cursor", rank) for rank in range(3)] == [100, 101, 102]
    with pytest.warns(ckpt.CheckpointWarning, match="differed between ranks"):
        assert_same(ckpt.read(version_2.SAFETENSORS), version_2.small_state(0))


@pytest.mark.parametrize("backend", ["safetensors", "zarr", "torch_dist"])
def test_a_checkpoint_is_of_version_2_only_if_an_older_reader_would_miss_its_values(tmp_path, backend):
    for name, values in {"inline": {"step": 1}, "stored": {"own": ckpt.PerRank(1)}}.items():
        ckpt.save({"w": torch.ones(2)} | values, tmp_path / name, backend=backend)

        version = json.loads((tmp_path / name / "manifest.json").read_text())["version"]
        assert version == (2 if (name, backend) == ("stored", "safetensors") else 1)


def test_zarr_without_compression_is_read_whole():
    assert_same(ckpt.read(version_1.PLAIN_ZARR), version_1.adapted_state())


def test_a_checkpoint_with_reused_files_is_read_whole():
    assert len(list(version_1.REUSED.glob("rank0-*.safetensors"))) > 1
    assert_same(ckpt.read(version_1.REUSED), version_1.adapted_state())
