"""Loads and streams on hosts that share a file system and a network, and nothing else."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.distributed.transport.host import Host
from ckpt.interop.weights import stream_weights
from tests.support.disk import counting_reads
from tests.support.hosts import bytes_received, pull_the_cable, run_on_hosts
from tests.support.states import MIB, assert_same, noise

HOSTS, SIZE = 3, 6


def columns(state):
    rank = dist.get_rank()
    parts = {key: tensor.chunk(SIZE, 1)[rank].clone() for key, tensor in state.items()}
    return {
        key: ckpt.ShardedTensor.from_rank_offsets(f"model.{key}", part, (1, rank, SIZE)) for key, part in parts.items()
    }


def test_each_byte_is_read_once_and_crosses_to_each_host_once_and_a_lost_host_hangs_nobody(path):
    saved = {f"w{seed}": noise(1024, 768, seed=seed) for seed in range(12)}
    total = sum(tensor.nbytes for tensor in saved.values())
    ckpt.save({"model": saved}, path)

    def job():
        saved = ckpt.read(path)["model"]
        zeros = {key: torch.zeros_like(tensor) for key, tensor in saved.items()}
        parts = columns(zeros)
        dist.barrier()
        before = bytes_received()
        with counting_reads() as reads:
            ckpt.load({"model": zeros}, path)
        dist.barrier()
        received = bytes_received() - before
        assert_same(zeros, saved)
        ckpt.load({"model": parts}, path)
        assert_same([part.data for part in parts.values()], [part.data for part in columns(saved).values()])
        assert_same(dict(stream_weights(path, bucket_bytes=16 * MIB)), saved)
        assert os.listdir("/dev/shm") == []

        def unplugged(host, barrier=Host.barrier):
            if dist.get_rank() == SIZE - 1:
                pull_the_cable()
            barrier(host)

        with mock.patch.object(Host, "barrier", unplugged), pytest.raises(ckpt.CheckpointError) as caught:
            ckpt.load({"model": zeros}, path, timeout=4)
        return sum(reads), received, str(caught.value)

    read, received, messages = zip(*run_on_hosts(HOSTS, SIZE // HOSTS, job), strict=True)

    assert sum(read) == pytest.approx(total, rel=0.01)
    assert received == pytest.approx([total * (HOSTS - 1) / HOSTS] * SIZE, rel=0.1)
    assert all("ranks 4, 5" in message for message in messages[:4])
