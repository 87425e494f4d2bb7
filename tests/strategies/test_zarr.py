"""What only the zarr backend promises. The oracle is the zarr library; test_backends.py has the rest."""

import json
import math
import random
import re
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import zarr
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Shard

import ckpt
from ckpt.core.box import Box, boxes_of_range
from ckpt.core.memory import TORCH_DTYPE
from ckpt.strategies import FullyParallelSaveStrategyWrapper, ZarrSaveStrategy
from ckpt.strategies.zarr.grid import Grid
from ckpt.strategies.zarr.names import node_names
from tests.fixtures.version_1 import ZARR, tied_state
from tests.support.boxes import cells, shapes, tilings
from tests.support.disk import before, disk_full, flip_bit
from tests.support.ranks import gather, on_ranks
from tests.support.states import MIB, assert_same, bits, distributed, mesh_of, noise
from tests.support.strategies import tapping


def read_with_zarr(path):
    """Each tensor by its key, decoded as docs/zarr.md says."""
    with warnings.catch_warnings(action="error"):
        arrays = dict(zarr.open_group(path, mode="r").arrays())
    tensors = {}
    for name, array in arrays.items():
        assert zarr.open_array(path / name, mode="r").metadata == array.metadata
        tensors[array.attrs["key"]] = torch.as_tensor(array[...]).view(getattr(torch, array.attrs["dtype"]))
    return tensors


def chunk_files(path, name="*"):
    return sorted(path.glob(f"{name}/c*"))


def shards_of(key, whole, boxes):
    parts = [(box, whole[box.slices(Box.whole(whole.shape))].clone()) for box in boxes]
    return [ckpt.ShardedTensor(key, part, whole.dtype, tuple(whole.shape), box) for box, part in parts]


@pytest.mark.parametrize("backend", ["zarr", "zarr-zstd"])
def test_zarr_reads_every_dtype_and_shape_bit_for_bit(path, backend):
    raw = torch.arange(96, dtype=torch.uint8).view(2, 48)
    state = {name: (raw % 2 if name == "bool" else raw).clone().view(dtype) for name, dtype in TORCH_DTYPE.items()}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "several chunks": noise(1201, 1000)}

    ckpt.save(state, path, backend=backend)

    found, group = read_with_zarr(path), zarr.open_group(path, mode="r")
    assert found.keys() == state.keys()
    for key, tensor in state.items():
        assert_same(found[key], tensor, key)
    stored_as = {name: str(group[name].dtype) for name in ("float16", "complex64", "bfloat16", "float8_e4m3fn")}
    assert list(stored_as.values()) == ["float16", "complex64", "uint16", "uint8"]


def test_neither_side_needs_the_other_installed(path):
    def run(absent, code):
        script = f"import sys; sys.modules.update(dict.fromkeys({absent})); {code}"
        return subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout

    run(
        ["zarr", "numcodecs"],
        "import ckpt, ckpt.strategies, torch; assert 'ckpt.strategies.zarr' not in sys.modules; "
        "ckpt.save({'model': {'w': torch.arange(3)}}, sys.argv[1], backend='zarr'); ckpt.read(sys.argv[1])",
    )

    assert run(["ckpt", "torch"], "import zarr; print(zarr.open_group(sys.argv[1])['model.w'][:])") == "[0 1 2]\n"


def test_compression_without_the_extra_says_what_to_install(path):
    with mock.patch.dict(sys.modules, numcodecs=None):
        with pytest.raises(ckpt.CheckpointError, match=r"pip install '\.\[zarr\]'"):
            ckpt.save({"w": noise(3)}, path, backend="zarr-zstd")
        with pytest.raises(ckpt.CheckpointError, match=r"pip install '\.\[zarr\]'"):
            ckpt.read(ZARR)


def test_compression_is_off_unless_asked_for(tmp_path):
    state = {"w": torch.ones(MIB // 4)}
    ckpt.save(state, tmp_path / "plain", backend="zarr")
    ckpt.save(state, tmp_path / "level", strategy=FullyParallelSaveStrategyWrapper(ZarrSaveStrategy(zstd_level=9)))

    assert chunk_files(tmp_path / "plain")[0].read_bytes() == bits(state["w"])
    assert chunk_files(tmp_path / "level")[0].stat().st_size < 1000
    assert zarr.open_group(tmp_path / "level", mode="r")["w"].compressors[0].level == 9
    with pytest.raises(ckpt.CheckpointError, match="zstd_level"):
        ZarrSaveStrategy(zstd_level=23)


def test_any_key_is_one_node_inside_the_folder(path):
    keys = ["a/b", "a\\b", "..", ".", "", "../up", "zarr.json", "Manifest.json", "__x", "w", "W", "~57", "é", "a\0"]
    keys += ["huggingface", "attempt-0123456789ab.claim.json", "rank0-0123456789ab.safetensors", "x" * 300, "x" * 301]
    state = {key: torch.tensor([number]) for number, key in enumerate(keys)}

    ckpt.save(state, path, backend="zarr")

    assert_same(read_with_zarr(path), state)
    assert_same(ckpt.read(path), state)
    assert list(path.parent.iterdir()) == [path]
    assert {"a~2fb", "~2e.", "~", "~7aarr.json", "~5f_x", "w", "~57", "~7e57"} < {file.name for file in path.iterdir()}


@given(st.sets(st.text("aA~41._/é\ud800", max_size=4) | st.text(max_size=300)))
def test_node_names_are_valid_and_differ_in_more_than_case(keys):
    names = list(node_names(keys).values())

    assert len({name.lower() for name in names}) == len(keys)
    assert all(re.fullmatch(r"(?!\.|__)[A-Za-z0-9_.~-]{1,200}", name) for name in names)


def test_a_tied_tensor_is_stored_once_and_named_in_the_group(path):
    weight = noise(3)
    ckpt.save({"lora_A": weight, "head": weight}, path, backend="zarr")

    group = zarr.open_group(path, mode="r")
    assert (list(group.array_keys()), group.attrs["tied"]) == (["lora_A"], {"head": "lora_A"})


@given(shapes.flatmap(lambda shape: st.tuples(st.just(shape), tilings(shape))), st.integers(1, 30))
def test_a_grid_along_the_shards_puts_each_chunk_inside_one(tiling, max_numel):
    shape, boxes = tiling
    grid = Grid.along(boxes, shape, max_numel)

    for box in boxes:
        assert sorted(cell for chunk in grid.chunks(box) for cell in cells(grid.clip(chunk))) == cells(box)
    assert math.prod(grid.chunk) <= 8 * max_numel


@pytest.mark.parametrize("shape", [(50257, 768), (128256, 4096), (2 * 10007, 4096), (64, 1408, 2048), (1 << 26,)])
@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_chunks_of_large_uneven_shards_are_a_few_mib(shape, ranks):
    rows = -(-shape[0] // ranks)
    boxes = [Box((a, *[0] * len(shape[1:])), (min(rows, shape[0] - a), *shape[1:])) for a in range(0, shape[0], rows)]

    assert MIB // 4 <= math.prod(Grid.along(boxes, shape, MIB).chunk) <= 8 * MIB


@on_ranks(3)
def test_uneven_shards_and_replicas_need_no_traffic_and_no_chunk_has_two_writers(path):
    whole = {"rows": noise(100, 7), "columns": noise(5, 11), "few": noise(2, 3), "replicated": noise(5003, 101)}
    state = {key: distributed(whole[key], mesh_of(), Shard(int(key == "columns"))) for key in list(whole)[:3]}
    written = []

    with tapping() as traffic, before("create", lambda name, size: written.append(name)):
        ckpt.save(whole | state, path, backend="zarr")

    assert traffic.sent == traffic.broadcasts == []
    everyones = [name for names in gather(written) for name in names]
    assert len(everyones) == len(set(everyones))
    assert any(name.startswith("replicated/c") for name in written)
    assert len(chunk_files(path, "rows")) == 3 and len(chunk_files(path, "replicated")) < 12
    assert_same(read_with_zarr(path), whole)


@on_ranks(3)
def test_ragged_edges_move_to_their_chunks_owner_before_the_save_returns(tmp_path):
    rank, whole = dist.get_rank(), {"rows": noise(30_011, 64), "flat": noise(301, 53).bfloat16()}
    rows, flat = [0, 9_973, 20_002, 30_011], [0, 5_000, 11_111, 301 * 53]

    def state():
        box = Box((rows[rank], 0), (rows[rank + 1] - rows[rank], 64))
        ranges = boxes_of_range((301, 53), flat[rank], flat[rank + 1])
        return {"rows": shards_of("rows", whole["rows"], [box]), "flat": shards_of("flat", whole["flat"], ranges)}

    with tapping() as foreground:
        pending = ckpt.async_save(state(), tmp_path / "background", backend="zarr")
    with tapping() as background:
        pending.result()
    ckpt.save(state(), tmp_path / "cached plan", backend="zarr")
    ZarrSaveStrategy().save(state(), tmp_path / "strategy alone")

    assert 0 < sum(gather(sum(foreground.sent))) < whole["rows"].nbytes / 10
    assert background.sent == background.received == []
    for path in tmp_path.iterdir():
        assert len(chunk_files(path, "rows")) < 20 and len(chunk_files(path, "flat")) < 10
        assert_same(read_with_zarr(path), whole)
        assert_same(ckpt.read(path), whole)
    with pytest.raises(ckpt.CheckpointError, match="gap"):
        ZarrSaveStrategy().save(state() if rank < 2 else {}, tmp_path / "gap")


@on_ranks(3)
def test_any_tiling_with_any_replicas_is_stored_whole(path):
    dice, whole, state = random.Random(0), {}, {}  # The same throws on every rank.
    for key in map(str, range(16)):
        shape = tuple(dice.randint(20, 60) for _ in range(dice.randint(1, 3)))
        boxes = [Box.whole(shape)]
        for _ in range(4):
            boxes += boxes.pop(dice.randrange(len(boxes))).split(dice.randint(2, 3))
        whole[key], state[key] = noise(*shape, seed=int(key)), []
        for shard in shards_of(key, whole[key], boxes):
            holders = dice.sample(range(3), dice.randint(1, 3))
            if dist.get_rank() in holders:
                state[key].append(shard.with_data(shard.data, holders.index(dist.get_rank())))

    FullyParallelSaveStrategyWrapper(ZarrSaveStrategy()).save(state, path)

    assert_same(read_with_zarr(path), whole)
    assert_same(ckpt.read(path), whole)


@on_ranks(2)
def test_the_manifest_lists_one_index_for_each_rank_and_no_chunks(path):
    ckpt.save({f"w{i}": distributed(noise(4), mesh_of()) for i in range(20)}, path, backend="zarr")

    manifest = json.loads((path / "manifest.json").read_text())
    indexes = {f"rank{rank}-{manifest['attempt']}.chunks.json" for rank in range(2)}
    assert {file["name"] for file in manifest["files"]} == {"zarr.json", *indexes}
    assert manifest["folders"] == [f"w{i}" for i in range(20)]


def test_a_chunk_of_another_tensor_is_caught(path):
    ckpt.save({"a": noise(8), "b": noise(8, seed=1)}, path, backend="zarr")
    (path / "a/c.0").write_bytes((path / "b/c.0").read_bytes())

    with pytest.raises(ckpt.CorruptCheckpointError, match=r"a/c\.0 fails its checksum in 'a'"):
        ckpt.read(path)
    assert_same(ckpt.read(path, select="b"), {"b": noise(8, seed=1)})


def test_a_partial_load_reads_only_its_own_chunks(path):
    whole = noise(2048, 1024)
    ckpt.save({"w": whole}, path, backend="zarr")
    flip_bit(path / "w/c.0.0", 0)
    [shard] = shards_of("w", torch.zeros_like(whole), [Box((2000, 5), (10, 10))])

    ckpt.load({"w": shard}, path)

    assert_same(shard.data, whole[2000:2010, 5:15])


def test_the_group_does_not_open_before_all_chunks_are_there(path):
    created = []
    with before("create", lambda name, size: created.append(name)):
        ckpt.save({"a": noise(3), "b": noise(3)}, path, backend="zarr")

    assert created[-1] == "zarr.json"


@pytest.mark.parametrize("name", ["zarr.json", "w/mine.txt"])
def test_files_that_are_in_the_way_are_refused_and_kept(path, name):
    (path / name).parent.mkdir(parents=True)
    (path / name).write_text("mine")

    with pytest.raises(ckpt.CheckpointError, match="in the way"):
        ckpt.save({"w": noise(3)}, path, backend="zarr")

    assert (path / name).read_text() == "mine"


def test_an_empty_folder_that_a_kill_left_is_not_in_the_way(path):
    (path / "w").mkdir(parents=True)

    ckpt.save({"w": noise(3)}, path, backend="zarr")

    assert_same(read_with_zarr(path), {"w": noise(3)})


def test_a_failed_save_takes_its_arrays_away(path):
    with before("create", lambda name, size: name == "zarr.json" and disk_full()), pytest.raises(ckpt.CheckpointError):
        ckpt.save({"w": noise(3)}, path, backend="zarr")

    assert not path.exists()


def test_version_1_stays_readable():
    assert_same(ckpt.read(ZARR), tied_state("a/b"))
    assert_same(read_with_zarr(ZARR), {key: tied_state("a/b")[key] for key in ("rows", "a/b")})
