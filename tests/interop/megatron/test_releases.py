"""The short test that `make test-megatrons` runs on every minor release: the strategies, and moving a run in."""

import pickle
import random
import warnings
from argparse import Namespace
from signal import Signals
from unittest import mock

import megatron.core
import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing as mcore
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import fully_parallel

import ckpt
import ckpt.strategies
from ckpt.interop.megatron import LoadStrategy, SaveStrategy
from tests.support.disk import flip_bit, names, pieces
from tests.support.megatron_cpu import cuda_stand_ins
from tests.support.megatron_training import (
    RELEASE,
    Layout,
    MegatronJob,
    assemble,
    assert_identical,
    save_with_megatron,
)
from tests.support.ranks import gather, on_ranks, run_ranks
from tests.support.states import assert_same, noise


def test_the_release_is_the_one_that_was_asked_for():
    assert megatron.core.__version__.partition("+")[0] == RELEASE


def test_a_strategy_that_megatron_would_ignore_raises():
    with (
        mock.patch.object(serialization, "TorchDistSaveShardedStrategy", dict, create=True),
        pytest.raises(ckpt.CheckpointError, match="would ignore SaveStrategy"),
    ):
        SaveStrategy()
    with pytest.raises(ckpt.CheckpointError, match="Megatron's own"):
        ckpt.strategies.FullyParallelSaveStrategyWrapper(SaveStrategy())


def sharded(seed, axis):
    weight = noise(4, 6, seed=seed).chunk(2, axis)[dist.get_rank()].clone()
    return {"w": ShardedTensor.from_rank_offsets("w", weight, (axis, dist.get_rank(), 2))}


@on_ranks(2)
def test_megatron_saves_and_loads_through_the_strategies(tmp_path):
    wrapped = fully_parallel.FullyParallelSaveStrategyWrapper(SaveStrategy(), dist.group.WORLD)
    for step, (strategy, is_async) in enumerate([(SaveStrategy(), False), (SaveStrategy(), True), (wrapped, True)]):
        (path := tmp_path / str(step)).mkdir(exist_ok=True)
        with cuda_stand_ins():
            request = mcore.save(
                sharded(step, 0) | {"iteration": step}, str(path), strategy, async_sharded_save=is_async
            )
            if is_async:
                request.execute_sync()
            loaded = mcore.load(sharded(9, 1), str(path), LoadStrategy())
        assert "manifest.json" in names(path) and ".metadata" not in names(path)
        assert loaded["iteration"] == step and torch.equal(loaded["w"], sharded(step, 1)["w"].data)

    loader = fully_parallel.FullyParallelLoadStrategyWrapper(LoadStrategy(), dist.group.WORLD)
    with cuda_stand_ins(), mock.patch("torch.empty_like", lambda tensor, device=None: tensor.clone()):
        assert torch.equal(mcore.load(sharded(9, 1), str(path), loader)["w"], loaded["w"])
    dist.barrier()
    if dist.get_rank() == 0:
        file, extent = pieces(path, "w")[0]
        flip_bit(file, extent.start)
    dist.barrier()
    with cuda_stand_ins(), pytest.raises(CheckpointingException) as caught:
        mcore.load(sharded(9, 1), str(path), LoadStrategy())
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ckpt.CorruptCheckpointError)


def random_state():
    return {
        "random_rng_state": random.getstate(),
        "np_rng_state": np.random.get_state(),
        "torch_rng_state": torch.get_rng_state(),
        "cuda_rng_state": torch.get_rng_state(),
        "rng_tracker_states": dict(tensor_parallel.get_cuda_rng_tracker().get_states()),
    }


@cuda_stand_ins()
def save_as_megatron_lm(job, root, iteration, strategy=None, **arguments):
    """What its `save_checkpoint` writes by default."""
    stage, tensor = parallel_state.get_pipeline_model_parallel_group(), parallel_state.get_tensor_model_parallel_group()
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    form = {"distrib_optim_sharding_type": "dp_reshardable", "chained_optim_avoid_prefix": True}
    state = {"args": Namespace(consumed_train_samples=8 * iteration, exit_signal=Signals.SIGTERM, **arguments)}
    state |= {"iteration": iteration, "checkpoint_version": 3.0, "opt_param_scheduler": job.scheduler.state_dict()}
    for number, chunk in enumerate(job.bare):
        name = f"model{number}" if job.bare[1:] else "model"
        state[name] = chunk.sharded_state_dict(metadata=form | {"dp_cp_group": replicas})
    state["optimizer"] = job.optimizer.sharded_state_dict(state, metadata=form)
    place = (stage.size(), tensor.size()), (stage.rank(), tensor.rank())
    state["rng_state"] = ShardedObject("rng_state", [random_state()], *place, replica_id=replicas.rank())
    save_with_megatron(state, root / f"iter_{iteration:07d}", sharded_strategy=strategy, content_metadata=form)


def job_in(layout, seed, bucket_size=None, **options):
    return MegatronJob(layout.enter(), seed, num_layers=2, bucket_size=bucket_size, **options)


class Sampler:
    """Has the attributes and the order of MegatronPretrainingSampler."""

    def __init__(self):
        self.total_samples, self.consumed_samples, self.micro_batch_times_data_parallel_size = 100, 0, 4

    def __iter__(self):
        return (list(range(start, start + 2)) for start in range(self.consumed_samples, self.total_samples, 4))


def test_a_run_moves_in_on_another_data_parallel_size_and_then_reshards(tmp_path):
    def first():
        job = job_in(Layout(tp=2), seed=1)
        job.step_on_noise(2)
        save_as_megatron_lm(job, tmp_path / "theirs", 2)
        found = assemble(gather(job.pieces())), job.scheduler.state_dict(), random_state()
        job.step_on_noise(1)
        save_as_megatron_lm(job, tmp_path / "theirs", 3)  # The job died before it could write the tracker file.
        return found

    saved = run_ranks(2, first)
    (tmp_path / "theirs" / "latest_checkpointed_iteration.txt").write_bytes(b"2\r\n")

    def second():
        weights, schedule, streams = saved[dist.get_rank() % 2]
        job, extra = job_in(Layout(tp=2), seed=2, bucket_size=2000), {"consumed_train_samples": 0}
        loader = torch.utils.data.DataLoader(range(100), batch_sampler=Sampler())
        parts = {"root": tmp_path / "ours", "extra": extra, "dataloader": loader}
        with ckpt.CheckpointManager(job.model, job.optimizer, job.scheduler, **parts) as manager:
            with warnings.catch_warnings():
                warnings.simplefilter("error", ckpt.CheckpointWarning)
                assert manager.resume(start_from=tmp_path / "theirs") == 2
            assert_same(random_state(), streams)
            assert (extra, job.scheduler.state_dict()) == ({"consumed_train_samples": 16}, schedule)
            assert next(iter(loader)).tolist() == [16, 17]
            assert_identical(assemble(gather(job.pieces())), weights)
            assert job.steps_taken() == {2}
            manager.save(2)
        other = job_in(Layout(pp=2), seed=3)
        ckpt.load(other.state, tmp_path / "ours" / "step_00000002", select=["model", "optimizer"])
        assert_identical(assemble(gather(other.pieces())), weights)
        with pytest.raises(ckpt.CheckpointError, match=r"dp_reshardable.*save it with ckpt"):
            ckpt.load(other.state, tmp_path / "theirs" / "iter_0000003", select=["model", "optimizer"])
        assert_identical(assemble(gather(other.pieces())), weights)

    run_ranks(4, second)
