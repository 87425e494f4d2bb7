"""Checkpoints inside trainers, on SmolLM2-135M with Adam: the time that training is blocked, and a ZeRO resume."""

import importlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import ckpt
from benchmarks import page_cache
from benchmarks.ranks import interleave, on_each_rank, run_on_ranks, timed
from benchmarks.rounds import Figures
from benchmarks.suite import Options, Results, Suite, Target, Timing

TRAINER, LIGHTNING, ZERO = "SmolLM2-135M in Trainer", "SmolLM2-135M in Lightning", "ZeRO-2 from 2 ranks on 3"
BLOCKED, RESUME = "blocked by a checkpoint", "cold resume"
EVERY = 3
SIZES = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
TARGETS = (
    *(Target(host, BLOCKED, "faster", 10, ("stock",)) for host in (TRAINER, LIGHTNING)),
    Target(ZERO, RESUME, "faster", 3, ("universal",)),
)
_TRANSFORMERS: Any = transformers


def run(options: Options) -> Results:
    os.environ.update(DS_ACCELERATOR="cpu", HF_HUB_DISABLE_TELEMETRY="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    timings = []
    for host, train in ((TRAINER, _in_trainer), (LIGHTNING, _in_lightning)):
        for name in {"ckpt", "stock"}.intersection(options.contenders):
            seconds = run_on_ranks(2, partial(_blocked, train, name == "ckpt", options))
            timings.append(Timing(host, name, BLOCKED, seconds))
            shutil.rmtree(options.scratch / "run")
    run_on_ranks(2, partial(_save_zero, options.scratch / "zero"))
    return Results([*timings, *run_on_ranks(3, partial(_resume_zero, options))], TARGETS)


class _Gaps:
    """The time from the end of each step that is saved to the start of the next."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._since: float | None = None

    def end(self, step: int) -> None:
        self._since = time.perf_counter() if step % EVERY == 0 else None

    def start(self) -> None:
        if self._since is not None:
            self.seconds.append(time.perf_counter() - self._since)


def _blocked(train: Callable[[bool, Path, int, _Gaps], None], is_ours: bool, options: Options) -> list[float]:
    _as_under_torchrun()
    train(is_ours, options.scratch / "run", (options.repeats + 1) * EVERY + 1, gaps := _Gaps())
    return [max(on_each_rank(seconds)) for seconds in gaps.seconds[1:]]


def _in_trainer(is_ours: bool, folder: Path, steps: int, gaps: _Gaps) -> None:
    class Timer(_TRANSFORMERS.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            dist.barrier()
            gaps.end(state.global_step)

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            gaps.start()

    quiet = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    arguments = _TRANSFORMERS.TrainingArguments(
        str(folder), max_steps=steps, save_steps=EVERY, save_total_limit=2, per_device_train_batch_size=1, **quiet
    )
    host = importlib.import_module("ckpt.interop.huggingface" if is_ours else "transformers")
    host.Trainer(_model(), arguments, train_dataset=_texts(), callbacks=[Timer()]).train()


def _in_lightning(is_ours: bool, folder: Path, steps: int, gaps: _Gaps) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = _model()

        def training_step(self, batch: Any) -> Any:
            gaps.start()
            return self.model(**batch).loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), fused=True)

    class Timer(lightning.Callback):
        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            dist.barrier()
            gaps.end(trainer.global_step)

    host = importlib.import_module("ckpt.interop.lightning" if is_ours else "lightning.pytorch.strategies")
    callbacks = [Timer(), lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=EVERY)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=host.DDPStrategy(), max_steps=steps, callbacks=callbacks, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(_texts()))


def _save_zero(folder: Path) -> None:
    engine = _engine()
    engine.backward(engine(**{name: row[None] for name, row in _texts()[0].items()}).loss)
    engine.step()
    engine.save_checkpoint(folder)


def _resume_zero(options: Options) -> list[Timing]:
    engine, figures, folder = _engine({"checkpoint": {"load_universal": True}}), Figures(), options.scratch / "zero"
    converter = importlib.import_module("deepspeed.checkpoint.ds_to_universal")
    sys.argv[1:] = [f"--input_folder={folder / 'global_step1'}", f"--output_folder={folder / 'universal'}"]

    def by_conversion() -> None:
        if dist.get_rank() == 0:
            converter.main(converter.parse_arguments())
        dist.barrier()
        engine.load_checkpoint(folder, tag="universal")

    contenders = {
        "ckpt": partial(ckpt.load, {"model": engine, "optimizer": engine.optimizer}, folder),
        "universal": by_conversion,
    }
    sums = set()
    for name in interleave([name for name in contenders if name in options.contenders], options.repeats):
        (master,) = engine.optimizer.single_partition_of_fp32_groups
        for tensor in (master.detach(), *engine.optimizer.optimizer.state[master].values()):
            tensor.zero_()
        page_cache.delete(folder / "universal")
        page_cache.evict(folder)
        with timed(figures[name, RESUME]):
            contenders[name]()  # type: ignore[operator]
        sums.add((master.sum().item(), engine.optimizer.optimizer.state[master]["exp_avg"].sum().item()))
    if len(sums) > 1:
        raise AssertionError("The contenders gave this rank different tensors")
    return figures.timings(ZERO)


def _engine(settings: dict[str, Any] | None = None) -> Any:
    _as_under_torchrun()
    import deepspeed

    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None  # It would be compiled.
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7}}
    model = _model()
    return deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config | (settings or {})
    )[0]


def _model() -> Any:
    return _TRANSFORMERS.LlamaForCausalLM(_TRANSFORMERS.LlamaConfig(**SIZES))


def _texts() -> Any:
    return [{"input_ids": row, "labels": row} for row in torch.arange(200 * 8).view(200, 8)]


def _as_under_torchrun() -> None:
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)


SUITE = Suite(run, ["ckpt", "stock", "universal"])
