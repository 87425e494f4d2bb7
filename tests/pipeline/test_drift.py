"""Declared replicas that have drifted apart are saved from one replica, and a job's last save is never refused."""

import contextlib
import os
import re
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import ckpt
from ckpt.interop.weights import stream_weights
from ckpt.pipeline.digests import summed
from ckpt.strategies import FullyParallelSaveStrategyWrapper, SafetensorsSaveStrategy
from tests.support import accelerator
from tests.support.ranks import gather, on_ranks, run_ranks
from tests.support.setups import fsdp1
from tests.support.states import MIB, assert_same, mesh_of, noise


@contextlib.contextmanager
def warned():
    """Yields a list that then has the warnings of all ranks."""
    messages = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    own = [str(warning.message) for warning in caught if warning.category is ckpt.CheckpointWarning]
    messages += [message for theirs in gather(own) for message in theirs]


def size_in(message):
    return float(re.search(r"difference found is (\S+),", message)[1])


def copy_of(replica, *shape):
    """It differs from the other replicas' in two elements that a sample misses, one in each half."""
    tensor = noise(*shape)
    tensor.view(-1)[[3, -4]] += replica * torch.tensor([0.125, 0.25])
    return tensor


@on_ranks(2)
def test_a_drifted_replica_is_saved_from_the_main_one_with_one_warning(path):
    rank, shape = dist.get_rank(), (600, 500)
    own = copy_of(rank, *shape)
    placed = DTensor.from_local(own, mesh_of(), [Replicate()])
    choosing = FullyParallelSaveStrategyWrapper(SafetensorsSaveStrategy(), do_cache_distribution=True)
    for key, replica, main, options in [
        ("placed", placed, 0, {}),
        ("given", ckpt.ShardedTensor.from_rank_offsets("given", own, replica_id=1 - rank), 1, {}),
        ("chosen", placed, 0, {"strategy": choosing}),
        ("zarr", placed, 0, {"backend": "zarr"}),
    ]:
        with warned() as messages:
            for number in range(3):
                state = {key: replica, "same": noise(*shape), "grows": [noise(2)] * (1 + number // 2)}
                ckpt.async_save(state, folder := path / key / str(number), **options).result()
                assert_same(ckpt.read(folder), state | {key: copy_of(main, *shape)})
        (message,) = messages
        assert repr(key) in message and "same" not in message
        assert size_in(message) == pytest.approx(0.25)
        with pytest.raises(ckpt.CheckpointError, match=f"{key}.*check_replicas"):
            ckpt.save(state, path / "refused", check_replicas=True, **options)


@on_ranks(2)
def test_drift_that_begins_later_and_spreads_is_reported_as_it_does(path):
    rank, local = dist.get_rank(), {key: noise(400, 500) for key in "ab"}
    state = {key: DTensor.from_local(tensor, mesh_of(), [Replicate()]) for key, tensor in local.items()}
    ckpt.save(state, path)
    for key, drifted in [("a", torch.nextafter(noise(400, 500), torch.tensor(9.0))), ("b", copy_of(1, 400, 500))]:
        size = (drifted - local[key]).abs().max().item()
        local[key].copy_(drifted if rank else local[key])
        with warned() as messages:
            ckpt.save(state, path)
        assert [message.split(" differ")[0] for message in messages] == [f"The replicas of {key!r}"]
        assert size_in(messages[0]) == pytest.approx(size, rel=0.01)
        assert_same(ckpt.read(path), dict.fromkeys("ab", noise(400, 500)))


@pytest.mark.parametrize(("grown", "words"), [(100, "more than rounding:"), (float("nan"), "a NaN")])
@on_ranks(2)
def test_drift_that_outgrows_rounding_is_reported_once_more(path, grown, words):
    local = noise(40, 50) + dist.get_rank() * 1e-6
    state = {"w": DTensor.from_local(local, mesh_of(), [Replicate()])}
    with warned() as messages:
        for number in range(26):
            local[0] += grown if number == 10 and dist.get_rank() == 0 else 0
            ckpt.save(state, path)
    first, second = messages
    assert "could be rounding" in first and words in second


@on_ranks(2)
def test_the_advice_for_a_buffer_of_each_ranks_own_works(path):
    def job(fill):
        model = nn.Linear(2, 2)
        model.register_buffer("queue", torch.zeros(100_000))
        model = DistributedDataParallel(model, broadcast_buffers=False)
        return {"model": model, "own": ckpt.PerRank(model.module.queue.fill_(fill))}

    saved, resumed = job(dist.get_rank()), job(-1)
    with pytest.raises(ckpt.CheckpointError, match=r"add ckpt.PerRank\(tensor\) beside the model"):
        ckpt.save({"model": saved["model"]}, path)
    ckpt.save(saved, path), ckpt.load(resumed, path)
    assert_same(resumed["model"].module.queue, saved["model"].module.queue)
    ckpt.save(resumed, path)  # The mark has outlived the load.


@on_ranks(4)
def test_all_shards_come_from_one_replica_in_any_mesh(path):
    for number, ranks in enumerate([[[0, 1], [2, 3]], [[1, 2], [0, 3]]]):
        mesh = DeviceMesh("cpu", ranks)
        replica, shard = mesh.get_coordinate()
        state = {
            f"w{number}{n}": DTensor.from_local(
                copy_of(replica, 800, 500).chunk(2)[shard], mesh, [Replicate(), Shard(0)]
            )
            for n in range(3)
        }
        with warned() as messages:
            ckpt.save(state, path)
        assert_same(ckpt.read(path), dict.fromkeys(state, copy_of(0, 800, 500)))
        assert [size_in(message) for message in messages] == [pytest.approx(0.25)]
        assert_same(dict(stream_weights(state)), dict.fromkeys(state, copy_of(0, 800, 500)))


@on_ranks(4)
def test_a_mesh_or_a_ddp_group_declares_replicas_only_among_its_own_ranks(path):
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("outer", "inner"))
    outer, inner = mesh.get_coordinate()
    model = DistributedDataParallel(nn.Embedding(200, 100), process_group=mesh["inner"].get_group())
    placed = DTensor.from_local(model.module.weight.data, mesh["inner"], [Replicate()])
    for key, item in [("placed", placed), ("ddp", model)]:
        model.module.weight.data.copy_(copy_of(inner, 200, 100))
        with warned() as messages:
            ckpt.save({key: item}, path)
        assert len(messages) == 1
        model.module.weight.data.copy_(copy_of(outer, 200, 100))
        with pytest.raises(ckpt.CheckpointError, match=f"{key}.*different meshes or process groups"):
            ckpt.save({key: item}, path)


@on_ranks(4)
def test_fsdp1_declares_replicas_only_among_its_own_ranks(path):
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("outer", "inner"))
    outer, inner = mesh.get_coordinate()

    def save(fill, strategy, **options):
        model = fsdp1(nn.Linear(200, 200, bias=False), strategy, use_orig_params=True, **options)
        model.weight.data.fill_(fill)
        ckpt.save({"model": model}, path)

    for strategy in ("FULL_SHARD", "NO_SHARD"):
        with pytest.raises(ckpt.CheckpointError, match="different meshes or process groups"):
            save(outer, strategy, process_group=mesh["inner"].get_group())
    with warned() as messages:
        save(outer, "HYBRID_SHARD", device_mesh=mesh)
        save(inner, "NO_SHARD")
    assert [size_in(message) for message in messages] == [1, 1]


def test_what_ddp_does_not_keep_in_step_returns_to_each_rank(path):
    def job(fill):
        bare = nn.Linear(8, 8)
        bare.statistics = nn.Parameter(torch.zeros(8), requires_grad=False)
        model = DistributedDataParallel(bare) if dist.is_initialized() else bare
        optimizer = torch.optim.SGD([bare.weight, bare.bias], 0.1)
        optimizer.state[bare.weight]["error"] = torch.full((8, 8), fill)
        bare.statistics.fill_(fill)
        return {"model": model, "optimizer": optimizer}, lambda: [
            bare.statistics,
            optimizer.state[bare.weight]["error"],
        ]

    def loaded():
        state, own = job(-1.0)
        ckpt.load(state, path)
        return [tensor.unique().item() for tensor in own()]

    assert run_ranks(2, lambda: ckpt.save(job(dist.get_rank() + 1.0)[0], path) or loaded()) == [[1, 1], [2, 2]]
    with pytest.warns(ckpt.CheckpointWarning, match="error"):
        assert loaded() == [1, 1]


@on_ranks(2)
def test_ddp_declares_its_parameters_and_their_optimizer_state_and_nothing_else(path):
    rank = dist.get_rank()
    for number, wrap in enumerate([DistributedDataParallel, replicate]):
        bare = nn.Sequential(nn.Linear(200, 100), nn.BatchNorm1d(100))
        model = wrap(bare)
        optimizer = torch.optim.Adam(model.parameters())
        model(noise(4, 200, seed=rank)).square().sum().backward()
        optimizer.step()
        drifting = [bare[0].weight.data, bare[0].bias.data, optimizer.state[bare[0].weight]["exp_avg"]]
        expected = [tensor.clone() for tensor in drifting]
        for tensor in drifting:
            tensor += rank / 64
        means = bare[1].running_mean.clone()

        with warned() as messages:
            ckpt.save(state := {f"model{number}": model, "optimizer": optimizer}, path)
        with pytest.raises(ckpt.CheckpointError, match="check_replicas"):
            ckpt.save(state, path, check_replicas=True)
        with pytest.raises(ckpt.CheckpointError, match="pass that model itself"):
            ckpt.save({f"model{number}": dict(bare.state_dict()) | {"0.weight": drifting[0] + rank}}, path)
        bare[1].running_mean.zero_()
        ckpt.load(state, path)

        assert [size_in(message) for message in messages] == [pytest.approx(1 / 64, rel=0.01)]
        assert_same([bare[0].weight.data, bare[0].bias.data, optimizer.state[bare[0].weight]["exp_avg"]], expected)
        assert_same(bare[1].running_mean, means)

    bare = nn.Sequential(nn.Linear(200, 100), nn.Linear(200, 100))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(bare, ["1.weight"])
    model = DistributedDataParallel(bare)
    bare[1].weight.data.fill_(rank)
    with pytest.raises(ckpt.CheckpointError, match=r"1\.weight"):
        ckpt.save({"model": model}, path)


@pytest.mark.parametrize("call", ["step", "save", "save_checkpoint"])
@on_ranks(2)
def test_a_preemptions_save_is_not_refused_and_loses_nothing(path, call):
    rank = dist.get_rank()
    alone = DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("outer", "inner"))["inner"]

    def job(fill):
        model = nn.Module()
        model.table = nn.Parameter(fill(rank, 300, 100))
        model.expert = nn.Parameter(DTensor.from_local(fill(rank, 6, 4), alone, [Shard(0)]))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        optimizer.state.update({p: {"momentum_buffer": p.detach() * 2} for p in model.parameters()})
        extra = {"declared": DTensor.from_local(fill(rank, 300, 100), mesh_of(), [Replicate()])}
        return ckpt.CheckpointManager(model, optimizer, root=path / "run", extra=extra, check_replicas=True), extra

    def own(manager):
        return [[p.data, manager.optimizer.state[p]["momentum_buffer"]] for p in manager.model.parameters()]

    (stopped, _), (resumed, extra) = job(copy_of), job(lambda _, *shape: torch.zeros(shape))
    with warned() as messages, stopped:
        with pytest.raises(ckpt.CheckpointError, match="should be the same"):
            stopped.save_checkpoint(path / "folder")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        with pytest.raises(ckpt.Preempted):
            while call == "step":
                stopped.step()
            stopped.save(1) if call == "save" else stopped.save_checkpoint(path / "folder")
    with resumed, warned() as on_loading:
        resumed.load_checkpoint(path / "folder") if call == "save_checkpoint" else resumed.resume()

    assert len(messages) == 2 and "declared" in messages[0] and not on_loading
    assert "model.table" in messages[1] and "model.expert" in messages[1]
    assert_same(own(resumed), own(stopped))
    assert_same(extra["declared"].to_local(), copy_of(0, 300, 100))
    with warned() as messages:
        target = {"model": {"expert": DTensor.from_local(torch.zeros(3, 4), mesh_of(), [Shard(0)])}}
        ckpt.load(target, next(path.glob("**/manifest.json")).parent, select="model.expert")
    assert_same(target["model"]["expert"], copy_of(0, 6, 4))
    assert "model.expert" in messages[0]

    folder, model = next(path.glob("**/manifest.json")).parent, nn.Module()
    model.table, model.expert = nn.Parameter(torch.zeros(300, 100)), nn.Parameter(torch.zeros(6, 4))
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}
    with warned() as messages:
        assert ckpt.read(folder)["model"].keys() == {"table", "expert"}
        ckpt.load(state, folder, select=list(state), group=alone.get_group())
    assert_same(state["optimizer"].state[model.table]["momentum_buffer"], 2 * copy_of(0, 300, 100))


def test_an_accelerators_digest_sees_every_bit_and_order_but_not_the_memory_layout():
    for tensor in (noise(5, 3).half(), noise(700, 400), noise(64, 64).double(), noise(9, 7) > 0):
        variants = [tensor, tensor.flip(0), tensor.flip(1), tensor.roll(1)]
        size = tensor.nbytes
        for positions in ([0], [size // 2], [size - 1], [7, 15], [3, 7]):
            variants.append(tensor.clone())
            variants[-1].view(-1).view(torch.uint8)[positions] ^= 0x80
        assert len(set(summed(variants))) == len(variants)
        shifted = torch.cat([tensor.view(-1)[:1], tensor.view(-1)])[1:].view(tensor.shape)
        assert set(summed([tensor.T.contiguous().T, noise(3), shifted])[::2]) == set(summed([tensor]))


@accelerator.on_devices(2)
def test_an_accelerator_compares_everything_at_each_save_with_one_host_sync(path):
    rank, device = dist.get_rank(), accelerator.own_device()
    state = {f"small{n}": noise(n + 1).to(device) for n in range(30)} | {"large": noise(10 * MIB).to(device)}
    state["declared"] = ckpt.ShardedTensor.from_rank_offsets("declared", copy_of(rank, 900).to(device), replica_id=rank)
    state["here_or_there"] = noise(300, 100).to(device if rank else "cpu")
    with warned() as messages:
        ckpt.save(state, path)
    assert [size_in(message) for message in messages] == [pytest.approx(0.25)]
    assert_same(ckpt.read(path, select="declared")["declared"], copy_of(0, 900))

    state["large"][12345:12346].add_(rank)
    with accelerator.counting() as used, pytest.raises(ckpt.CheckpointError, match="'large'"):
        ckpt.save(state, path)

    assert used.host_syncs == 1 and used.largest_allocation <= 32 * MIB
    assert accelerator.contexts() == {rank}
