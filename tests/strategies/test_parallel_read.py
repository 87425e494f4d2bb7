"""Loads of many rounds on several hosts: what is shared in memory, what is sent, and what is left afterwards."""

import contextlib
import errno
import os
import re
import signal
import socket
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ckpt
from ckpt.distributed.transport import host
from ckpt.distributed.transport.host import Host
from ckpt.pipeline.gc_pause import gc_paused
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper, fully_parallel
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint
from tests.support.disk import counting_reads
from tests.support.ranks import Died, gather, on_ranks, run_ranks
from tests.support.states import MIB, assert_same, mesh_of, noise
from tests.support.strategies import on_hosts_of, tapping

SHAPE = (384, 240)
TENSOR_BYTES = 4 * SHAPE[0] * SHAPE[1]


def weights(count=12):
    return {f"w{seed}": noise(*SHAPE, seed=seed) for seed in range(count)}


def load(target, path, **options):
    """Through the exchange, in rounds of one tensor for each rank."""
    strategy = FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy())
    with mock.patch.object(fully_parallel, "round_bytes", return_value=TENSOR_BYTES):
        ckpt.load(target, path, strategy=strategy, **options)


def only_on(rank, patch):
    return patch if dist.get_rank() == rank else contextlib.nullcontext()


def zeros_like(state):
    return {key: torch.zeros_like(tensor) for key, tensor in state.items()}


def split(state, axis, index, count):
    parts = {key: tensor.chunk(count, axis)[index].clone() for key, tensor in state.items()}
    return {key: ckpt.ShardedTensor.from_rank_offsets(key, part, (axis, index, count)) for key, part in parts.items()}


def held():
    """What a load might leave behind: shared memory, its sockets, and the threads of a gloo group."""
    own = Path("/proc/self")
    links = {os.path.realpath(link) for link in (own / "fd").iterdir()}
    inodes = [line.split()[6] for line in (own / "net/unix").read_text().splitlines() if "@ckpt-" in line]
    return (
        "memfd:ckpt" in (own / "maps").read_text() + "".join(links),
        [inode for inode in inodes if any(link.endswith(f"[{inode}]") for link in links)],
        sum("gloo" in (task / "comm").read_text() for task in (own / "task").iterdir()),
    )


@pytest.mark.parametrize("host_size", [1, 2, 4, 6])
@on_ranks(6)
def test_any_layout_loads_on_any_hosts_and_each_byte_is_read_once(path, host_size):
    rank, saved = dist.get_rank(), weights()
    ckpt.save(saved, path)

    for axis, index, count in ((0, 0, 1), (1, rank, 6), (0, rank, 6), (1, rank % 3, 3), (0, rank // 3, 2)):
        target = split(zeros_like(saved), axis, index, count)
        with on_hosts_of(host_size), counting_reads() as reads:
            load(target, path)

        for key, expected in split(saved, axis, index, count).items():
            assert_same(target[key].data, expected.data)
        assert sum(gather(sum(reads))) == pytest.approx(12 * TENSOR_BYTES, rel=0.02)


@on_ranks(2)
def test_a_failed_load_frees_the_shared_memory_without_the_collector(path):
    ckpt.save(saved := weights(), path)
    if dist.get_rank() == 0:
        with max(path.glob("rank0*")).open("r+b") as file:
            file.seek(2 * TENSOR_BYTES), file.write(b"damage")
    dist.barrier()

    with gc_paused():
        with pytest.raises(ckpt.CorruptCheckpointError):
            load(zeros_like(saved), path)
        resident = re.findall(r"memfd:ckpt.*?\nRss: +(\d+)", Path("/proc/self/smaps").read_text(), re.DOTALL)
        assert set(resident) <= {"0"}


@on_ranks(4)
def test_a_host_receives_each_byte_once_and_its_ranks_send_each_other_nothing(path):
    saved = weights()
    ckpt.save(saved, path)

    with on_hosts_of(2), tapping() as traffic:
        load(zeros_like(saved), path)

    assert traffic.peers == {dist.get_rank() ^ 2}
    assert sum(gather(sum(size for size in traffic.received if size > 1))) == 12 * TENSOR_BYTES


@on_ranks(4)
def test_a_resume_of_fsdp_with_small_replicas_connects_no_peers(path):
    def build(seed):
        torch.manual_seed(seed)
        model = fully_shard(nn.Sequential(*(nn.Linear(16, 16) for _ in range(6))), mesh=mesh_of())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(seed):
            model(torch.ones(2, 16)).sum().backward()
            optimizer.step()
        return {"model": model, "optimizer": optimizer, "norms": [noise(8192, seed=seed + i) for i in range(8)]}

    saved, target = build(3), build(1)
    ckpt.save(saved, path)

    with on_hosts_of(2), counting_reads() as reads, mock.patch.object(dist, "ProcessGroupGloo", None):
        ckpt.load(target, path)

    assert_same(target["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])
    assert_same(target["norms"], saved["norms"])
    assert sum(gather(sum(reads))) // sum(norm.nbytes for norm in saved["norms"]) == 2  # Once on each host.


@on_ranks(2)
def test_two_rounds_are_read_ahead_and_leave_the_one_before_alone(path):
    saved = weights()
    ckpt.save(saved, path)
    read, barrier, finished = SafetensorsCheckpoint.read, Host.barrier, threading.Semaphore(0)

    def counted_read(checkpoint, shards):
        read(checkpoint, shards)
        finished.release()

    def late_barrier(host):
        for _ in range(1 if waits else 2):
            assert finished.acquire(timeout=30), "the next round is not read during this one"
        waits.append(barrier(host))

    waits, target = [], zeros_like(saved)
    with (
        mock.patch.object(SafetensorsCheckpoint, "read", counted_read),
        mock.patch.object(Host, "barrier", late_barrier),
    ):
        load(target, path)

    assert_same(target, saved)
    assert len(waits) == 6


@pytest.mark.parametrize("host_size", [1, 2, 4])
@on_ranks(4)
def test_a_failed_read_reaches_every_rank_long_before_the_deadline_and_the_next_load_works(path, host_size):
    saved, read, calls = weights(48), SafetensorsCheckpoint.read, []
    ckpt.save(saved, path)

    def failing_read(checkpoint, shards):
        calls.append(shards)
        if dist.get_rank() == 1 and len(calls) == 4:
            raise OSError("the disk is gone")
        read(checkpoint, shards)

    with on_hosts_of(host_size):
        with (
            mock.patch.object(SafetensorsCheckpoint, "read", failing_read),
            pytest.raises(ckpt.CheckpointError, match=r"rank 1.*the disk is gone"),
        ):
            load(zeros_like(saved), path, timeout=3600)
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("ckpt-read")]
        assert gather(dist.get_rank()) == [0, 1, 2, 3]
        load(target := zeros_like(saved), path)
    assert_same(target, saved)


@pytest.mark.parametrize(
    ("owner", "name", "culprit"),
    [
        (host, "_anonymous_file", 0),
        (os, "posix_fallocate", 2),
        (socket.socket, "bind", 0),
        (socket.socket, "connect", 3),
    ],
)
@on_ranks(4)
def test_ranks_that_cannot_share_memory_use_the_network(path, owner, name, culprit):
    saved = weights()
    ckpt.save(saved, path)
    refusal = mock.patch.object(owner, name, side_effect=OSError(errno.EPERM, "refused"))

    with on_hosts_of(2), tapping() as traffic, counting_reads() as reads, only_on(culprit, refusal):
        load(target := zeros_like(saved), path, timeout=3600)

    assert_same(target, saved)
    assert dist.get_rank() ^ 1 in traffic.peers
    assert sum(gather(sum(reads))) == pytest.approx(12 * TENSOR_BYTES, rel=0.02)


@on_ranks(4)
def test_a_load_frees_its_memory_its_sockets_and_its_group(path):
    saved = weights()
    ckpt.save(saved, path)
    ckpt.release()
    before = held()

    with on_hosts_of(2):
        load(zeros_like(saved), path)

    for thread in [thread for thread in threading.enumerate() if thread.name == "ckpt-connect"]:
        thread.join(30)
    assert held() == before


def test_a_kill_amid_a_load_leaves_nothing_behind_and_fails_the_others(path):
    def job():
        ckpt.save(weights(), path)
        die = mock.patch.object(Host, "barrier", lambda host: os.kill(os.getpid(), signal.SIGKILL))
        with only_on(0, die), pytest.raises(ckpt.CheckpointError) as caught:
            load(zeros_like(weights()), path, timeout=4)
        return str(caught.value)

    died, message = run_ranks(2, job, may_die=[0])

    assert died == Died(-signal.SIGKILL)
    assert "rank 0" in message
    assert not [name for name in os.listdir("/dev/shm") if "ckpt" in name]


@on_ranks(2)
def test_a_large_tensor_is_cut_to_fit_the_rounds(path):
    saved = {"w": noise(20 * MIB)}
    ckpt.save(saved, path)

    with mock.patch.object(os, "posix_fallocate", wraps=os.posix_fallocate) as allocate:
        load(target := zeros_like(saved), path)

    assert_same(target, saved)
    assert max(gather(sum(call.args[2] for call in allocate.call_args_list))) == 3 * 4 * MIB
