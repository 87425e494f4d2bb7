"""What holds for any state and any partition, through the public calls. tests/core and tests/strategies check the
encodings and the planners on their own."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from torch.distributed.tensor import Replicate, Shard

import ckpt
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper
from tests.promises.generated_states import blank, dense_copy, part, random_bits, reshardings, state_trees
from tests.support.disk import data_files
from tests.support.ranks import run_ranks
from tests.support.states import assert_same, distributed, mesh_of
from tests.support.stress import STRESS, trials

BACKENDS = ["safetensors", "zarr", "torch_dist"]
WORLD_SIZE = 4


def scratch():
    return tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None)


def for_all(strategy, count, check, **options):
    """Returns the examples that were checked."""
    seen = []

    @settings(max_examples=count, derandomize=True, database=None, suppress_health_check=list(HealthCheck), **options)
    @given(strategy)
    def run(example):
        check(example)
        seen.append(example)

    run()
    return seen


def examples(strategy, count):
    """Drawn here, so that all ranks get the same ones."""
    return for_all(strategy, count, lambda example: None, phases=[Phase.generate])


def report(line):
    if STRESS:
        print(f"\n{line}")


def assert_holds_parts_of(shards, whole, where):
    for shard in shards:
        assert_same(shard.data, part(whole, shard.box), f"{where}: {shard.box}")


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_state_tree_comes_back_from_a_read_and_from_a_load(backend):
    def check(example):
        state, in_background = example
        expected = dense_copy(state)
        with scratch() as path:
            if in_background:
                ckpt.async_save(state, path, backend=backend).result()
            else:
                ckpt.save(state, path, backend=backend)
            assert_same(ckpt.read(path), expected)
            ckpt.load(target := blank(state), path)
            assert_same(target, expected)

    seen = for_all(st.tuples(state_trees(), st.booleans()), trials(25, 400), check)
    report(f"state trees, {backend}: {len(seen)} came back exactly")


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_partition_loads_into_any_other(backend):
    def check(resharding):
        shape, dtype, saved, loaded = resharding
        whole, target = random_bits(shape, dtype, 0), loaded.shards("w", random_bits(shape, dtype, 1))
        with scratch() as path:
            ckpt.save({"w": saved.shards("w", whole)}, path, backend=backend)
            ckpt.load({"w": target}, path)
        assert_holds_parts_of(target, whole, "w")

    seen = for_all(reshardings(1), trials(15, 200), check)
    report(f"partitions in one process, {backend}: {len(seen)} pairs loaded exactly")


def reshard_shards(cases, path, backend, strategy):
    def state(seed, side):
        wholes = {f"w{number}": random_bits(*case[:2], seed + number) for number, case in enumerate(cases)}
        sides = zip(wholes.items(), cases, strict=True)
        held = {key: case[side].shards(key, whole, dist.get_rank()) for (key, whole), case in sides}
        return wholes, {key: shards for key, shards in held.items() if shards}

    (wholes, saved), (_, target) = state(0, 2), state(1000, 3)
    ckpt.save(saved, path, backend=backend)
    ckpt.load(target, path, strategy=strategy)
    for key, shards in target.items():
        assert_holds_parts_of(shards, wholes[key], f"{backend}, {cases[int(key[1:])]}")


def reshard_dtensors(cases, path, backend, strategy, meshes):
    def laid_out(whole, layout):
        mesh_number, dims = layout
        mesh = meshes[mesh_number]
        placements = [Replicate() if dim is None else Shard(dim % whole.dim()) for dim in dims[: mesh.ndim]]
        return distributed(whole, mesh, *placements)

    wholes = [random_bits(shape, torch.int32, number) for number, (shape, _, _) in enumerate(cases)]
    saved = [laid_out(whole, case[1]) for whole, case in zip(wholes, cases, strict=True)]
    target = [laid_out(torch.zeros_like(whole), case[2]) for whole, case in zip(wholes, cases, strict=True)]
    ckpt.async_save(saved, path, backend=backend).result()
    ckpt.load(target, path, strategy=strategy)
    for found, whole, case in zip(target, wholes, cases, strict=True):
        assert_same(found.to_local(), laid_out(whole, case[2]).to_local(), f"{backend}, {case}")


def test_on_real_ranks_any_shards_and_any_dtensors_load_into_any_others(tmp_path):
    layouts = st.tuples(st.integers(0, 1), st.tuples(*[st.none() | st.integers(0, 2)] * 2))
    rounds = trials(3, 27)
    shards = examples(reshardings(WORLD_SIZE), 10 * rounds)
    dtensors = examples(st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=3), layouts, layouts), 10 * rounds)

    def job():
        direct, meshes = CheckpointLoadStrategy(), [mesh_of(2, 2), mesh_of()]
        wrapped = [FullyParallelLoadStrategyWrapper(direct, exchange_algo=algo) for algo in ("buckets", "broadcast")]
        for number in range(rounds):
            how = BACKENDS[number % 3], [*wrapped, direct][(number + number // 3) % 3]
            reshard_shards(shards[number::rounds], tmp_path / f"shards{number}", *how)
            reshard_dtensors(dtensors[number::rounds], tmp_path / f"dtensors{number}", *how, meshes)

    run_ranks(WORLD_SIZE, job, timeout=280)
    report(f"partitions on {WORLD_SIZE} ranks: {len(shards)} pairs of shards and {len(dtensors)} of DTensors")


def test_a_save_on_real_ranks_writes_each_element_exactly_once(tmp_path):
    """Every element is another number, so the files, as safetensors itself reads them, must hold each number once."""
    replicated = st.lists(st.tuples(st.integers(1, 700), st.integers(1, 900)), max_size=2)
    cases = examples(st.tuples(st.lists(reshardings(WORLD_SIZE), min_size=1, max_size=4), replicated), trials(6, 100))

    def job():
        for number, (sharded, plain) in enumerate(cases):
            shapes = [case[0] for case in sharded] + plain
            sizes = [math.prod(shape) for shape in shapes]
            everything = torch.arange(sum(sizes), dtype=torch.int32)
            wholes = [flat.view(shape).clone() for flat, shape in zip(everything.split(sizes), shapes, strict=True)]
            held = [case[2].shards(f"w{i}", wholes[i], dist.get_rank()) for i, case in enumerate(sharded)]
            state = {f"w{i}": shards for i, shards in enumerate(held) if shards}
            state |= {f"{name}{i}": w for i, w in enumerate(wholes[len(sharded) :]) for name in ("plain", "tied")}

            ckpt.save(state, tmp_path / str(number))

            if number % WORLD_SIZE == dist.get_rank():
                stored = torch.cat([tensor.flatten() for tensor in int32_tensors_in(tmp_path / str(number))])
                assert torch.equal(stored.bincount(), torch.ones(len(everything), dtype=torch.int64)), (sharded, plain)

    run_ranks(WORLD_SIZE, job, timeout=280)
    report(f"each element written once: {len(cases)} saves on {WORLD_SIZE} ranks")


def int32_tensors_in(path):
    for file in data_files(path):
        with safe_open(file, "pt") as opened:
            yield from (tensor for tensor in map(opened.get_tensor, opened.keys()) if tensor.dtype == torch.int32)
