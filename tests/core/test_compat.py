"""What differs between versions of torch."""

import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import ckpt
from ckpt.core import memory
from ckpt.core.compat.tensors import HAS_TWO_STRIDED_RULES
from tests.support.ranks import on_ranks
from tests.support.states import assert_same, bits, noise


def test_private_torch_names_are_imported_in_one_folder():
    private = re.compile(r"^\s*(from|import) torch\S*(\._|.* import .*\b_)", re.MULTILINE)
    root = Path(ckpt.__file__).parent
    sources = [Path(folder, name) for folder, _, files in os.walk(root, followlinks=True) for name in files]

    importers = [file for file in sources if file.suffix == ".py" and private.search(file.read_text())]

    assert {file.parent for file in importers} <= {root / "core" / "compat"}


def test_a_private_name_that_has_gone_fails_only_its_feature_and_by_name(path, monkeypatch):
    monkeypatch.delattr("torch.distributed.checkpoint.filesystem._StorageInfo")

    with pytest.raises(ckpt.CheckpointError, match=r"torch_dist backend.*_StorageInfo"):
        ckpt.save({"w": noise(3)}, path / "dcp", backend="torch_dist")

    ckpt.save({"w": noise(3)}, path / "default")
    assert_same(ckpt.read(path / "default"), {"w": noise(3)})


def test_every_dtype_of_the_installed_torch_round_trips(path):
    dtypes = {item for item in vars(torch).values() if isinstance(item, torch.dtype) and ".q" not in str(item)}
    state = {str(dtype): (torch.arange(32, dtype=torch.uint8) % 2).view(dtype) for dtype in dtypes}

    ckpt.save(state, path)

    assert {key: (t.dtype, bits(t)) for key, t in ckpt.read(path).items()} == {
        key: (t.dtype, bits(t)) for key, t in state.items()
    }


def test_a_dtype_of_a_newer_torch_is_refused_by_name_and_the_advice_works(path):
    with mock.patch.dict(memory.DTYPE_NAME, {torch.int8: "float8_e9m9"}):
        ckpt.save({"new": torch.ones(3, dtype=torch.int8), "old": noise(3)}, path)
    assert json.loads((path / "manifest.json").read_text())["tensors"]["new"]["dtype"] == "float8_e9m9"

    with pytest.raises(ckpt.CheckpointError, match=r"float8_e9m9.*select="):
        ckpt.read(path)
    assert_same(ckpt.read(path, select="old"), {"old": noise(3)})


@pytest.mark.parametrize("rows", [6, 8, 10, 14])
@on_ranks(4)
def test_fsdp2_over_tensor_parallelism_stores_the_unsharded_weights_or_refuses(path, rows):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, rows))

    def sharded(model):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        return fully_shard(parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()}), mesh=mesh["dp"])

    model, other, expected = sharded(build(0)), sharded(build(1)), dict(build(0).state_dict())
    ckpt.save({"model": model}, path)
    assert_same(ckpt.read(path)["model"], expected)
    ckpt.load({"model": other}, path)
    assert_same(*([weight.to_local() for weight in each.parameters()] for each in (other, model)))

    try:
        ckpt.save({"model": model.state_dict()}, path / "bare")
    except ckpt.CheckpointError as error:
        assert HAS_TWO_STRIDED_RULES and rows % 4 and "'model.0.weight' is an uneven strided shard" in str(error)
    else:
        assert_same(ckpt.read(path / "bare")["model"], expected)
