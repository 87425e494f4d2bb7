"""A save reuses the plan of the one before. Whatever changes between the two, it must store the state as it is now."""

import itertools
import os
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import ckpt
from ckpt.distributed.context import context_for
from ckpt.planning.metadata import TensorMetadata
from ckpt.strategies import FullyParallelSaveStrategyWrapper, SafetensorsSaveStrategy
from tests.support.ranks import gather, on_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise, own_slice
from tests.support.training import Job, fsdp

LARGE = (300, 300)  # Too large to be kept for each rank if replicas differ.


def checker(root):
    """Saves twice, so that both a new plan and its reuse are compared with what is expected."""
    folders = (root / str(number) for number in itertools.count())

    def check(state, expected=None, **options):
        for save in (ckpt.save, lambda *args, **options: ckpt.async_save(*args, **options).result()):
            save(state, folder := next(folders), **options)
            assert_same(ckpt.read(folder), state if expected is None else expected)
        return folder

    return check


@on_ranks(2)
def test_changes_on_all_ranks_are_stored(path):
    check, mesh = checker(path), mesh_of()
    state = {"a": noise(4, 6), "b": noise(4, 6, seed=1), "rows": distributed(noise(6, 4), mesh), "step": 1}
    check(state)
    state["a"].add_(1)
    state["rows"].mul_(2)
    check(state)
    for change in (
        {"step": 2, "a": noise(4, 6, seed=2), "rows": distributed(noise(6, 4, seed=3), mesh)},
        {"a": state["b"], "b": state["a"]},
        {"b": state["b"]},  # Tied to "a".
        {"b": noise(6, 4, seed=4).t()},
        {"a": noise(6, 4)},
        {"a": noise(6, 4).view(torch.int32)},
        {"rows": distributed(noise(6, 4, seed=5), mesh, Shard(1))},
        {"a": torch.empty(0, 4), "step": noise(2), "b": "no longer a tensor", "new": [noise(3)]},
    ):
        state |= change
        check(state)
    check(dict(reversed(state.items())))
    check({"renamed" if key == "rows" else key: item for key, item in state.items()})


@on_ranks(2)
def test_changes_inside_a_model_and_its_optimizer_are_stored(path):
    mesh, model = mesh_of(), torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 4))
    model.load_state_dict({name: noise(*item.shape) for name, item in model.state_dict().items()})
    model.rows = torch.nn.Parameter(distributed(noise(6, 4), mesh))
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.9)
    first, state = model[0].weight, optimizer.state

    def with_hook():
        model.register_state_dict_post_hook(lambda _, saved, *__: saved.update({"1.bias": saved["1.bias"] * 2}))

    changes = [
        lambda: None,
        lambda: first.data.add_(1),
        lambda: setattr(first, "data", noise(6, 4, seed=1)),
        lambda: setattr(first, "data", noise(4, 6, seed=2).t()),
        lambda: setattr(first, "data", noise(3, 4).double()),
        lambda: setattr(model[1].weight, "data", first.data),
        lambda: setattr(model[1].weight, "data", first.data + 1),
        lambda: model.register_buffer("new", noise(2)),
        lambda: setattr(model, "rows", torch.nn.Parameter(distributed(noise(6, 4, seed=3), mesh, Shard(1)))),
        lambda: setattr(model, "rows", torch.nn.Parameter(distributed(noise(6, 4, seed=4), mesh, Replicate()))),
        lambda: setattr(model, "rows", torch.nn.Parameter(distributed(noise(6, 4, seed=5), backwards))),
        with_hook,
        lambda: state[first].update(momentum_buffer=noise(3, 4)),
        lambda: state[first].update(momentum_buffer=noise(3, 4, seed=1), count=3),
        lambda: optimizer.param_groups[0].update(lr=0.5),
    ]
    backwards = torch.distributed.DeviceMesh("cpu", [1, 0])
    with ckpt.CheckpointManager(model, optimizer, root=path, overlap=True) as manager:
        for step, change in enumerate(changes, 1):
            change()
            manager.save(step)
            manager.wait()
            saved = ckpt.read(path / f"step_{step:08d}", select=["model", "optimizer"])
            expected = dict(model.state_dict())
            if model.rows.device_mesh is backwards:  # Torch's `full_tensor` gathers in the order of the ranks.
                expected["rows"] = torch.cat(gather(model.rows.to_local().detach())[::-1])
            assert_same(saved["model"], expected)
            assert_same(saved["optimizer"].get("state", {}), {"0.weight": state[first]} if state else {})
            assert saved["optimizer"]["param_groups"][0]["lr"] == optimizer.param_groups[0]["lr"]


@on_ranks(2)
def test_an_unchanged_state_is_not_described_again_and_is_not_kept_alive(path):
    def described_in_a_save():
        with mock.patch("ckpt.state.tensors.TensorMetadata", wraps=TensorMetadata) as made:
            ckpt.save(state, path)
        return made.call_count

    state = {f"plain{n}": noise(n + 1, 23) for n in range(20)}
    state |= {f"rows{n}": distributed(noise(n + 2, 23), mesh_of()) for n in range(20)}
    state["large"] = noise(*LARGE)
    assert described_in_a_save() >= 40
    assert described_in_a_save() == 0

    memory = [weakref.ref(state[key].untyped_storage()) for key in ("plain0", "large")]
    state.clear()
    assert [storage() for storage in memory] == [None, None]


@on_ranks(2)
def test_changes_on_one_rank_are_stored(path):
    check, rank = checker(path), dist.get_rank()
    whole, other = noise(4, 6), noise(4, 6, seed=1)
    check({"w": own_slice("w", whole)}, {"w": whole})
    mine = {"only": other} if rank == 1 else {}
    check({"w": own_slice("w", whole), **mine}, {"w": whole, "only": other})
    mine = {"only": other.double()[:3]} if rank == 1 else {}
    check({"w": own_slice("w", whole), **mine}, {"w": whole, "only": other.double()[:3]})
    mine = {"only": whole} if rank == 0 else {}
    check({"w": own_slice("w", whole), **mine}, {"w": whole, "only": whole})

    check({"a": whole, "b": other})
    check({"b": other, "a": whole} if rank else {"a": whole, "b": other})

    first = own_slice("a", whole).data
    changed = torch.cat([whole[:2], other[2:]])
    for second, expected in ((first, whole), (other[2:] if rank else first, changed), (first, whole)):
        state = {
            key: ckpt.ShardedTensor.from_rank_offsets(key, data, (0, rank, 2))
            for key, data in (("a", first), ("b", second))
        }
        check(state, {"a": whole, "b": expected})


@on_ranks(2)
def test_replicas_that_start_to_differ_are_noticed(path):
    rank = dist.get_rank()
    state = {"large": noise(*LARGE), "small": noise(3), "value": 1}
    for number, (small, value) in enumerate([(0, 0), (0, 0), (rank, 0), (rank, 0), (0, rank), (0, 0)]):
        state |= {"small": noise(3) + small, "value": value}
        ckpt.save(state, path / str(number))
        loaded = {"large": torch.zeros(LARGE), "small": torch.zeros(3), "value": None}
        ckpt.load(loaded, path / str(number))
        assert_same(loaded, state)

    for drifted in (noise(*LARGE) + rank, noise(300, 300 + rank), noise(*LARGE).double() if rank else noise(*LARGE)):
        with pytest.raises(ckpt.CheckpointError, match="large"):
            ckpt.save(state | {"large": drifted}, path / "refused")
        assert not (path / "refused" / "manifest.json").exists()
        checker(path / "after")(state)


@on_ranks(2)
def test_the_backend_and_the_strategy_may_change(path):
    check = checker(path)
    state = {"rows": distributed(noise(5, 4), mesh_of()), "a": noise(*LARGE), "b": noise(*LARGE, seed=1)}
    for options in (
        {},
        {"backend": "torch_dist"},
        {},
        {"strategy": SafetensorsSaveStrategy()},
        {},
        {"strategy": FullyParallelSaveStrategyWrapper(SafetensorsSaveStrategy())},
        {"backend": "zarr"},
        {},
        {"strategy": FullyParallelSaveStrategyWrapper(SafetensorsSaveStrategy()) if dist.get_rank() else None},
        {},
    ):
        state["a"] += 1
        folder = check(state, **options)
        assert (folder / ".metadata").exists() == (options.get("backend") == "torch_dist")

    with pytest.raises(ckpt.CheckpointError):
        ckpt.save(state, path / "mixed", backend="torch_dist" if dist.get_rank() else "safetensors", timeout=3)
    assert not (path / "mixed" / "manifest.json").exists()


@on_ranks(2, fresh=True)
def test_threads_open_files_and_plans_stay_flat(path):
    job = Job(parallelize=fsdp)

    def usage_after(steps):
        for step in steps:
            job.train(step)
            manager.step()
        manager.wait()
        for thread in threading.enumerate():
            if thread.name == "ckpt-save":  # It outlives its result by a moment.
                thread.join()
        gather(None)
        return threading.active_count(), len(os.listdir("/dev/fd")), len(context_for().plans)

    with ckpt.CheckpointManager(*job.parts, root=path, every=1, keep_last=2, overlap=True) as manager:
        assert usage_after(range(4)) == usage_after(range(4, 30))
    assert_same(ckpt.read(path / "step_00000030")["model"], dict(job.model.state_dict()))
