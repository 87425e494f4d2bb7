"""On the simulated accelerator: which device's generator is saved, where values come back, and what overlap sees."""

from collections import deque

import pytest
import torch
from torch import nn

import ckpt
from ckpt import CheckpointError, CheckpointManager
from tests.gpu.test_accelerator import on_host
from tests.support import accelerator
from tests.support.accelerator import on_devices, own_device
from tests.support.held_copy import held_copies
from tests.support.states import assert_same, noise


def draw(*numbers):
    return [torch.rand(3, device=f"sim:{number}").tolist() for number in numbers]


@on_devices(1, devices=5, set_device=False)
def test_the_generators_are_those_of_the_states_devices(path):
    def manager_on(*numbers):
        return CheckpointManager(nn.Sequential(*(nn.Linear(2, 2).to(f"sim:{number}") for number in numbers)))

    manager = manager_on(2)
    state = manager.get_rng_state()
    expected = draw(2)
    manager.load_rng_state(state)
    assert draw(2) == expected

    torch.ones(1, device="sim:0")  # A stray context on the current device.
    for saving, loading in (((2,), (2,)), ((2, 1), (2, 1)), ((2, 1), (3, 4))):
        manager_on(*saving).save_checkpoint(path)
        expected = draw(*saving)
        manager_on(*loading).load_checkpoint(path)
        assert draw(*loading) == expected


@on_devices(1)
def test_tensors_inside_values_come_back_on_the_device_of_those_that_they_replace(path):
    def state(seed, length):
        def on_device():
            return noise(3, seed=seed).to(own_device())

        nested = {"pair": (on_device(), noise(3, seed=seed)), "list": [on_device() for _ in range(length)]}
        return {"own": ckpt.PerRank(nested), "recent": deque(on_device() for _ in range(length))}

    ckpt.save(state(1, 3), path)
    ckpt.load(target := state(2, 1), path)
    own = target["own"].value
    tensors = [*own["pair"], *own["list"], *target["recent"]]
    assert [tensor.device.type for tensor in tensors] == ["sim", "cpu", *["sim"] * 6]
    assert all(torch.equal(tensor.cpu(), noise(3, seed=1)) for tensor in tensors)


@on_devices(1)
def test_a_load_refills_the_optimizers_own_tensors_which_a_graph_holds_on_to(path):
    for kind, options in ((torch.optim.Adam, {}), (torch.optim.NAdam, {"capturable": True})):
        model = nn.Linear(4, 4).to(own_device())
        optimizer = kind(model.parameters(), **options)
        model(noise(2, 4).to(own_device())).sum().backward()
        optimizer.step()
        held = dict(optimizer.state[model.weight])
        expected = on_host(held)
        ckpt.save({"model": model, "optimizer": optimizer}, path)
        optimizer.step()
        ckpt.load({"model": model, "optimizer": optimizer}, path)
        assert all(optimizer.state[model.weight][field] is tensor for field, tensor in held.items())
        assert_same(on_host(held), expected)


@on_devices(1)
def test_overlap_never_commits_a_step_that_a_graph_has_overtaken(path):
    model = nn.Linear(40, 40).to(own_device())
    expected = on_host(model.state_dict())

    def save_and_replay(manager, gate):
        """A replay runs no hook and counts no change. This one ends before the side stream has begun."""
        manager.save(1)
        for parameter in model.parameters():
            accelerator.host_of(parameter.detach()).add_(1)
        gate.let_one_through()

    with pytest.raises(CheckpointError, match=r"capturable=True.*Drop overlap=True"):
        CheckpointManager(model, torch.optim.Adam(model.parameters(), capturable=True), root=path, overlap=True)

    optimizer = torch.optim.Adam(model.parameters())
    with held_copies() as gate, CheckpointManager(model, optimizer, root=path / "later", overlap=True) as manager:
        optimizer.param_groups[0]["capturable"] = True
        save_and_replay(manager, gate)
    assert_same(ckpt.read(path / "later" / "step_00000001")["model"], expected)

    optimizer = torch.optim.SGD(model.parameters())
    with held_copies() as gate, CheckpointManager(model, optimizer, root=path / "sgd", overlap=True) as manager:
        save_and_replay(manager, gate)
        with pytest.raises(CheckpointError, match=r"changed while overlap=True.*CUDA graph"):
            manager.wait()
        assert manager.steps() == []
