"""The simulated accelerator shows the faults that the other tests rely on it to show."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests.support import accelerator


def streams_are_late(device):
    weight, side = torch.zeros(4, device=device), torch.Stream(device)
    early, late = torch.empty(4, pin_memory=True), torch.empty(4, pin_memory=True)
    torch.accelerator.synchronize()
    with accelerator.counting() as used:
        weight += 1
        with side:
            early.copy_(weight, non_blocking=True)
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            late.copy_(weight, non_blocking=True)
        event = side.record_event()
        assert late.view(torch.uint8).tolist() == [0xDB] * 16
        assert not event.query()
        event.synchronize()
    assert (early.tolist(), late.tolist(), used.host_syncs, event.query()) == ([0] * 4, [1] * 4, 1, True)
    torch.accelerator.current_stream().put(lambda: accelerator.host_of(weight).fill_(7))
    assert weight.sum().item() == 28


def operations_give_the_cpus_results(device):
    def work(where):
        torch.manual_seed(0)
        model = torch.nn.Linear(5, 3).to(where)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.arange(10, device=where).view(2, 5).float()).square().mean().backward()
        optimizer.step()
        return torch.cat([model.weight.detach().t().flatten(), torch.tensor([2.0], device=where)]).bfloat16()

    assert work("sim").device == device
    assert torch.equal(work(device).cpu(), work("cpu"))
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)
    state = torch.sim.get_rng_state(device)
    drawn = torch.rand(3, device=device).tolist()
    torch.sim.set_rng_state(state, device)
    assert torch.rand(3, device=device).tolist() == drawn != torch.rand(3, device=device).tolist()


def a_new_thread_is_on_device_0(device):
    assert accelerator.contexts() == {device.index}
    thread = threading.Thread(target=torch.accelerator.synchronize, args=(device,), name="stray")
    thread.start()
    thread.join()
    assert accelerator.context_makers()[0] == ("stray" if device.index else threading.current_thread().name)


def a_failed_pin_leaves_an_error(device):
    accelerator.Runtime.limit = 0
    assert torch.sim.cudart().cudaHostRegister(4096, 4096, 1) != 0
    with pytest.raises(RuntimeError, match="left behind"):
        torch.ones(1, device=device)
    assert torch.ones(1, device=device).item() == 1


@accelerator.on_devices(2)
def test_the_simulated_accelerator_behaves_like_cuda():
    device = accelerator.own_device()
    streams_are_late(device)
    operations_give_the_cpus_results(device)
    a_new_thread_is_on_device_0(device)
    a_failed_pin_leaves_an_error(device)
    dist.barrier()
