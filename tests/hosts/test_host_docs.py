"""The code on the trainers' pages runs as written, twice, and the second job goes on from the first."""

import os
import shutil
from pathlib import Path

import lightning
import pytest
import torch

import ckpt
from ckpt.interop.lightning import DDPStrategy
from tests.hosts.jobs import Samples, cpu, loss_of, network
from tests.hosts.jobs.lightning import Module
from tests.support.pages import Page
from tests.support.ranks import run_ranks


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_resumes(job, before_last, last):
    """The job runs on two ranks, loses its last checkpoint, and makes the same one again from the one before."""
    run_ranks(2, job)
    kept, weights = Path(before_last, "manifest.json").read_bytes(), ckpt.read(last, select="model")
    shutil.rmtree(last)
    run_ranks(2, job)
    assert Path(before_last, "manifest.json").read_bytes() == kept
    torch.testing.assert_close(ckpt.read(last, select="model"), weights, rtol=0, atol=0)


def script(page, phrase):
    """The names that a page's script ends with, on a rank that torchrun might have started."""
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    return Page(page).run(phrase)


def test_the_trainer():
    def job():
        script("docs/trainer.md", "TrainingArguments")

    assert_resumes(job, "runs/a/checkpoint-20", "runs/a/step_00000030")


def test_the_trainer_with_a_bucket(s3_url):
    def job():
        names = script("docs/trainer.md", "TrainingArguments")
        shutil.rmtree("runs")  # Or the new run would go on from there.
        Page("docs/trainer.md", s3_url).run("checkpointing", **names)

    run_ranks(1, job)
    assert ckpt.Run(f"{s3_url}/run").steps() == [10, 20, 30]


def test_accelerate():
    def job():
        assert script("docs/accelerate.md", "Accelerator")["progress"] == {"step": 30}

    assert_resumes(job, "runs/a/step_00000001", "runs/a/step_00000002")
    assert ckpt.Run("runs/a").steps() == [0, 1, 2]


def test_lightning():
    def job():
        names = script("docs/lightning.md", "DDPStrategy")
        loaded = Page("docs/lightning.md").run("settings", MyModule=names["MyModule"])["module"]
        assert loaded.hparams.width == 4 and torch.equal(loaded.net.weight, names["module"].net.weight)

    assert_resumes(job, "runs/a/epoch=1-step=20.ckpt", "runs/a/epoch=1-step=30.ckpt")
    assert len(list(Path("runs/a").glob("*.ckpt"))) == 3  # A job that began again would have added others.


def test_lightning_without_a_dirpath_finds_the_loggers_earlier_version():
    def job():
        module, steps = Module(is_random=False), []
        module.note_step, loader = steps.append, torch.utils.data.DataLoader(Samples(False), 6)
        lightning.Trainer(strategy=DDPStrategy(), max_steps=20).fit(module, loader, ckpt_path="last")
        return len(steps)

    assert (run_ranks(1, job), run_ranks(1, job)) == ([20], [0])
    assert len(list(Path().glob("lightning_logs/version_0/checkpoints/*.ckpt"))) == 1


def test_fabric():
    def job(steps):
        (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
        model = network(True)
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))

        def train_one_step():
            fabric.backward(loss_of(model(torch.randn(3, 8))))
            optimizer.step()

        given = {"model": model, "optimizer": optimizer, "total_steps": steps, "train_one_step": train_one_step}
        Page("docs/lightning.md").run("model.module", ckpt=ckpt, **given)
        return [int(state["step"]) for state in optimizer.state.values()]

    run_ranks(2, job, 2)
    assert run_ranks(2, job, 5) == [[5] * 4] * 2


def test_deepspeed():
    def job():
        cpu.use_deepspeed_without_compiling()
        assert script("docs/deepspeed.md", "engine")["engine"].global_steps == 30

    assert_resumes(job, "runs/a/step_00000020", "runs/a/step_00000030")
    run_ranks(3, job)
