"""A DataLoader that keeps no position of its own. The oracle is the same loop without a manager."""

import copy
import pickle
import random
import warnings
import weakref
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ckpt
from ckpt import CheckpointManager
from ckpt.state.handler import Handled
from ckpt.state.handlers.dataloader import LoaderPosition
from tests.manager.test_data_position import FORK, SAMPLES, Stream, assert_exact, consume, manager_of
from tests.support.ranks import on_ranks, run_ranks
from tests.support.resuming import endless, forget_after
from tests.support.setups import rank_and_size

pytestmark = pytest.mark.filterwarnings("error::ckpt.CheckpointWarning")

WEIGHTS = [1 + sample % 3 for sample in SAMPLES]
WORKERS = {"num_workers": 2, **FORK}


class Noisy:
    """Augments from all three global generators, and notes what it reads."""

    def __init__(self):
        self.read = []

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        self.read.append(index)
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()])


class Counting(Noisy):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index, self.reads])

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class Buckets:
    """A batch sampler with a generator of its own, which refills one list."""

    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __iter__(self):
        batch = []
        for part in np.array_split(self.generator.permutation(len(SAMPLES)), 3):
            batch[:] = part.tolist()
            yield batch


class Eager:
    """Shuffles in `iter` rather than at the first index, and counts its own epochs."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter([(index + self.epoch) % 11 for index in random.sample(SAMPLES, 3)])


class KnowsItsEpoch:
    """Its state does not hold its place in a pass."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(SAMPLES, len(SAMPLES))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


def seeded():
    return torch.Generator().manual_seed(1)


def elastic(batch_size=4, samples=SAMPLES, **options):
    return DataLoader(samples, batch_size, sampler=ckpt.ElasticSampler(samples, seed=3), **options)


def seed_all(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


def train(make_loader, steps, root=None, seed=0, save_between_passes=False, **options):
    """Returns each step's batch, dropout and weights."""
    seed_all(seed)
    model, loader, seen = nn.Linear(1, 1), make_loader(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    manager = root and CheckpointManager(model, optimizer, root=root, dataloader=loader, **options)
    step = manager.resume() if manager else 0
    while step < steps:
        for batch in islice(loader, steps - step):
            optimizer.zero_grad()
            (model(batch.float().mean().reshape(1)) * (noise := torch.rand(()))).backward()
            optimizer.step()
            seen.append((batch.tolist(), noise.item(), np.random.rand(), random.random(), model.weight.item()))
            if getattr(loader.sampler, "generator", None) is not None and hasattr(loader.sampler, "replacement"):
                torch.rand((), generator=loader.sampler.generator)  # As a validation loader that shares it does.
            step += 1
            if manager and not save_between_passes:
                manager.step()
        if manager and save_between_passes:
            manager.save(step)
    if manager:
        manager.close()
    return seen


def assert_exact_when_stopped_at(stops, make_loader, root):
    unbroken = train(make_loader, stops[-1])
    with warnings.catch_warnings():
        warnings.simplefilter("error", ckpt.CheckpointWarning)
        jobs = [train(make_loader, stop, root, seed, every=stop) for seed, stop in enumerate(stops)]
    assert [step for job in jobs for step in job] == unbroken


def shuffling(loader_class=DataLoader, **options):
    return {
        "random": lambda: loader_class(Noisy(), 4, sampler=RandomSampler(SAMPLES), **options),
        "weighted": lambda: loader_class(Noisy(), 4, sampler=WeightedRandomSampler(WEIGHTS, 10), **options),
        "subset": lambda: loader_class(Noisy(), 2, sampler=SubsetRandomSampler(range(2, 8), seeded()), **options),
        "replacement, shared generator": lambda: loader_class(
            Noisy(), 25, sampler=RandomSampler(SAMPLES, True, 110, seeded()), **options
        ),
    }


LOADERS = {
    **shuffling(),
    "torchdata, weighted": shuffling(StatefulDataLoader)["weighted"],
    "in order": lambda: DataLoader(Noisy(), 4),
    "shuffled by a generator, drop last": lambda: DataLoader(Noisy(), 3, True, generator=seeded(), drop_last=True),
    "whole batches": lambda: DataLoader(torch.arange(11), None, sampler=BatchSampler(RandomSampler(SAMPLES), 4, False)),
    "dataset with a state": lambda: DataLoader(Counting(), 4, shuffle=True),
    "own batch sampler": lambda: DataLoader(Noisy(), batch_sampler=Buckets()),
    "eager sampler": lambda: DataLoader(Noisy(), None, sampler=Eager()),
    "state with a place": lambda: DataLoader(Noisy(), 2, sampler=StatefulDistributedSampler(SAMPLES, 2, 1)),
    "state without a place": lambda: DataLoader(Noisy(), 4, sampler=KnowsItsEpoch()),
    "elastic": lambda: elastic(samples=Noisy()),
}
WITH_WORKERS = {
    "weighted": shuffling(**WORKERS)["weighted"],
    "replacement, shared generator": shuffling(prefetch_factor=1, **WORKERS)["replacement, shared generator"],
    "persistent": shuffling(persistent_workers=True, **WORKERS)["random"],
    "torchdata, dataset with a state": lambda: StatefulDataLoader(
        Counting(), 4, sampler=RandomSampler(SAMPLES), **WORKERS
    ),
    "eager sampler": lambda: DataLoader(Noisy(), None, sampler=Eager(), **WORKERS),
    "state with a place": lambda: DataLoader(Noisy(), 2, sampler=StatefulDistributedSampler(SAMPLES, 2, 1), **WORKERS),
    "elastic, drop last": lambda: elastic(3, Noisy(), drop_last=True, **WORKERS),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_job_that_is_stopped_again_and_again_equals_the_unbroken_run(path, kind):
    assert_exact_when_stopped_at([1, 2, 3, 4, 8], LOADERS[kind], path)


@pytest.mark.parametrize("kind", WITH_WORKERS)
@on_ranks(1)
def test_workers_go_on_with_their_own_random_streams(path, kind):
    assert_exact_when_stopped_at([1, 3, 4, 8], WITH_WORKERS[kind], path)


@pytest.mark.parametrize("kind", ["random", "subset", "eager sampler", "state with a place", "elastic", "persistent"])
@on_ranks(1)
def test_a_save_between_passes_resumes_with_the_whole_next_one(path, kind):
    make_loader = (WITH_WORKERS | LOADERS)[kind]
    unbroken = train(make_loader, 10)
    assert train(make_loader, 10, path, save_between_passes=True) == unbroken

    for stop in (6, 3):
        forget_after(path, stop)
        assert train(make_loader, 10, path, seed=stop, save_between_passes=True) == unbroken[stop:]


@on_ranks(2)
def test_each_rank_goes_on_from_its_own_position(path):
    def weighted():
        generator = torch.Generator().manual_seed(rank_and_size()[0])
        return DataLoader(SAMPLES, 4, sampler=WeightedRandomSampler(WEIGHTS, 10, generator=generator))

    assert_exact(weighted, path / "weighted", steps=4)
    assert_exact(lambda: DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES), **WORKERS), path / "shared", 4)


@pytest.mark.parametrize("kind", ["random", "state with a place", "elastic"])
def test_a_save_straight_after_a_resume_or_an_iter_loses_nothing(path, kind):
    def job(step, take, open_next=False):
        with manager_of(loader := LOADERS[kind](), path) as manager:
            manager.resume()
            batches = [batch.tolist() for batch in take(loader)]
            if open_next:
                iter(loader)
            manager.save(step)
        seed_all(step)
        return batches

    seed_all(0)
    unbroken = [batch.tolist() for batch in islice(endless(LOADERS[kind]()), 6)]
    seed_all(0)

    seen = job(0, lambda _: []) + job(1, lambda loader: islice(loader, 1)) + job(2, lambda _: [])

    assert seen + job(3, list, open_next=True) + job(4, list) == unbroken


def test_the_skipped_samples_are_not_read(path):
    consume(LOADERS["weighted"](), path, 2)

    (batch,) = consume(loader := LOADERS["weighted"](), path, 1)

    assert loader.dataset.read == [sample[0] for sample in batch]


@pytest.mark.parametrize("epoch_from", ["sampler", "step"])
@pytest.mark.parametrize("limit", [None, 2], ids=["whole passes", "passes cut short"])
def test_a_loop_that_calls_set_epoch_resumes_at_any_step(path, epoch_from, limit):
    def job(**options):
        loader, seen = DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES, 2, 1)), []
        with manager_of(loader, path, **options) as manager:
            step = manager.resume()
            for epoch in range(loader.sampler.epoch if epoch_from == "sampler" else step // (limit or 3), 3):
                loader.sampler.set_epoch(epoch)
                for batch in islice(loader, limit and limit * (epoch + 1) - step):
                    seen.append((epoch, batch.tolist(), torch.rand(()).item()))
                    step += 1
                    manager.step()
        return seen

    unbroken = job(every=1)

    for stop in range(len(unbroken) - 1, 0, -1):
        forget_after(path, stop)
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            assert job() == unbroken[stop:], f"resumed at {stop}"
        assert len(told) == bool(limit and epoch_from == "step" and stop % limit == 0), "only a dropped rest is told"


def test_an_iterator_that_is_open_follows_a_rollback(path):
    with manager_of(loader := LOADERS["random"](), path) as manager:
        batches = endless(loader)
        next(batches)
        manager.save(1)
        expected = [batch.tolist() for batch in islice(batches, 4)]

        manager.rollback(1)

        assert [batch.tolist() for batch in islice(batches, 4)] == expected


def test_an_elastic_sampler_repeats_and_skips_no_sample_on_other_ranks_batch_sizes_and_workers(path):
    def job(batch_size, steps, workers):
        loader = elastic(batch_size, range(23), **(WORKERS if workers else {}))
        return [sample for batch in consume(loader, path, steps) for sample in batch]

    seen = []
    for world_size, *settings in [(2, 2, 3, True), (3, 3, 4, False), (1, 5, 3, True)]:
        seen += [sample for row in zip(*run_ranks(world_size, job, *settings), strict=True) for sample in row]

    assert len(seen) > 2 * 23
    assert seen == list(islice(endless(ckpt.ElasticSampler(range(23), seed=3)), len(seen)))


def test_another_rank_count_is_refused_in_mid_pass_and_goes_on_between_passes(path):
    def loader():
        return DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES, *reversed(rank_and_size())))

    def job():
        with manager_of(batches := loader(), path) as manager:
            batches.sampler.set_epoch(5)
            for number, _ in enumerate(batches):
                if number == 1:
                    manager.save_checkpoint(path / "in a pass")
            manager.save(3)

    run_ranks(2, job)

    with pytest.raises(ckpt.CheckpointError, match=r"'dataloader' was saved on 2 ranks.*select="):
        manager_of(loader(), None).load_checkpoint(path / "in a pass")
    assert manager_of(batches := loader(), path).resume() == 3
    assert batches.sampler.epoch == 5 and len(list(batches)) == 6


@on_ranks(1)
def test_the_number_of_workers_may_change(path):
    unbroken = [batch.tolist() for batch in DataLoader(SAMPLES, 1, shuffle=True, generator=seeded())]
    loaders = [DataLoader(SAMPLES, 1, True, generator=seeded(), **options) for options in (WORKERS, {}, WORKERS)]

    assert [batch for loader in loaders for batch in consume(loader, path, 3)] == unbroken[:9]


@pytest.mark.parametrize(
    ("loaded", "reason"),
    [
        (lambda: DataLoader(SAMPLES, 2, shuffle=True), "batch_size was 4 and is 2"),
        (lambda: DataLoader(SAMPLES, 4), "SequentialSampler"),
        (lambda: DataLoader(range(12), 4, shuffle=True), "11 and is 12"),
        (lambda: StatefulDataLoader(SAMPLES, 4, shuffle=True), "another kind of loader"),
    ],
    ids=["batch size", "sampler", "dataset", "loader"],
)
def test_a_position_that_means_something_else_to_this_loader_is_refused(path, loaded, reason):
    consume(DataLoader(SAMPLES, 4, shuffle=True), path, 1)

    with pytest.raises(ckpt.CheckpointError, match=reason):
        manager_of(loaded(), path).resume()
    assert manager_of(loaded(), path).resume(select="rng") == 1


def test_a_sampler_that_gives_another_order_is_warned_of(path):
    consume(DataLoader(SAMPLES, 4, sampler=list(SAMPLES)), path, 1)

    with pytest.warns(ckpt.CheckpointWarning, match="did not give the order again"):
        manager_of(DataLoader(SAMPLES, 4, sampler=list(reversed(SAMPLES))), path).resume()


def test_a_second_pass_in_the_middle_of_one_is_warned_of_only_until_the_first_goes_on(path):
    with manager_of(loader := DataLoader(SAMPLES, 4), path) as manager:
        next(batches := iter(loader))
        list(loader)
        manager.save(1)
        next(batches)
        manager.save(2)

    assert [batch.tolist() for batch in (manager.resume() and loader)] == [[8, 9, 10]]
    with pytest.warns(ckpt.CheckpointWarning, match="Two passes"):
        manager.rollback(1)


def test_a_batch_that_failed_is_not_given_again(path):
    def loader():
        return DataLoader(SAMPLES, 4, collate_fn=lambda batch: torch.tensor(batch) + 0 // batch[0])

    with manager_of(first := loader(), path) as manager:
        with pytest.raises(ZeroDivisionError):
            next(iter(first))
        manager.save(1)

    assert consume(loader(), path, 1) == [[4, 5, 6, 7]]


class Filtering(DataLoader):
    def __iter__(self):
        return islice(super().__iter__(), 1, None)


@pytest.mark.parametrize(
    ("make_loader", "advice"),
    [
        (lambda: DataLoader(Stream(), 4), "StatefulDataLoader"),
        (lambda: Filtering(SAMPLES, 4), "__iter__ of its own"),
        (lambda: DataLoader(SAMPLES, 4, num_workers=1, in_order=False), "in_order=True"),
        (lambda: endless(DataLoader(SAMPLES, 4)), "the DataLoader itself"),
    ],
    ids=["stream", "own __iter__", "out of order", "generator"],
)
def test_a_loader_whose_position_cannot_be_restored_is_refused_at_once(path, make_loader, advice):
    with pytest.raises(ckpt.CheckpointError, match=advice):
        manager_of(make_loader(), path)


@on_ranks(2)
def test_an_iterator_from_before_the_manager_is_refused_on_all_ranks_at_the_first_step(path):
    early = iter(loader := DataLoader(SAMPLES, 4))
    next(early)
    with manager_of(loader, path, every=100) as manager:
        next(early if rank_and_size()[0] == 1 else iter(loader))

        with pytest.raises(ckpt.CheckpointError, match="Build the manager first"):
            manager.step()


def test_a_loader_stays_what_it_was_to_the_program(path):
    manager_of(loader := DataLoader(SAMPLES, 4), path)
    expected = [batch.tolist() for batch in DataLoader(SAMPLES, 4)]

    assert isinstance(loader, DataLoader) and len(loader) == len(iter(loader)) == 3
    for other in copy.copy(loader), pickle.loads(pickle.dumps(loader)), type(loader)(SAMPLES, 4):
        assert type(other) is DataLoader and [batch.tolist() for batch in other] == expected
    reference = weakref.ref(loader)
    del loader
    assert reference() is None


def test_a_state_that_torchdata_kept_for_batches_of_a_random_sampler_still_loads(path):
    def loader():
        return StatefulDataLoader(torch.arange(11), None, sampler=BatchSampler(RandomSampler(SAMPLES), 4, False))

    next(iter(first := loader()))
    ckpt.save({"dataloader": Handled(first, LoaderPosition(first))}, path)

    with pytest.warns(ckpt.CheckpointWarning, match="replayed"):
        manager_of(second := loader(), None).load_checkpoint(path, select="dataloader")

    assert len(list(second)) == 2


def test_a_pass_that_was_left_for_good_is_mentioned_and_the_advice_works(path, caplog):
    with manager_of(loader := DataLoader(range(8), 2), path) as manager:
        list(islice(loader, 3)), manager.save(1)
    with manager_of(loader := DataLoader(range(8), 2), path) as manager:
        manager.resume(), iter(loader)
        assert len(list(loader)) == 4 and "call iter() on the loader once" in caplog.text


def test_a_look_at_one_batch_after_a_resume_is_warned_of(path):
    with manager_of(loader := DataLoader(range(8), 2), path) as manager:
        next(batches := iter(loader)), manager.save(1)
    with manager_of(loader := DataLoader(range(8), 2), path) as manager:
        manager.resume()
        assert next(iter(loader)).tolist() == next(batches).tolist()
        with pytest.warns(ckpt.CheckpointWarning, match="do so before resume"):
            iter(loader)


def test_the_batch_size_may_change_after_the_last_batch_of_a_pass(path):
    with manager_of(loader := DataLoader(range(8), 2), path, every=4) as manager:
        for _ in loader:
            manager.step()
    for _ in range(2):
        with manager_of(loader := DataLoader(range(8), 4), path) as manager:
            manager.save(manager.resume() + 1)
            assert [len(list(loader)), len(list(loader))] == [0, 2]


def test_a_sampler_without_the_loader_that_reads_ahead_in_it_is_warned_of(path):
    loader = DataLoader(SAMPLES, sampler=ckpt.ElasticSampler(SAMPLES), num_workers=1)
    with pytest.warns(ckpt.CheckpointWarning, match="prefetch.*dataloader="):
        CheckpointManager(nn.Identity(), extra={"sampler": loader.sampler})
