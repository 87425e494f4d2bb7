"""A run's listing, and the advice for a path that is not what a command wants. Each piece of advice is followed."""

import json
import re
import shutil
import threading

import pytest
import safetensors.torch
import torch
from torch import nn

import ckpt
from tests.support.disk import data_files
from tests.support.ranks import run_ranks
from tests.support.runs import folder_of, save_steps, stamped, train_to

STATE = {"model": {"weight": torch.ones(2)}}


def advised(message):
    """The path with which a message ends."""
    return message.split()[-1]


def frozen_run(root, steps):
    model = nn.Sequential(nn.Embedding(4096, 64).requires_grad_(False), nn.Linear(64, 64))
    with ckpt.CheckpointManager(model, root=root, reuse_unchanged=True) as manager:
        for step in steps:
            nn.init.constant_(model[1].weight, step)
            manager.save(step)


def on_disk(root):
    """As `du` counts the data: each file once, however many names it has."""
    return sum({(stat := file.stat()).st_ino: stat.st_size for file in root.glob("step_*/rank*")}.values())


def test_sizes_count_a_shared_file_once(cli, path):
    frozen_run(path, [1, 2, 3])
    listing = cli(path, "--json").json
    first, second, _ = listing["steps"]
    assert listing["stored_bytes"] == on_disk(path) < 1.2 * first["bytes"]
    assert first["added_bytes"] == first["bytes"] and second["added_bytes"] < second["bytes"] / 10
    assert cli(folder_of(path, 2), "--json").json["shared_bytes"] == second["bytes"] - second["added_bytes"]
    assert "shared" in cli(path).out and "shared" in cli(folder_of(path, 2)).out.splitlines()[2]


def test_copies_are_not_taken_for_shared_files(cli, path, tmp_path):
    frozen_run(path, [1, 2])
    copy = shutil.copytree(path, tmp_path / "copy")
    assert cli(copy, "--json").json["stored_bytes"] == on_disk(copy) > 1.5 * on_disk(path)


def test_gc_says_how_much_room_it_frees(cli, path):
    frozen_run(path, [1, 2, 3])
    cli("rollback", path, 1)
    before, manifests = on_disk(path), sum((folder_of(path, n) / "manifest.json").stat().st_size for n in (2, 3))
    promised = cli("gc", path, "--json").json["freed_bytes"]
    assert cli("gc", path, "--delete", "--json").json["freed_bytes"] == promised == before - on_disk(path) + manifests


@pytest.mark.parametrize("backend", ["zarr", "torch_dist"])
def test_the_size_of_a_step_includes_the_files_that_its_manifest_does_not_list(cli, path, backend):
    with ckpt.CheckpointManager(nn.Linear(500, 500), root=path, backend=backend) as manager:
        manager.save(1)
    assert cli(path, "--json").json["steps"][0]["bytes"] == cli(folder_of(path, 1), "--json").json["bytes"] > 10**6


def test_a_run_shows_its_history(cli, path):
    train_to(path, 6, every=2)
    cli("pin", path, 6)
    cli("rollback", path, 2)
    train_to(path, 3)
    text = cli(path).out
    assert re.search(r"^3 +2 .* committed  <- resume", text, re.MULTILINE)
    assert re.search(r"^6 +4 .* abandoned, pinned", text, re.MULTILINE)
    assert "went back to step 2, and abandoned steps 4, 6." in text
    assert [step["parent"] for step in cli(path, "--json").json["steps"]] == [None, 2, 2, 4]
    assert advised(cli("show", path, "model.weight").refusal()) == str(folder_of(path, 3))


def lightning(root):
    ckpt.save(STATE, root / "epoch=0-step=5.ckpt")
    save_steps(root / "steps", [7])
    return "Lightning's ModelCheckpoint, with a run", root / "epoch=0-step=5.ckpt"


def stock_lightning(root):
    root.mkdir()
    torch.save(STATE, root / "last.ckpt")
    return "Lightning", root / "last.ckpt"


def lightning_logs(root):
    ckpt.save(STATE, last := root / "version_0" / "checkpoints" / "last.ckpt")
    return "version_0/checkpoints", last


def stock_trainer(root):
    for step in (9, 10):
        (folder := root / f"checkpoint-{step}").mkdir(parents=True)
        safetensors.torch.save_file(STATE["model"], folder / "model.safetensors")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return "output_dir of transformers' Trainer", root / "checkpoint-10"


def verl_step(root):
    ckpt.save(STATE, root / "actor")
    torch.save({}, root / "data.pt")
    return "step of verl's", root / "actor"


def verl_run(root):
    for step in (1, 2):
        verl_step(root / f"global_step_{step}")
    (root / "latest_checkpointed_iteration.txt").write_text("1")
    return "run of verl's", root / "global_step_1" / "actor"


def published(root):
    publisher = ckpt.WeightPublisher(stamped(1), root)
    publisher.publish()
    publisher.publish()
    return "published weights", folder_of(root, 2)


def parent_of_runs(root):
    for name in "ab":
        save_steps(root / name, [1])
    return "folder of runs: 'a', 'b'", folder_of(root / "a", 1)


@pytest.mark.parametrize(
    "make", [lightning, stock_lightning, lightning_logs, stock_trainer, verl_step, verl_run, published, parent_of_runs]
)
def test_a_folder_is_named_for_what_it_seems_to_be(cli, path, make):
    name, expected = make(path)
    message = cli("show", path, "model.weight").refusal()
    assert name in message and advised(message) == str(expected)
    assert cli("show", expected, "model.weight").code == 0
    assert name in cli(path).text
    if (outcome := cli("verify", path)).code:
        assert cli("verify", advised(outcome.refusal())).code == 0


@pytest.mark.parametrize(
    ("step", "files", "kind"),
    [
        ("checkpoint-5", ["rng_state_0.pth", "scheduler.pt", "trainer_state.json"], "transformers' Trainer"),
        ("global_step5", ["mp_rank_00_model_states.pt"], "DeepSpeed"),
        ("global_step5", ["zero_pp_rank_0_mp_rank_00_model_states.pt"], "DeepSpeed"),
        ("step_5", ["model.pt"], "torch.save"),
    ],
)
def test_a_listing_names_the_tool_that_wrote_a_step(cli, path, step, files, kind):
    (folder := path / step).mkdir(parents=True)
    for name in files:
        (folder / name).touch()
    assert cli(path, "--json").json["foreign"] == [{"path": str(folder), "step": 5, "format": kind}]


def test_a_stock_trainers_listing_says_how_to_go_on(cli, tmp_path):
    _, newest = stock_trainer(tmp_path / "out")
    assert f"resume(start_from={str(newest)!r})" in cli(tmp_path / "out").out
    model = nn.ParameterDict({"weight": torch.zeros(2)})
    with ckpt.CheckpointManager(model, root=tmp_path / "run") as manager:
        assert manager.resume(start_from=newest) == 10 and model["weight"].tolist() == [1, 1]


@pytest.mark.parametrize("command", [["gc"], ["pin", 1], ["unpin", 1], ["rollback", 1]])
def test_a_command_on_runs_names_the_run_to_pass(cli, path, command):
    parent_of_runs(path)
    inside = [] if command == ["gc"] else [folder_of(path / "a", 1)]  # gc also sweeps a single checkpoint.
    for wrong in (path, *inside):
        run = advised(cli(command[0], wrong, *command[1:]).refusal())
        assert run == str(path / "a") and cli(command[0], run, *command[1:]).code == 0


def test_a_run_whose_steps_are_only_on_the_nodes(cli, path, tmp_path):
    def manager(**settings):
        tier = ckpt.LocalTier(tmp_path / f"node{torch.distributed.get_rank()}", upload_every=100)
        return ckpt.CheckpointManager(stamped(1), root=path, local_dir=tier, **settings)

    def leave_without_closing():
        saved = threading.Event()
        job = manager(on_event=lambda event: saved.set())
        job.save(1)
        assert saved.wait(30)

    def resume():
        with manager() as resumed:
            return resumed.resume()

    run_ranks(2, leave_without_closing)
    assert "only on the nodes" in cli(path).out and "only on the nodes" in cli("verify", path).refusal()
    outcome = cli(tmp_path / "node1")
    assert len(data_files(folder_of(tmp_path / "node1", 1))) < 2
    assert outcome.code == 0 and "committed" in outcome.out and f"local_dir of the run {path}" in outcome.out
    assert "only some files" in cli("verify", tmp_path / "node1").out
    assert run_ranks(2, resume) == [1, 1] and cli(path, "--json").json["resume"] == 1


@pytest.mark.parametrize(("save", "suffix"), [(torch.save, ".pt"), (safetensors.torch.save_file, ".safetensors")])
def test_a_file_with_another_ending_is_told_by_its_start(cli, tmp_path, save, suffix):
    save(STATE["model"], file := tmp_path / "weights.old")
    assert f"Rename it to end in {suffix}," in cli(file).refusal()
    assert cli(file.rename(file.with_suffix(suffix))).code == 0


def test_other_paths_without_a_checkpoint(cli, tmp_path):
    save_steps(run := tmp_path / "run", [5])
    (tmp_path / "empty").mkdir()
    (notes := tmp_path / "notes").mkdir()
    (notes / "todo.txt").write_text("mine")
    (folder_of(run, 5) / "todo.txt").write_text("mine")
    assert "The folder is empty" in cli(tmp_path / "empty").refusal()
    assert "does not exist" in cli(tmp_path / "absent").refusal()
    assert "It holds 'todo.txt'" in cli(notes).refusal()
    assert "a file of no format" in cli(notes / "todo.txt").refusal()
    assert "a file of no format" in cli("gc", notes / "todo.txt").refusal()
    assert advised(cli(run / "history").refusal()) == str(run)
    assert advised(cli(run / "5").refusal()) == str(folder_of(run, 5))
    assert advised(cli(folder_of(run, 5) / "todo.txt").refusal()) == str(folder_of(run, 5))


def test_a_bucket_of_runs_is_named_too(cli, s3_url):
    save_steps(f"{s3_url}/runs/a", [1])
    assert advised(cli(f"{s3_url}/runs").refusal()) == f"{s3_url}/runs/a"


def test_a_misspelled_command_is_corrected(cli, path):
    assert "'verify' is" in cli("verfy", path).refusal()
