"""What holds for every command: exit codes, paths, JSON, inert text and bounded memory."""

import importlib
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import ckpt
from ckpt.tools.main import main
from tests.support.language_models import tiny_qwen
from tests.support.memory import peak_growth
from tests.support.ranks import run_ranks
from tests.support.runs import folder_of

HOSTILE = "[bold red]x[/nope]:smile:\x1b]0;title\x07\x1b[2J\x9b\r\u202e"


def every_command(path, scratch, key="model.model.norm.weight"):
    return [
        [path],
        ["show", path, key],
        ["verify", path],
        ["diff", path, path],
        ["export", path, f"{scratch}/exported"],
        ["convert", path, f"{scratch}/converted"],
    ]


def save_step(root):
    with ckpt.CheckpointManager(tiny_qwen(), root=root) as manager:
        manager.save(1)


@pytest.fixture
def step(tmp_path):
    save_step(tmp_path / "run")
    return folder_of(tmp_path / "run", 1)


@pytest.mark.parametrize("spelling", ["{}/", "file://{}", "{}/manifest.json", "~/run/step_00000001", "."])
def test_a_path_may_be_spelled_in_many_ways(cli, step, tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(step)
    for command in every_command(spelling.format(step), "~"):
        assert cli(*command).code == 0, command
    assert (tmp_path / "exported" / "model.safetensors").exists()


def test_every_command_takes_an_s3_url(cli, s3_url):
    save_step(f"{s3_url}/run")
    commands = every_command(f"{s3_url}/run/step_00000001/", s3_url)
    for command in [*commands, [f"{s3_url}/run"], ["gc", f"{s3_url}/run"], [f"{s3_url}/converted/manifest.json"]]:
        assert cli(*command).code == 0, command
    assert "nothing" in cli(f"{s3_url}/nothing").refusal()


def test_every_command_gives_json(cli, step, tmp_path):
    for command in [*every_command(step, tmp_path), [step.parent], ["gc", step.parent], ["verify", step.parent]]:
        outcome = cli(*command, "--json")
        assert outcome.code == 0 and outcome.json, command


@pytest.mark.parametrize("name", ["absent", "empty", "notes.txt"])
def test_a_path_with_no_checkpoint_is_a_wrong_call(cli, tmp_path, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    for command in every_command(tmp_path / name, tmp_path):
        assert name in cli(*command).refusal(), command


@pytest.mark.parametrize("arguments", [["show"], ["diff", "a"], ["a", "--nope"], ["verfy", "a"], [""], ["nope://a"]])
def test_a_wrong_call_gets_one_line(cli, arguments):
    assert cli(*arguments).refusal()


def test_a_damaged_manifest_is_damage_to_every_command(cli, step, tmp_path):
    (step / "manifest.json").write_bytes((step / "manifest.json").read_bytes()[:-9])
    for command in every_command(step, tmp_path):
        outcome = cli(*command)
        assert outcome.code == 1 and "manifest.json" in outcome.text, command


def test_text_from_a_checkpoint_is_printed_as_text(cli, tmp_path):
    a, b, run = tmp_path / "a", tmp_path / "b", tmp_path / "run"
    ckpt.save({"model": {HOSTILE: torch.full((2,), torch.nan)}, "note": HOSTILE}, a)
    ckpt.save({"note": "plain"}, b)
    with ckpt.CheckpointManager(torch.nn.Linear(2, 2), root=run) as manager:
        manager.save(1, {HOSTILE: 1.0})
    safetensors.torch.save_file({HOSTILE: torch.ones(1)}, tmp_path / "c.safetensors")
    shown = [["show", a, "note"], ["show", a, f"model.{HOSTILE}"], ["show", a, HOSTILE]]
    for command in [[a], [run], [tmp_path / "c.safetensors"], ["verify", a, "--finite"], ["diff", a, b], *shown]:
        text = cli(*command).text
        assert "[bold red]x[/nope]:smile:" in text, command
        assert all(line.isprintable() for line in text.split("\n")), command


def test_listing_imports_no_torch(step):
    for target, expected in [(step, "weight"), (step.parent, "committed")]:
        command = [sys.executable, "-X", "importtime", "-m", "ckpt.tools", target]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert expected in done.stdout
        assert "ckpt.core.manifest" in imported and "torch" not in imported


def test_a_closed_pipe_gives_no_traceback(step):
    command = [sys.executable, "-m", "ckpt.tools", step]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_terminal_is_shown_progress(cli, step, monkeypatch):
    assert cli("verify", step).err == ""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    outcome = cli("verify", step, "--json")
    assert "kB" in outcome.err and outcome.json["good"]


def test_no_command_holds_the_checkpoint_in_memory(path, tmp_path):
    state = {"model": {f"w{index}": torch.full((2048, 2048), float(index)) for index in range(36)}}
    size = sum(tensor.nbytes for tensor in state["model"].values())
    ckpt.save(state, path)
    (tmp_path / "config.json").write_text("{}")
    commands = [
        ["verify", path, "--finite"],
        ["diff", path, path],
        ["export", path, tmp_path / "exported", "--dtype", "bfloat16", "--hf-config", tmp_path],
        *(["convert", path, tmp_path / name, "--backend", name] for name in ("safetensors", "zarr", "torch_dist")),
    ]

    def measure():
        # Code is not data, and does not grow with the checkpoint.
        importlib.import_module("transformers.modeling_utils")
        torch.distributed.destroy_process_group()
        codes = []
        return [peak_growth(lambda command=command: codes.append(main(command))) for command in commands], codes

    ((peaks, codes),) = run_ranks(1, measure)
    shutil.rmtree(tmp_path)
    assert codes == [0] * len(commands)
    assert max(peaks) < size / 3, peaks
