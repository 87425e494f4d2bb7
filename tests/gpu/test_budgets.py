"""What saves and loads cost on the simulated accelerator: pinned bytes, host syncs, temporaries and contexts."""

import gc
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckpt
from ckpt import CheckpointManager
from ckpt.core import devices
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.stager import Stager
from ckpt.strategies import FullyParallelLoadStrategyWrapper
from ckpt.strategies.registry import CheckpointLoadStrategy
from tests.gpu.test_accelerator import on_host
from tests.support import accelerator
from tests.support.accelerator import counting, on_devices, own_device, pinned_bytes, run_on_devices
from tests.support.states import assert_same, noise

MIB = 1 << 20
BACKENDS = ("safetensors", "zarr", "torch_dist")


def many_tensors(device):
    """100 small tensors, and 41 MiB in all."""
    small = {f"small{n}": noise(64, 41, seed=n).to(device) for n in range(100)}
    return small | {"large": noise(10, MIB).to(device), "on the host": noise(7)}


def model_and_adam(**options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(384, 384, bias=False) for _ in range(6))).to(own_device())
    return model, torch.optim.Adam(model.parameters(), **options)


def update(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def join(name):
    for thread in threading.enumerate():
        if thread.name == name:
            thread.join()


def step_and_let_pages_arrive(manager):
    manager.step()
    join("ckpt-reserve")


@on_devices(1)
def test_a_snapshot_pins_its_own_size_once_and_release_unpins_it(path):
    state = {"weight": noise(33, MIB // 4).to(own_device())}
    with counting() as used:
        for step in range(3):
            ckpt.async_save(state, path / str(step)).result()
    assert (used.pins, used.peak_pinned_bytes, used.pageable_copies, used.host_syncs) == (1, 33 * MIB, 0, 3)

    state["more"] = noise(MIB // 4).to(own_device())
    with counting() as used:
        ckpt.async_save(state, path / "grown").result()
    assert (used.pins, used.peak_pinned_bytes) == (1, 34 * MIB)

    if not (child := os.fork()):  # As a data loader's worker, which drops its parent's buffers and cannot call CUDA.
        gc.collect()
        os._exit(pinned_bytes() // MIB)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 34
    ckpt.release()
    assert pinned_bytes() == 0


@on_devices(1)
def test_a_buffer_with_a_copy_under_way_stays_pinned_and_holds_nobody_up():
    stager, weight, is_stuck = Stager(), noise(4, 256).to(own_device()), threading.Lock()
    stager.stage([ShardedTensor.from_rank_offsets("weight", weight)], lambda tensor: True)
    with is_stuck:
        stager._streams[own_device()].put(is_stuck.acquire)
        stager.free()
        assert pinned_bytes() == weight.nbytes
    join("ckpt-unpin")
    assert pinned_bytes() == 0


def pinned_before_the_first_save(path, first_update):
    model, optimizer = model_and_adam()
    with CheckpointManager(model, optimizer, root=path, every=7) as manager:
        for step in range(1, 7):
            if step >= first_update:
                update(model, optimizer)
            with counting() as used:
                step_and_let_pages_arrive(manager)
            assert used.host_syncs == 0
        before = pinned_bytes()
        with counting() as used:
            manager.step()
        assert (used.pins, pinned_bytes()) == (0, before)
    assert pinned_bytes() == 0
    assert_same(ckpt.read(path / "step_00000007", select="model")["model"], on_host(model.state_dict()))
    return before


def test_the_manager_pins_each_ranks_share_before_its_first_save(path):
    def run():
        return [pinned_before_the_first_save(path / str(first), first) for first in (1, 3)]

    weight, steps = 384 * 384 * 4, 6 * 64
    for shares in zip(*run_on_devices(2, run), strict=True):
        assert sum(shares) == 18 * weight + steps
        assert max(shares) <= 10 * weight


@on_devices(2)
def test_a_state_that_cannot_be_saved_yet_does_not_stop_the_first_steps(path):
    model, optimizer = model_and_adam()
    extra = {"later": torch.empty(1, device="meta" if dist.get_rank() else "cpu")}
    with CheckpointManager(model, optimizer, root=path, every=2, extra=extra) as manager:
        manager.step()
        extra["later"] = torch.ones(1)
        manager.step()
    assert manager.steps() == [2]


@on_devices(1)
def test_where_pinning_fails_all_works_from_pageable_memory_with_one_warning(path):
    accelerator.Runtime.limit = 0
    state = {"a": noise(600, 600).to(own_device()), "b": noise(5).to(own_device())}
    with mock.patch.object(devices.log, "warning") as warning:
        ckpt.async_save(state, path / "async").result()
        for backend in BACKENDS:
            ckpt.save(state, path / backend, backend=backend)
        for name in ("async", *BACKENDS):
            target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}  # The failure has left no error.
            ckpt.load(target, path / name)
            assert_same(on_host(target), on_host(state))
    assert ["could not be pinned" in call.args[0] for call in warning.call_args_list] == [True]


@on_devices(1)
def test_blocking_saves_and_loads_copy_in_batches_through_a_little_pinned_memory(path):
    state = many_tensors(own_device())
    chunks = 110
    for backend, syncs in (("safetensors", 3), ("torch_dist", 3), ("zarr", chunks + 1)):
        with counting() as used:
            ckpt.save(state, path / backend, backend=backend)
        assert used.host_syncs <= syncs, backend
        assert (used.pageable_copies, pinned_bytes()) == (0, 0)
        assert used.peak_pinned_bytes <= 32 * MIB

        target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
        with counting() as used:
            ckpt.load(target, path / backend)
        assert used.host_syncs <= (8 if backend == "safetensors" else chunks + 2), backend
        assert (used.pageable_copies, pinned_bytes()) == (0, 0)
        assert used.peak_pinned_bytes <= 65 * MIB
        assert_same(on_host(target), on_host(state))


@on_devices(1)
def test_a_strided_tensor_needs_no_temporary_of_its_own_size(path):
    state = {"turned": noise(3000, 3000).to(own_device()).t()}
    with counting() as used:
        ckpt.async_save(state, path / "async").result()
        ckpt.save(state, path / "blocking")
    assert used.largest_allocation <= 16 * MIB
    for name in ("async", "blocking"):
        assert torch.equal(ckpt.read(path / name)["turned"], noise(3000, 3000).t())


@pytest.mark.parametrize("set_device", [True, False], ids=["device set", "device never set"])
def test_no_thread_makes_a_context_on_another_device(path, set_device):
    def run():
        model, optimizer = model_and_adam()
        for backend in BACKENDS:
            options = {"root": path / backend, "backend": backend}
            with CheckpointManager(model, optimizer, every=3, overlap=True, **options) as manager:
                for _ in range(3):
                    update(model, optimizer)
                    step_and_let_pages_arrive(manager)
                manager.save_checkpoint(path / f"{backend}-blocking")
            expected = on_host(model.state_dict())
            for strategy in (CheckpointLoadStrategy(), FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy())):
                update(model, optimizer)
                state = {"model": model, "optimizer": optimizer}
                ckpt.load(state, path / backend / "step_00000003", select=list(state), strategy=strategy)
                assert_same(on_host(model.state_dict()), expected)
        gc.collect()
        return accelerator.context_makers(), torch.accelerator.current_device_index()

    assert run_on_devices(2, run, set_device=set_device) == [
        ({rank: "MainThread"}, rank if set_device else 0) for rank in range(2)
    ]
