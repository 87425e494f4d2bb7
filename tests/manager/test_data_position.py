import weakref
from itertools import islice

import pytest
import torch
from torch import nn
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ckpt
from ckpt import CheckpointManager
from tests.support.ranks import on_ranks, run_ranks
from tests.support.resuming import endless, forget_after
from tests.support.setups import rank_and_size

SAMPLES = range(11)
FORK = {"multiprocessing_context": "fork"}


class Stream(IterableDataset):
    """Each worker counts through its share of the samples, and knows how far it is."""

    done = start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        return self._rest()

    def _rest(self):
        worker = get_worker_info()
        share = SAMPLES[worker.id :: worker.num_workers] if worker else SAMPLES
        for sample in share[self.done :]:
            self.done += 1
            yield sample

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class Augmented:
    """A worker's generator is beyond the manager's reach, so a dataset that draws from it keeps it in its state."""

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return index + torch.rand(())

    def state_dict(self):
        return {"rng": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["rng"])


def elastic(batch_size=4, samples=SAMPLES, seed=3, **options):
    return StatefulDataLoader(samples, batch_size, sampler=ckpt.ElasticSampler(samples, seed=seed), **options)


LOADERS = {
    "in order": lambda: StatefulDataLoader(SAMPLES, 4),
    "shuffled": lambda: StatefulDataLoader(SAMPLES, 4, shuffle=True),
    "shuffled by a generator": lambda: StatefulDataLoader(
        SAMPLES, 4, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "shuffled, workers": lambda: StatefulDataLoader(SAMPLES, 4, shuffle=True, num_workers=2, **FORK),
    "stream": lambda: StatefulDataLoader(Stream(), 4),
    "stream, workers": lambda: StatefulDataLoader(Stream(), 4, num_workers=2, **FORK),
    "elastic": elastic,
    "elastic, unbatched": lambda: elastic(None, range(3), collate_fn=torch.tensor),
    "elastic, drop last": lambda: elastic(drop_last=True),
    "elastic, workers that augment": lambda: elastic(samples=Augmented(), num_workers=2, **FORK),
    "elastic, persistent workers": lambda: elastic(num_workers=2, persistent_workers=True, **FORK),
}


def manager_of(loader, root, **options):
    return CheckpointManager(nn.Identity(), root=root, dataloader=loader, **options)


def consume(loader, root, steps):
    """Resume, take `steps` batches and save. Returns this rank's batches."""
    with manager_of(loader, root) as manager:
        start = manager.resume()
        batches = [batch.tolist() for batch in islice(endless(loader), steps)]
        manager.save(start + steps)
    return batches


def assert_exact(make_loader, root, steps=7):
    """The random number stands for dropout, which a loader disturbs if it draws from the global generator."""

    def observe(loader, count, after_step=lambda: None):
        seen = []
        for batch in islice(endless(loader), count):
            seen.append((batch.tolist(), torch.rand(()).item()))
            after_step()
        return seen

    torch.manual_seed(0)
    unbroken = observe(make_loader(), steps + 4)
    torch.manual_seed(0)
    with manager_of(loader := make_loader(), root, every=1) as manager:
        assert manager.resume() == 0
        assert observe(loader, steps, manager.step) == unbroken[:steps], "saving changed the run"
    for stop in range(steps, 0, -1):
        forget_after(root, stop)
        torch.manual_seed(stop)
        assert manager_of(loader := make_loader(), root).resume() == stop
        assert observe(loader, 4) == unbroken[stop : stop + 4], f"resumed at {stop}"


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_stopped_at_any_step_goes_on_across_epoch_ends(path, kind):
    # In a process of its own, which is cheap and safe to fork workers from.
    run_ranks(1, assert_exact, LOADERS[kind], path)


@on_ranks(2)
def test_each_rank_goes_on_from_its_own_position(path):
    assert_exact(lambda: elastic(2), path / "elastic")
    assert_exact(lambda: StatefulDataLoader(SAMPLES, 2, sampler=StatefulDistributedSampler(SAMPLES)), path / "torch")


@pytest.mark.parametrize("kind", ["shuffled", "elastic"])
def test_a_job_that_is_stopped_again_and_again_equals_the_unbroken_run(path, kind):
    torch.manual_seed(0)
    unbroken = [batch.tolist() for batch in islice(endless(LOADERS[kind]()), 8)]
    torch.manual_seed(0)

    # Zero steps: a save before the first batch, and one straight after a resume.
    pieces = [consume(LOADERS[kind](), path, steps) for steps in (0, 1, 0, 2, 0, 1, 4)]

    assert [batch for piece in pieces for batch in piece] == unbroken


@pytest.mark.parametrize("kind", ["shuffled", "elastic"])
def test_a_save_between_epochs_resumes_with_the_whole_next_epoch(path, kind):
    def epoch(loader):
        return [batch.tolist() for batch in loader], torch.rand(()).item()

    epoch(loader := LOADERS[kind]())
    with manager_of(loader, path) as manager:
        manager.save(3)
    expected = [epoch(loader), epoch(loader)]

    manager_of(loader := LOADERS[kind](), path).resume()

    assert [epoch(loader), epoch(loader)] == expected


def test_a_loop_over_epochs_that_calls_set_epoch_resumes_at_any_step(path):
    def train(**options):
        seen = []
        with manager_of(loader := elastic(), path, **options) as manager:
            manager.resume()
            for epoch in range(loader.sampler.epoch, 3):
                loader.sampler.set_epoch(epoch)
                for batch in loader:
                    seen.append((epoch, batch.tolist(), torch.rand(()).item()))
                    manager.step()
        return seen

    unbroken = train(every=1)

    assert [epoch for epoch, *_ in unbroken] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    for stop in range(9, 0, -1):
        forget_after(path, stop)
        assert train() == unbroken[stop:], f"resumed at {stop}"


@pytest.mark.parametrize("batch_size", [4, 5], ids=["same loader", "other loader"])
def test_a_loop_over_epochs_that_saves_between_them_neither_repeats_one_nor_skips_one(path, batch_size):
    def job():
        loader = elastic(drop_last=True, num_workers=1, **FORK)
        assert len(list(loader)) == 2
        with manager_of(loader, path) as manager:
            manager.save(1)
        manager_of(loader := elastic(batch_size, drop_last=True, num_workers=1, **FORK), path).resume()
        return loader.sampler.epoch, next(iter(loader)).tolist()

    second_epoch = list(islice(endless(elastic().sampler), 11, 22))

    assert run_ranks(1, job) == [(1, second_epoch[:batch_size])]


def test_a_loop_that_works_out_the_epoch_from_the_step_resumes_at_any_step(path):
    def train(**options):
        seen = []
        with manager_of(loader := elastic(), path, **options) as manager:
            for epoch in range(manager.resume() // 3, 3):
                loader.sampler.set_epoch(epoch)
                for batch in loader:
                    seen.append((epoch, batch.tolist(), torch.rand(()).item()))
                    manager.step()
        return seen

    unbroken = train(every=1)

    for stop in range(8, 0, -1):
        forget_after(path, stop)
        assert train() == unbroken[stop:], f"resumed at {stop}"


def test_torchs_distributed_sampler_resumes_in_the_epoch_that_the_program_keeps(path):
    def train(**options):
        loader = StatefulDataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES, 2, 1))
        seen, extra = [], {"epoch": 0}
        with manager_of(loader, path, extra=extra, **options) as manager:
            manager.resume()
            for epoch in range(extra["epoch"], 3):
                extra["epoch"] = epoch
                loader.sampler.set_epoch(epoch)
                for batch in loader:
                    seen.append((batch.tolist(), torch.rand(()).item()))
                    manager.step()
        return seen

    unbroken = train(every=1)

    for stop in range(8, 0, -1):
        forget_after(path, stop)
        assert train() == unbroken[stop:], f"resumed at {stop}"


def test_a_restored_loader_is_freed_as_soon_as_it_is_dropped(path):
    """Left to the cycle collector, its queues close before its workers are told to end, which stalls for seconds."""
    consume(elastic(), path, 1)
    manager_of(loader := elastic(), path).resume()
    reference = weakref.ref(loader)

    del loader

    assert reference() is None


def test_a_resume_in_a_running_process_rewinds_the_loader(path):
    batches = endless(loader := elastic())
    with manager_of(loader, path) as manager:
        next(batches)
        manager.save(1)
        expected = [batch.tolist() for batch in islice(batches, 4)]

        manager.resume()

        assert [batch.tolist() for batch in islice(endless(loader), 4)] == expected


def test_each_epoch_is_a_new_order_of_all_samples_that_depends_on_the_seed_alone():
    def epochs(**options):
        sampler = ckpt.ElasticSampler(SAMPLES, **options)
        return [list(sampler) for _ in range(3)]

    generator = torch.get_rng_state()
    shuffled = epochs(seed=1)

    assert [sorted(epoch) for epoch in shuffled] == epochs(shuffle=False) == [list(SAMPLES)] * 3
    assert len(set(map(tuple, shuffled))) == 3
    assert shuffled == epochs(seed=1) != epochs(seed=2)
    assert torch.equal(torch.get_rng_state(), generator)


def test_ranks_get_equally_many_samples_and_none_is_padded_or_dropped():
    def passes():
        sampler = ckpt.ElasticSampler(SAMPLES, shuffle=False)
        return [(len(sampler), list(sampler)) for _ in range(3)]

    stream = []
    for shares in zip(*run_ranks(3, passes), strict=True):
        assert all(length == len(share) for length, share in shares)
        stream += [sample for row in zip(*(share for _, share in shares), strict=True) for sample in row]

    assert stream == list(SAMPLES) * 3


def test_other_rank_counts_batch_sizes_and_worker_counts_repeat_no_sample_and_skip_none(path):
    def job(batch_size, steps, workers):
        loader = elastic(batch_size, range(23), num_workers=workers, **(FORK if workers else {}))
        return [sample for batch in consume(loader, path, steps) for sample in batch]

    seen = []
    for world_size, *settings in [(2, 2, 3, 2), (3, 3, 3, 0), (3, 2, 1, 1), (1, 5, 2, 0), (4, 1, 6, 0), (2, 4, 1, 2)]:
        shares = run_ranks(world_size, job, *settings)
        seen += [sample for row in zip(*shares, strict=True) for sample in row]

    assert len(seen) > 3 * 23
    assert seen == list(islice(endless(ckpt.ElasticSampler(range(23), seed=3)), len(seen)))


@pytest.mark.parametrize(
    ("saved", "loaded", "reason"),
    [
        (LOADERS["in order"], lambda: StatefulDataLoader(SAMPLES, 2), "batch.size"),
        (LOADERS["in order"], lambda: StatefulDataLoader(SAMPLES, 4, num_workers=1), "workers"),
        (LOADERS["in order"], elastic, "ElasticSampler"),
        (elastic, LOADERS["in order"], "ElasticSampler"),
        (elastic, lambda: elastic(samples=range(12)), "12"),
    ],
    ids=["batch size", "workers", "sampler added", "sampler removed", "dataset"],
)
def test_a_position_that_means_something_else_to_this_loader_is_refused(path, saved, loaded, reason):
    consume(saved(), path, 1)

    with pytest.raises(ckpt.CheckpointError, match=reason):
        manager_of(loaded(), path).resume()


def test_a_checkpoint_without_a_position_is_no_silent_restart(path):
    with manager_of(None, path) as manager:
        manager.save(1)

    with pytest.raises(ckpt.CheckpointError, match="dataloader"):
        manager_of(elastic(), path).resume()


def test_another_rank_count_needs_the_elastic_sampler_or_leaves_the_loader_out(path):
    def loader():
        rank, size = rank_and_size()
        return StatefulDataLoader(SAMPLES, 2, sampler=StatefulDistributedSampler(SAMPLES, size, rank))

    run_ranks(2, lambda: consume(loader(), path, 1))

    with pytest.raises(ckpt.CheckpointError, match="ElasticSampler"):
        manager_of(loader(), path).resume()
    assert manager_of(loader(), path).resume(select="rng") == 1
