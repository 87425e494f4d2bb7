"""The blocking verbs: what they refuse, what they report, and what they leave alone."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper
from tests.support.disk import before, counting_reads, disk_full, flip_bit, names, pieces
from tests.support.ranks import gather, on_ranks, run_ranks
from tests.support.states import MIB, assert_same, noise, own_slice

shard = ckpt.ShardedTensor.from_rank_offsets

SAVED = {"model": {"weight": noise(4, 3), "bias": noise(4, seed=1)}, "model_ema": {"weight": noise(2)}, "step": 7}


def blank(**model):
    model = {"weight": torch.zeros(4, 3), "bias": torch.zeros(4)} | model
    model = {name: tensor for name, tensor in model.items() if tensor is not None}
    return {"model": model, "model_ema": {"weight": torch.zeros(2)}, "step": 0}


@pytest.fixture
def saved(path):
    ckpt.save(SAVED, path)
    return path


@pytest.mark.parametrize("spell", [str, lambda path: path, lambda path: path.as_uri()], ids=["str", "pathlike", "url"])
def test_a_path_is_a_string_a_pathlike_or_a_url(tmp_path, spell):
    path = tmp_path / "new" / "folders"
    ckpt.save(SAVED, spell(path))
    target = blank()

    report = ckpt.load(target, spell(path))

    assert_same(target, SAVED)
    assert (report.missing, report.unexpected, dict(report.casts)) == ((), (), {})
    assert "manifest.json" in names(path)


def test_a_path_without_a_checkpoint_is_refused_by_name(path):
    for call in (lambda: ckpt.load(blank(), path), lambda: ckpt.read(path)):
        with pytest.raises(ckpt.CheckpointError, match=str(path)):
            call()

    assert not path.exists()


def test_an_unknown_backend_is_refused_with_the_choices(path):
    with pytest.raises(ckpt.CheckpointError, match="safetensors"):
        ckpt.save(SAVED, path, backend="clay-tablets")


MISMATCHES = {
    "missing": ({"scale": torch.zeros(1)}, ["model.scale"]),
    "unexpected": ({"bias": None}, ["model.bias"]),
    "wrong shape": ({"weight": torch.zeros(3, 4)}, ["model.weight", "(3, 4)", "(4, 3)"]),
    "broadcastable shape": ({"bias": torch.zeros(1, 4)}, ["model.bias"]),
    "near match": ({"weights": torch.zeros(4, 3)}, ["model.weights", "'model.weight'"]),
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_a_mismatch_is_refused_with_its_keys_before_the_target_is_touched(saved, mismatch):
    changes, words = MISMATCHES[mismatch]
    target = blank(**changes)

    with pytest.raises(ckpt.CheckpointError) as refusal:
        ckpt.load(target, saved)

    assert [word for word in words if word not in str(refusal.value)] == []
    assert target["step"] == 0
    assert not any(tensor.any() for part in ("model", "model_ema") for tensor in target[part].values())


def test_strict_false_loads_what_matches_and_reports_the_rest(saved):
    target = blank(bias=None, scale=torch.ones(1))

    report = ckpt.load(target, saved, strict=False)

    assert (report.missing, report.unexpected) == (("model.scale",), ("model.bias",))
    assert_same(target, SAVED | {"model": {"weight": SAVED["model"]["weight"], "scale": torch.ones(1)}})


def test_strict_false_does_not_excuse_a_wrong_shape(saved):
    with pytest.raises(ckpt.CheckpointError, match=r"model\.bias"):
        ckpt.load(blank(bias=torch.zeros(5)), saved, strict=False)


def test_a_cast_is_made_and_reported(saved):
    target = blank(weight=torch.zeros(4, 3, dtype=torch.bfloat16))

    report = ckpt.load(target, saved)

    assert dict(report.casts) == {"model.weight": ("float32", "bfloat16")}
    assert_same(target["model"]["weight"], SAVED["model"]["weight"].bfloat16())


def test_select_takes_whole_names_and_keeps_their_prefix(saved):
    target = blank() | {"unsaved": torch.zeros(1)}

    ckpt.load(target, saved, select="model")

    assert_same(target, blank(**SAVED["model"]) | {"unsaved": torch.zeros(1)})
    assert_same(ckpt.read(saved, select="model"), {"model": SAVED["model"]})
    assert_same(ckpt.read(saved, select=["model.bias", "step"]), {"model": {"bias": noise(4, seed=1)}, "step": 7})


def test_selecting_a_name_that_is_not_there_is_refused(saved):
    for call in (lambda: ckpt.load(blank(), saved, select="modle"), lambda: ckpt.read(saved, select="modle")):
        with pytest.raises(ckpt.CheckpointError, match="modle"):
            call()


def test_what_is_not_selected_is_not_read(path):
    ckpt.save({"model": noise(100), "moments": noise(8 * MIB)}, path)

    with counting_reads() as reads:
        ckpt.read(path, select="model")

    assert 0 < sum(reads) < 9 * MIB


@on_ranks(2)
def test_a_mismatch_on_one_rank_stops_all_before_any_target_is_touched(saved):
    target = blank(**({"scale": torch.zeros(1)} if dist.get_rank() == 1 else {}))

    with pytest.raises(ckpt.CheckpointError, match=r"model\.scale"):
        ckpt.load(target, saved)

    assert not target["model"]["weight"].any()


@on_ranks(2)
def test_shards_that_do_not_tile_their_tensor_are_refused_before_anything_is_written(path):
    rank = dist.get_rank()
    faults = [
        shard("faulty", torch.ones(2), (0, rank, 3)),  # a gap
        shard("faulty", torch.ones(4)) if rank else shard("faulty", torch.ones(2), (0, 0, 2)),  # an overlap
        # An overlap that is exactly as large as the gap.
        shard("faulty", torch.ones(1, 2), (0, 0, 2)) if rank else shard("faulty", torch.ones(2, 1), (1, 0, 2)),
        shard("faulty", torch.ones(2), (0, rank, 2), replica_id=rank),  # a part with no main replica
        shard("faulty", torch.ones(2), replica_id=1),  # no main replica at all
        shard("faulty", torch.ones(2 + rank), (0, rank, 2)),  # two global shapes
        shard("faulty", torch.ones(2, dtype=(torch.int32, torch.float32)[rank]), (0, rank, 2)),  # two dtypes
        shard("faulty", torch.full((2,), rank)),  # two main replicas that differ
    ]
    for fault in faults:
        with pytest.raises(ckpt.CheckpointError, match="faulty"):
            ckpt.save({"good": noise(3), "x": fault}, path)
        assert names(path) == set()


@pytest.mark.parametrize("offset", [(0, 2, 2), (0, -1, 2), (1, 0, 2), (0, 0, 0)])
def test_rank_offsets_outside_the_tensor_are_refused(offset):
    with pytest.raises(ckpt.CheckpointError, match="faulty"):
        shard("faulty", torch.ones(2), offset)


def same_error_on_all_ranks(call, kind=ckpt.CheckpointError):
    with pytest.raises(kind) as caught:
        call()
    assert len(set(gather((type(caught.value), str(caught.value))))) == 1
    return caught.value


@on_ranks(3)
def test_one_ranks_failure_is_the_same_error_on_all_and_the_next_call_works(path):
    culprit = dist.get_rank() == 2
    state = {"w": own_slice("w", noise(6))}

    error = same_error_on_all_ranks(lambda: ckpt.save(state | {"hook": print if culprit else None}, path))
    assert "rank 2" in str(error) and "hook" in str(error)

    with mock.patch("os.pwrite", disk_full) if culprit else contextlib.nullcontext():
        error = same_error_on_all_ranks(lambda: ckpt.save(state, path))
    assert "rank 2" in str(error) and "No space left" in str(error) and "rank2-" in str(error)
    assert not culprit or error.__cause__ is not None

    ckpt.save(state, path)
    with before("read_into", disk_full) if culprit else contextlib.nullcontext():
        error = same_error_on_all_ranks(lambda: ckpt.load(state, path))
    assert "rank 2" in str(error) and "No space left" in str(error)

    ckpt.load(state, path)
    assert_same(ckpt.read(path), {"w": noise(6)})


@on_ranks(2)
def test_a_failure_in_a_users_state_dict_methods_reaches_all_ranks(path):
    class Fragile:
        def __init__(self, method):
            self.method = method if dist.get_rank() == 1 else None

        def state_dict(self):
            return {"n": 1 / (self.method != "state_dict")}

        def load_state_dict(self, state):
            self.n = state["n"] / (self.method != "load_state_dict")

    assert "division" in str(same_error_on_all_ranks(lambda: ckpt.save({"x": Fragile("state_dict")}, path)))
    ckpt.save({"x": Fragile(None)}, path)
    assert "division" in str(same_error_on_all_ranks(lambda: ckpt.load({"x": Fragile("load_state_dict")}, path)))


@pytest.mark.parametrize("algorithm", [None, "buckets", "broadcast"])
def test_corruption_that_one_rank_reads_is_raised_on_all(path, algorithm):
    def load():
        strategy = algorithm and FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy(), exchange_algo=algorithm)
        target = {"w": own_slice("w", torch.zeros(4, 4), axis=1 if algorithm else 0)}
        error = same_error_on_all_ranks(lambda: ckpt.load(target, path, strategy=strategy), ckpt.CorruptCheckpointError)
        return str(error)

    run_ranks(2, lambda: ckpt.save({"w": own_slice("w", noise(4, 4))}, path))
    file, extent = pieces(path, "w")[1]
    flip_bit(file, extent[0])

    message = run_ranks(2, load)[0]

    assert file.name in message and "'w'" in message and "partly overwritten" in message


@on_ranks(2)
def test_ranks_that_name_different_paths_are_refused(path):
    with pytest.raises(ckpt.CheckpointError):
        ckpt.save({"w": own_slice("w", noise(4))}, path / f"{dist.get_rank()}")

    assert list(path.glob("*/manifest.json")) == []


@on_ranks(4)
def test_groups_save_and_load_independently(path):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    index, team = divmod(dist.get_rank(), 2)
    whole = noise(4, 2, seed=team)
    ckpt.save({"w": shard("w", whole.chunk(2)[index], (0, index, 2)), "team": team}, path / f"{team}", group=group)

    target = {"w": torch.zeros(4, 2), "team": None}
    strategy = FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy(), group)
    ckpt.load(target, path / f"{team}", group=group, strategy=strategy)

    assert_same(target, {"w": whole, "team": team})


@on_ranks(2)
def test_read_needs_no_other_rank(saved):
    if dist.get_rank() == 1:
        assert_same(ckpt.read(saved), SAVED)


def test_corruption_is_a_refusal_and_a_refusal_is_an_exception():
    assert issubclass(ckpt.CorruptCheckpointError, ckpt.CheckpointError)
    assert issubclass(ckpt.CheckpointError, Exception)
