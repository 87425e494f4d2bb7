"""Lightning keeps its settings. Its stock strategies are the oracle."""

import argparse
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from fractions import Fraction

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, WeightAveraging
from lightning.pytorch.loops import training_epoch_loop

import ckpt
from ckpt.interop.lightning import SingleDeviceStrategy
from ckpt.tools.main import main
from tests.hosts.jobs import Job, Samples, loss_of, sigkill_before_commit_of, sigterm_at
from tests.hosts.jobs.lightning import Module
from tests.hosts.jobs.trainer import model_of, texts

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def job(tmp_path):
    return Job("lightning", "ddp", tmp_path / "ours")


def names_in(job):
    return sorted(os.listdir(job.folder))


def crash_at(number):
    def before_step(step):
        if step == number:
            raise ckpt.Preempted(-1)  # The job catches this one.

    return before_step


class Shrinking(Module):
    def on_train_batch_end(self, *_):
        with torch.no_grad():
            self.net[0].bias.mul_(0.9)


SETTINGS = {
    "plain": {},
    "each step": {"saving": {"every_n_train_steps": 1}},
    "default callback": {"saving": None},
    "by validation": {"saving": {"monitor": "score", "save_last": True}, "val_check_interval": 2},
    "plateau": {"plateau": True, "saving": {"every_n_train_steps": 5}},
    "plateau by epochs": {"plateau": True, "saving": {}, "max_steps": -1, "max_epochs": 4},
    "accumulation": {"accumulate_grad_batches": 2},
    "limited": {"limit_train_batches": 3},
    "no validation": {"limit_val_batches": 0},
    "reloading": {"reload_dataloaders_every_n_epochs": 1, "saving": {}},
    "workers": {"workers": 2},
    "stateful": {"loader": "stateful"},
    "stateful workers": {"loader": "stateful", "workers": 1},
    "weighted": {"loader": "weighted"},
}


@pytest.mark.parametrize("stop", [sigterm_at, crash_at], ids=["sigterm", "crash"])
@pytest.mark.parametrize(
    ("ranks", "name"),
    [*((1, name) for name in SETTINGS), (2, "each step"), (2, "stateful"), (2, "stateful workers"), (2, "weighted")],
)
def test_a_stopped_fit_equals_the_unbroken_one(job, ranks, name, stop):
    job = job.but(layout="ddp" if ranks > 1 else "single", options=SETTINGS[name], is_random=name != "stateful workers")
    for number in (2, 5, 8) if ranks > 1 and stop is sigterm_at else (2, 5, 6, 8, 11):
        job.but(before_step=stop(number)).run(ranks)
    outcome = job.run(ranks)
    assert outcome.steps[0] > 6 and not outcome.warnings
    outcome.assert_equals(job.stock().run(ranks))
    # Lightning never deletes the checkpoint that it has resumed from.
    extra = {name for name in names_in(job) if stop is crash_at and "-v" not in name} | {"steps"}
    assert set(names_in(job.stock())) <= set(names_in(job)) <= {*names_in(job.stock()), *extra}


def test_a_sigterm_waits_for_the_modules_own_hook(job):
    job = job.but(layout="single", options={"module": Shrinking})
    job.but(before_step=sigterm_at(3)).run(1)
    job.run(1).assert_equals(job.stock().run(1))


def test_a_stream_is_read_up_to_its_position(job):
    job = job.but(layout="single", is_random=False, options={"loader": "stream"})
    for number in (2, 5, 7):
        job.but(before_step=sigterm_at(number)).run(1)
    job.run(1).assert_equals(job.stock().run(1))


@pytest.mark.parametrize("saving", [{}, {"save_top_k": 0}], ids=["at the epoch's end", "after the fit"])
def test_a_fit_that_has_reached_max_steps_goes_on_exactly(job, saving):
    job = job.but(layout="single", options={"saving": saving})
    save = lambda trainer: trainer.save_checkpoint(job.folder / "last.ckpt")  # noqa: E731
    job.but(steps=7, options=job.options | ({"inspect": save} if saving else {})).run(1)
    outcome = job.run(1)
    assert outcome.steps[0] == 8
    outcome.assert_equals(job.stock().run(1))


def test_fsdp1_resumes_exactly_and_on_other_ranks(job):
    job = job.but(layout="fsdp1")
    job.but(before_step=sigterm_at(4)).run()
    job.but(steps=9).run().assert_equals(job.stock().but(steps=9).run())
    assert job.but(layout="fsdp2").run(3).steps == [10, 11, 12]


@pytest.mark.parametrize("last", [True, "link"])
def test_top_k_and_last_leave_the_stock_names_and_the_best_one_loads(job, last):
    def inspect(trainer):
        return trainer.validate(dataloaders=trainer.val_dataloaders, ckpt_path="best", verbose=False)

    saving = {"monitor": "score", "mode": "max", "save_top_k": 2, "save_last": last}
    job = job.but(steps=20, options={"saving": saving, "inspect": inspect})
    assert job.run().notes["inspected"] == job.stock().run().notes["inspected"]
    assert names_in(job) == names_in(job.stock()) == ["epoch=0-step=5.ckpt", "epoch=1-step=10.ckpt", "last.ckpt"]


def test_the_old_checkpoint_stays_until_the_new_one_is_committed(job):
    job = job.but(options={"saving": {"every_n_train_steps": 3}})
    job.but(before_step=sigkill_before_commit_of(6)).run(may_die=(0, 1))
    assert ckpt.read(job.folder / "epoch=0-step=3.ckpt", select="trainer")["trainer"]["global_step"] == 3


def test_top_k_and_last_are_written_from_one_snapshot(job):
    def counting(step):
        if step == 0:
            stage, seal = ckpt.distributed.stager.Stager.stage, ckpt.strategies.commit.Commit.seal
            counting.staged, released = [], __import__("threading").Event()
            ckpt.distributed.stager.Stager.stage = lambda *args: (counting.staged.append(1), stage(*args))[1]
            ckpt.strategies.commit.Commit.seal = lambda *args: (released.wait(30), seal(*args))[1]
            counting.release = released.set
        elif step == 4:
            assert counting.staged == [1]
            counting.release()

    outcome = job.but(steps=4, before_step=counting).run()
    first, last = (ckpt.read(job.folder / name, select="model") for name in ("epoch=0-step=3.ckpt", "last.ckpt"))
    torch.testing.assert_close(first, last, rtol=0, atol=0)
    assert outcome.steps == [1, 2, 3, 4]


def test_damaged_moments_fall_back_to_an_earlier_checkpoint(job):
    job = job.but(layout="single", options={"saving": {"every_n_train_steps": 3, "save_top_k": -1}})
    job.but(steps=6).run(1)
    moment = ckpt.read(job.folder / "epoch=1-step=6.ckpt")["optimizer"]["state"]["net.0.weight"]["exp_avg"]
    (file,) = (job.folder / "epoch=1-step=6.ckpt").glob("rank*.safetensors")
    file.write_bytes(file.read_bytes().replace(moment.numpy().tobytes(), bytes(moment.nbytes)))
    outcome = job.run(1)
    assert outcome.steps[0] == 4 and "Resumed from" in outcome.warnings[0]
    outcome.assert_equals(job.stock().run(1))


class WithHooks(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["renamed"] = checkpoint["state_dict"].pop("net.0.bias")
        checkpoint["mine"] = {"table": torch.arange(1 << 15), "step": self.global_step}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.0.bias"] = checkpoint["state_dict"].pop("renamed")
        assert checkpoint["mine"]["step"] == 6 and torch.equal(checkpoint["mine"]["table"], torch.arange(1 << 15))
        assert checkpoint["hyper_parameters"] == {"is_random": True, "plateau": False}


@pytest.mark.parametrize(
    "options", [{"module": WithHooks}, {"callbacks": lambda: [WeightAveraging()]}], ids=["module", "callback"]
)
def test_hooks_may_change_the_checkpoint(job, options):
    job = job.but(options=options)
    job.but(before_step=crash_at(7)).run()
    job.run().assert_equals(job.stock().run())


def test_a_stock_sharded_folder_resumes_under_ddp_and_with_a_plain_load(job):
    job = job.but(layout="fsdp2", is_random=False, every=5)
    job.but(is_stock=True, steps=5).run()
    module = Module()
    optimizer = torch.optim.AdamW(module.parameters())
    ckpt.load({"state_dict": module, "optimizer_0": optimizer}, job.folder / "last.ckpt")
    assert all(state["step"] == 5 for state in optimizer.state.values())
    shutil.copytree(job.folder, job.stock().folder)
    job.but(layout="ddp").run().assert_equals(job.stock().run(), tolerance=1e-5)


class WithPickle(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["share"] = Fraction(1, 3)


def test_weights_only_applies_to_a_stock_sharded_folder(job):
    job.but(layout="fsdp2", is_stock=True, steps=5, every=5, options={"module": WithPickle}).run()
    trainer = lightning.Trainer(strategy=SingleDeviceStrategy("cpu"), enable_checkpointing=False, max_steps=6, **QUIET)
    arguments = Module(), torch.utils.data.DataLoader(Samples(False), 6)
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        trainer.fit(*arguments, ckpt_path=job.folder / "last.ckpt")
    trainer.fit(*arguments, ckpt_path=job.folder / "last.ckpt", weights_only=False)
    assert all(state["step"] == 6 for state in trainer.optimizers[0].state.values())


class TwoOptimizers(Module):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, rows):
        for optimizer in self.optimizers():
            optimizer.zero_grad(), self.manual_backward(loss_of(self.net(rows))), optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters()), torch.optim.RMSprop(self.net[0].parameters())


class WithoutItsFrozenLayer(Module):
    def __init__(self, *args):
        super().__init__(*args)
        self.net[0].requires_grad_(False)
        self.strict_loading = False

    def state_dict(self, *args, **kwargs):
        return {name: item for name, item in super().state_dict(*args, **kwargs).items() if "net.0" not in name}


class Resetting(Module):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = []


class Checking(Module):
    def on_load_checkpoint(self, checkpoint):
        states = checkpoint["optimizer_states"]
        checkpoint["optimizer_states"] = list(states) if len(states) == 1 else []


def resumed_after_an_epoch(folder, strategy, kind, callbacks):
    for epochs, path in (1, None), (2, folder / "last.ckpt"):
        torch.manual_seed(0)
        saving = ModelCheckpoint(folder, save_last=True)
        trainer = lightning.Trainer(
            strategy=strategy("cpu"), max_epochs=epochs, limit_val_batches=0, callbacks=[saving, *callbacks()], **QUIET
        )
        trainer.fit(module := kind(False), torch.utils.data.DataLoader(Samples(False), 6), ckpt_path=path)
    return dict(module.named_parameters())


@pytest.mark.filterwarnings("ignore:The module's own state_dict")
@pytest.mark.parametrize(
    ("kind", "callbacks"),
    [
        (TwoOptimizers, list),
        (WithoutItsFrozenLayer, list),
        (Resetting, list),
        (Checking, list),
        (Module, lambda: [ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"])]),
    ],
    ids=["shared parameter", "own state dict", "reset", "check", "pruning"],
)
def test_an_unusual_module_resumes_as_with_the_stock_strategy(tmp_path, kind, callbacks):
    ours = resumed_after_an_epoch(tmp_path / "ours", SingleDeviceStrategy, kind, callbacks)
    stock = resumed_after_an_epoch(tmp_path, lightning.pytorch.strategies.SingleDeviceStrategy, kind, callbacks)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def test_a_hook_that_edits_the_optimizers_states_is_told_where_to_do_that(tmp_path):
    class Editing(Module):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0

    with pytest.raises(ckpt.CheckpointError, match="on_train_start"):
        resumed_after_an_epoch(tmp_path, SingleDeviceStrategy, Editing, list)


def test_another_batch_size_is_said(job):
    job.but(steps=3).run(2)
    assert "cannot keep its position" in job.run(4).warnings[0]


def test_model_checkpoint_may_name_a_bucket(job, s3_url):
    job = job.but(options={"saving": {"dirpath": s3_url, "every_n_train_steps": 3, "save_last": True}})
    job.but(before_step=crash_at(8)).run()
    outcome = job.run()
    assert outcome.steps[0] == 7
    outcome.assert_equals(job.stock().but(options={}).run())
    assert ckpt.storage.open_storage(s3_url).folders() == ["epoch=2-step=12.ckpt", "last.ckpt"]


SCRIPT = """
    import os, signal, sys, lightning, torch
    from ckpt.interop.lightning import DDPStrategy
    from tests.hosts.jobs import Samples
    from tests.hosts.jobs.lightning import Module

    class Stopping(Module):
        def __init__(self):
            super().__init__()
            del self.note_step

        def note_step(self, number):
            if self.global_rank == 0:
                print("step", number, flush=True)
                if number == 3:
                    os.kill(os.getpid(), signal.SIGTERM)

    if __name__ == "__main__":
        strategy = DDPStrategy(start_method=sys.argv[1])
        trainer = lightning.Trainer(strategy=strategy, devices=2, max_steps=8, enable_progress_bar=False)
        trainer.fit(Stopping(), torch.utils.data.DataLoader(Samples(True), 3), ckpt_path="last")
"""


@pytest.mark.parametrize("method", ["popen", "spawn"])
def test_changing_the_import_is_enough_with_lightnings_own_launchers_and_logger(tmp_path, method):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    environment = {name: value for name, value in os.environ.items() if name != "MASTER_PORT"}
    environment["PYTHONPATH"] += f":{os.getcwd()}"
    first, second = (
        subprocess.run(
            [sys.executable, "train.py", method], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert first.returncode and not second.returncode, first.stderr + second.stderr
    assert [line for line in (first.stdout + second.stdout).splitlines() if line.startswith("step")] == [
        f"step {n}" for n in range(1, 9)
    ]


class Language(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.model = model_of()

    def training_step(self, rows):
        return self.model(**rows, labels=rows["input_ids"]).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize(
    "strategy", [SingleDeviceStrategy, lightning.pytorch.strategies.SingleDeviceStrategy], ids=["ours", "stock"]
)
def test_a_transformers_model_inside_a_module_is_exported(tmp_path, strategy):
    module, saving = (
        Language({"args": argparse.Namespace(rate=1), "loss": torch.nn.MSELoss()}),
        ModelCheckpoint(tmp_path),
    )
    trainer = lightning.Trainer(strategy=strategy("cpu"), max_steps=2, callbacks=[saving], **QUIET)
    trainer.fit(module, torch.utils.data.DataLoader(texts(), 6))
    module.model.config.save_pretrained(tmp_path)
    assert main(["export", saving.best_model_path, str(tmp_path / "out"), "--hf-config", str(tmp_path)]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), module.model.state_dict(), rtol=0, atol=0)


def test_the_learning_rate_finder_restores_the_model(tmp_path):
    module = Module()
    module.lr, before = 0.1, {name: item.clone() for name, item in module.state_dict().items()}
    trainer = lightning.Trainer(
        strategy=SingleDeviceStrategy("cpu"), default_root_dir=tmp_path, max_steps=3, limit_val_batches=0, **QUIET
    )
    loader = torch.utils.data.DataLoader(Samples(False), 6)
    lightning.pytorch.tuner.Tuner(trainer).lr_find(module, loader, num_training=8)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    trainer.fit(module, loader)
    assert trainer.global_step == 3


def test_a_changed_host_fails_at_construction(monkeypatch):
    monkeypatch.setattr(training_epoch_loop._TrainingEpochLoop, "on_advance_end", lambda self: None)
    with pytest.raises(ckpt.CheckpointError, match=r"on_advance_end takes \(\)"):
        SingleDeviceStrategy()


def test_the_last_checkpoint_is_found_if_its_name_has_a_slash(job):
    job = job.but(options={"saving": {"every_n_train_steps": 3, "filename": "{epoch}/{step}"}})
    job.but(steps=6).run(1)
    assert job.run(1).steps[0] == 7
