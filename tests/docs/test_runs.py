"""The code of the pages on the manager runs as written, and does what they say."""

import signal
from pathlib import Path

import pytest

import ckpt
from ckpt import CheckpointManager
from tests.docs.given import Given, assert_resumes, runs
from tests.support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@runs("docs/overlap.md")
def test_overlap(page):
    assert_resumes(page, "overlap=True")
    assert_same(ckpt.read("runs/a/step_00000500", select="model")["model"], Given(steps=500).weights)


@runs("docs/preemption.md")
def test_preemption(page):
    job = Given()

    def train_until_signalled():
        job.train()
        if job.steps == 3:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(ckpt.Preempted) as stop:
        page.run("time_limit", **job.names | {"train_one_step": train_until_signalled}, total_steps=9)

    assert stop.value.code == 75 and 3 <= stop.value.step <= 5
    assert_same(ckpt.read(f"runs/a/step_{stop.value.step:08}", select="model")["model"], job.weights)


@runs("docs/manager.md")
def test_the_manager(page):
    first, second = assert_resumes(page, "keep_last=3")
    assert_same(second.contents, first.contents)
    assert set(ckpt.read("runs/a/step_00000500")) == {"model", "optimizer", "lr_scheduler", "rng"}

    for steps in (502, 2):
        names = page.run("extra=extra", **(job := Given()).names, total_steps=502)
        assert (job.steps, names["extra"]) == (steps, {"tokens": 502 * 4096})

    losses = iter([3, 1, 2, 4, 5, 6, 7])
    page.run("keep_best", **Given().names, evaluate=losses.__next__, total_steps=1750)
    assert ckpt.Run("runs/c").steps() == [500, 1000, 1500, 1750]

    page.run("save_checkpoint", **first.names, tokenizer=None)
    assert_same(first.contents, second.contents)
    assert_same(ckpt.read("runs/d/actor", select="model")["model"], second.weights)


@runs("docs/history.md")
def test_history(page):
    job = Given()
    with CheckpointManager(job.model, job.optimizer, root="runs/a", every=100) as manager:
        for _ in range(400):
            job.train(), manager.step()

    page.run("rollback(200)", **(second := Given(seed=1)).names, total_steps=300)
    assert (second.steps, ckpt.Run("runs/a").steps()) == (100, [100, 200, 300])
    assert "Abandoned: 200, 300, 400" in page.command("rollback")
    assert page.run("start_from", **Given().names)["start"] == 100

    names = page.run("run.follow", ckpt=ckpt, evaluate=len)
    assert_same(names["weights"], ckpt.read("runs/a/step_00000100", select="model")["model"])
    assert names["step"] == 100


@runs("docs/tiers.md")
def test_two_tiers(page):
    job = Given(steps=1)
    with page.run("every=100,", **job.names)["manager"] as manager:
        manager.save(100)
    with (
        pytest.warns(ckpt.CheckpointWarning, match="one node"),
        page.run("LocalTier", **job.names)["manager"] as manager,
    ):
        manager.save(10)

    assert Path("nvme/run/local-tier.json").exists()
    assert_same(ckpt.read(f"{page.bucket}/run/step_00000100", select="model")["model"], job.weights)
