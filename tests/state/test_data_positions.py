"""Loaders, samplers and streams that stand anywhere in a state."""

import warnings
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ckpt
from tests.support.ranks import on_ranks
from tests.support.resuming import endless

SAMPLES = range(12)


class Share:
    """An iterator over every `size`th sample, whose state is the same on all ranks."""

    def __init__(self, rank, size):
        self.rank, self.size, self.done = rank, size, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.done += 1
        return (self.done - 1) * self.size + self.rank

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def sources(rank, size):
    generator = torch.Generator().manual_seed(rank)
    return {
        "iterator": Share(rank, size),
        "sampler": StatefulDistributedSampler(SAMPLES, size, rank),
        "loader": StatefulDataLoader(SAMPLES[rank::size], shuffle=True, generator=generator, collate_fn=sum),
        "elastic": StatefulDataLoader(
            SAMPLES, sampler=ckpt.ElasticSampler(SAMPLES, False, num_replicas=size, rank=rank), collate_fn=sum
        ),
    }


@on_ranks(2)
def test_a_position_goes_on_exactly_on_the_same_ranks_and_is_warned_of_by_name_on_others(path):
    state = sources(rank := dist.get_rank(), 2)
    iterators = {name: iter(source) for name, source in state.items()}
    for iterator in iterators.values():
        next(iterator), next(iterator)
    ckpt.save(state, path)
    alone, _ = dist.new_subgroups(1)

    with warnings.catch_warnings():
        warnings.simplefilter("error", ckpt.CheckpointWarning)
        ckpt.load(same := sources(rank, 2), path)
    with pytest.warns(ckpt.CheckpointWarning) as told:
        ckpt.load(other := sources(0, 1), path, group=alone)

    assert all(list(islice(same[name], 3)) == list(islice(iterators[name], 3)) for name in state)
    named = [str(one.message).split("'")[1] for one in told if "position in the data of 2 ranks" in str(one.message)]
    assert named == ["iterator", "sampler", "loader"]
    assert list(other["elastic"]) == list(SAMPLES[4:])


def test_plain_loaders_in_extra_go_on_exactly(path):
    def job(steps, root):
        extra = {"loaders": [DataLoader(SAMPLES, size, shuffle=True) for size in (4, 5)]}
        with ckpt.CheckpointManager(nn.Identity(), root=root, extra=extra) as manager:
            done = manager.resume()
            pairs = islice(zip(*map(endless, extra["loaders"]), strict=True), steps)
            seen = [(first.tolist(), second.tolist()) for first, second in pairs]
            manager.save(done + steps)
        return seen

    torch.manual_seed(0)
    unbroken = job(7, path / "unbroken")
    torch.manual_seed(0)

    assert job(2, path / "broken") + job(5, path / "broken") == unbroken


def test_a_plain_loader_that_no_manager_has_got_is_refused(path):
    with pytest.raises(ckpt.CheckpointError, match=r"'loader' is a DataLoader.*CheckpointManager"):
        ckpt.save({"loader": DataLoader(SAMPLES)}, path)


def test_a_stateful_loader_whose_sampler_forgets_its_order_is_warned_of(path):
    next(iter(loader := StatefulDataLoader(SAMPLES, sampler=RandomSampler(SAMPLES))))
    ckpt.save({"loader": loader}, path)

    with pytest.warns(ckpt.CheckpointWarning, match="another order.*RandomSampler.*dataloader="):
        ckpt.load({"loader": loader}, path)


def test_a_loaders_state_that_was_stored_as_tensors_and_values_still_loads(path):
    next(batches := iter(loader := StatefulDataLoader(SAMPLES, shuffle=True, collate_fn=sum)))
    ckpt.save({"loader": loader.state_dict()}, path)

    ckpt.load({"loader": (loaded := StatefulDataLoader(SAMPLES, shuffle=True, collate_fn=sum))}, path)

    assert list(loaded) == list(batches)


def test_a_stateful_loader_goes_on_without_a_draw_from_the_trainings_generator(path):
    next(iter(loader := StatefulDataLoader(SAMPLES)))
    ckpt.save({"loader": loader}, path)
    ckpt.load({"loader": (loaded := StatefulDataLoader(SAMPLES))}, path)
    before = torch.get_rng_state()
    assert next(iter(loaded)) == 1 and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("sampler", "reason"),
    [(Share(0, 1), "not saved by an ElasticSampler"), (ckpt.ElasticSampler(SAMPLES, seed=1), "'seed': 1")],
    ids=["another kind", "another seed"],
)
def test_an_elastic_sampler_refuses_anothers_position_before_anything_is_loaded(path, sampler, reason):
    ckpt.save({"weight": torch.ones(2), "sampler": sampler}, path)
    with pytest.raises(ckpt.CheckpointError, match=reason):
        ckpt.load(state := {"weight": torch.zeros(2), "sampler": ckpt.ElasticSampler(SAMPLES)}, path)
    assert not state["weight"].any()
