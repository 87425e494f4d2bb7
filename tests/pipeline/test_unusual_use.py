"""States and call patterns that are unusual, but that programs do produce."""

import threading

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.strategies import (
    CheckpointLoadStrategy,
    FullyParallelSaveStrategyWrapper,
    LoadShardedStrategy,
    SafetensorsSaveStrategy,
    SaveShardedStrategy,
)
from tests.support.ranks import run_ranks


def trained(optimizer_class=torch.optim.AdamW, size=2, **settings):
    model = torch.nn.Linear(size, size)
    optimizer = optimizer_class(model.parameters(), lr=0.1, **settings)
    model(torch.ones(size)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_one_list_under_two_keys_gets_each_keys_own_value(tmp_path):
    ckpt.save({"train": [1], "val": [2]}, tmp_path)
    shared = []
    state = {"train": shared, "val": shared}
    ckpt.load(state, tmp_path)
    assert state == {"train": [1], "val": [2]}


def test_a_value_never_takes_the_index_of_a_tensor_that_was_left_out(tmp_path):
    ckpt.save({"x": [torch.nn.PReLU(), torch.ones(1), 5]}, tmp_path)
    state = {"x": [torch.nn.PReLU()]}
    with pytest.warns(ckpt.CheckpointWarning, match="not loaded"):
        assert ckpt.load(state, tmp_path, strict=False).unexpected == ("x.1", "x.2")
    assert len(state["x"]) == 1


def test_placeholders_take_the_tensors_that_were_saved_in_their_place(tmp_path):
    ckpt.save({"best": torch.tensor(0.5), "losses": [torch.tensor(1.0), torch.tensor(2.0)]}, tmp_path)
    state = {"best": float("inf"), "losses": []}
    ckpt.load(state, tmp_path)
    assert state == {"best": torch.tensor(0.5), "losses": [torch.tensor(1.0), torch.tensor(2.0)]}


def test_overlapping_targets_load_if_they_agree_and_are_never_called_corrupt(tmp_path):
    source, memory = torch.arange(3.0), torch.zeros(3)
    ckpt.save({"a": source[:2], "b": source[1:]}, tmp_path)
    ckpt.load({"a": memory[:2], "b": memory[1:]}, tmp_path)
    assert torch.equal(memory, source)
    ckpt.save({"a": torch.ones(2), "b": torch.zeros(2)}, tmp_path)
    with pytest.raises(ckpt.CheckpointError, match="share memory"):
        ckpt.load({"a": memory[:2], "b": memory[1:]}, tmp_path)


def test_an_object_that_wipes_its_own_loaded_tensor_is_caught(tmp_path):
    class Resetting:
        total = torch.ones(20_000)

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total.zero_().add_(state["total"])

    ckpt.save({"x": Resetting()}, tmp_path)
    with pytest.raises(ckpt.CheckpointError, match=r"'x.total' was loaded in place"):
        ckpt.load({"x": Resetting()}, tmp_path)


def test_moments_follow_their_parameters_through_a_cast(tmp_path):
    ckpt.save(trained(), tmp_path)
    model = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    report = ckpt.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert report.casts["optimizer.state.weight.exp_avg"] == ("float32", "bfloat16")
    model(torch.ones(2, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    assert optimizer.state[model.weight]["step"] == 2


def test_the_state_of_another_optimizer_or_model_size_is_refused(tmp_path):
    ckpt.save(trained(), tmp_path)
    with pytest.raises(ckpt.CheckpointError, match="another kind of optimizer than SGD"):
        ckpt.load(trained(torch.optim.SGD), tmp_path)
    with pytest.raises(ckpt.CheckpointError, match="Wrong shape"):
        ckpt.load(trained(size=3), tmp_path, select="optimizer")


def test_loading_into_a_raw_optimizer_state_says_to_pass_the_optimizer(tmp_path):
    state = trained()
    ckpt.save({"o": state["optimizer"].state_dict()}, tmp_path)
    with pytest.raises(ckpt.CheckpointError, match="Pass the optimizer itself"):
        ckpt.load({"o": torch.optim.AdamW(state["model"].parameters()).state_dict()}, tmp_path)


def test_a_dict_with_a_tensor_on_one_rank_only_keeps_every_ranks_items(tmp_path):
    def job():
        def state(x):
            return {"s": {"t": torch.tensor(x)} if dist.get_rank() == 0 else {"n": x}}

        ckpt.save(state(7), tmp_path)
        ckpt.load(loaded := state(0), tmp_path)
        return loaded == state(7)

    assert run_ranks(2, job) == [True, True]
    assert ckpt.read(tmp_path) == {"s": {"t": torch.tensor(7), "n": 7}}


class Delegating(SaveShardedStrategy, LoadShardedStrategy):
    def save(self, sharded_state_dict, checkpoint_dir):
        SafetensorsSaveStrategy().save(sharded_state_dict, checkpoint_dir)

    def load(self, sharded_state_dict, checkpoint_dir):
        return CheckpointLoadStrategy().load(sharded_state_dict, checkpoint_dir)


def test_a_strategy_that_delegates_to_the_backend_joins_the_same_commit(tmp_path):
    ckpt.async_save({"w": torch.ones(3), "step": 4}, tmp_path, strategy=Delegating("mine", 1)).result(30)
    state = {"w": torch.zeros(3), "step": 0}
    ckpt.load(state, tmp_path, strategy=Delegating("mine", 1))
    assert (state["w"].tolist(), state["step"]) == ([1, 1, 1], 4)


def test_a_stuck_background_write_is_not_waited_for_without_end(tmp_path):
    proceed = threading.Event()

    class Stuck(SafetensorsSaveStrategy):
        def save(self, sharded_state_dict, checkpoint_dir):
            proceed.wait()
            super().save(sharded_state_dict, checkpoint_dir)

    future = ckpt.async_save({"w": torch.ones(3)}, tmp_path / "a", strategy=Stuck(), timeout=0.01)
    with pytest.raises(ckpt.CheckpointError, match="still not finished"):
        ckpt.save({"w": torch.ones(3)}, tmp_path / "b")
    proceed.set()
    future.result(30)
    assert ckpt.read(tmp_path / "a")["w"].tolist() == [1, 1, 1]


def test_the_wrapper_refuses_two_main_replicas_and_its_group_survives_a_failure(tmp_path):
    def job():
        wrapper = FullyParallelSaveStrategyWrapper(SafetensorsSaveStrategy(), dist.new_group([0, 1]), timeout=20)

        def shards(replica_id):
            return {"a": ckpt.ShardedTensor.from_rank_offsets("a", torch.ones(2), replica_id=replica_id)}

        with pytest.raises(ckpt.CheckpointError, match="overlap"):
            wrapper.save(shards(0), tmp_path)
        with pytest.raises(ckpt.CheckpointError, match="ShardedTensors only"):
            wrapper.save({"a": 1} if dist.get_rank() else shards(0), tmp_path)
        wrapper.save(shards(dist.get_rank()), tmp_path)

    run_ranks(2, job)
    assert ckpt.read(tmp_path)["a"].tolist() == [1, 1]


def test_after_a_rank_skipped_a_call_no_save_pairs_up_with_another_until_release(tmp_path):
    def job():
        ckpt.save({"step": 0}, tmp_path)
        if dist.get_rank() == 0:
            with pytest.raises(ckpt.CheckpointError, match="No answer from rank 1"):
                ckpt.save({"step": 1}, tmp_path, timeout=0.5)
        dist.barrier()
        for step in (2, 3):
            with pytest.raises(ckpt.CheckpointError, match="No answer from rank 1"):
                ckpt.save({"step": step}, tmp_path, timeout=0.5)
        ckpt.release()
        ckpt.save({"step": 4}, tmp_path)

    run_ranks(2, job)
    assert ckpt.read(tmp_path) == {"step": 4}
