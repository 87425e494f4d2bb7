import copy
import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckpt
from ckpt import CheckpointError, CheckpointManager
from ckpt.distributed.context import context_for
from ckpt.pipeline.overlap import Overlap, torch_optimizers
from tests.support.held_copy import held_copies
from tests.support.ranks import on_ranks, run_ranks
from tests.support.resuming import forget_after
from tests.support.setups import Trainer
from tests.support.states import assert_same, noise
from tests.support.training import Job, fsdp


def train_while_copying(parts, root, train, steps):
    """Save after each step, and hold each copy until the next forward and backward pass are over."""
    with held_copies() as gate, CheckpointManager(*parts, root=root, every=1, overlap=True) as manager:
        results = [train(0)]
        optimizer = torch_optimizers(parts[1])[0]
        hook = optimizer.register_step_pre_hook(lambda *_: gate.let_one_through())
        for step in range(1, steps):
            manager.step()
            optimizer._optimizer_step_pre_hooks.move_to_end(hook.id, last=False)  # Even ahead of ckpt's wait.
            results.append(train(step))
            assert len(gate.copied) == step
        hook.remove()
    assert all(gate.copied), "nothing was left for the background"
    return results


def assert_exact(setup, root, stops=(2, 1)):
    unbroken = Trainer(setup, tied=True)
    losses, states = zip(*[(unbroken.train(), unbroken.contents()) for _ in range(3)], strict=True)

    saving = Trainer(setup, tied=True)
    assert train_while_copying(saving.parts, root, lambda step: saving.train(), 3) == list(losses), setup
    for stop in stops:
        forget_after(root, stop)
        resumed = Trainer(setup, seed=stop, tied=True)
        with CheckpointManager(*resumed.parts, root=root) as manager:
            assert manager.resume() == stop
        assert_same(resumed.contents(), states[stop - 1], setup)
        assert [resumed.train() for _ in range(stop, 3)] == list(losses[stop:]), setup
        assert_same(resumed.contents(), states[-1], setup)


def test_a_checkpoint_is_the_state_at_its_step_and_resumes_exactly(path):
    assert_exact("bare", path)


@on_ranks(2)
def test_so_it_is_under_ddp_and_fsdp(path):
    for setup in ("ddp", "fsdp1", "fsdp1-orig", "fsdp1-no-shard", "fsdp2"):
        assert_exact(setup, path / setup, stops=[2])


def test_so_it_is_under_megatrons_distributed_optimizer(path):
    def check(root, **options):
        from tests.support import megatron_training as megatron  # Here, since the other tests run without Megatron.

        def build(seed):
            job = megatron.MegatronJob(layout, seed, num_layers=1, dropout=0.2, **options)
            return job, (job.model, job.optimizer, job.scheduler)

        def contents(job):
            return [values.tobytes() for *_, values in job.pieces()]

        layout = megatron.Layout().enter()
        unbroken, _ = build(1)
        expected = unbroken.train(0), unbroken.train(1)
        saving, parts = build(1)
        assert train_while_copying(parts, root, saving.train, 2) == list(expected)
        resumed, parts = build(2)
        with CheckpointManager(*parts, root=root) as manager:
            assert manager.resume() == 1
        assert resumed.train(1) == expected[1]
        assert contents(resumed) == contents(unbroken)

    def check_all():
        check(path / "bf16")
        check(path / "gathering in the forward pass", overlap=True)
        check(path / "the same in fp32", overlap=True, dtype=torch.float32)

    run_ranks(2, check_all)


def test_the_optimizer_does_not_step_before_the_copy_is_done(path):
    job = Job()
    job.train(0)
    before = job.contents()
    with held_copies() as gate, CheckpointManager(*job.parts, root=path, overlap=True, timeout=0.5) as manager:
        manager.save(1)
        with pytest.raises(CheckpointError, match="has not been copied"):
            job.train(1)
        gate.let_one_through()
        assert_same(job.contents(), before)


class Restless(nn.Module):
    """Its forward pass changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(5, 4, max_norm=0.5), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.calls = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, tokens):
        self.calls.data += 1
        return self.head(self.norm(self.embed(tokens)))


def test_what_a_forward_pass_can_change_is_copied_at_once(path):
    model, extra = Restless(), {"seen": torch.zeros(100), "losses": [1.0]}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    expected = copy.deepcopy({"model": dict(model.state_dict()), "extra": extra})
    with held_copies() as gate, CheckpointManager(model, optimizer, root=path, extra=extra, overlap=True) as manager:
        manager.save(1)
        model(torch.arange(5)).sum().backward()
        extra["seen"] += 1
        extra["losses"].append(2.0)
        gate.let_one_through()
    for name in ("embed.weight", "norm.running_mean", "norm.num_batches_tracked", "calls"):
        assert not torch.equal(model.state_dict()[name], expected["model"][name])
    assert_same(ckpt.read(path / "step_00000001", select=["model", "extra"]), expected)
    assert gate.copied == [sum(weight.nbytes for part in (model.norm, model.head) for weight in part.parameters())]


def test_parameters_that_the_optimizer_does_not_hold_are_copied_at_once(path):
    model = nn.ModuleDict({"student": nn.Linear(4, 4), "teacher": nn.Linear(4, 4)})
    expected = copy.deepcopy(dict(model.state_dict()))
    optimizer = torch.optim.SGD(model.student.parameters(), lr=0.1)
    with held_copies() as gate, CheckpointManager(model, optimizer, root=path, overlap=True) as manager:
        manager.save(1)
        model.teacher.weight.data.lerp_(model.student.weight.data, 0.5)
        gate.let_one_through()
    assert_same(ckpt.read(path / "step_00000001")["model"], expected)


def test_a_sparse_buffer_is_no_obstacle(path):
    model = nn.Linear(4, 4)
    model.register_buffer("adjacency", torch.eye(4).to_sparse(), persistent=False)
    with CheckpointManager(model, torch.optim.SGD(model.parameters()), root=path, overlap=True) as manager:
        manager.save(1)
    assert_same(ckpt.read(path / "step_00000001")["model"], dict(model.state_dict()))


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


CHANGES = {
    "in place": lambda tensor: tensor.add_(1),
    "foreach": lambda tensor: torch._foreach_add_([tensor], 1),
    "last element": lambda tensor: local(tensor)[-1, -1].add_(1),
    "through data": lambda tensor: tensor.data.add_(1),
}


@on_ranks(2)
def test_a_change_on_one_rank_during_the_copy_fails_on_all_and_commits_nothing(path):
    job = Job(parallelize=fsdp)
    job.train(0)
    weight = job.model[0].weight
    with held_copies() as gate, CheckpointManager(*job.parts, root=path, overlap=True) as manager:
        for tensor in (weight, job.optimizer.state[weight]["exp_avg"]):
            for change in CHANGES.values():
                manager.save(1)
                if dist.get_rank() == 1:
                    with torch.no_grad():
                        change(tensor)
                gate.let_one_through()
                with pytest.raises(CheckpointError, match="changed while overlap=True"):
                    manager.wait()
                assert manager.steps() == []
        manager.save(2)
        gate.let_one_through()
        manager.wait()
        assert manager.steps() == [2]
    assert_same(ckpt.read(path / "step_00000002")["model"]["0.weight"], weight)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_a_plain_parameter_fails_the_save(path, change):
    model = nn.Linear(40, 40)
    optimizer = torch.optim.SGD(model.parameters())
    with held_copies() as gate, CheckpointManager(model, optimizer, root=path, overlap=True) as manager:
        manager.save(1)
        with torch.no_grad():
            CHANGES[change](model.weight)
        gate.let_one_through()
        with pytest.raises(CheckpointError, match="changed while overlap=True"):
            manager.wait()
        assert manager.steps() == []
        optimizer.step()


@on_ranks(1)
def test_memory_that_is_freed_before_its_copy_fails_the_save_and_not_the_process(path):
    model = nn.Linear(40, 40)
    manager = CheckpointManager(model, torch.optim.SGD(model.parameters()), root=path, overlap=True)
    freed, finish = threading.Event(), Overlap.finish
    with mock.patch.object(Overlap, "finish", lambda self, call: freed.wait(60) and finish(self, call)):
        manager.save(1)
        model.weight.untyped_storage().resize_(0)
        freed.set()
        with pytest.raises(CheckpointError, match="changed while overlap=True"):
            manager.close()
    assert manager.steps() == []


def test_after_wait_the_weights_are_free_to_change(path):
    job = Job()
    with CheckpointManager(*job.parts, root=path, overlap=True) as manager:
        expected = job.model[0].weight.detach().clone()
        manager.save(1)
        manager.wait()
        job.model[0].weight.data.copy_(noise(10, 6))
    assert_same(ckpt.read(path / "step_00000001")["model"]["0.weight"], expected)


@pytest.mark.parametrize("optimizer", [None, nn.Identity()], ids=["none", "only stateful"])
def test_without_an_optimizer_overlap_is_refused(path, optimizer):
    with pytest.raises(CheckpointError, match="needs a torch optimizer"):
        CheckpointManager(nn.Linear(2, 2), optimizer, root=path, overlap=True)


def test_hooks_do_not_pile_up_and_close_leaves_neither_hook_nor_buffer(path):
    job = Job()
    with CheckpointManager(*job.parts, root=path, every=1, overlap=True) as manager:
        for step in range(3):
            job.train(step)
            manager.step()
            assert len(job.optimizer._optimizer_step_pre_hooks) == 1
        slots = [weakref.ref(slot) for slot in context_for()._stagers[0]._slots]
    assert not job.optimizer._optimizer_step_pre_hooks
    gc.collect()
    assert slots and not any(slot() is not None for slot in slots)
