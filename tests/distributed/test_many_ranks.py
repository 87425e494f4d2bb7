"""What each rank asks of the key-value store stays the same from 32 ranks to 256, on one real TCPStore.

Rank 0 hears from all ranks, so it may do as much as all of them together, but no more than that.
"""

import shutil

import pytest
import torch
from torch import nn

import ckpt
from ckpt.core.errors import MissingRankError
from ckpt.distributed.votes import Decision, Votes
from ckpt.manager.steps import RunFolder
from ckpt.storage import open_storage
from tests.support.thin_ranks import run_thin_ranks

FEW, MANY, NODE = 32, 256, 8


def manager_of(rank, stamp, root, local_dir=None):
    """With a shard on every rank, the random state, and a value that only every other rank has."""
    data = torch.full((2,), float(stamp + rank.rank))
    extra = {"w": ckpt.ShardedTensor.from_rank_offsets("extra.w", data, (0, rank.rank, rank.size))}
    extra |= {"cursor": ckpt.PerRank(stamp + rank.rank)} if rank.rank % 2 else {}
    settings = {"root": root, "local_dir": local_dir, "group": rank.group, "handle_signals": False, "timeout": 100}
    return ckpt.CheckpointManager(nn.Identity(), extra=extra, **settings), extra


def resume(rank, name, step, *folders):
    manager, extra = manager_of(rank, 0, *folders)
    with manager:
        with rank.counting(name):
            assert manager.resume() == step
        assert extra["w"].data.tolist() == [1000 + rank.rank] * 2
        assert rank.rank % 2 == 0 or extra["cursor"].value == 1000 + rank.rank


def save_and_resume(rank, folder):
    with manager_of(rank, 1000, folder / "run")[0] as manager:
        manager.save(1)
        manager.wait()
        with rank.counting("a repeated save"):
            manager.save(2)
            manager.wait()
    resume(rank, "a resume", 2, folder / "run")


def resume_from_two_tiers(rank, folder):
    root, local_dir = folder / "tiers", folder / f"node{rank.rank // NODE:03}"
    with manager_of(rank, 1000, root, local_dir)[0] as manager:
        manager.save(1)
    resume(rank, "a resume from two tiers", 1, root, local_dir)
    rank.wait_for_all()
    if rank.rank == 0:
        RunFolder(open_storage(root)).update(lambda history: history.changed(tip=0))
        shutil.rmtree(root / "step_00000001")
    resume(rank, "a resume of a step that was never uploaded", 1, root, local_dir)


def vote(rank):
    votes = Votes(rank.context, rank.context.client.apart("votes"), 100)
    with rank.counting("steps with nothing due"):
        assert not any(votes.decide(Decision()).save for _ in range(20))
    with rank.counting("a vote"):
        for step in range(5):
            is_due = votes.decide(Decision(save=step == 0 and rank.rank == 5)).save
            rank.wait_for_all()
            if is_due:
                break
        assert is_due
    votes.close()


def miss_ranks(rank):
    with rank.context.ranks("first call", 100):
        pass
    with rank.counting("a silent rank 0"):
        if rank.rank not in (0, 21):
            with pytest.raises(MissingRankError, match=r"ranks 0\b.*\b21\b"), rank.context.ranks("call", 2):
                pass


def miss_a_rank_at_the_start(rank):
    rank.context.client.call(lambda connection: None, 100)  # Connecting takes none of the short deadline.
    with rank.counting("a rank that never comes"):
        if rank.rank != 21:
            with pytest.raises(MissingRankError, match=r"rank 21\b"), rank.context.ranks("call", 2):
                pass


def live(rank, folder):
    save_and_resume(rank, folder)
    vote(rank)
    miss_ranks(rank)


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    return {size: run_thin_ranks(size, live, tmp_path_factory.mktemp(f"{size:03}")) for size in (FEW, MANY)}


def busiest(by_rank):
    return max(own.operations for own in by_rank), max(own.nbytes for own in by_rank)


def assert_flat(few, many):
    """Rank numbers get longer, and any rank may be the last to leave a call, which takes one more operation."""
    assert 0 < many[0] <= few[0] + 4 and 0 < many[1] <= 1.02 * few[1] + 150


def assert_scales(name, few, many):
    print(f"{name}: {busiest(few[1:])} and {busiest(many[1:])}; rank 0 {tuple(few[0])} and {tuple(many[0])}")
    assert_flat(busiest(few[1:]), busiest(many[1:]))
    assert all(b / (len(many) - 1) <= 1.1 * a / (len(few) - 1) for a, b in zip(few[0], many[0], strict=True))


@pytest.mark.parametrize("name", ["a repeated save", "a resume", "a vote"])
def test_no_rank_but_rank_0_asks_for_more_among_more_ranks(traffic, name):
    assert_scales(name, traffic[FEW][name], traffic[MANY][name])


def test_neither_does_a_resume_from_the_nodes_disks(tmp_path):
    """On fewer ranks, since each of them takes part in two uploads."""
    few, many = (run_thin_ranks(size, resume_from_two_tiers, tmp_path / str(size)) for size in (3 * NODE, 8 * NODE))

    assert len(few) == 2
    for name in few:
        assert_scales(name, few[name], many[name])


def test_a_step_with_nothing_due_asks_for_nothing(traffic):
    assert set(traffic[MANY]["steps with nothing due"]) == {(0, 0)}


def test_one_rank_looks_for_the_missing_ones_when_rank_0_is_silent(traffic):
    (*few, first), (*many, searcher) = (sorted(traffic[size]["a silent rank 0"]) for size in (FEW, MANY))

    print(f"a silent rank 0: {busiest(few)} and {busiest(many)}; the searcher {tuple(first)} and {tuple(searcher)}")
    assert_flat(busiest(few), busiest(many))
    assert searcher.operations < MANY / 4


def test_one_rank_looks_for_a_rank_that_never_comes():
    leader, *others = run_thin_ranks(MANY, miss_a_rank_at_the_start)["a rank that never comes"]
    *waiting, searcher = sorted(others)

    assert busiest(waiting)[0] < 10 and max(leader.operations, searcher.operations) < MANY / 4
