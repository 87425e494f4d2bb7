"""The manifest grows with tensors plus ranks, never with their product."""

import itertools
import random

import pytest
import torch

import ckpt
from ckpt.core.box import Box
from ckpt.core.manifest import StoredFile
from ckpt.planning.layout import Outline, plan_layout
from ckpt.strategies import SafetensorsSaveStrategy
from ckpt.strategies.commit import Annotations, Receipt, build_manifest
from tests.support.disk import flip_bit
from tests.support.simulation import described, reports_of
from tests.support.states import assert_same, noise


def simulated_manifest(ranks, tensors, tp=1, tamper=lambda receipts: receipts):
    """The manifest of a save in which every tensor is split over all ranks and each has a value of its own."""
    shape = (4096, 64)
    tile = (shape[0] * tp // ranks, shape[1] // tp)
    boxes = [Box((rank // tp * tile[0], rank % tp * tile[1]), tile) for rank in range(ranks)]
    keys = [f"model.layers.{index}.weight" for index in range(tensors)]
    # All ranks list the same keys, so one listing stands for all and the test stays quick.
    [first] = reports_of([[described(key, shape, boxes[0]) for key in keys]])
    own = reports_of([[described(keys[0], shape, box)] for box in boxes])
    outline = Outline({key: (key,) for key in (*keys, "rng")})
    layout = plan_layout([first._replace(layouts=report.layouts) for report in own], outline)
    files = [StoredFile(f"rank{rank}-7f2c.safetensors", "tensors", rank, 1, 1, 0, "0" * 16) for rank in range(ranks)]
    receipts = [Receipt([file], (tensors, 4 * boxes[0].numel * tensors), {}, [], ["rng"]) for file in files]
    assert layout.irregular == ()
    return build_manifest(SafetensorsSaveStrategy(), layout, Annotations(), tamper(receipts), "7f2c")


@pytest.mark.parametrize("tp", [1, 8])
def test_the_manifest_stays_small_on_1024_simulated_ranks(tp):
    size = {
        (ranks, tensors): len(simulated_manifest(ranks, tensors, tp).to_bytes())
        for ranks, tensors in itertools.product((64, 1024), (10, 1000))
    }

    assert size[1024, 1000] < 300_000
    assert size[1024, 1000] - size[1024, 10] == pytest.approx(size[64, 1000] - size[64, 10], rel=0.01)


def test_a_receipt_that_does_not_match_the_plan_stops_the_commit():
    def one_shard_short(receipts):
        receipts[5] = receipts[5]._replace(workload=(receipts[5].workload[0] - 1, receipts[5].workload[1]))
        return receipts

    with pytest.raises(ckpt.CheckpointError, match="Rank 5"):
        simulated_manifest(8, 3, tamper=one_shard_short)


def test_an_irregular_owner_table_goes_in_a_checksummed_index_of_its_own(path):
    whole = noise(5000)
    cuts = [0, *sorted(random.Random(0).sample(range(1, 5000), 500)), 5000]
    shards = [
        ckpt.ShardedTensor("w", whole[start:stop], torch.float32, (5000,), Box((start,), (stop - start,)))
        for start, stop in itertools.pairwise(cuts)
    ]
    ckpt.save({"w": shards}, path)

    assert_same(ckpt.read(path), {"w": whole})
    assert (path / "manifest.json").stat().st_size < 1000
    [index] = path.glob("placements-*")
    flip_bit(index, index.stat().st_size // 2)
    with pytest.raises(ckpt.CorruptCheckpointError, match=index.name):
        ckpt.read(path)
