"""`preprocess_data` and `postprocess_data`, with two tensor-parallel groups of two ranks."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import ckpt
from ckpt.interop.vllm import FSDPVLLMShardingManager
from tests.support.engines import RecordingEngine
from tests.support.ranks import on_ranks
from tests.support.states import assert_same

EVEN, UNEVEN, ONE_EMPTY = (2, 2, 3, 3), (1, 3, 4, 2), (0, 2, 1, 0)


@dataclass
class Chunkable:
    rows: list
    meta_info: dict = field(default_factory=dict)

    def chunk(self, chunks):
        return [type(self)(part.tolist(), self.meta_info) for part in np.split(np.array(self.rows), chunks)]

    @classmethod
    def concat(cls, parts):
        return cls([row for part in parts for row in part.rows], parts[0].meta_info)


class Proto(Chunkable):
    """Like verl's DataProto, it also has a length and slices."""

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, rows):
        return Proto(self.rows[rows], self.meta_info)


def manager_of(tp=2):
    mesh = init_device_mesh("cpu", (4 // tp, tp), mesh_dim_names=("dp", "tp"))
    return FSDPVLLMShardingManager(None, RecordingEngine(SimpleNamespace(config=SimpleNamespace())), mesh, timeout=20)


def own_and_joined(lengths):
    rank, rows = dist.get_rank(), [[10 * rank + row for row in range(count)] for rank, count in enumerate(lengths)]
    return rows[rank], rows[rank // 2 * 2] + rows[rank // 2 * 2 + 1]


def as_tensor(rows):
    return torch.tensor(rows, dtype=torch.int64)[:, None] * torch.arange(3)


def as_dict(rows):
    return {
        "ids": as_tensor(rows),
        "scores": np.array(rows, dtype=np.float32),
        "tags": np.array([{"row": row} for row in rows], dtype=object),
        "texts": [f"prompt {row}" for row in rows],
        "nested": {"mask": as_tensor(rows) > 0},
        "temperature": 0.5,
    }


@on_ranks(4)
def test_a_batch_is_joined_in_rank_order_and_each_rank_gets_its_rows_back():
    manager = manager_of()
    for lengths in (EVEN, UNEVEN, ONE_EMPTY):
        own, joined = own_and_joined(lengths)
        for kind in (as_tensor, as_dict, list, Proto):
            assert_same(whole := manager.preprocess_data(kind(own)), kind(joined))
            assert_same(manager.postprocess_data(whole), kind(own))


@on_ranks(4)
def test_several_samples_of_a_prompt_go_to_the_rank_that_brought_it():
    manager = manager_of()
    for lengths in (EVEN, UNEVEN):
        own, joined = own_and_joined(lengths)
        for kind in (as_tensor, as_dict, Proto):
            manager.preprocess_data(kind(own))
            assert_same(manager.postprocess_data(kind(np.repeat(joined, 3).tolist())), kind(np.repeat(own, 3).tolist()))


@on_ranks(4)
def test_an_object_with_chunk_and_concat_is_updated_in_place():
    manager, (own, joined) = manager_of(), own_and_joined(EVEN)
    for kind in (Chunkable, Proto):
        batch = kind(own, {"eos": 2})
        assert manager.preprocess_data(batch) is batch
        assert batch == kind(joined, {"eos": 2})
        assert manager.postprocess_data(batch) == kind(own, {"eos": 2})


@on_ranks(4)
def test_without_tensor_parallelism_a_batch_is_left_alone():
    manager, batch = manager_of(tp=1), as_dict([1, 2, 3])
    assert manager.preprocess_data(batch) is batch
    assert manager.postprocess_data(batch) is batch


@on_ranks(4)
def test_batches_that_do_not_fit_together_raise_on_the_whole_group():
    manager, is_odd = manager_of(), dist.get_rank() % 2
    for batch, message in (
        (torch.ones(2, 3 + is_odd), "Pad them alike"),
        ({"a" if is_odd else "b": [1]}, "Pad them alike"),
        ({"ids": torch.ones(2), "texts": ["a"] * (2 + is_odd)}, "one length"),
        ([(row for row in ()) if is_odd else 1], "pickle"),
    ):
        with pytest.raises(ckpt.CheckpointError, match=message):
            manager.preprocess_data(batch)
    manager.preprocess_data(torch.ones(1 + is_odd))
    with pytest.raises(ckpt.CheckpointError, match="cannot be parted"):
        manager.postprocess_data(torch.ones(4))
