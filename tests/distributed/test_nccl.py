"""Loads, saves and streams under NCCL's rules and failures, on the simulated accelerator."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.core.box import Box
from ckpt.interop.weights import stream_weights
from ckpt.state.tensors import LocalTensor
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper, fully_parallel
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint
from tests.support import accelerator, nccl
from tests.support.accelerator import on_devices, own_device
from tests.support.ranks import gather
from tests.support.states import assert_same, noise
from tests.support.strategies import on_hosts_of, tapping

SHAPE = (384, 240)
TENSOR_BYTES = 4 * SHAPE[0] * SHAPE[1]


def weights(count=12):
    return {f"w{seed}": noise(*SHAPE, seed=seed) for seed in range(count)}


def on_device(state):
    return {key: torch.zeros_like(tensor, device=own_device()) for key, tensor in state.items()}


def on_host(state):
    return {key: tensor.cpu() for key, tensor in state.items()}


def load(target, path, algorithm="buckets", **options):
    strategy = FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy(), exchange_algo=algorithm)
    with mock.patch.object(fully_parallel, "round_bytes", return_value=TENSOR_BYTES):
        ckpt.load(target, path, strategy=strategy, **options)


def held(whole, boxes):
    pieces = [(box, whole[box.slices(Box.whole(whole.shape))].to(own_device())) for box in boxes if box.numel]
    return LocalTensor(whole.dtype, tuple(whole.shape), pieces)


def chunk_of(whole, dim, index, count):
    step = -(-whole.shape[dim] // count)
    offset, shape = [0] * whole.ndim, list(whole.shape)
    offset[dim] = min(index * step, shape[dim])
    shape[dim] = min(step, shape[dim] - offset[dim])
    return held(whole, [Box(tuple(offset), tuple(shape))])


@on_devices(4, set_device=False)
def test_a_load_is_exact_within_its_budgets_on_any_hosts(path):
    """No rank has set its device, so all but the first would be wrong to trust it."""
    used, rank, saved = nccl.install(), dist.get_rank(), weights() | {"step": torch.tensor(7.0)}
    ckpt.save(saved, path)

    for host_size, algorithm, peers in ((4, "buckets", 0), (2, "buckets", 1), (1, "buckets", 3), (1, "broadcast", 0)):
        used.peers.clear()
        target = on_device(saved) | {"w0": torch.zeros(SHAPE), "w1": torch.zeros(SHAPE[::-1], device=own_device()).T}
        with on_hosts_of(host_size), accelerator.counting() as budget:
            load(target, path, algorithm)

        assert_same(on_host(target), saved)
        assert max(gather(len(used.peers))) == peers
        assert used.open == 0
        if host_size == 4:
            assert used.made == 0
            assert budget.host_syncs <= 3 + 4  # One for each round, and a few for the whole load.
            assert budget.peak_pinned_bytes == 3 * 4 * TENSOR_BYTES
    assert accelerator.contexts() == {rank}


@on_devices(2)
def test_a_rank_that_is_alone_on_its_host_pins_once_for_all_rounds(path):
    nccl.install(), ckpt.save(saved := weights(24), path)

    with on_hosts_of(1), mock.patch.object(accelerator, "_note_pin", wraps=accelerator._note_pin) as pin:
        load(target := on_device(saved), path)

    assert_same(on_host(target), saved)
    assert pin.call_count == 1


@pytest.mark.parametrize("have_a_gpu", [(), (1,), (0, 1)])
@on_devices(2, set_device=False)
def test_a_state_on_the_cpu_goes_over_nccl_only_if_every_rank_knows_its_gpu(path, have_a_gpu):
    used, saved = nccl.install(), weights()
    torch.ones(1, device=own_device() if dist.get_rank() in have_a_gpu else "cpu")
    ckpt.save(saved, path)

    with on_hosts_of(1):
        load(target := {key: torch.zeros(SHAPE) for key in saved}, path)

    assert_same(target, saved)
    assert used.made == (len(have_a_gpu) == 2)


@on_devices(2)
def test_a_mixed_group_sends_each_tensor_the_fast_way(path):
    used, saved = nccl.install(with_gloo=True), weights()
    ckpt.save(saved, path)
    target = on_device(saved) | {f"w{number}": torch.zeros(SHAPE) for number in range(4)}

    with on_hosts_of(1), tapping() as through_gloo:
        load(target, path)

    assert_same(on_host(target), saved)
    through_nccl = sum(gather(used.received // TENSOR_BYTES))
    assert through_nccl == 8
    assert sum(gather(sum(through_gloo.received) // TENSOR_BYTES)) - through_nccl == 4  # The stand-in runs on gloo.


@on_devices(3, devices=3)
def test_zarr_aligns_its_chunks_over_nccl(path):
    used, rank, whole = nccl.install(), dist.get_rank(), noise(3011, 64)
    start, end = [0, 997, 2002, 3011][rank : rank + 2]

    ckpt.save({"rows": held(whole, [Box((start, 0), (end - start, 64))])}, path, backend="zarr")
    ckpt.release()

    assert_same(ckpt.read(path)["rows"], whole)
    assert (used.made, used.open) == (1, 0)


@pytest.mark.parametrize("point", ["create", "connect", "run"])
@on_devices(2)
def test_a_rank_that_blocks_inside_nccl_hangs_nobody_and_poisons_nothing(path, point):
    used, saved = nccl.install(), weights()
    ckpt.save(saved, path)

    with on_hosts_of(1):
        used.stalls_at = point if dist.get_rank() == 1 else None
        with pytest.raises(ckpt.CheckpointError, match=r"exchange with .* failed"):
            load(on_device(saved), path, timeout=4)
        used.stalls_at = None
        assert gather(used.is_poisoned) == [False, False]  # And the training's group works.
        load(target := on_device(saved), path)

    assert_same(on_host(target), saved)


@pytest.mark.parametrize(("point", "after"), [("connect", 0), ("run", 1)])
@on_devices(2)
def test_a_stream_hangs_nobody_though_its_caller_waits_for_the_whole_device(point, after):
    used, whole, got = nccl.install(), weights(16), {}
    state = {name: chunk_of(tensor, 0, dist.get_rank(), 2) for name, tensor in whole.items()}
    stream = stream_weights(state, bucket_bytes=4 * TENSOR_BYTES, timeout=4)

    with pytest.raises(ckpt.CheckpointError, match=r"exchange with .* failed"):
        while True:
            used.stalls_at = point if dist.get_rank() == 1 and len(got) >= after else None
            got.update([next(stream)])
            torch.accelerator.synchronize()

    assert_same(on_host(got), {name: whole[name] for name in got})


@on_devices(3)
def test_a_failed_read_ends_the_others_wait_although_nccl_does_not_tell_them(path):
    used, saved, read, calls = nccl.install(), weights(24), SafetensorsCheckpoint.read, []
    ckpt.save(saved, path)

    def failing_read(checkpoint, shards):
        calls.append(shards)
        if dist.get_rank() == 1 and len(calls) == 4:
            raise OSError("the disk is gone")
        read(checkpoint, shards)

    failing = mock.patch.object(SafetensorsCheckpoint, "read", failing_read)
    with on_hosts_of(1), failing, pytest.raises(ckpt.CheckpointError, match=r"rank 1.*the disk is gone"):
        load(on_device(saved), path, timeout=3600)
    assert used.open == 0


@on_devices(4, set_device=False)
def test_a_stream_takes_any_layout_in_collectives_from_the_callers_thread():
    used, rank = nccl.install(), dist.get_rank()
    shapes = {"rows": (64, 10), "ragged": (10, 7), "few": (3, 5), "columns": (40, 30), "huge": (1001, 33)}
    shapes |= {"huge columns": (33, 1001), "replicated": (5,), "halves": (8, 300), "stage": (900, 30), "one": (1, 9)}
    whole = {name: noise(*shape, seed=len(name)) for name, shape in shapes.items()}
    state = {name: chunk_of(tensor, int("columns" in name), rank, 4) for name, tensor in whole.items()}
    state["replicated"] = chunk_of(whole["replicated"], 0, 0, 1)
    state["halves"] = chunk_of(whole["halves"], 1, rank % 2, 2)
    state["stage"] = held(whole["stage"], [Box.whole(shapes["stage"])] * (rank == 2))

    for dtype in (None, torch.bfloat16):
        used.collectives.clear()
        got = dict(stream_weights(state, dtype=dtype, bucket_bytes=32 << 10))
        assert_same(on_host(got), {name: whole[name].to(dtype or torch.float32) for name in got})
        assert got.keys() == whole.keys()

    assert {thread for _, thread in used.collectives} == {threading.current_thread()}
    assert (used.made, used.peers, accelerator.contexts()) == (1, set(), {rank})


@on_devices(2)
def test_a_stream_of_fsdp_makes_one_all_gather_and_two_syncs_for_each_half_bucket():
    used, whole = nccl.install(), weights(16)
    state = {name: chunk_of(tensor, 0, dist.get_rank(), 2) for name, tensor in whole.items()}
    list(stream_weights(state))
    used.collectives.clear()

    with accelerator.counting() as budget:
        got = dict(stream_weights(state, bucket_bytes=8 * TENSOR_BYTES))

    assert [name for name, _ in used.collectives] == ["all_gather"] * 4
    assert budget.host_syncs <= 2 * 4
    assert_same(on_host(got), whole)
