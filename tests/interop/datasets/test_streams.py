"""A streaming source of `datasets`. The oracle is the same loop without a manager."""

import pickle
import warnings
from itertools import islice

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt
from ckpt import CheckpointManager
from tests.support.ranks import on_ranks
from tests.support.setups import rank_and_size

FORK = {"multiprocessing_context": "fork"}
WORKERS = {"num_workers": 2, **FORK}


def stream(samples=10, shards=4):
    return datasets.Dataset.from_dict({"x": list(range(samples))}).to_iterable_dataset(shards)


def manager_of(root, source, place="dataloader", **options):
    parts = {"dataloader": source} if place == "dataloader" else {"extra": {"data": source}}
    return CheckpointManager(nn.Identity(), root=root, **parts, **options)


def train(dataset, source, steps, root=None, place="dataloader", sets_epoch=False):
    manager = root and manager_of(root, source, place)
    step, seen = manager.resume() if manager else 0, []
    while step < steps:
        for batch in source:
            # Only dataloader= keeps a loader from drawing a seed at the resume.
            seen.append((torch.as_tensor(batch["x"]).tolist(), place == "dataloader" and torch.rand(()).item()))
            if (step := step + 1) == steps:
                break
        else:
            dataset.set_epoch(dataset.epoch + sets_epoch)
    if manager:
        with manager:
            manager.save(step)
    return seen


def assert_exact(make_stream, make_source, stops, root, **options):
    def job(stop, root):
        dataset = make_stream()
        return train(dataset, make_source(dataset), stop, root, **options)

    torch.manual_seed(0)
    unbroken = job(stops[-1], None)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ckpt.CheckpointWarning)
        assert [step for stop in stops for step in job(stop, root)] == unbroken


@pytest.mark.parametrize("sets_epoch", [False, True], ids=["one epoch", "set_epoch"])
@pytest.mark.parametrize("place", ["dataloader", "extra"])
@pytest.mark.parametrize("batch_size", [None, 4], ids=["bare", "loader"])
def test_a_stream_goes_on_across_epoch_ends_and_later_passes_are_whole(path, batch_size, place, sets_epoch):
    def source(dataset):
        return StatefulDataLoader(dataset, batch_size) if batch_size else dataset

    stops = [1, 1, 3, 4, 10] if batch_size else [3, 3, 10, 13, 32]
    assert_exact(stream, source, stops, path, place=place, sets_epoch=sets_epoch)


@on_ranks(2)
def test_the_workers_of_each_rank_go_on_even_if_they_gave_no_batch_between_two_saves(tmp_path):
    def share():
        return split_dataset_by_node(stream(20).map(lambda row: {"x": row["x"] + 1}), *rank_and_size())

    def source(**options):
        return lambda dataset: StatefulDataLoader(dataset, 2, **WORKERS, **options)

    assert_exact(share, source(), [2, 3, 5, 8, 14], tmp_path / "epochs", sets_epoch=True)
    assert_exact(share, source(persistent_workers=True), [3, 7, 14], tmp_path / "persistent")


@on_ranks(2)
def test_a_split_stream_in_extra_loses_no_sample_on_another_rank_count(tmp_path):
    with manager_of(tmp_path / "split", dataset := split_dataset_by_node(stream(24), *rank_and_size()), "extra") as two:
        dataset.set_epoch(3)
        assert len(list(islice(dataset, 5))) == 5
        two.save(5)
    alone, _ = torch.distributed.new_subgroups(1)
    if rank_and_size()[0] == 0:
        with pytest.warns(ckpt.CheckpointWarning, match=r"'extra.data' was split among 2 ranks.*begins its epoch"):
            dataset = split_dataset_by_node(stream(24), 0, 1)
            ckpt.load({"extra": {"data": dataset}}, tmp_path / "split/step_00000005", select="extra", group=alone)
        assert dataset.epoch == 3 and sorted(row["x"] for row in dataset) == list(range(24))


@pytest.mark.parametrize("place", ["dataloader", "extra"])
@pytest.mark.parametrize("has_loader", [False, True], ids=["bare", "loader"])
def test_a_shuffle_buffer_is_warned_of_in_mid_pass_only(path, place, has_loader):
    def source():
        dataset = stream().shuffle(seed=0, buffer_size=4).map(dict)
        return StatefulDataLoader(dataset, 2) if has_loader else dataset

    with manager_of(path, first := source(), place) as manager:
        next(batches := iter(first))
        manager.save(1)
        list(batches)
        manager.save(2)

    with warnings.catch_warnings():
        warnings.simplefilter("error", ckpt.CheckpointWarning)
        manager = manager_of(path, source(), place)
        assert manager.resume() == 2
    with pytest.warns(ckpt.CheckpointWarning, match="shuffle buffer.* 4 samples"):
        manager.load_checkpoint(path / "step_00000001")


def test_a_stream_that_a_plain_loaders_workers_have_read_is_warned_of(path):
    with manager_of(path, dataset := stream(), "extra") as manager:
        next(iter(DataLoader(dataset, 2, num_workers=1, **FORK)))
        manager.save(1)

    with pytest.warns(ckpt.CheckpointWarning, match="workers.*StatefulDataLoader"):
        manager_of(path, stream(), "extra").resume()


def test_another_epoch_that_drops_the_restored_pass_is_warned_of(path):
    train(dataset := stream(), dataset, 3, path)
    manager_of(path, dataset := stream()).resume()
    dataset.set_epoch(1)

    with pytest.warns(ckpt.CheckpointWarning, match="drops the rest"):
        assert len(list(dataset)) == 10


def test_an_iterator_from_before_the_resume_goes_on_from_the_loaded_position(path):
    train(dataset := stream(), dataset, 3, path)

    for start in (3, 4):  # Made before the manager, and then already in use.
        rows = iter(dataset := stream()) if start == 3 else iter(dataset)
        with manager_of(path, dataset) as manager:
            assert start == 3 or next(rows)["x"] == 0
            manager.resume()
            assert next(rows)["x"] == start
            manager.save(start + 1)


def test_states_go_both_ways_between_ckpt_and_datasets(path):
    (own := stream()).set_epoch(2)
    next(rows := iter(own))
    ckpt.save({"data": own.state_dict()}, path)
    rest = list(rows)

    ckpt.load({"data": (loaded := stream())}, path)
    (plain := stream()).load_state_dict(loaded.state_dict())
    plain.set_epoch(2)

    assert list(pickle.loads(pickle.dumps(loaded))) == list(plain) == rest
    assert [row for batch in loaded.iter(2) for row in batch["x"]][-1] == rest[-1]["x"]


@pytest.mark.parametrize("place", ["dataloader", "extra"])
def test_a_save_between_two_passes_loses_none(path, place):
    for _ in range(2):
        with manager_of(path, source := stream(), place) as manager:
            done = manager.resume()
            assert len(list(source)) == 10
            manager.save(done + 1)


class Packing(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.state_dict, self.load_state_dict = (
            rows,
            lambda: rows.state_dict(),
            lambda s: rows.load_state_dict(s),
        )

    def __iter__(self):
        return iter(self.rows)


def test_a_stream_inside_a_dataset_of_the_users_has_whole_later_passes(path):
    with manager_of(path, loader := StatefulDataLoader(Packing(stream()), 2)) as manager:
        list(islice(loader, 2)), manager.save(1)
    with manager_of(path, loader := StatefulDataLoader(Packing(stream()), 2)) as manager:
        manager.resume()
        assert [len(list(loader)), len(list(loader))] == [3, 5]
