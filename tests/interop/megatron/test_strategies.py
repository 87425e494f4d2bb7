"""Our strategies inside Megatron's own save and load, and Megatron's own format inside ours.

`make test-megatrons` runs this file on the newest release too.
"""

import functools
import io
import subprocess
import sys
import threading
import traceback
from argparse import Namespace
from fractions import Fraction
from pathlib import Path
from unittest import mock

import megatron.core
import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing as mcore
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.dict_utils import diff
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import fully_parallel

import ckpt
from ckpt.interop.megatron import LoadStrategy, SaveStrategy
from ckpt.storage import open_storage
from ckpt.strategies.registry import open_checkpoint
from ckpt.strategies.safetensors.save import SafetensorsSaveStrategy
from tests.support.disk import disk_full, flip_bit, names, pieces
from tests.support.megatron_cpu import cuda_stand_ins
from tests.support.megatron_training import RELEASE, Layout, MegatronJob, assemble, assert_identical
from tests.support.ranks import gather, run_ranks
from tests.support.states import assert_same, noise

RESHARDABLE = {"distrib_optim_sharding_type": "fully_reshardable"}
BODIES = {}


def on_both_ranks(body):
    """Importing Megatron takes a rank longer than any of these tests, so they share one launch."""
    BODIES[body.__name__] = body

    def test(failures):
        assert not any(failures[body.__name__]), "\n".join(failures[body.__name__])

    test.__doc__ = body.__doc__
    return test


def run_bodies(root):
    failures = {}
    for name, body in BODIES.items():
        (root / name).mkdir(exist_ok=True)
        try:
            body(root / name)
            failures[name] = gather("")
        except (Exception, pytest.fail.Exception):
            print(failure := traceback.format_exc(), file=sys.stderr)
            failures[name] = gather(failure)
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_ranks(2, run_bodies, tmp_path_factory.mktemp("strategies"))[0]


def sharded(step, axis=0):
    """Every kind of leaf, with contents that depend on the step."""
    rank = dist.get_rank()
    weight = noise(4, 6, seed=step).chunk(2, axis)[rank].clone()
    return {
        "model": {
            "w": ShardedTensor.from_rank_offsets("decoder.w", weight, (axis, rank, 2)),
            "stream": ShardedObject("decoder._extra_state", io.BytesIO(bytes([step])), (1,), (0,), replica_id=rank),
        },
        "others": [ShardedTensor.from_rank_offsets("bias", noise(3, seed=step), replica_id=rank)],
        "own": ShardedObject("own", [step, rank], (2,), (rank,)),
        "local": LocalNonpersistentObject(step),
    }


def common(step):
    return {"iteration": step, "args": Namespace(ratio=step / 2), "totals": {"tokens": torch.tensor([step])}}


def save(step, path, strategy, **options):
    return megatron_save(sharded(step) | common(step), path, strategy, **options)


def megatron_save(state, path, strategy, **options):
    path.mkdir(exist_ok=True)
    with cuda_stand_ins():
        return mcore.save(state, str(path), sharded_strategy=strategy, **options)


def load(path, state=None, strategy=None, **options):
    with cuda_stand_ins():
        return mcore.load(state or sharded(0, axis=1), str(path), strategy or LoadStrategy(), **options)


def assert_holds(path, step, **options):
    loaded, rank = load(path, **options), dist.get_rank()
    assert loaded["model"].pop("stream").getvalue() == bytes([step])
    expected = {
        "model": {"w": noise(4, 6, seed=step).chunk(2, 1)[rank]},
        "others": [noise(3, seed=step)],
        "own": [step, rank],
        "local": 0,
    } | common(step)
    assert_same(dict(sorted(loaded.items())), dict(sorted(expected.items())))


def on_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def while_writing(action):
    write = SafetensorsSaveStrategy.write_shards
    return mock.patch.object(SafetensorsSaveStrategy, "write_shards", lambda *args: (action(), write(*args))[1])


def test_without_megatron_the_error_gives_the_install_command():
    program = "import sys; sys.modules['megatron'] = None; from ckpt.interop.megatron import SaveStrategy as S; S()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert "CheckpointError" in result.stderr
    assert "pip install '.[megatron]'" in result.stderr


@on_both_ranks
def test_one_argument_gives_our_format_and_it_loads_resharded(path):
    save(3, path, SaveStrategy())

    assert open_checkpoint(open_storage(path)).manifest.step == 3
    others = {name for name in names(path) if not name.endswith(".safetensors")}
    assert others == {"manifest.json", "common.pt", "metadata.json"}
    assert_holds(path, 3)
    stored = ckpt.read(path)
    assert_same(stored["model"]["decoder.w"], noise(4, 6, seed=3))
    assert_same((stored["iteration"], stored["totals"]), (3, common(3)["totals"]))


@on_both_ranks
def test_megatrons_readers_of_the_common_state_need_no_strategy(path):
    save(3, path, SaveStrategy(), content_metadata={"version": 2})

    assert mcore.load_common_state_dict(str(path))["args"] == common(3)["args"]
    assert mcore.load_content_metadata(str(path)) == {"version": 2}
    checkpoint = open_checkpoint(open_storage(path))
    assert (path / "metadata.json").read_bytes() == checkpoint.attachment("metadata.json")


@on_both_ranks
def test_a_flipped_bit_in_a_tensor_fails_megatrons_load_on_all_ranks(path):
    save(3, path, SaveStrategy())
    file, extent = pieces(path, "model.decoder.w")[0]
    on_rank_0(lambda: flip_bit(file, extent.start))

    with pytest.raises(ckpt.CorruptCheckpointError, match=r"decoder\.w"):
        load(path)


@on_both_ranks
def test_a_key_that_one_rank_misses_fails_all_before_anything_changes(root):
    for path, strategy in ((root / "ours", SaveStrategy()), (root / "native", None)):
        save(3, path, strategy)
        for absent in (ShardedTensor.from_rank_offsets("absent", noise(2)), ShardedObject("absent", 0, (1,), (0,))):
            state = sharded(0) | ({"absent": absent} if dist.get_rank() else {})
            weight = state["model"]["w"].data
            with pytest.raises(ckpt.CheckpointError, match="lacks 'absent"):
                load(path, state)
            assert_same(weight, sharded(0)["model"]["w"].data)


@on_both_ranks
def test_megatrons_strict_modes_see_megatrons_keys(root):
    def state():
        return {"model": sharded(0)["model"], "new": ShardedTensor.from_rank_offsets("new", noise(1), (0, rank, 2))}

    rank = dist.get_rank()
    for path, strategy in ((root / "ours", SaveStrategy()), (root / "native", None)):
        save(3, path, strategy)
        assert_holds(path, 3, strict="raise_all")
        loaded, not_asked_for, absent = load(path, state(), strict="return_all")
        assert (not_asked_for, absent) == ({"bias", "own"}, {"new"})
        assert_same(loaded["model"]["w"], sharded(3)["model"]["w"].data)
        with pytest.raises(CheckpointingException, match="new"):
            load(path, state(), strict="raise_unexpected")

        listed = mcore.load_tensors_metadata(str(path), LoadStrategy())
        whole = load(path, listed, validate_access_integrity=False)
        assert_same((whole["decoder.w"], whole["bias"]), (noise(4, 6, seed=3), noise(3, seed=3)))


@on_both_ranks
def test_an_overwrite_leaves_the_old_step_whole_until_it_commits(path):
    save(3, path, SaveStrategy())
    committed, seen = (path / "common.pt").read_bytes(), []
    dist.barrier()

    def look_and_fail():
        seen.append((path / "common.pt").read_bytes())
        disk_full()

    with while_writing(look_and_fail), pytest.raises(ckpt.CheckpointError, match="No space"):
        save(4, path, SaveStrategy())
    assert seen == [committed]
    assert_holds(path, 3)
    save(5, path, SaveStrategy())
    assert_holds(path, 5)


@on_both_ranks
def test_a_common_pt_of_another_step_is_refused_until_it_is_repaired(path):
    save(3, path, SaveStrategy())
    on_rank_0(lambda: torch.save(common(4), path / "common.pt"))

    with pytest.raises(ckpt.CorruptCheckpointError, match=r"common\.pt is not the one.*LoadStrategy\.repair"):
        load(path)
    assert ckpt.read(path, select="iteration") == {"iteration": 3}
    on_rank_0(lambda: LoadStrategy.repair(path))
    assert_holds(path, 3)


@on_both_ranks
def test_two_formats_in_one_folder_are_never_mixed(path):
    save(3, path, None)
    save(4, path, SaveStrategy())
    assert not [name for name in names(path) if name.endswith((".metadata", ".distcp"))]
    assert_holds(path, 4)

    save(5, path, None)
    with pytest.raises(ckpt.CheckpointError, match="two checkpoints"):
        load(path)


@on_both_ranks
def test_an_async_save_stores_the_state_as_it_was_and_reports_its_failure(path):
    state, go = sharded(3) | common(3), threading.Event()
    weight = state["model"]["w"].data
    with while_writing(go.wait):
        request = megatron_save(state, path, SaveStrategy(), async_sharded_save=True)
        weight.zero_()
        assert "manifest.json" not in names(path)
        dist.barrier()
        go.set()
        request.execute_sync()
    assert_holds(path, 3)

    with while_writing(disk_full), pytest.raises(ckpt.CheckpointError, match="No space"):
        save(4, path, SaveStrategy(), async_sharded_save=True).execute_sync()
    assert_holds(path, 3)

    request = save(5, path, SaveStrategy(), async_sharded_save=True)
    with pytest.raises(ckpt.CheckpointError, match="not been finalized"):
        load(path)
    request.execute_sync()
    assert_holds(path, 5)


if RELEASE == "0.16.1":  # Later ones leave the queue to nvidia-resiliency-ext.

    @on_both_ranks
    def test_megatrons_queue_polls_an_async_save_without_blocking(path):
        from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

        queue, go = AsyncCallsQueue(), threading.Event()
        with while_writing(go.wait), cuda_stand_ins():
            queue.schedule_async_request(save(3, path, SaveStrategy(), async_sharded_save=True))
            assert queue.maybe_finalize_async_calls(blocking=False) == []
            go.set()
            assert queue.maybe_finalize_async_calls(blocking=True) == [0]
        assert_holds(path, 3)


@on_both_ranks
def test_megatrons_fully_parallel_wrappers_take_the_strategies(path):
    save(3, path, fully_parallel.FullyParallelSaveStrategyWrapper(SaveStrategy(), dist.group.WORLD))

    assert "manifest.json" in names(path)
    wrapped = fully_parallel.FullyParallelLoadStrategyWrapper(LoadStrategy(), dist.group.WORLD)
    with mock.patch("torch.empty_like", lambda tensor, device=None: tensor.clone()):  # It exchanges on CUDA.
        assert_holds(path, 3, strategy=wrapped)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@on_both_ranks
def test_an_entry_that_needs_code_is_refused_only_when_it_is_read(root):
    path, sprung = root / "native", root / f"sprung{dist.get_rank()}"
    state = sharded(3) | common(3) | {"trap": [Trap(root / "sprung0")], "ratio": {"deep": (Fraction(1, 3),)}}
    megatron_save(state, path, None, validate_access_integrity=False, content_metadata={"version": 2})

    plain = {"iteration": 3, "totals": common(3)["totals"], "content_metadata": {"version": 2}}
    assert_same(ckpt.read(path, select=list(plain)), plain)
    for name, needs in (("args", "argparse.Namespace"), ("ratio", "fractions.Fraction"), ("trap", "")):
        with pytest.raises(ckpt.CheckpointError, match=f"'{name}' in .*{needs}.*allow_pickle"):
            ckpt.read(path, select=name)
    ckpt.load(state := {"model": sharded(0, axis=1)["model"]}, path, select="model")
    assert_same(state["model"]["w"].data, noise(4, 6, seed=3).chunk(2, 1)[dist.get_rank()])
    assert not sprung.exists()
    dist.barrier()
    assert ckpt.read(path, select="args", allow_pickle=True) == {"args": common(3)["args"]}


@on_both_ranks
def test_a_raw_sharded_state_dict_loads_from_megatrons_format(path):
    megatron_save(sharded(3) | {"iteration": 3}, path, None)

    ckpt.load(state := sharded(0, axis=1), path)
    assert_same(state["model"]["w"].data, noise(4, 6, seed=3).chunk(2, 1)[dist.get_rank()])
    assert (state["own"].data, state["iteration"]) == ([3, dist.get_rank()], 3)


@cuda_stand_ins()
def as_megatrons_loop_has_it(job, **options):
    (chunk,) = job.bare
    metadata = RESHARDABLE | {"dp_cp_group": megatron.core.parallel_state.get_data_parallel_group(True)}
    state = {"model": chunk.sharded_state_dict(metadata=metadata)}
    return state | {"optimizer": job.optimizer.sharded_state_dict(state, metadata=metadata, **options)}


def training_state_survives(root, distributed):
    job_in = functools.partial(MegatronJob, num_layers=2, distributed=distributed)
    job = job_in(Layout(tp=2).enter(), seed=1)
    job.step_on_noise(2)
    expected = assemble(gather(job.pieces()))
    for name, strategy in (("ours", SaveStrategy()), ("native", None)):
        megatron_save(as_megatrons_loop_has_it(job) | common(2), root / name, strategy, content_metadata=RESHARDABLE)

    layout = Layout().enter()
    for name in ("ours", "native"):
        job = job_in(layout, seed=2)
        ckpt.load(job.state, root / name, select=["model", "optimizer"])
        assert_identical(assemble(gather(job.pieces())), expected)
        assert job.steps_taken() == {2}

    def loaded_by_megatron(name, strategy):
        job = job_in(layout, seed=2)
        job.step_on_noise(1)  # With torch's Adam, Megatron cannot describe a DistributedOptimizer that never stepped.
        with cuda_stand_ins():
            return mcore.load(as_megatrons_loop_has_it(job, is_loading=True), str(root / name), strategy)

    without_ckpt = loaded_by_megatron("native", None)
    for name in ("ours", "native"):
        assert diff(loaded_by_megatron(name, LoadStrategy()), without_ckpt) == ([], [], [])


@on_both_ranks
def test_a_model_and_its_optimizer_load_from_either_format_by_either_loader(root):
    training_state_survives(root, distributed=False)


@on_both_ranks
def test_so_does_a_fully_reshardable_distributed_optimizer(root):
    training_state_survives(root, distributed=True)
