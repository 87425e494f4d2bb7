"""A checkpoint's listing shows first what people look for, and `diff` and `show` summarise branches."""

import dataclasses
import re
import subprocess
import sys
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt
from ckpt.core.values import encode_value
from ckpt.tools.highlights import summary
from ckpt.tools.previews import brief, outline
from tests.support.disk import data_files
from tests.support.ranks import run_ranks
from tests.support.runs import folder_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained(layers=3, lr=0.01, bias=True):
    torch.manual_seed(0)
    model = nn.ModuleDict({"layers": nn.Sequential(*(nn.Linear(4, 4, bias) for _ in range(layers)))})
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    model.layers(torch.ones(4)).sum().backward()
    optimizer.step()
    return model, optimizer


def save_step(root, loader=None, batches=3, **settings):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with ckpt.CheckpointManager(model, optimizer, scheduler, root=root, dataloader=loader, **settings) as manager:
        optimizer.step()
        scheduler.step()
        iterator = iter(loader or range(batches))
        for _ in range(batches):
            next(iterator)
        manager.save(7, {"loss": 1.5})
    return folder_of(root, 7)


def row(text, name):
    (found,) = re.findall(rf"^ *{re.escape(name)}  +(.*?) *$", text, re.MULTILINE)
    return found


def test_what_people_look_for_comes_before_the_tree(cli, path):
    extra, metadata = {"tokens": 2**60, "name": "first"}, {"data": {"mix": [0.25, 0.75]}}
    text = cli(save_step(path, DataLoader(range(40), 4), extra=extra, metadata=metadata)).out
    top = text[: text.index("\nkey ")]
    assert row(top, "learning rate") == "0.005"
    assert row(top, "data position") == "after 3 batches of the pass"
    assert row(top, "metrics") == "loss=1.5"
    assert (row(top, "extra.tokens"), row(top, "extra.name")) == (str(2**60), '"first"')
    assert row(top, "metadata.data") == '{"mix": [0.25, 0.75]}'
    assert '"gamma": 0.5' in row(text, "lr_scheduler")
    assert not re.search(r"\bvalue\b", text.partition("\n")[2])


def test_values_are_read_from_their_files_without_torch(path):
    step = save_step(path, DataLoader(range(40), 4, shuffle=True), extra={"best": np.float32(0.25)})
    command = [sys.executable, "-X", "importtime", "-m", "ckpt.tools", step]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert row(done.stdout, "extra.best") == "0.25" and "after 3 batches" in done.stdout
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def in_epoch_2(sampler):
    sampler.set_epoch(2)
    return sampler


@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 0), (StatefulDataLoader, 0), (StatefulDataLoader, 1)])
@pytest.mark.parametrize("elastic", [False, True])
def test_the_data_position_is_that_of_the_training_and_not_of_the_prefetch(cli, path, kind, workers, elastic):
    data = list(range(40))
    sampler = in_epoch_2(ckpt.ElasticSampler(data) if elastic else DistributedSampler(data, 1, 0))
    step = save_step(path, kind(data, 4, sampler=sampler, num_workers=workers))
    expected = "after 12 of the 40 samples of epoch 2" if elastic else "after 3 batches of epoch 2"
    assert cli(step, "--json").json["data_position"] == expected


@pytest.mark.parametrize("lr", [0.125, np.float64(0.125), torch.tensor(0.125)], ids=["float", "numpy", "tensor"])
def test_a_learning_rate_may_be_of_any_type(cli, path, lr):
    model, optimizer = trained()
    optimizer.param_groups[0]["lr"] = lr
    ckpt.save({"model": model, "adam": optimizer}, path)
    assert cli(path, "--json").json["learning_rates"] == [0.125]


def test_without_an_optimizer_the_scheduler_gives_the_learning_rate(cli, path, tmp_path):
    assert cli("strip", save_step(path), tmp_path / "small").code == 0
    assert row(cli(tmp_path / "small").out, "learning rate") == "0.005"


@pytest.mark.parametrize("form", ["ckpt", "dcp", "torch.save"])
def test_optimizer_state_folds_to_a_line_for_each_field(cli, tmp_path, form):
    model, optimizer = trained()
    state, path = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "saved.pt"
    if form == "ckpt":
        ckpt.save({"model": model, "optimizer": optimizer}, path := tmp_path / "saved")
    elif form == "dcp":
        dcp.save(state, checkpoint_id=(path := tmp_path / "saved"))
    else:
        torch.save(state, path)
    text = cli(path).out
    assert re.fullmatch(r"6 float32 tensors .* 240 bytes", row(text, "exp_avg_sq"))
    assert row(text, "learning rate") == "0.01"
    assert "float32 [4, 4]" in cli(path, "--match", "optimizer.state").out


def test_the_fields_of_megatron_and_torchtitan_fold_too(cli, path):
    names = ["layers.0.weight", "layers.0.bias", "head.weight"]
    state = {f"optimizer.state.exp_avg.{name}": torch.ones(2) for name in names}
    state |= {f"optimizer.param_groups.{name}.lr": 0.5 for name in names}
    ckpt.save(state, path)
    text = cli(path).out
    assert row(text, "state.exp_avg.*").startswith("3 float32 tensors")
    assert (row(text, "param_groups.*.lr"), row(text, "learning rate")) == ("3 values", "0.5")


def test_a_value_that_cannot_be_read_does_not_end_the_listing(cli, path):
    ckpt.save({"w": torch.ones(2), "blob": b"bytes"}, path)
    for file in data_files(path):
        file.write_bytes(bytes(file.stat().st_size))
    outcome = cli(path)
    assert outcome.code == 0 and "damaged" in row(outcome.out, "blob")
    assert "checksum" in cli("show", path, "blob").refusal(1)


def test_long_values_are_cut_and_show_prints_them_whole(cli, path):
    metadata = {f"setting{index}": "x" * 500 for index in range(40)}
    step = save_step(path, extra={f"item{index}": index for index in range(40)}, metadata=metadata)
    text = cli(step).out
    assert max(len(line.rstrip()) for line in text.splitlines()) < 200 and text.count("and 24 more") == 2
    assert cli("show", step, "metadata", "--json").json["value"] == metadata
    assert cli("show", step, "extra", "--json").json["value"]["item39"] == 39


@dataclasses.dataclass
class Settings:
    depth: int


def test_show_abbreviates_long_bytes_except_in_json(cli, path):
    long = bytes(5000)
    value = {"seed": long, "deep": [(OrderedDict(a=deque([long])),)], "short": b"four"}
    ckpt.save({"loader": value}, path)
    text = cli("show", path, "loader").out
    assert text.count("<5,000 bytes") == 2 and "b'four'" in text and len(text) < 400
    assert cli("show", path, "loader", "--json").json["value"] == repr(value)


@pytest.fixture(scope="module")
def differing(tmp_path_factory):
    """A checkpoint with one tensor that two ranks agree on, and three that they do not."""
    folder = tmp_path_factory.mktemp("differing") / "saved"

    def save():
        rank = dist.get_rank()
        model = {f"layers.{index}.mean": torch.full((4,), float(rank)) for index in range(2)}
        model |= {"count": torch.tensor(rank), "weight": torch.ones(3)}
        ckpt.save({"model": model, "place": ckpt.PerRank({"at": rank})}, folder)

    run_ranks(2, save)
    return folder


def test_the_listing_counts_and_sizes_tensors_that_differed_between_ranks(cli, differing, monkeypatch):
    text = cli(differing).out
    assert "4 tensors (3 differed between ranks)" in text
    assert re.fullmatch(r"float32 \[4\] +per rank +32 bytes", row(text, "layers.{0..1}.mean"))
    assert row(text, "model") == "52 bytes"
    values = cli(differing, "--json").json["values"]
    assert values["model.count"] == {"per_rank": True, "dtype": "int64", "shape": [], "bytes": 8}
    monkeypatch.setattr("ckpt.tools.previews._MOST_LOCAL_READS", 1)
    assert "leave out any tensors among 3 more per-rank keys" in cli(differing).out


@pytest.mark.parametrize("key", ["model.layers.0.mean[:2]", "model", "place", "place.at"])
def test_show_says_whose_value_it_prints(cli, differing, key):
    assert "differed between ranks. This is rank 0's" in cli("show", differing, key).out
    (note,) = cli("show", differing, key, "--rank", 1, "--json").json["notes"]
    assert "rank 1's" in note
    assert "differed" not in cli("show", differing, "model.weight").out


@pytest.mark.parametrize(
    "own",
    [
        {"trainer": {"global_step": 60}, "loss": ckpt.PerRank((276.5, 0))},
        {"accelerator": {"step": 276}, "lr_scheduler_1": {"last_epoch": 3}},
    ],
    ids=["Trainer", "Accelerate"],
)
def test_a_plug_ins_bookkeeping_is_not_among_the_highlights(cli, path, own):
    own = own | {"scaler": {"scale": 2.0}}
    ckpt.save({"w": torch.ones(2), "extra": {"tokens": 5}, **own}, path)
    top, tree = cli(path).out.partition("\n")[2].split("\nkey ")
    assert row(top, "extra.tokens") == "5" and "276" not in tree
    assert all(name not in top and row(tree, name) for name in own)


def test_a_loss_of_the_users_own_is_among_the_highlights(cli, path):
    ckpt.save({"w": torch.ones(2), "loss": 0.25, "accelerator": "tpu"}, path)
    top = cli(path).out.split("\nkey ")[0]
    assert (row(top, "loss"), row(top, "accelerator")) == ("0.25", '"tpu"')


def test_a_step_that_parameters_share_is_called_tied(cli, path):
    step = torch.tensor(3.0)
    ckpt.save({"optimizer": {"state": {name: {"step": step} for name in "ab"}}}, path)
    assert re.fullmatch(r"2 float32 tensors \(1 tied\) +whole +4 bytes", row(cli(path).out, "optimizer.state.*.step"))


def test_a_match_of_nothing_is_said(cli, path):
    ckpt.save({"model": {"w": torch.ones(2)}}, path)
    outcome, note = cli(path, "--match", "modle"), "No key matches 'modle'. The checkpoint holds 'model'."
    assert outcome.code == 0 and outcome.out.splitlines()[-1] == note
    assert cli(path, "--match", "modle", "--json").json["notes"] == [note]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ((1, None, float("nan")), "[1, None, nan]"),
        (OrderedDict({3: deque([True])}), '{"3": [True]}'),
        (Settings(2), '{"depth": 2}'),
        (Path("/data"), '"/data"'),
        (b"four", "(4 bytes)"),
        (torch.ones(2, 3), "float32 [2, 3]"),
        (np.int64(-5), "-5"),
        (10**5000, "a very large int"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_in_short(value, text):
    encoded = encode_value(value, "key")
    assert brief(outline(encoded.tree, encoded.raw), 80) == text


@pytest.mark.parametrize("tree", [{}, {"a": 1, "b": 2}, {"int": "z"}, {"pairs": [1]}, {"raw": [0, 10**400]}])
def test_malformed_typed_json_is_only_a_remark(tree):
    assert outline(tree) == "(malformed)"


def test_keys_inside_keys_do_not_multiply_the_size_of_an_outline():
    tree = "\\" * 10
    for _ in range(16):
        tree = {"pairs": [[tree, 0]]}
    assert len(str(outline(tree))) < 1000


WORDS = st.sampled_from(
    [
        "int",
        "float",
        "dict",
        "pairs",
        "deque",
        "instance",
        "raw",
        "tensor",
        "dense",
        "float32",
        "ndarray",
        "range",
        "place",
        "sizes",
        "position",
        "elastic_sampler",
        "samples",
        "tracked_loader",
        "taken",
        "is_over",
        "epochs",
        "_iterator_finished",
        "_num_yielded",
    ]
)
TREES = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


@settings(deadline=None)
@given(TREES)
def test_any_json_can_be_put_in_short(tree):
    assert summary(outline(tree, bytes(8)), 40) and summary(tree, 40)


def test_diff_summarises_what_only_one_side_has(cli, tmp_path):
    model, optimizer = trained(12)
    ckpt.save({"model": model, "optimizer": optimizer}, tmp_path / "a")
    ckpt.save({"model": trained(9, bias=False)[0]}, tmp_path / "b")
    text = cli("diff", tmp_path / "a", tmp_path / "b").out
    assert row(text, "optimizer").startswith("72 tensors and ")
    assert row(text, "model.layers.{9..11}") == "6 tensors, 240 bytes"
    assert row(text, "model.layers.{0..8}.bias") == "9 tensors, 144 bytes"
    assert "model.layers.10.bias" in cli("diff", tmp_path / "a", tmp_path / "b", "--json").json["only_in_a"]


def test_diff_shows_both_values_and_a_line_for_each_field(cli, tmp_path):
    for name, lr in (("a", 0.5), ("b", 0.25)):
        model, optimizer = trained(lr=lr)
        for _ in range(2 if name == "a" else 0):
            optimizer.step()
        ckpt.save({"model": model, "optimizer": optimizer}, tmp_path / name)
    text = cli("diff", tmp_path / "a", tmp_path / "b").out
    assert row(text, "optimizer.param_groups.0.lr") == "0.5 against 0.25"
    assert row(text, "optimizer.state.*.step") == "2"


def test_diff_takes_empty_tensors_of_two_dtypes(cli, tmp_path):
    ckpt.save({"x": torch.zeros(0, 2)}, tmp_path / "a")
    ckpt.save({"x": torch.zeros(0, 2).half()}, tmp_path / "b")
    assert row(cli("diff", tmp_path / "a", tmp_path / "b").out, "x") == "dtype float32 against float16"


def test_a_narrow_terminal_loses_columns_and_no_words(cli, path, monkeypatch):
    step = save_step(path, DataLoader(range(40), 4))
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for target, expected in ((path, "committed  <- resume"), (step, "after 3 batches of the pass")):
        text = re.sub(r"\x1b\[[0-9;]*m", "", cli(target).out)
        assert expected in text and "Too narrow" in text
        assert all(len(line) <= 50 for line in text.splitlines() if str(path) not in line)
