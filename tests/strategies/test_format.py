"""What lies on the disk, judged by other readers than ours."""

import json
import pickle
import re
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file

import ckpt
from ckpt.strategies import SafetensorsSaveStrategy
from tests.support.disk import counting_reads, data_files, flip_bit, names, pieces
from tests.support.ranks import on_ranks, run_ranks
from tests.support.states import MIB, assert_same, bits, noise, own_slice


def test_data_files_are_few_and_the_safetensors_library_reads_them(path):
    wholes = {f"w{seed}": noise(4, 3, seed=seed) for seed in range(200)}
    run_ranks(2, lambda: ckpt.save({key: own_slice(key, whole) for key, whole in wholes.items()}, path))

    files = data_files(path)
    assert names(path) == {"manifest.json", *(file.name for file in files)}
    assert [re.fullmatch(r"rank(\d)-\w+\.safetensors", file.name)[1] for file in files] == ["0", "1"]
    for rank, file in enumerate(files):
        stored = {name.rpartition("@")[0]: tensor for name, tensor in load_file(file).items()}
        assert_same({key: stored[key] for key in wholes}, {key: whole.chunk(2)[rank] for key, whole in wholes.items()})


def test_a_dtype_that_safetensors_lacks_is_stored_as_bytes_under_its_true_name(path):
    tensor = torch.complex(noise(3).double(), noise(3, seed=1).double())
    ckpt.save({"z": tensor, "flag": torch.tensor([True]), "half": noise(3).bfloat16()}, path)

    with safe_open(data_files(path)[0], "pt") as file:
        stored = {name.rpartition("@")[0]: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    assert (stored["z"].dtype, bits(stored["z"])) == (torch.uint8, bits(tensor))
    assert (stored["flag"].dtype, stored["half"].dtype) == (torch.bool, torch.bfloat16)
    assert "complex128" in (path / "manifest.json").read_text()


def test_a_copied_folder_is_a_checkpoint(path, tmp_path):
    state = {"w": noise(3), "step": 1}
    ckpt.save(state, path)

    shutil.copytree(path, tmp_path / "copy")
    shutil.rmtree(path)

    assert_same(ckpt.read(tmp_path / "copy"), state)


def test_nothing_stored_is_a_pickle(path):
    state = {"w": noise(4), "own": ckpt.PerRank({1, 2}), "betas": (0.9, 0.99), "raw": b"bytes"}
    refuse = mock.Mock(side_effect=AssertionError("pickle was used"))

    with mock.patch.multiple(pickle, loads=refuse, load=refuse, Unpickler=refuse), mock.patch("torch.load", refuse):
        ckpt.save(state, path)
        ckpt.load(state, path)

    refuse.assert_not_called()
    assert isinstance(json.loads((path / "manifest.json").read_text()), dict)
    assert all(load_file(path / name) for name in names(path) - {"manifest.json"})


@on_ranks(2)
def test_per_rank_values_stay_out_of_the_manifest(path):
    ckpt.save({"own": ckpt.PerRank(f"needle {dist.get_rank()}" * 1000)}, path)

    assert (path / "manifest.json").stat().st_size < 2000


@on_ranks(2)
def test_a_rank_writes_one_file_with_its_tensors_and_its_values(path):
    ckpt.save({"w": own_slice("w", noise(4)), "own": ckpt.PerRank(f"needle {dist.get_rank()}"), "raw": b"xy"}, path)

    assert len(names(path)) == 3
    assert bits(load_file(data_files(path)[dist.get_rank()])["value:own"]) == b'"needle %d"\n' % dist.get_rank()


def test_a_value_and_a_shard_that_would_have_one_name_are_both_kept(path):
    state = {"value:a": noise(3), "a@0": b"not the tensor"}
    ckpt.save(state, path)

    assert_same(ckpt.read(path), state)


def test_a_backend_that_has_ours_write_its_tensors_finds_nothing_else_among_them(path):
    strategy = SafetensorsSaveStrategy()
    strategy.backend = "of another name"
    ckpt.save({"w": noise(3), "raw": b"xy"}, path, strategy=strategy)

    assert load_file(data_files(path)[0]).keys() == {"w@0", "checksums"}
    assert_same(ckpt.read(path), {"w": noise(3), "raw": b"xy"})


def test_a_flipped_bit_anywhere_is_caught(path):
    state = {"w": noise(5), "odd": torch.ones(3, dtype=torch.uint8), "step": 12, "own": ckpt.PerRank("mine")}
    ckpt.save(state, path)

    unnoticed = []
    for file in path.iterdir():
        content = file.read_bytes()
        # Alignment padding is long and uniform, so a stride covers it.
        offsets = [at for at in range(len(content)) if at % 97 == 0 or len(set(content[max(at - 8, 0) : at + 8])) > 1]
        for offset in offsets:
            flip_bit(file, offset)
            try:
                ckpt.load(state, path)
                unnoticed.append((file.name, offset))
            except ckpt.CorruptCheckpointError:
                pass
            flip_bit(file, offset)

    assert unnoticed == []


def test_a_checksum_error_names_the_file_and_the_key(path):
    ckpt.save({"a": noise(3 * MIB), "layers": {"up": noise(3 * MIB, seed=1)}}, path)
    [(file, extent)] = pieces(path, "layers.up")
    flip_bit(file, extent[len(extent) // 2])

    with pytest.raises(ckpt.CorruptCheckpointError, match=rf"(?s){file.name}.*layers\.up"):
        ckpt.read(path)


def test_a_partial_read_touches_only_its_blocks_and_verifies_them(path):
    whole = noise(64, MIB // 4)
    ckpt.save({"w": whole}, path)
    [(file, extent)] = pieces(path, "w")
    row = ckpt.ShardedTensor.from_rank_offsets("w", torch.zeros(1, MIB // 4), (0, 33, 64))
    flip_bit(file, extent[0])

    with counting_reads() as reads:
        ckpt.load({"w": row}, path)
    assert_same(row.data, whole[33:34])
    assert MIB <= sum(reads) <= 17 * MIB

    flip_bit(file, extent[33 * MIB + 5])
    with pytest.raises(ckpt.CorruptCheckpointError):
        ckpt.load({"w": row}, path)


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "emptied": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "cut in half": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_lost_or_truncated_data_file_is_corruption(path, damage):
    ckpt.save({"w": noise(10_000)}, path)
    [file] = data_files(path)
    DAMAGE[damage](file)

    with pytest.raises(ckpt.CorruptCheckpointError, match=file.name):
        ckpt.read(path)


def test_a_well_formed_data_file_from_another_save_is_corruption(path, tmp_path):
    ckpt.save({"w": noise(4)}, path)
    ckpt.save({"w": noise(4, seed=1)}, tmp_path / "other")
    shutil.copy(data_files(tmp_path / "other")[0], data_files(path)[0])

    with pytest.raises(ckpt.CorruptCheckpointError):
        ckpt.read(path)
