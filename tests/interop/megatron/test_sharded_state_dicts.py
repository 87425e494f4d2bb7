"""Megatron's sharded state dicts, given to ckpt as they are. No stand-in for CUDA is active during a save or load."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)

import ckpt
from ckpt.interop.megatron import plain_state_dict
from tests.support.megatron_cpu import cuda_stand_ins
from tests.support.megatron_training import Layout, MegatronJob, assemble, assert_identical, build_chunks, weight_pieces
from tests.support.ranks import gather, on_ranks, run_ranks

WHOLE = torch.arange(2 * 8 * 6, dtype=torch.float32).reshape(2, 8, 6)


def layers(whole, axis):
    """One entry a layer, stacked on a prepended axis and split among all ranks along `axis` of the whole."""
    rank, size = dist.get_rank(), dist.get_world_size()
    return [
        ShardedTensor.from_rank_offsets(
            "stack", layer.clone(), (0, index, len(whole)), (axis, rank, size), prepend_axis_num=1
        )
        for index, layer in enumerate(whole.chunk(size, axis)[rank])
    ]


def rows(key, whole, **options):
    rank, size = dist.get_rank(), dist.get_world_size()
    return ShardedTensor.from_rank_offsets(key, whole.chunk(size)[rank].clone(), (0, rank, size), **options)


@on_ranks(2)
def test_tensors_with_a_prepended_axis_are_stacked_and_reshard(path):
    ckpt.save({"layers": layers(WHOLE, axis=1)}, path)
    assert_identical(ckpt.read(path), {"stack": WHOLE})
    state = {"named": {"otherwise": layers(torch.zeros_like(WHOLE), axis=2)}}
    ckpt.load(state, path)
    assert_identical(plain_state_dict(state), {"named": {"otherwise": list(WHOLE.chunk(2, 2)[dist.get_rank()])}})


@on_ranks(2)
def test_a_factory_is_stored_as_what_it_builds_and_filled_in_place(path):
    def fused(gate, up, copying):
        def build(key, data, replica_id, flattened_range):
            parts = data.clone().chunk(2) if copying else data.chunk(2)
            return {
                name: ShardedTensor.from_rank_offsets(f"{key}.{name}", part, (0, dist.get_rank(), 2))
                for name, part in zip(("gate", "up"), parts, strict=True)
            }

        data = torch.cat([whole.chunk(2)[dist.get_rank()] for whole in (gate, up)])
        return ShardedTensorFactory("mlp", data, build, lambda parts: torch.cat([parts["gate"], parts["up"]]))

    for copying in (False, True):
        source = fused(*WHOLE, copying)
        ckpt.save({"fused": source}, path)
        assert_identical(ckpt.read(path), {"mlp.gate": WHOLE[0], "mlp.up": WHOLE[1]})
        target = fused(*torch.zeros_like(WHOLE), copying)
        memory = target.data
        ckpt.load({"fused": target}, path)
        assert_identical(memory, source.data)


@on_ranks(2)
def test_objects_go_by_their_offset_and_local_ones_are_neither_stored_nor_touched(path):
    rank = dist.get_rank()
    ckpt.save(
        {
            "own": ShardedObject("position", {"sample": 10 + rank, "order": torch.arange(rank + 1)}, (2,), (rank,)),
            "shared": ShardedObject("note", f"from replica {rank}", (1,), (0,), replica_id=1 - rank),
            "local": LocalNonpersistentObject(lambda: "cannot be stored"),
            "iteration": 7,
        },
        path,
    )
    state = {
        "own": ShardedObject("position", None, (2,), (1 - rank,)),
        "shared": ShardedObject("note", None, (1,), (0,), replica_id=rank),
        "local": LocalNonpersistentObject(rank),
        "iteration": 0,
    }
    ckpt.load(state, path)
    loaded = plain_state_dict(state)
    assert_identical(loaded.pop("own"), {"sample": 11 - rank, "order": torch.arange(2 - rank)})
    assert loaded == {"shared": "from replica 1", "local": rank, "iteration": 7}

    with pytest.raises(ckpt.CheckpointError, match="position"):
        ckpt.load(state | {"own": ShardedObject("position", None, (4,), (rank,))}, path)


@on_ranks(2)
def test_only_allow_shape_mismatch_lets_rows_be_cut_or_added(path):
    ckpt.save({"table": rows("table", WHOLE[0], allow_shape_mismatch=True)}, path)
    for count in (4, 12, 20):
        with pytest.raises(ckpt.CheckpointError, match="table"):
            ckpt.load({"table": rows("table", torch.ones(count, 6))}, path)
        table = rows("table", torch.ones(count, 6), allow_shape_mismatch=True)
        ckpt.load({"table": table}, path)
        expected = torch.cat([WHOLE[0], torch.zeros(12, 6)])[:count]
        assert_identical(table.data, expected.chunk(2)[dist.get_rank()])

    with pytest.raises(ckpt.CheckpointError, match="table"):
        ckpt.load({"table": rows("table", torch.ones(8, 5), allow_shape_mismatch=True)}, path)


@on_ranks(2)
def test_a_tensor_without_data_is_given_some(path):
    ckpt.save({"table": rows("table", WHOLE[0])}, path)
    table = rows("table", WHOLE[0]).without_data()
    ckpt.load({"table": table}, path)
    assert_identical(table.data, WHOLE[0].chunk(2)[dist.get_rank()])


@on_ranks(2)
def test_holes_and_replicas_that_differ_are_refused(path):
    rank = dist.get_rank()
    for leaf in (
        ShardedTensor.from_rank_offsets("faulty", torch.ones(4), (0, rank, 3)),
        ShardedTensor.from_rank_offsets("faulty", torch.full((4,), rank), replica_id=rank),
        ShardedTensor.from_rank_offsets("faulty", torch.ones(4), (0, rank, 2)).without_data(),
    ):
        with pytest.raises(ckpt.CheckpointError, match="faulty"):
            ckpt.save({"leaf": leaf}, path, check_replicas=True)


def test_models_and_their_sharded_state_dicts_load_each_others_checkpoints(tmp_path):
    forms = {
        "modules": lambda chunks: {"model": chunks},
        # The names that Megatron's training loop gives to virtual stages.
        "numbered": lambda chunks: {f"model{n}": chunk.sharded_state_dict() for n, chunk in enumerate(chunks)},
    }

    def save_and_load():
        source = build_chunks(Layout(pp=2, vpp=2).enter(), seed=1)
        for name, form in forms.items():
            ckpt.save(form(source), tmp_path / name)
        states = [weight_pieces(source)]
        layout = Layout(tp=2).enter()
        for name in forms:
            for form in (*forms.values(), lambda chunks: chunks[0].sharded_state_dict()):
                target = build_chunks(layout, seed=2)
                ckpt.load(form(target), tmp_path / name)
                states.append(weight_pieces(target))

        # Megatron's loop hands what it has loaded to `load_state_dict`.
        template, target = build_chunks(layout, seed=2)[0].sharded_state_dict(), build_chunks(layout, seed=3)
        ckpt.load(template, tmp_path / "modules")
        target[0].load_state_dict(plain_state_dict(template))
        return [*states, weight_pieces(target)]

    saved, *loaded = map(assemble, zip(*run_ranks(2, save_and_load), strict=True))
    assert_identical(loaded, [saved] * 7)


def sharded(job, sharding=None, is_loading=False):
    """The state as Megatron's training loop puts it together."""
    model, metadata = job.bare[0].sharded_state_dict(), {"distrib_optim_sharding_type": sharding}
    with cuda_stand_ins():
        return {"model": model, "optimizer": job.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)}


@pytest.mark.parametrize(("sharding", "target"), [(None, Layout(pp=2)), ("dp_reshardable", Layout())])
def test_an_optimizers_own_sharded_state_dict_round_trips(path, sharding, target):
    def save_and_load():
        options = {"num_layers": 2, "distributed": sharding is not None}
        job = MegatronJob(Layout().enter(), seed=1, **options)
        job.train(0, 1)
        ckpt.save(sharded(job, sharding), path)
        saved = job.pieces()

        job = MegatronJob(target.enter(), seed=2, **options)
        job.train(0)
        state = sharded(job, sharding, is_loading=True)
        ckpt.load(state, path)
        with cuda_stand_ins():
            job.optimizer.load_state_dict(plain_state_dict(state["optimizer"]))
        return saved, job.pieces()

    saved, loaded = map(assemble, zip(*run_ranks(2, save_and_load), strict=True))
    assert_identical(loaded, saved)


@pytest.mark.parametrize("sharding", [None, "fully_reshardable"])
def test_an_optimizer_loads_what_was_saved_as_its_sharded_state_dict(path, sharding):
    def save_and_load():
        options = {"num_layers": 2, "dtype": torch.float16}
        source = MegatronJob(Layout().enter(), seed=1, distributed=sharding is not None, **options)
        source.train(0, 1)
        ckpt.save(sharded(source, sharding), path)
        saved = source.pieces()

        job = MegatronJob(Layout(tp=2).enter(), seed=2, **options)
        assert job.optimizer.get_loss_scale() != source.optimizer.get_loss_scale()
        ckpt.load(job.state, path)
        assert job.steps_taken() == {2}
        assert job.optimizer.get_loss_scale() == source.optimizer.get_loss_scale()
        return saved, job.pieces()

    saved, loaded = map(assemble, zip(*run_ranks(2, save_and_load), strict=True))
    assert_identical(loaded, saved)


@on_ranks(2)
def test_an_optimizer_takes_its_own_dict_that_is_cut_by_buckets(path):
    job = MegatronJob(Layout().enter(), seed=1, num_layers=2)
    job.train(0)
    ckpt.save(sharded(job, "dp_reshardable"), path)
    ckpt.load((other := MegatronJob(Layout(), seed=2, num_layers=2)).state, path)
    assert_identical(assemble(gather(other.pieces())), assemble(gather(job.pieces())))
