"""Trainers' folders that are not whole. Whole ones are written by the trainers themselves, in tests/hosts."""

import pytest
import torch

import ckpt
from tests.support.states import assert_same, noise


@pytest.mark.parametrize(("rank", "message"), [(1, "lacks the random state of rank 0"), (0, "is malformed")])
def test_accelerates_step_without_a_sound_file_of_rank_0_is_damage_that_spares_the_weights(tmp_path, rank, message):
    torch.save({"w": noise(3)}, tmp_path / "pytorch_model.bin")
    torch.save([], tmp_path / f"random_states_{rank}.pkl")

    with pytest.raises(ckpt.CorruptCheckpointError, match=message):
        ckpt.read(tmp_path, select="accelerator")
    assert_same(ckpt.read(tmp_path, select="model"), {"model": {"w": noise(3)}})
