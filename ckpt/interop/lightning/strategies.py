"""Lightning's strategies. A `CheckpointIO` would not do, since Lightning calls that on rank 0 alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import strategies

from ckpt.core.errors import CheckpointError
from ckpt.interop.lightning import internals
from ckpt.interop.lightning.fit import Checkpoint, Fit
from ckpt.interop.trainers.loaders import can_track
from ckpt.interop.trainers.manager import checked_settings
from ckpt.state.handlers.data.tracker import track, tracker_of, untrack
from ckpt.state.handlers.modules import Stages
from ckpt.storage import Location

_Base: Any = object


class _Checkpointing(_Base):
    """What the four strategies add to Lightning's. Only Lightning and `Fit` call these methods."""

    def __init__(self, *args: Any, checkpointing: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        internals.check_host()
        self._checkpointing = checked_settings(checkpointing)
        self._fit: Fit | None = None
        self._last_position: object = None
        self._is_new_version = False
        self._tracked: list[Any] = []
        self._given_weights: Mapping[str, Any] = {}
        super().__init__(*args, **kwargs)

    @property
    def launcher(self) -> internals.Launcher:
        return internals.Launcher(super().launcher, self._note_last)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self._current().note_setup()

    def process_dataloader(self, dataloader: Any) -> Any:
        loader = super().process_dataloader(dataloader)
        if self.lightning_module.trainer.training:
            self._current().before_pass(loader)
            if can_track(loader) and tracker_of(loader) is None:
                track(loader)
                self._tracked.append(loader)
        return loader

    def on_train_start(self) -> None:
        super().on_train_start()
        self._current().begin()

    def on_train_end(self) -> None:
        self._current().end()
        super().on_train_end()

    def teardown(self) -> None:
        try:
            self._close()
        finally:
            while self._tracked:
                untrack(self._tracked.pop())
            super().teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The model's own tensors, which a strategy that shards it would gather."""
        is_sharded = self.restore_checkpoint_after_setup
        weights = dict(Stages([self.model]).state_dict()) if is_sharded else super().lightning_module_state_dict()
        self._given_weights = dict(weights)
        return weights

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """An optimizer's state for the hooks to look at. The optimizer itself is what is saved."""
        return {} if hasattr(optimizer, "consolidate_state_dict") else dict(optimizer.state_dict())

    def take_given_weights(self) -> Mapping[str, Any]:
        """The state dict that Lightning has last asked for, as it was before its hooks had it."""
        weights, self._given_weights = self._given_weights, {}
        return weights

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: Location, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise CheckpointError("Give storage_options to the strategy, as checkpointing={'storage_options': ...}.")
        with self._any_time() as fit:
            fit.save(checkpoint, filepath)

    def remove_checkpoint(self, filepath: Location) -> None:
        with self._any_time() as fit:
            fit.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Location, weights_only: bool | None = None) -> Checkpoint:
        load_own = partial(super().load_checkpoint, weights_only=weights_only)
        return self._current().load(checkpoint_path, load_own, self._is_new_version, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not (self._current().has_loaded_own and self._current().has_loaded_weights):
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._current().has_loaded_own:
            self._current().load_optimizers(checkpoint, super().load_optimizer_state_dict)
        else:
            super().load_optimizer_state_dict(checkpoint)

    def _note_last(self, trainer: Any) -> None:
        self._is_new_version = internals.gets_new_version(trainer)

    def _current(self) -> Fit:
        if self._fit is None:
            self._fit = Fit(self, self._checkpointing, self._last_position)
        return self._fit

    @contextlib.contextmanager
    def _any_time(self) -> Iterator[Fit]:
        """The current `Fit`, or one for this call alone, since a program may save after the Trainer has returned."""
        is_over = self._fit is None
        try:
            yield self._current()
        finally:
            if is_over:
                self._close()

    def _close(self) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            try:
                fit.close()
            finally:
                self._last_position = fit.last_position


class DDPStrategy(_Checkpointing, strategies.DDPStrategy):
    """Lightning's DDPStrategy, with checkpoints that are saved in the background and resume on any number of ranks.

    Pass it as `lightning.Trainer(strategy=DDPStrategy())`, and resume with `fit(..., ckpt_path="last")`. It takes the
    arguments of Lightning's class, and one more. `ModelCheckpoint` still decides what to save and keep.

    Args:
        checkpointing: A dict of the keyword arguments of a `CheckpointManager`. Its run takes the saves on a signal
            and for `every`. By default the run lies in ModelCheckpoint's `dirpath/steps`, and keeps two steps. A `root`
            that you give also gets a step for each checkpoint that `ModelCheckpoint` saves.

    Raises:
        CheckpointError: If `checkpointing` has an unknown name, or the installed Lightning has changed a method that
            this class relies on.
    """


class FSDPStrategy(_Checkpointing, strategies.FSDPStrategy):
    """Lightning's FSDPStrategy, with ckpt's checkpoints. It takes the arguments of that class, and one more.

    Args:
        checkpointing: A dict of the keyword arguments of a `CheckpointManager`, as for `DDPStrategy`.
    """


class ModelParallelStrategy(_Checkpointing, strategies.ModelParallelStrategy):
    """Lightning's ModelParallelStrategy, with ckpt's checkpoints. It takes the arguments of that class, and one more.

    Args:
        checkpointing: A dict of the keyword arguments of a `CheckpointManager`, as for `DDPStrategy`.
    """


class SingleDeviceStrategy(_Checkpointing, strategies.SingleDeviceStrategy):
    """Lightning's SingleDeviceStrategy, with ckpt's checkpoints. It takes the arguments of that class, and one more.

    Args:
        checkpointing: A dict of the keyword arguments of a `CheckpointManager`, as for `DDPStrategy`.
    """
