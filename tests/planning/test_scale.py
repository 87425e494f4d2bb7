"""Counts and sizes at many simulated ranks, and the simulation itself against real ones."""

import pickle
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.core.manifest import Manifest
from ckpt.distributed.store_client import Connection
from ckpt.state.tensors import LocalTensor
from ckpt.storage import open_storage
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.paged_manifest import RANKS_PER_PAGE, split
from ckpt.strategies.registry import open_checkpoint
from tests.support.ranks import run_ranks
from tests.support.simulated_job import Cost, SimulatedJob
from tests.support.simulated_model import Model
from tests.support.thin_ranks import run_thin_ranks

SMALL_MODELS = [Model(8, hidden=256, layers=4), Model(8, tensor=2, pipeline=2, hidden=256, layers=4)]


def test_1024_fsdp_ranks_have_a_small_manifest_and_each_loads_from_its_own_file():
    job = SimulatedJob(Model(1024))
    job.save()
    job.load()

    assert len(Manifest.from_bytes(job.manifest, "manifest").tensors) == 1000
    assert len(job.manifest) < 1e6
    assert [job.files_opened(rank) for rank in (0, 500, 1023)] == [{0}, {500}, {1023}]


def test_a_rank_sends_no_more_when_its_replicas_are_split_among_more_writers():
    few, many = (SimulatedJob(Model(ranks, tensor=4, layers=16)) for ranks in (64, 1024))

    assert many.save().bytes_received / 1024 < 1.1 * few.save().bytes_received / 64
    assert max(many.save_again().received["planning"]) == max(few.save_again().received["planning"])
    written = [nbytes for _, nbytes in many.workloads]
    assert max(written) < 1.05 * sum(written) / len(written)


def test_a_rank_asks_no_more_of_the_store_among_1024_ranks_than_among_64():
    few, many = (SimulatedJob(Model(ranks, layers=16)) for ranks in (64, 1024))

    for call in (SimulatedJob.save, SimulatedJob.save_again, SimulatedJob.load):
        (operations, nbytes), among_many = (call(job).store.most_of_another_rank() for job in (few, many))
        assert among_many[0] == operations and among_many[1] < 1.02 * nbytes


def save_twice_and_open(rank, model, path):
    state = {}
    for key, form in model.tensors(0).items():
        box = model.box(rank.rank, form)
        state[key] = LocalTensor(torch.bfloat16, form[0], [(box, torch.ones(box.shape, dtype=torch.bfloat16))])
    with rank.context.ranks("first call"):
        pass
    for call in ("save", "save_again"):
        with rank.counting(call):
            ckpt.save(state, path, group=rank.group)
    with rank.counting("open"), rank.context.ranks("load") as ranks:
        open_checkpoint(open_storage(path), ranks).data_file("tensors", rank.rank)


def test_the_simulation_counts_what_a_real_store_is_asked(path):
    model = Model(24, hidden=192, layers=1)
    real = run_thin_ranks(model.ranks, save_twice_and_open, model, path)
    job = SimulatedJob(model, str(path))
    costs = {"save": job.save(), "save_again": job.save_again(), "open": Cost("load")}
    summary, pages = split(Manifest.from_bytes(job.manifest, "manifest"))
    costs["open"].count(f"opening {path}", [None] * model.ranks, summary)
    costs["open"].store.post(list(map(len, pages.values())))
    for rank in range(RANKS_PER_PAGE, model.ranks):
        costs["open"].store.look_up(rank, [len(pages[str(rank // RANKS_PER_PAGE)])])
    costs["open"].finish("finishing", model.ranks)

    for call, (_, *others) in real.items():
        store = costs[call].store
        assert store.operations[0] == real[call][0].operations, call
        assert store.operations.total() - store.operations[0] == sum(own.operations for own in others), call
        assert store.nbytes.total() == pytest.approx(sum(own.nbytes for own in real[call]), rel=0.1), call


def watch_real_ranks(root):
    """For each model: this rank's messages in two saves and a load, and the files that it opened."""
    rank, put, data_file = dist.get_rank(), Connection.put, Checkpoint.data_file
    sent, opened, results = [], set(), []

    def watched_put(store, key, message):
        if "/from/" in key:
            sent[-1][pickle.loads(message)[0].rpartition("(")[2][:-1]].append(len(message))
        return put(store, key, message)

    def watched_data_file(checkpoint, role, writer):
        opened.add(writer)
        return data_file(checkpoint, role, writer)

    Connection.put, Checkpoint.data_file = watched_put, watched_data_file
    for number, model in enumerate(SMALL_MODELS):
        state = {}
        for key, form in model.tensors(model.stage_of(rank)).items():
            box = model.box(rank, form)
            state[key] = LocalTensor(torch.bfloat16, form[0], [(box, torch.ones(box.shape, dtype=torch.bfloat16))])
        for _ in range(2):
            sent.append(defaultdict(list))
            ckpt.save(state, root / str(number))
        sent.append(defaultdict(list))
        ckpt.load(state, root / str(number), strategy=FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy()))
        results.append((sent[-3:], set(opened)))
        opened.clear()
    return results


def test_the_simulation_counts_what_eight_real_ranks_do(tmp_path):
    by_rank = run_ranks(8, watch_real_ranks, tmp_path)

    for number, model in enumerate(SMALL_MODELS):
        path, real = tmp_path / str(number), [results[number] for results in by_rank]
        job = SimulatedJob(model, str(path))
        for call, cost in enumerate([job.save(), job.save_again(), job.load()]):
            for phase, simulated in cost.received.items():
                sizes = [size for calls, _ in real for size in calls[call][phase]]
                assert len(simulated) == len(sizes), (model, call, phase)
                # Pickles of equal values differ a little, with which of their parts are the same object.
                assert sum(simulated) == pytest.approx(sum(sizes), rel=0.05), (model, call, phase)
            for phase, sizes in (item for calls, _ in real for item in calls[call].items()):
                assert phase in cost.received or max(sizes) < 500, (model, call, phase)
        assert [job.files_opened(rank) for rank in range(8)] == [opened for _, opened in real]
        data = (path / "manifest.json").read_bytes()
        written = {file.rank: file.size - file.head - file.tail for file in Manifest.from_bytes(data, "").files}
        assert written == {rank: nbytes for rank, (_, nbytes) in enumerate(job.workloads)}
        assert len(job.manifest) == pytest.approx(len(data), rel=0.02)
