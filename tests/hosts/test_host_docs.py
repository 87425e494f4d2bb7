"""The code on the trainers' pages runs as written, twice, and the second job goes on from the first."""

import lightning
import pytest
import torch
import transformers

import ckpt
from tests.hosts.jobs import Samples, loss_of, network
from tests.hosts.jobs.deepspeed import engine_of
from tests.hosts.jobs.lightning import Module
from tests.hosts.jobs.trainer import model_of, texts
from tests.support.pages import Page
from tests.support.ranks import run_ranks


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_trainer(s3_url):
    def job(steps):
        args = transformers.TrainingArguments("out", max_steps=steps, save_steps=2, use_cpu=True, report_to=[])
        dataset = [row | {"labels": row["input_ids"]} for row in texts()]
        Page("docs/trainer.md", s3_url).run("Trainer", model=model_of(), args=args, dataset=dataset)

    for steps in (2, 4):
        run_ranks(1, job, steps)
    assert ckpt.Run(f"{s3_url}/run").steps() == [2, 4]


def test_accelerate(s3_url):
    def job():
        model, loader = network(False), torch.utils.data.DataLoader(Samples(False), 15)
        given = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "loader": loader}
        Page("docs/accelerate.md", s3_url).run("Accelerator", **given, train_one_step=model)

    for _ in range(2):
        run_ranks(1, job)
    assert ckpt.Run(f"{s3_url}/run").steps() == [0, 1, 2, 3]


def test_lightning(tmp_path):
    def job():
        module, steps = Module(is_random=False), []
        module.note_step, loader = steps.append, torch.utils.data.DataLoader(Samples(False), 6)
        Page("docs/lightning.md").run("DDPStrategy", lightning=lightning, module=module, loader=loader)
        return len(steps), module.net[0].bias.tolist()

    ((first, bias),), ((second, _),) = run_ranks(1, job), run_ranks(1, job)
    assert (first, second) == (20, 0)
    (path,) = tmp_path.glob("lightning_logs/version_0/checkpoints/*.ckpt")
    module = Page("docs/lightning.md").run("hyper_parameters", ckpt=ckpt, path=path, MyModule=Module)["module"]
    assert module.net[0].bias.tolist() == bias and not module.hparams.is_random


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
    def job(steps):
        engine = engine_of("zero3", network(False))

        def train_one_step():
            engine.backward(loss_of(engine(torch.randn(3, 8))))
            engine.step()

        Page("docs/deepspeed.md").run(
            "engine", ckpt=ckpt, engine=engine, total_steps=steps, train_one_step=train_one_step
        )
        return engine.global_steps

    run_ranks(2, job, 2)
    assert run_ranks(3, job, 5) == [5] * 3
