"""A load of many rounds, in which each is read while the one before is exchanged."""

import threading

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.distributed.transport.point_to_point import PointToPoint
from ckpt.planning import load as load_plan
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint
from tests.support.ranks import on_ranks


@on_ranks(2)
def test_rounds_are_read_ahead_and_a_failed_read_reaches_every_rank(tmp_path):
    rank, load_plan.ROUND_BYTES = dist.get_rank(), 64 * 64 * 4
    saved = {f"w{i}": torch.arange(64 * 64.0).reshape(64, 64) + 10_000 * i for i in range(12)}
    ckpt.save(saved, tmp_path)
    read, swap = SafetensorsCheckpoint.read, PointToPoint.swap
    finished, reads, failing = threading.Semaphore(0), [], None

    def counted_read(checkpoint, shards):
        reads.append(len(shards))
        if len(reads) == failing and rank == 1:
            raise OSError("the disk is gone")
        read(checkpoint, shards)
        if len(reads) > 1:  # The first round is not ahead of anything.
            finished.release()

    def swap_after_next_read(exchange, outgoing, incoming):
        """This also shows that the next read leaves the data which is about to be sent alone."""
        assert finished.acquire(timeout=30), "the next round is not read during the exchange"
        swap(exchange, outgoing, incoming)

    def load(state):
        reads.clear()
        ckpt.load(state, tmp_path, strategy=FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy()), timeout=30)

    SafetensorsCheckpoint.read, PointToPoint.swap = counted_read, swap_after_next_read
    whole = {key: torch.zeros(64, 64) for key in saved}
    columns = {key: ckpt.ShardedTensor.from_rank_offsets(key, torch.zeros(64, 32), (1, rank, 2)) for key in saved}
    for state in (whole, columns):
        load(state)
        assert reads == [1] * 6 + [0]
    for key, tensor in saved.items():
        assert torch.equal(whole[key], tensor)
        assert torch.equal(columns[key].data, tensor.chunk(2, dim=1)[rank])

    PointToPoint.swap, failing = swap, 4
    with pytest.raises(ckpt.CheckpointError, match=r"rank 1.*the disk is gone"):
        load(whole)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ckpt-read")]
