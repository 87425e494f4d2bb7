"""In a job of many ranks only rank 0 gets the whole manifest, and the others find in theirs all that it has."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.manifest import Manifest, ValueEntry, rank_ranges
from ckpt.distributed.board import Board
from ckpt.storage import open_storage
from ckpt.strategies.folder import read_manifest
from ckpt.strategies.paged_manifest import PagedManifest, split
from ckpt.strategies.registry import open_checkpoint
from tests.support.thin_ranks import run_thin_ranks

RANKS = 20


def held_by(ranks, world_size):
    entry = ValueEntry(("own",), ranks=rank_ranges(ranks), per_rank=True)
    return Manifest(backend="safetensors", world_size=world_size, values={"own": entry})


@given(st.sets(st.integers(0, 40), min_size=1))
def test_the_holders_of_a_value_arrive_as_they_are(ranks):
    manifest = held_by(sorted(ranks), 41)

    paged = PagedManifest.of(split(manifest)[0], Board(None, "", 1), open_storage("memory://unused"))

    assert paged.to_bytes() == manifest.to_bytes()


def test_a_value_of_every_eighth_rank_takes_no_more_room_among_more_ranks():
    few, many = (len(pickle.dumps(split(held_by(range(3, size, 8), size))[0])) for size in (1024, 16384))

    assert many <= few + 2


def state_of(rank, stamp):
    """Ranks 8 to 15, which fill one page, write nothing."""
    if 8 <= rank < 16:
        return {}
    position = rank if rank < 8 else rank - 8
    data = torch.full((2,), float(stamp * position))
    return {"w": ckpt.ShardedTensor.from_rank_offsets("w", data, (0, position, 12)), "own": ckpt.PerRank(stamp * rank)}


def read_everything(rank, folder):
    for backend in ("zarr", "torch_dist", "safetensors"):
        storage = open_storage(folder / backend)
        ckpt.save(state_of(rank.rank, 1), storage.url, backend=backend, group=rank.group)
        stored = read_manifest(storage)
        with rank.context.ranks("load") as ranks:
            checkpoint, listing, late, too_late = (open_checkpoint(storage, ranks) for _ in range(4))
            whole = ckpt.ShardedTensor.from_rank_offsets("w", torch.zeros(24))
            checkpoint.read([whole])

            assert whole.data.tolist() == [position // 2 for position in range(24)]
            assert [checkpoint.value("own", saver) for saver in (19, 0, 9)] == [19, 0, 0]
            assert checkpoint.manifest.nbytes == stored.nbytes
            assert ("files" in vars(checkpoint.manifest)) == (rank.rank == 0)
            assert listing.manifest.files == stored.files
            assert pickle.loads(pickle.dumps(listing.manifest)) == stored
        assert late.manifest.files == stored.files
    ckpt.save(state_of(rank.rank, 2), storage.url, group=rank.group)
    if rank.rank:
        with pytest.raises(ckpt.CheckpointError, match="has been replaced"):
            too_late.value("own", 19)

    rank.wait_for_all()
    keys = rank.context.client.call(lambda connection: connection.store.num_keys(), 60)
    assert keys < RANKS + 8  # Those from joining stay, and no page does.


def test_any_rank_reads_any_part_of_any_backend_and_can_have_the_whole_list(tmp_path):
    run_thin_ranks(RANKS, read_everything, tmp_path)

    assert torch.equal(ckpt.read(tmp_path / "safetensors", select="w")["w"], torch.arange(24) // 2 * 2.0)
