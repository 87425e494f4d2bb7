"""What every backend must do, on every store. To add a backend, name it in BACKENDS."""

import contextlib
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard

import ckpt
from ckpt.core.errors import NoCheckpointError
from ckpt.storage import open_storage
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper, attempt
from ckpt.strategies.folder import markers_in, read_manifest, retire
from ckpt.strategies.registry import open_checkpoint, save_strategy
from tests.support.ranks import Died, gather, run_ranks
from tests.support.runs import save_steps, stamp_of, stamped
from tests.support.states import assert_same, distributed, mesh_of, noise

BACKENDS = ["safetensors", "zarr", "zarr-zstd", "torch_dist"]

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(params=["disk", "s3"])
def url(request, path):
    return str(path) if request.param == "disk" else request.getfixturevalue("s3_url")


def state_of(seed):
    return {"a": noise(40, 3, seed=seed), "b": noise(40, 3, seed=seed + 100), "raw": bytes([seed]) * 9, "seed": seed}


@contextlib.contextmanager
def before(url, method, hook):
    """Call `hook` with the arguments of each call of a method of this kind of store."""
    kind = type(open_storage(url))
    original = getattr(kind, method)

    def hooked(self, *args, **kwargs):
        hook(*args)
        return original(self, *args, **kwargs)

    with mock.patch.object(kind, method, hooked):
        yield


def other_claims_expired():
    """As if a minute had passed: a store's clock cannot be set."""
    begin = attempt.Attempt.begin

    def begin_later(self, *names):
        with mock.patch.object(attempt, "CLAIM_LIFETIME", 0.0):
            begin(self, *names)

    return mock.patch.object(attempt.Attempt, "begin", begin_later)


def test_a_state_comes_back_bit_for_bit(url, backend):
    tied = noise(4, 2).bfloat16()
    state = {
        "model": {"embed": tied, "head": tied, "transposed": noise(3, 5).T, "a/b": noise(2).to(torch.float8_e5m2)},
        "odd": (torch.tensor(True), torch.empty(0, 2), torch.tensor([1 + 2j]).conj()),
        "large": noise(1100, 1001),
        "values": {1: [2.5, None, b"\0"]},
    }

    ckpt.save(state, url, backend=backend)

    found = ckpt.read(url)
    assert_same(found, state)
    assert found["model"]["head"] is found["model"]["embed"]
    assert read_manifest(open_storage(url)).nbytes >= state["large"].nbytes
    half = {"large": torch.zeros(1100, 1001, dtype=torch.float16)}
    ckpt.load(half, url, select="large")
    assert_same(half["large"], state["large"].half())


def test_uneven_shards_reshard_with_every_load_strategy(url, backend):
    whole = {"uneven": noise(101, 7), "few": noise(1, 5), "replicated": noise(701, 103)}

    def build(fill, dim, cursor):
        state = {key: distributed(fill(whole[key]), mesh_of(), Shard(dim)) for key in ("uneven", "few")}
        return state | {"replicated": fill(whole["replicated"]), "cursor": ckpt.PerRank(cursor)}

    def job():
        state = build(torch.clone, 0, dist.get_rank())
        pending = ckpt.async_save(state, url, backend=backend)
        state["replicated"].zero_()
        pending.result()
        direct = CheckpointLoadStrategy()
        wrapped = [FullyParallelLoadStrategyWrapper(direct, exchange_algo=algo) for algo in ("buckets", "broadcast")]
        for strategy in (direct, *wrapped):
            target = build(torch.zeros_like, 1, None)
            ckpt.load(target, url, strategy=strategy)
            assert target.pop("cursor").value == dist.get_rank()
            assert_same(target, whole)

    run_ranks(2, job)

    assert_same(ckpt.read(url, select=list(whole)), whole)
    open_checkpoint(open_storage(url)).verify()


def test_damage_to_any_file_is_caught_by_a_read_and_by_verify(url, backend):
    storage, other = (open_storage(f"{url}/{seed}") for seed in range(2))
    ckpt.save(state_of(0), storage, backend=backend)
    ckpt.save(state_of(1), other, backend=backend)
    twins = dict(zip(sorted(storage.walk()), sorted(other.walk()), strict=True))

    for name, twin in twins.items():
        data, middle = storage.get(name), len(storage.get(name)) // 2
        spoiled = [data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :], data[:-1], None]
        if name != "manifest.json" and other.get(twin) != data:
            spoiled.append(other.get(twin))  # Whole in itself, but of another step.
        for damage in spoiled:
            storage.delete([name]) if damage is None else storage.put(name, damage)
            for check in (ckpt.read, lambda storage: open_checkpoint(storage).verify()):
                with pytest.raises(ckpt.CorruptCheckpointError, match=name):
                    check(storage)
        storage.put(name, data)

    open_checkpoint(storage).verify()
    assert_same(ckpt.read(storage), state_of(0))


def test_a_checkpoint_is_replaced_whole_or_not_at_all(url, backend):
    storage = open_storage(url)
    ckpt.save(state_of(0), url, backend=backend)
    first = storage.walk()

    if save_strategy(backend).fixed_names:
        with pytest.raises(ckpt.CheckpointError, match="holds a checkpoint"):
            ckpt.save(state_of(1), url, backend=backend)
        assert storage.walk() == first
        assert_same(ckpt.read(url), state_of(0))
    else:
        ckpt.save(state_of(1), url, backend=backend)
        assert_same(ckpt.read(url), state_of(1))

    ckpt.save(state_of(2), url)
    assert_same(ckpt.read(url), state_of(2))
    assert storage.walk().keys() & first.keys() == {"manifest.json"}


def test_two_jobs_that_race_for_a_path_leave_one_whole_checkpoint(url, backend):
    def job():
        alone, _ = dist.new_subgroups(1)
        open_storage(url).files()  # Connect first, so that the two start together.
        dist.barrier()
        try:
            ckpt.save(state_of(dist.get_rank()), url, backend=backend, group=alone)
            won = True
        except ckpt.CheckpointError as error:
            assert "Another job" in str(error) or "holds a checkpoint" in str(error)
            won = False
        winners, found = gather(won), ckpt.read(url)
        assert winners[found["seed"]]
        assert sum(winners) == (1 if save_strategy(backend).fixed_names else 2)
        assert_same(found, state_of(found["seed"]))

    run_ranks(2, job)


def test_a_kill_leaves_no_checkpoint_and_nothing_that_blocks_the_next_save(url, backend):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def job():
        alone, _ = dist.new_subgroups(1)
        folder = f"{url}/{dist.get_rank()}"
        if dist.get_rank() == 0:
            with before(url, "publish", die):
                ckpt.save(state_of(0) | {"gone": noise(3)}, folder, backend=backend, group=alone)
        ckpt.save(state_of(0), folder, backend=backend, group=alone)
        with before(url, "delete", lambda names: names != ["manifest.json"] and die()):
            retire(open_storage(folder), read_manifest(open_storage(folder)))

    assert run_ranks(2, job, may_die=(0, 1)) == [Died(-signal.SIGKILL)] * 2

    said = {"0": "has not finished", "1": "has been deleted"}
    for storage in (open_storage(f"{url}/{rank}") for rank in range(2)):
        with pytest.raises(NoCheckpointError, match=said[storage.url[-1]]):
            ckpt.read(storage)
        with other_claims_expired():
            ckpt.save(state_of(1), storage, backend=backend)
        assert_same(ckpt.read(storage), state_of(1))
        if save_strategy(backend).fixed_names:  # The stale claim has gone, with all that it covered.
            assert not markers_in(storage.files()) and "gone" not in storage.folders()


def test_the_manager_keeps_what_retention_says_and_saves_a_damaged_step_again(url, backend):
    root = open_storage(url)
    assert save_steps(url, [1, 2, 3], keep_last=2, backend=backend) == [2, 3]
    assert root.folders() == ["history", "step_00000002", "step_00000003"]
    newest = root.child("step_00000003")
    for name, info in newest.walk().items():
        if name != "manifest.json":
            newest.put(name, bytes(info.size))

    model = stamped(0)
    with ckpt.CheckpointManager(model, root=url, backend=backend) as manager:
        with pytest.warns(ckpt.CheckpointWarning, match="checksum"):
            assert (manager.resume(), stamp_of(model)) == (2, 2)
        nn.init.constant_(model.weight, 30)
        manager.save(3)

    model = stamped(0)
    with ckpt.CheckpointManager(model, root=url) as manager:
        assert (manager.resume(), stamp_of(model)) == (3, 30)
