from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard

import ckpt
from ckpt.distributed import stager
from ckpt.distributed.context import context_for
from ckpt.interop.vllm import stream_weights
from tests.support.resuming import forget_after
from tests.support.states import assert_same, distributed, noise


def on_host(state):
    return {
        key: (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().to("cpu", copy=True)
        for key, tensor in state.items()
    }


def varied(device):
    return {
        "several blocks": noise(2100, 1024).to(device),
        "bf16": noise(33, 7, seed=1).to(device, torch.bfloat16),
        "transposed": noise(64, 48, seed=2).to(device).t(),
        "mask": (noise(9) > 0).to(device),
        "scalar": torch.tensor(3, device=device),
        "empty": torch.empty(0, 4, device=device),
        "on the host": noise(5, seed=3),
    }


def keep_busy(device):
    """Queue enough work that the host runs ahead of whatever comes next on this stream."""
    if device == "sim":  # Its streams are late as it is.
        return
    square = torch.ones((8, 8) if device == "cpu" else (4096, 4096), device=device)
    for _ in range(30):
        square @ square


def snapshot_thrice(path, device):
    state, addresses = varied(device), set()
    for step in range(3):
        state["several blocks"] += 1
        ckpt.async_save(state, path / str(step)).result()
        assert_same(ckpt.read(path / str(step)), on_host(state))
        buffer = context_for()._stagers[0]._buffer
        assert buffer.is_pinned() == (device != "cpu")
        addresses.add(buffer.data_ptr())
    ckpt.release()
    assert len(addresses) == 1


def test_snapshots_go_into_one_pinned_buffer(path, launch):
    launch(snapshot_thrice, path)


def snapshot_between_work(path, device):
    weight, streams, copy_each = torch.zeros(1 << 22, device=device), set(), stager.copy_each

    def watched(slots, sources, **options):
        streams.update(torch.accelerator.current_stream() for source in sources if not source.is_cpu)
        copy_each(slots, sources, **options)

    with mock.patch.object(stager, "copy_each", watched):
        keep_busy(device)
        weight += 1
        saved = ckpt.async_save({"weight": weight}, path)
        weight += 1
        saved.result()
    assert torch.equal(ckpt.read(path)["weight"], torch.ones(1 << 22))
    assert len(streams) == (device != "cpu")
    assert all(stream != torch.accelerator.current_stream() for stream in streams)


def test_a_snapshot_on_its_side_stream_sees_earlier_work_and_no_later_work(path, launch):
    launch(snapshot_between_work, path)


def save_on_own_stream(path, device):
    for backend in ("safetensors", "torch_dist"):
        with torch.Stream(device):
            weight = torch.zeros(1 << 22, device=device)
            keep_busy(device)
            weight += 1
            ckpt.save({"weight": weight}, path / backend, backend=backend)
        assert torch.equal(ckpt.read(path / backend)["weight"], torch.ones(1 << 22))


def test_a_blocking_save_sees_work_queued_on_the_callers_own_stream(path, launch):
    launch(save_on_own_stream, path)


def save_during_offload(path, device):
    for step, save in enumerate((ckpt.save, lambda *args: ckpt.async_save(*args).result()), 1):
        for name, wrap in (("tensor", lambda tensor: tensor), ("value", ckpt.PerRank)):
            offloaded = torch.empty(1 << 16, pin_memory=device != "cpu")
            keep_busy(device)
            offloaded.copy_(torch.full((1 << 16,), float(step), device=device), non_blocking=True)
            save({"offloaded": wrap(offloaded)}, path / f"{name}{step}")
            ckpt.load({"offloaded": wrap(loaded := torch.zeros(1 << 16))}, path / f"{name}{step}")
            assert loaded.unique().tolist() == [step]
    keep_busy(device)
    offloaded.copy_(torch.zeros(1 << 16, device=device), non_blocking=True)
    ckpt.load({"offloaded": offloaded}, path / "tensor1")
    torch.get_device_module(device).synchronize()
    assert offloaded.unique().tolist() == [1]


def test_saves_and_loads_wait_for_an_offload_that_is_under_way(path, launch):
    launch(save_during_offload, path)


def load_after_work(path, device):
    expected = on_host(varied("cpu"))
    ckpt.save(expected, path)
    target = {key: torch.empty_like(tensor) for key, tensor in varied(device).items()}
    target["bf16"], expected["bf16"] = target["bf16"].float(), expected["bf16"].float()
    own = dict(target)
    keep_busy(device)
    for tensor in own.values():
        tensor.zero_()
    ckpt.load(target, path)
    assert_same(on_host(own), expected)


def test_a_load_fills_device_tensors_in_place_after_earlier_work(path, launch):
    launch(load_after_work, path)


def build(device, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 301), nn.Dropout(0.2), nn.Linear(301, 64)).to(device)
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def run(device, seed, **options):
    model, optimizer = build(device, seed)
    states = {}
    with ckpt.CheckpointManager(model, optimizer, **options) as manager:
        for step in range(manager.resume() if options else 0, 3):
            model(noise(8, 64, seed=step).to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if options:
                keep_busy(device)
                manager.step()
            else:
                states[step + 1] = on_host(model.state_dict())
    return states or on_host(model.state_dict())


def resume_overlapped(path, device):
    unbroken = run(device, 0)
    assert_same(run(device, 0, root=path, every=1, overlap=True), unbroken[3])
    for step, expected in unbroken.items():
        assert_same(ckpt.read(path / f"step_{step:08d}", select="model")["model"], expected)
    forget_after(path, 1)
    assert_same(run(device, 1, root=path), unbroken[3])


def test_an_overlapped_run_with_only_the_devices_group_resumes_exactly(path, launch, ranks):
    launch(resume_overlapped, path, ranks=ranks)


def reshard_and_exchange(path, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    whole = {"rows": noise(1025, 600), "replica": noise(900, 900, seed=1), "host": noise(700, 700, seed=2)}

    def placed(tensors, split):
        return tensors | {
            "rows": distributed(tensors["rows"].to(device), mesh, split),
            "replica": tensors["replica"].to(device),
        }

    ckpt.save(placed(whole, Shard(0)), path)
    for split in (Shard(1), Replicate()):
        target = placed({key: torch.zeros_like(tensor) for key, tensor in whole.items()}, split)
        ckpt.load(target, path)
        assert_same(on_host(target), whole)


def test_a_job_with_only_the_devices_group_reshards_and_exchanges(path, launch, ranks):
    launch(reshard_and_exchange, path, ranks=ranks)


def stream(device):
    model, _ = build(device, 0)
    expected = {name: tensor + 1 for name, tensor in on_host(model.state_dict()).items()}
    keep_busy(device)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    streamed = dict(stream_weights(model, bucket_bytes=1 << 16))
    assert {tensor.device.type for tensor in streamed.values()} == {device}
    assert_same(on_host(streamed), expected)


def test_streamed_weights_are_whole_on_the_device_and_the_callers_to_keep(launch, ranks):
    launch(stream, ranks=ranks)
