"""The private names of Lightning's Trainer that the plug-in relies on.

Lightning guesses from its counters where in the loop a checkpoint was saved, and on resuming may leave out a
validation or a scheduler's step. So its epoch loop becomes an instance of a subclass, which notes the very moment.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import fit_loop, training_epoch_loop
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from ckpt.interop.trainers.host import Host

HOST = Host("lightning", "2.6")
LAST = "the last checkpoint"
"""Stands for `ckpt_path="last"`, which Lightning would resolve before the ranks can agree, and only by file names."""

Moment = Literal["before batch", "after batch", "after validation", "end of epoch", "between epochs"]
IN_EPOCH = ("before batch", "after batch", "after validation")


def check_host() -> None:
    loop = {"run": "data_fetcher", "reset": "", "on_run_start": "data_fetcher", "advance": "data_fetcher"}
    loop |= {"on_advance_end": "data_fetcher", "update_lr_schedulers": "interval update_plateau_schedulers"}
    HOST.require(training_epoch_loop._TrainingEpochLoop, loop | {"_should_accumulate": ""})
    connector = {"dump_checkpoint": "weights_only", "_restore_modules_and_callbacks": "checkpoint_path"}
    HOST.require(_CheckpointConnector, connector | {"restore_training_state": ""})
    strategy = {"save_checkpoint": "checkpoint filepath", "load_checkpoint": "checkpoint_path weights_only"}
    strategy |= {"load_model_state_dict": "checkpoint strict", "load_optimizer_state_dict": "checkpoint"}
    HOST.require(Strategy, strategy | {"remove_checkpoint": "filepath", "process_dataloader": "dataloader"})
    HOST.require_attributes(fit_loop.RestartStage, ("NONE", "RESTARTED_MID_EPOCH"))


class Launcher:
    """Stands for a strategy's launcher, which is alone in seeing the arguments of `fit`."""

    def __init__(self, inner: Any, note_last: Callable[[Any], object]) -> None:
        self._inner, self._note_last = inner, note_last
        self.is_interactive_compatible = inner is None or inner.is_interactive_compatible

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._inner)

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        if bound.arguments.get("ckpt_path") == "last":
            bound.arguments["ckpt_path"] = LAST
            self._note_last(trainer)
        if self._inner is None:
            return function(*bound.args, **bound.kwargs)
        return self._inner.launch(function, *bound.args, trainer=trainer, **bound.kwargs)

    def kill(self, signum: int) -> None:
        if self._inner is not None:
            self._inner.kill(signum)


class Listener(Protocol):
    def before_batch(self) -> None:
        """All that belongs to the last batch is done, its validation included."""

    def before_pass(self, loader: Any) -> None:
        """Lightning is about to make an iterator over it."""

    def before_first_batch(self) -> None:
        """A restored epoch is about to go on."""


class Loops:
    """Watches the loops of one `fit`."""

    def __init__(self, trainer: Any, listener: Listener) -> None:
        self.trainer, self.listener = trainer, listener
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.phase: Moment | None = None
        self.resumed_at: Moment | None = None
        self.cut_short: dict[str, Any] | None = None
        """The count of epochs as of one that stopped early. Lightning goes on to count that epoch as done."""
        kind: Any = type(self._epoch)
        self._class, self._epoch.__class__, self._epoch.watcher = kind, _watched(kind), self

    def close(self) -> None:
        self._epoch.__class__ = self._class
        del self._epoch.watcher

    def moment(self) -> Moment | None:
        """Where the loop is, or None at a point from which it cannot go on, such as in the middle of a batch."""
        batches, epochs = self._epoch.batch_progress.total, self._fit.epoch_progress.total
        if self.phase == "after batch":
            return self.phase if batches.processed == batches.ready > batches.completed else None
        if self.phase == "end of epoch":
            return (
                "before batch"
                if self.cut_short
                else self.phase
                if epochs.completed < epochs.ready
                else "between epochs"
            )
        return self.phase

    @property
    def loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened) if self._fit._combined_loader is not None else []

    @property
    def batches_done(self) -> int:
        return int(self._epoch.batch_progress.current.ready)

    def fetches_ahead(self) -> bool:
        return self._fit._data_fetcher.length is None

    def is_accumulating(self) -> bool:
        return bool(self.trainer.lightning_module.automatic_optimization and self._epoch._should_accumulate())

    def notes(self) -> dict[str, Any]:
        """What Lightning's own checkpoint lacks, or has wrong."""
        return {
            "epochs": self.cut_short or self._fit.epoch_progress.state_dict(),
            "reloaded": self._fit._last_train_dl_reload_epoch,
            "metrics": dict(self.trainer.callback_metrics),
            "saved_at": {one.state_key: one._last_global_step_saved for one in model_checkpoints(self.trainer)},
        }

    def go_on(self, moment: Moment, notes: dict[str, Any], path: str) -> None:
        """Undo Lightning's guesses after it has loaded its counters, and do what was left of an epoch's end."""
        fit, epoch, trainer = self._fit, self._epoch, self.trainer
        fit.epoch_progress.load_state_dict(notes["epochs"])
        epoch.restarting = fit._restarting = False
        for loop in (fit, epoch, epoch.val_loop):
            loop.reset_restart_stage()
        fit._resuming_from_checkpoint, fit._last_train_dl_reload_epoch = moment in IN_EPOCH, notes["reloaded"]
        trainer.callback_metrics.update(notes["metrics"])
        for one in model_checkpoints(trainer):
            was_saving = path in paths_of(one)
            one._last_global_step_saved = trainer.global_step if was_saving else notes["saved_at"].get(one.state_key, 0)
        if moment in IN_EPOCH:
            self.resumed_at, fit._restart_stage = moment, fit_loop.RestartStage.RESTARTED_MID_EPOCH
            for loader in self.loaders:
                _set_sampler_epoch(loader, fit.epoch_progress.current.processed)
        elif moment == "end of epoch":
            epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            fit.epoch_progress.increment_completed()

    def set_batches_done(self, batches: int) -> None:
        current = self._epoch.batch_progress.current
        change = batches - current.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(current, name, getattr(current, name) + change)

    def begin_pass_again(self, skipped: int) -> None:
        """Make new iterators over the loaders, and read so many batches."""
        fetcher = self._fit._data_fetcher
        iter(fetcher)
        for _ in range(skipped):
            next(fetcher, None)
        fetcher.fetched -= min(skipped, fetcher.fetched)  # The epoch loop adds them.


@functools.cache
def _watched(base: Any) -> type:
    class Watched(base):
        watcher: Loops

        def run(self, data_fetcher: Any) -> None:
            self.watcher.phase, self.watcher.cut_short = None, None
            super().run(data_fetcher)
            if self._max_steps_or_stop() and not self._num_ready_batches_reached():
                self.watcher.cut_short = self.trainer.fit_loop.epoch_progress.state_dict()
            self.watcher.phase = "end of epoch"

        def reset(self) -> None:
            if self.watcher.resumed_at is None:
                super().reset()

        def on_run_start(self, data_fetcher: Any) -> None:
            if self.trainer.current_epoch and not self.trainer.fit_loop.is_resuming and not self.restarting:
                for loader in self.watcher.loaders:
                    self.watcher.listener.before_pass(loader)
            super().on_run_start(data_fetcher)
            moment, self.watcher.resumed_at = self.watcher.resumed_at, None
            if moment is not None:
                self.watcher.listener.before_first_batch()
            if moment == "after batch":
                self.batch_progress.increment_completed()
            if moment in ("after batch", "after validation"):
                self._skip_next_val = moment == "after validation"
                self.on_advance_end(data_fetcher)

        def advance(self, data_fetcher: Any) -> None:
            if not self.restarting:
                self.watcher.phase = "before batch"
                self.watcher.listener.before_batch()
            self.watcher.phase = "after batch"
            super().advance(data_fetcher)

        def on_advance_end(self, data_fetcher: Any) -> None:
            self.watcher.phase = "after validation"
            super().on_advance_end(data_fetcher)

        def _max_steps_or_stop(self) -> bool:
            return bool(self.trainer.should_stop or self.global_step >= self.trainer.max_steps >= 0)

    return Watched


@contextlib.contextmanager
def order_held(loader: Any) -> Iterator[None]:
    """Draw the order of a sampler that Lightning has wrapped, and keep a stateful loader from drawing another."""
    outer = getattr(getattr(loader, "batch_sampler", None) or loader, "sampler", None)
    wrapped = getattr(outer, "dataset", None)
    if wrapped is None or (sampler := getattr(wrapped, "_sampler", None)) is None:
        yield
        return
    for _ in range(2 if loader.num_workers else 1):
        wrapped._sampler = list(sampler)
    try:
        yield
    finally:
        wrapped._sampler = sampler


def model_checkpoints(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def paths_of(callback: Any) -> set[str]:
    """The paths that a ModelCheckpoint has saved or is saving, and still keeps."""
    return {callback.best_model_path, callback.last_model_path, *callback.best_k_models}


def is_read_at_once(trainer: Any) -> bool:
    """Whether Lightning links to a checkpoint, or a logger uploads it, as soon as the save returns."""
    is_linked = any(callback.save_last == "link" for callback in model_checkpoints(trainer))
    return is_linked or any(getattr(logger, "_log_model", False) for logger in trainer.loggers)


def gets_new_version(trainer: Any) -> bool:
    """Whether the checkpoints go into a logger's folder that has a new number in each job. Ask before the setup."""
    is_in_logs = any(callback.dirpath is None for callback in model_checkpoints(trainer)[:1])
    return is_in_logs and getattr(trainer.logger, "_version", "") is None


def requeue_signal(trainer: Any) -> int | None:
    """The signal on which Lightning saves and has Slurm run the job again."""
    environment = trainer.strategy.cluster_environment if hasattr(trainer.strategy, "cluster_environment") else None
    return environment.requeue_signal if environment and getattr(environment, "auto_requeue", False) else None


def dump(trainer: Any) -> dict[str, Any]:
    return dict(trainer._checkpoint_connector.dump_checkpoint(weights_only=False))


def set_ckpt_path(trainer: Any, path: str | None) -> None:
    trainer._checkpoint_connector._ckpt_path = path


def restore_again(trainer: Any) -> None:
    trainer._checkpoint_connector._restore_modules_and_callbacks(LAST)
    trainer._checkpoint_connector.restore_training_state()
