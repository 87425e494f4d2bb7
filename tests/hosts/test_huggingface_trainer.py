"""transformers' Trainer keeps its settings. The stock Trainer is the oracle."""

import fnmatch
import os
import shutil

import peft
import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import ckpt
from ckpt.interop.huggingface import Trainer, TrainerMixin
from ckpt.storage import open_storage
from ckpt.tools.main import main
from tests.hosts.jobs import Job, sigkill_before_commit_of, sigterm_at
from tests.hosts.jobs.trainer import Texts, model_of, texts


@pytest.fixture
def job(tmp_path):
    return Job("trainer", "ddp", tmp_path / "ours")


def names_in(job):
    return sorted(path.name for path in job.folder.glob("checkpoint-*"))


def losses(outcome):
    history = outcome.notes["log_history"]
    return [(entry["step"], entry[name]) for entry in history for name in ("loss", "eval_loss") if name in entry]


def with_a_plain_loader(base):
    class Own(base):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 6, shuffle=True, collate_fn=self.data_collator)

    return Own


SETTINGS = {
    "accumulation": {"gradient_accumulation_steps": 2},
    "by epochs": {"max_steps": -1, "num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "epoch"},
    "evaluation": {"eval_strategy": "epoch", "save_steps": 5},
    "workers": {"dataloader_num_workers": 2},
    "persistent workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "by length": {"train_sampling_strategy": "group_by_length"},
    "stream": {"data": Texts},
    "own loader": {"subclass": with_a_plain_loader},
    "lora": {"lora": True},
}


@pytest.mark.parametrize(("ranks", "name"), [(1, "accumulation"), (1, "stream"), *((2, name) for name in SETTINGS)])
def test_stops_change_neither_the_weights_nor_the_log(job, ranks, name):
    job = job.but(options=SETTINGS[name])
    for number in (1, 4, 7):
        assert job.but(before_step=sigterm_at(number)).run(ranks).preempted_at >= number
    outcome, unbroken = job.run(ranks), job.stock().run(ranks)
    outcome.assert_equals(unbroken)
    assert losses(outcome) == losses(unbroken) and not outcome.warnings


@pytest.mark.parametrize("layout", ["fsdp2", "zero3"])
def test_lora_resumes_and_a_step_holds_the_adapter_alone(job, layout):
    job = job.but(layout=layout, options={"lora": True})
    job.but(steps=3).run()
    assert all("lora_" in name for name in ckpt.read(job.folder / "checkpoint-3", select="model")["model"])
    job.run().assert_equals(job.stock().run())


@pytest.mark.parametrize(("limit", "strategy"), [(1, "steps"), (2, "steps"), (3, "steps"), (2, "best")])
def test_the_limit_and_the_best_model_are_the_stock_trainers(job, limit, strategy):
    """The worst loss counts as best, so that an early step has to be kept."""
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    job = job.but(
        every=2,
        options={
            "eval_strategy": "steps",
            "eval_steps": 2,
            "save_total_limit": limit,
            "save_strategy": strategy,
            **best,
        },
    )
    job.but(before_step=sigterm_at(6)).run(1)
    outcome, stock = job.run(1), job.stock().run(1)
    outcome.assert_equals(stock)
    assert os.path.basename(outcome.notes["best_model_checkpoint"]) == os.path.basename(
        stock.notes["best_model_checkpoint"]
    )
    if strategy == "steps":
        assert names_in(job) == names_in(job.stock())
        assert sorted(f"checkpoint-{step}" for step in ckpt.Run(job.folder).steps()) == names_in(job)


def test_nothing_is_deleted_or_named_before_the_commit(job):
    job.but(options={"save_total_limit": 1}, before_step=sigkill_before_commit_of(6)).run(may_die=(0, 1))
    assert names_in(job) == ["checkpoint-3"] and ckpt.Run(job.folder).steps() == [3]


class Reader(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        assert "manifest.json" in os.listdir(f"{args.output_dir}/checkpoint-{state.global_step}")


def test_callbacks_keep_their_state_and_find_the_checkpoint_in_on_save(job):
    settings = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    callbacks = lambda: [transformers.EarlyStoppingCallback(6, early_stopping_threshold=9), Reader()]  # noqa: E731
    job = job.but(options=settings | {"restore_callback_states_from_checkpoint": True, "callbacks": callbacks})
    job.but(steps=3).run(1)
    assert job.run(1).steps == [4, 5, 6, 7]


def test_the_usual_search_for_the_last_checkpoint_and_an_earlier_path_work(job):
    unbroken = job.run(1)
    assert get_last_checkpoint(job.folder) == str(job.folder / "checkpoint-12")
    assert job.but(resume=str(job.folder / "checkpoint-3"), steps=6).run(1).steps == [4, 5, 6]
    assert names_in(job) == ["checkpoint-3", "checkpoint-6"]
    job.but(resume=get_last_checkpoint(job.folder)).run(1).assert_equals(unbroken)


@pytest.mark.parametrize("steps", [3, 5], ids=["in an epoch", "at its end"])
def test_a_finished_run_that_is_resumed_trains_no_further(job, steps):
    finished, again = (job.but(steps=steps).run(1) for _ in range(2))
    assert again.steps == [] and ckpt.Run(job.folder).steps()[-1] == steps
    again.assert_equals(finished)


def test_training_again_without_resuming_loses_nothing(job, s3_url):
    job.but(steps=6).run(1)
    assert job.but(resume=None, steps=3).run(1).steps == [1, 2, 3]
    assert ckpt.Run(job.folder).steps() == [3] and ckpt.Run(job.folder / "earlier-1").steps() == [3, 6]
    (job := job.but(checkpointing={"root": s3_url}, steps=3, resume=None)).run(1)
    with pytest.raises(AssertionError, match="Ask the trainer to resume"):
        job.run(1)


def test_no_save_strategy_writes_nothing_and_only_the_model_is_said(job):
    job.but(options={"save_strategy": "no"}, resume=None, steps=2).run(1)
    assert not os.listdir(job.folder)
    job.but(options={"save_only_model": True}, steps=3).run(1)
    assert "optimizer" not in ckpt.read(job.folder / "checkpoint-3")
    assert "holds no optimizer" in job.run(1).warnings[0]


def test_another_batch_size_is_said(job):
    job.but(steps=3).run(2)
    assert "cannot keep its position" in job.but(options={"per_device_train_batch_size": 3}).run(3).warnings[0]


@pytest.mark.parametrize("layout", ["ddp", "fsdp2-full"])
def test_save_model_and_an_export_give_folders_for_from_pretrained(job, tmp_path, layout):
    outcome = job.but(layout=layout, steps=3, options={"inspect": lambda trainer: trainer.save_model()}).run()
    assert main(["export", str(job.folder / "checkpoint-3"), str(tmp_path / "exported")]) == 0
    for folder in (job.folder, tmp_path / "exported"):
        assert_holds(transformers.AutoModelForCausalLM.from_pretrained(folder), outcome)


def assert_holds(model, outcome):
    weights = {name: parameter.detach().float().numpy() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(weights, outcome.weights, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp2-full", "zero2", "zero3"])
def test_a_stock_folder_moves_in_on_other_ranks_and_is_exported(job, tmp_path, layout, lora):
    job = job.but(layout=layout, is_random=False, options={"lora": lora})
    unbroken = job.but(is_stock=True).run()
    exported = ["export", str(job.folder / "checkpoint-12"), str(tmp_path / "exported")]
    if not lora:
        model_of().config.save_pretrained(tmp_path)
        assert main([*exported, "--hf-config", str(tmp_path)]) == 0
        assert_holds(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported"), unbroken)
    elif layout != "fsdp2":  # That folder has no adapter_config.json.
        assert main(exported) == 0
        torch.manual_seed(0)
        assert_holds(peft.PeftModel.from_pretrained(model_of(), tmp_path / "exported"), unbroken)
    shutil.rmtree(job.folder / "checkpoint-12")
    (job.folder / "checkpoint-9" / "trainer_state.json").unlink()  # As a kill leaves it.
    outcome = job.but(layout="fsdp2" if layout == "ddp" else "ddp").run(3)
    assert outcome.steps[0] == 7
    outcome.assert_equals(unbroken, tolerance=1e-4)


def test_a_stock_folder_is_still_a_model_by_itself_and_starts_a_manager(job, tmp_path):
    outcome, model = job.but(is_stock=True, steps=3).run(1), model_of()
    optimizer = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)])
    assert ckpt.CheckpointManager(model, optimizer, root=tmp_path / "run").resume(start_from=job.folder) == 3
    assert all(state["step"] == 3 for state in optimizer.state.values())
    (job.folder / "checkpoint-3" / "optimizer.pt").write_bytes(b"cut")
    ckpt.load({"model": (model := model_of())}, job.folder / "checkpoint-3")
    assert_holds(model, outcome)
    with pytest.raises(ckpt.CorruptCheckpointError, match=r"optimizer\.pt"):
        ckpt.load({"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, job.folder / "checkpoint-3")


def test_a_damaged_newest_step_falls_back_with_its_data(job):
    unbroken = job.run(1)
    (file,) = (job.folder / "checkpoint-12").glob("rank*.safetensors")
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    outcome = job.run(1)
    assert outcome.steps == [10, 11, 12] and "damaged" in outcome.warnings[0]
    outcome.assert_equals(unbroken)


def test_the_mixin_serves_trls_trainer(tmp_path):
    import datasets
    import tokenizers
    import trl

    class Ours(TrainerMixin, trl.SFTTrainer):
        pass

    def train(kind, steps, folder, resume):
        torch.manual_seed(0)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(31)}, "0"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0")
        data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in texts()])
        quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "loss_type": "nll"}
        settings = trl.SFTConfig(str(folder), max_steps=steps, save_steps=3, lr_scheduler_type="constant", **quiet)
        trainer = kind(model_of(True), settings, train_dataset=data, processing_class=tokenizer)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model.state_dict()

    train(Ours, 3, tmp_path / "ours", True)
    resumed = train(Ours, 7, tmp_path / "ours", True)
    torch.testing.assert_close(resumed, train(trl.SFTTrainer, 7, tmp_path / "stock", None), rtol=0, atol=0)
    assert (tmp_path / "ours" / "checkpoint-7" / "huggingface" / "tokenizer.json").exists()


def test_a_changed_host_and_a_mistyped_setting_fail_at_construction(monkeypatch):
    with pytest.raises(ckpt.CheckpointError, match="checkpointing has no 'keep'"):
        Trainer(model_of(), checkpointing={"keep": 1})
    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", lambda self, model, trial, metrics: None)
    with pytest.raises(ckpt.CheckpointError, match=r"Trainer\._save_checkpoint takes \(model, trial, metrics\)"):
        Trainer(model_of())


def test_a_checkpoint_that_was_copied_into_the_output_dir_is_resumed(job, tmp_path):
    job.but(steps=6).run(1)
    shutil.copytree(job.folder / "checkpoint-6", tmp_path / "copy" / "checkpoint-6")
    assert job.but(folder=tmp_path / "copy").run(1).steps[0] == 7


def test_a_new_step_takes_its_name_from_an_earlier_runs_checkpoint(job):
    job.but(is_stock=True, steps=3, options={"learning_rate": 0.5}).run(1)
    job.but(steps=3, resume=False).run(1)
    assert (job.folder / "replaced-1-checkpoint-3" / "model.safetensors").exists()
    job.but(resume=get_last_checkpoint(job.folder)).run(1).assert_equals(job.stock().run(1))


def test_an_abandoned_step_can_still_be_named(job):
    job.but(steps=9).run(1)
    job.but(steps=4, every=100, resume=str(job.folder / "checkpoint-3")).run(1)
    assert job.but(resume=str(job.folder / "checkpoint-9")).run(1).steps[0] == 10


def test_the_best_model_is_found_in_the_run_that_was_resumed_from(job, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "greater_is_better": True}
    job = job.but(options={**best, "metric_for_best_model": "loss"})
    first = job.but(steps=6).run(1)
    outcome = job.but(folder=tmp_path / "other", resume=str(job.folder / "checkpoint-6")).run(1)
    assert outcome.notes["best_global_step"] == first.notes["best_global_step"]
    outcome.assert_equals(first)


def test_a_subclass_is_told_of_what_has_no_effect(tmp_path):
    with pytest.raises(ckpt.CheckpointError, match="first base class"):
        type("Last", (transformers.Trainer, TrainerMixin), {})
    own = type("Own", (Trainer,), {"_save_optimizer_and_scheduler": lambda self, folder: None})
    with pytest.warns(ckpt.CheckpointWarning, match=r"Own\._save_optimizer_and_scheduler"):
        own(model_of(), transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[]))


def test_a_push_leaves_out_every_folder_of_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "push_to_hub", lambda self: None)
    (ignored := tmp_path / ".gitignore").write_text("mine\n/step_*/")
    trainer = Trainer(model_of(), transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
    for _ in range(2):
        trainer.push_to_hub()
    patterns = ignored.read_text().split()
    assert len(patterns) == len(set(patterns)) and "mine" in patterns
    for name in ("step_00000003", "earlier-1", "replaced-1-checkpoint-3"):
        assert any(fnmatch.fnmatch(f"/{name}/", pattern) for pattern in patterns)


def as_a_trial(base):
    class Trial(base):
        def _get_output_dir(self, trial):
            return os.path.join(self.args.output_dir, "run-7")

    return Trial


@pytest.mark.parametrize("kind", [str, open_storage], ids=["path", "storage"])
def test_a_trial_of_a_search_gets_a_run_of_its_own_inside_the_root(job, tmp_path, kind):
    job.but(steps=3, checkpointing={"root": kind(tmp_path / "root")}, options={"subclass": as_a_trial}).run(1)
    assert ckpt.Run(tmp_path / "root" / "run-7").steps() == [3]
