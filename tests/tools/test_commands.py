"""Listing, show, verify, diff, convert and gc."""

import re
import shutil

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckpt
from tests.support.disk import age, before, data_files, flip_bit, names, pieces
from tests.support.ranks import run_ranks
from tests.support.runs import die_while_saving, files_under, flip_a_weight, folder_of, save_steps, stamped

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def layers():
    weights = {f"layers.{index}.weight": torch.arange(70.0).view(10, 7) + index for index in range(12)}
    return {"model": weights | {"norm": torch.ones(5, dtype=torch.bfloat16)}, "extra": {"epoch": 3, "name": "first"}}


@pytest.fixture(scope="module")
def saved_by_ranks(tmp_path_factory):
    """`layers()`, split by rows in "0" and by columns in "1"."""
    folder = tmp_path_factory.mktemp("layouts")

    def save():
        mesh = init_device_mesh("cpu", (2,))
        for dimension in (0, 1):
            state = layers()
            for name in state["model"].keys() - {"norm"}:
                whole = state["model"][name]
                state["model"][name] = distribute_tensor(whole, mesh, [Shard(dimension)], src_data_rank=None)
            ckpt.save(state, folder / str(dimension))

    run_ranks(2, save)
    return folder


@pytest.fixture
def sharded(saved_by_ranks, path):
    return shutil.copytree(saved_by_ranks / "0", path)


@pytest.fixture
def run(tmp_path):
    """Steps 10 and 20 are committed, 30 is damaged and 40 unfinished."""
    root = tmp_path / "run"
    save_steps(root, [10, 20, 30], [0.75, float("nan"), 0.25])
    die_while_saving(root, 40)
    data_files(folder_of(root, 30))[0].unlink()
    return root


def line_with(text, word):
    (line,) = [line for line in text.splitlines() if word in line]
    return line


def test_a_run_lists_its_steps(cli, run):
    text = cli(run).out
    assert re.search(r"10 .*committed", line_with(text, "0.75"))
    assert re.search(r"30 .*damaged", line_with(text, "0.25"))
    assert re.search(r"40 .*unfinished", text)


def test_a_run_names_the_step_that_a_resume_picks(cli, run):
    outcome = cli(run, "--json")
    first = outcome.json["steps"][0]
    assert outcome.code == 1
    assert first["time"] and first["ranks"] == 1
    assert first["bytes"] == sum(file.stat().st_size for file in folder_of(run, 10).glob("rank*"))
    with ckpt.CheckpointManager(stamped(0), root=run) as manager, pytest.warns(match="Step 30"):
        assert outcome.json["resume"] == manager.resume() == 20


def test_repeated_layers_are_folded(cli, sharded):
    text = cli(sharded).out
    assert re.search(r"float32.*10\D+7", line_with(text, "weight"))
    assert "bfloat16" in line_with(text, "norm")
    assert "layers.{0..11}.weight" in text and "extra" in text
    assert "2 x 1" in line_with(text, "weight")


def test_the_bars_show_the_bytes_of_each_rank(cli, sharded):
    written = [sum(file.stat().st_size for file in sharded.glob(f"rank{rank}-*")) for rank in range(2)]
    assert cli(sharded, "--json").json["bytes_per_rank"] == written
    assert len(re.findall("█+", cli(sharded).out)) == 2


def test_the_tree_of_another_format_gives_its_size(cli, tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1000)}, tmp_path / "model.safetensors")
    assert cli(tmp_path, "--json").json["bytes"] == 4000


def test_a_layer_that_differs_is_not_folded_away(cli, path):
    state = layers()
    state["model"]["layers.5.weight"] = torch.ones(123, 7)
    ckpt.save(state, path)
    assert re.search(r"123\D+7", cli(path).out)


def test_match_narrows_the_tree(cli, sharded):
    text = cli(sharded, "--match", "*norm*").out
    assert "bfloat16" in text and "weight" not in text and "extra" not in text


def test_the_tree_needs_no_tensor_data(cli, sharded):
    expected = cli(sharded)
    for file in data_files(sharded):
        file.write_bytes(bytes(file.stat().st_size))
    assert cli(sharded) == expected


def test_show_prints_a_value(cli, sharded):
    assert "first" in cli("show", sharded, "extra.name").out


def test_show_prints_a_slice_across_ranks_with_its_statistics(cli, sharded):
    expected = layers()["model"]["layers.3.weight"][3:8, -2:]
    shown = cli("show", sharded, "model.layers.3.weight[3:8,-2:]", "--json").json
    assert shown["values"] == expected.tolist()
    assert [shown[name] for name in ("min", "max", "mean", "nan")] == [
        expected.min(),
        expected.max(),
        expected.mean(),
        0,
    ]


def test_show_counts_nans_and_takes_any_tensor(cli, path):
    odd = [torch.tensor(2), torch.zeros(0, 3), torch.tensor([True]), torch.tensor([1j]), torch.ones(30, 30).bfloat16()]
    ckpt.save({"x": torch.tensor([1, torch.nan, 3, torch.nan]), "odd": odd}, path)
    shown = cli("show", path, "x", "--json").json
    assert (shown["mean"], shown["nan"]) == (2, 2)
    assert [cli("show", path, f"odd.{index}", "--json").json["max"] for index in range(5)] == [2, None, 1, 1, 1]


@pytest.mark.parametrize("index", ["10", "0,0,0", "a:b", "::0"])
def test_show_refuses_a_bad_slice(cli, sharded, index):
    assert index in cli("show", sharded, "model.layers.3.weight", "--slice", index).refusal()


def test_show_refuses_an_unknown_key(cli, sharded):
    assert "model.nrom" in cli("show", sharded, "model.nrom").refusal()


def test_verify_names_every_bad_file_and_tensor(cli, sharded):
    assert cli("verify", sharded).code == 0
    damaged = [("model.layers.2.weight", 0), ("model.layers.7.weight", 0), ("model.layers.9.weight", 1)]
    for key, rank in damaged:
        file, extent = pieces(sharded, key)[rank]
        flip_bit(file, extent.start)
    outcome = cli("verify", sharded)
    assert outcome.code == 1
    for key, rank in damaged:
        assert data_files(sharded)[rank].name in line_with(outcome.text, key)
    assert "layers.3." not in outcome.text


@pytest.mark.parametrize("harm", ["first byte", "last byte", "cut", "deleted"])
def test_verify_covers_every_file(cli, sharded, harm):
    for file, content in files_under(sharded).items():
        if harm == "deleted":
            file.unlink()
        elif harm == "cut":
            file.write_bytes(content[:-1])
        else:
            flip_bit(file, 0 if harm == "first byte" else len(content) - 1)
        outcome = cli("verify", sharded)
        assert outcome.code == 1 and file.name in outcome.text, outcome
        file.write_bytes(content)


def test_verify_checks_each_step_of_a_run(cli, tmp_path):
    save_steps(tmp_path, [1, 2, 3])
    assert cli("verify", tmp_path).code == 0
    file = flip_a_weight(folder_of(tmp_path, 2))
    outcome = cli("verify", tmp_path)
    assert outcome.code == 1 and file.name in outcome.text


def test_finite_finds_nan_and_inf(cli, path):
    bad = {"has_nan": torch.tensor([1, torch.nan]), "has_inf": torch.tensor(-torch.inf).bfloat16()}
    bad["has_nan8"] = torch.tensor([torch.nan]).to(torch.float8_e4m3fn)
    ckpt.save({**bad, "sound": torch.tensor([1e300], dtype=torch.float64), "whole": torch.arange(2)}, path)
    assert cli("verify", path).code == 0
    outcome = cli("verify", path, "--finite")
    assert outcome.code == 1 and all(key in outcome.text for key in bad) and "sound" not in outcome.text


def test_verify_says_when_a_format_has_no_checksums(cli, tmp_path):
    safetensors.torch.save_file(layers()["model"], tmp_path / "model.safetensors")
    outcome = cli("verify", tmp_path)
    assert outcome.code == 0 and "no checksums" in outcome.text


def test_verify_does_not_call_a_damaged_dcp_checkpoint_readable(cli, path):
    dcp.save(layers(), checkpoint_id=path)
    (file,) = path.glob("*.distcp")
    file.write_bytes(bytes(file.stat().st_size))
    outcome = cli("verify", path)
    assert outcome.code == 1 and file.name in outcome.out and "could be read" not in outcome.out


def test_diff_sees_through_layouts_and_formats(cli, saved_by_ranks, path):
    dcp.save(layers(), checkpoint_id=path)
    assert cli("diff", saved_by_ranks / "0", saved_by_ranks / "1").code == 0
    assert cli("diff", saved_by_ranks / "1", path).code == 0


def test_diff_names_keys_shapes_dtypes_and_largest_differences(cli, sharded, tmp_path):
    state = layers()
    model = state["model"]
    model["added"], model["norm"], state["extra"]["epoch"] = model.pop("layers.1.weight"), model["norm"].half(), 4
    model["layers.2.weight"] = torch.ones(123, 7)
    model["layers.3.weight"][9, 6] += 0.375
    ckpt.save(state, tmp_path / "changed")
    code, text, _ = cli("diff", sharded, tmp_path / "changed")
    assert code == 1
    assert all(key in text for key in ["model.added", "layers.1.weight", "extra.epoch"])
    assert "123" in line_with(text, "layers.2.weight") and "bfloat16" in line_with(text, "model.norm")
    assert "0.375" in line_with(text, "layers.3.weight") and "layers.4." not in text


@pytest.mark.parametrize(
    ("a", "b", "code"),
    [
        (torch.tensor([torch.nan, torch.inf]), torch.tensor([torch.nan, torch.inf]), 0),
        (torch.tensor([torch.nan]), torch.tensor([1.0]), 1),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), 1),
        (torch.tensor([1j]), torch.tensor([2j]), 1),
        (torch.tensor([True]), torch.tensor([False]), 1),
        (torch.zeros(0, 2), torch.zeros(0, 2), 0),
        (float("nan"), float("nan"), 0),
        (torch.tensor(1), 1, 1),
    ],
)
def test_diff_is_exact(cli, tmp_path, a, b, code):
    ckpt.save({"x": a}, tmp_path / "a")
    ckpt.save({"x": b}, tmp_path / "b")
    outcome = cli("diff", tmp_path / "a", tmp_path / "b", "--json")
    assert outcome.code == code and outcome.json


@pytest.mark.parametrize("backend", ["safetensors", "zarr", "torch_dist"])
def test_convert_keeps_everything_and_overwrites_nothing(cli, sharded, tmp_path, backend):
    out = tmp_path / "converted"
    assert cli("convert", sharded, out, "--backend", backend).code == 0
    state, written = ckpt.read(out), files_under(out)
    torch.testing.assert_close(state["model"], layers()["model"], rtol=0, atol=0)
    assert state["extra"] == layers()["extra"]
    assert cli("verify", out, "--finite").code == cli("diff", sharded, out).code == cli(out).code == 0
    assert str(out) in cli("convert", sharded, out, "--backend", backend).refusal()
    assert files_under(out) == written


@pytest.mark.parametrize("backend", ["safetensors", "zarr", "torch_dist"])
def test_convert_leaves_nothing_of_a_damaged_source(cli, sharded, tmp_path, backend):
    flip_a_weight(sharded, "model.layers.9.weight")
    assert "layers.9" in cli("convert", sharded, tmp_path / "converted", "--backend", backend).refusal(1)
    assert names(tmp_path) == {sharded.name}


def test_convert_keeps_tensors_of_several_slabs(cli, path, tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt.pipeline.slabs.SLAB_BYTES", 9 << 20)
    state = {name: torch.randn(5001, 1001) for name in "ab"}
    ckpt.save(state, path)
    for backend in ("safetensors", "zarr", "torch_dist"):
        assert cli("convert", path, tmp_path / backend, "--backend", backend).code == 0
        torch.testing.assert_close(ckpt.read(tmp_path / backend), state, rtol=0, atol=0)


def test_a_converted_step_resumes_on_the_ranks_that_saved_it(cli, tmp_path):
    def build(root):
        return ckpt.CheckpointManager(torch.nn.Embedding.from_pretrained(torch.ones(2, 2)), root=tmp_path / root)

    def save():
        torch.manual_seed(torch.distributed.get_rank())
        with build("a") as manager:
            manager.save(5)
        return 5, torch.rand(3).tolist()

    def resume():
        with build("b") as manager:
            return manager.resume(), torch.rand(3).tolist()

    expected = run_ranks(2, save)
    assert cli("convert", folder_of(tmp_path / "a", 5), folder_of(tmp_path / "b", 5)).code == 0
    assert run_ranks(2, resume) == expected


def test_gc_lists_a_dead_attempt_and_deletes_it_only_when_told(cli, run):
    (run / "notes.txt").write_text("mine")
    (folder_of(run, 10) / "manifest.json").unlink()
    everything, dead = files_under(run), files_under(folder_of(run, 40))
    age(everything, minutes=24 * 60)
    outcome = cli("gc", run)
    assert outcome.code == 0 and "step_00000040" in outcome.out and "step_00000020" not in outcome.out
    assert files_under(run) == everything
    assert cli("gc", run, "--delete").code == 0
    assert files_under(run).keys() == everything.keys() - dead.keys()


def test_a_running_save_is_safe_from_gc(cli, tmp_path):
    codes = []

    def collect(name, *_, **__):
        if name == "manifest.json":
            codes.append(cli("gc", tmp_path, "--delete").code)

    with before("put", collect):
        assert save_steps(tmp_path, [1]) == [1]
    assert codes == [0] and cli("verify", tmp_path).code == 0
