"""Accelerate's Accelerator, whose checkpoints are ckpt's. The private attributes that it relies on are all here."""

from __future__ import annotations

import logging
import os
import shutil
import threading
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from ckpt.core.errors import CheckpointError, CheckpointWarning, MissingRankError
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.interop.huggingface.prepared import Passes, batch_size_of
from ckpt.interop.trainers import loaders
from ckpt.interop.trainers.host import Host
from ckpt.interop.trainers.manager import HostedManager, Objects, Slot, State, checked_settings, numbered
from ckpt.state.handler import Handled, Restore
from ckpt.state.handlers.data.generators import GLOBAL_GENERATORS, states_of
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import PerRank
from ckpt.storage import Location

log = logging.getLogger("ckpt")

_HOST = Host("accelerate", "1.16")
_RELIED_ON = {
    "save_state": "output_dir safe_serialization",
    "load_state": "input_dir load_kwargs",
    "prepare_data_loader": "data_loader",
    "skip_first_batches": "dataloader num_batches",
    "backward": "loss",
    "end_training": "",
}
_LISTS = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_HOOKS = ("_save_model_state_pre_hook", "_load_model_state_pre_hook")
_HOOKS_FOLDER = "hooks"
_PATIENCE = 15.0
_NO_POSITIONS = (
    "load_state was called before an optimizer was prepared, as in an evaluation, so the dataloaders have begun at "
    "their first batch. To go on in mid-epoch, prepare the optimizer first, or call accelerator.skip_first_batches."
)
_WHOLE_PASS = "For a whole pass, call accelerator.skip_first_batches(dataloader, 0)."
_ON_ALL_RANKS = "save_state waits for all ranks, since each writes a share. Remove any `if is_main_process` around it."


class Accelerator(accelerate.Accelerator):
    """Accelerate's Accelerator, with checkpoints that are verified, atomic and resume on any number of ranks.

    It takes the arguments of `accelerate.Accelerator`, and one more. All ranks must call `save_state` and `load_state`.

    Args:
        checkpointing: A dict of the keyword arguments of a `CheckpointManager`, other than `every`. Its run takes the
            saves for which no folder is given. With `automatic_checkpoint_naming`, `root` is `project_dir/checkpoints`
            by default. `keep_last` is the `total_limit` by default.

    Raises:
        CheckpointError: If `checkpointing` has an unknown name, or the installed Accelerate has changed a method that
            this class relies on.
    """

    step: int

    def __init__(self, *args: Any, checkpointing: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        _HOST.require(accelerate.Accelerator, _RELIED_ON)
        self._checkpointing = checked_settings(checkpointing)
        if "every" in self._checkpointing:
            raise CheckpointError(
                "An Accelerator saves when save_state() is called, so checkpointing takes no 'every'."
            )
        self._manager: HostedManager | None = None
        self._positions: dict[int, _Position] = {}
        self._seems_to_evaluate = False
        super().__init__(*args, **kwargs)
        _HOST.require_attributes(self, (*_LISTS, *_HOOKS))

    def save_state(self, output_dir: Location | None = None, *_: Any, **__: Any) -> Path | str:
        """Save the prepared and registered objects, the loaders' positions and the random state.

        Args:
            output_dir: A folder or URL to save to. The call then returns after the commit. Without one, and always
                with `automatic_checkpoint_naming`, the run's step `save_iteration` is saved in the background.

        Returns:
            The checkpoint's folder, or its URL. The folder of a background save may not exist yet.

        Raises:
            Preempted: After SIGTERM, SIGUSR1 or the `time_limit`, once this save is committed.
        """
        reminder = threading.Timer(_PATIENCE, log.warning, [_ON_ALL_RANKS])
        reminder.daemon = True
        if self.is_main_process and self.num_processes > 1:
            reminder.start()
        try:
            self._managing().on_rank_0("save_state", reminder.cancel)
        except MissingRankError as error:
            raise error.advising(_ON_ALL_RANKS) from None
        finally:
            reminder.cancel()
        return self._save_state(output_dir)

    def _save_state(self, output_dir: Location | None) -> Path | str:
        manager, number = self._managing(), self.save_iteration
        if self.project_configuration.automatic_checkpoint_naming or output_dir is None:
            folder = self._in_run(manager).run.folder(number)
            if not number:
                manager.start_at(0)
            if self._save_model_state_pre_hook:
                self._run_save_hooks(folder.child(_HOOKS_FOLDER))
            manager.arm()
            manager.save(number)
            if self._save_model_state_pre_hook:
                manager.wait()
                manager.on_rank_0("removal of old hooks' files", partial(_prune_hooks, manager, number))
        else:
            self._run_save_hooks(folder := manager.open(output_dir))
            manager.arm()
            manager.save_checkpoint(folder)
        self.project_configuration.iteration += 1
        return Path(folder.url) if folder.is_local else folder.url

    def load_state(self, input_dir: Location | None = None, load_kwargs: object = None, **options: Any) -> None:
        """Restore what `save_state` has saved. A step of the run also sets `save_iteration` to the next number.

        Args:
            input_dir: A checkpoint of ckpt's or of Accelerate's own. By default it is the newest good one, and nothing
                is loaded if there is none.
            load_kwargs: Accepted for Accelerate's sake, and not used.
            options: Only `strict` is used, which is that of `ckpt.load`.
        """
        manager, loaded = self._managing(), list[Location]()

        def load(path: Location) -> Manifest:
            loaded.append(path)
            return self._load(manager, path, options.get("strict", True))

        if input_dir is None:
            self._in_run(manager).resume_newest(load)
        elif manager.has_root and manager.is_in_run(input_dir):
            manager.visit(input_dir, load)
        else:
            load(input_dir)
            return
        manager.arm()
        if loaded:
            self.project_configuration.iteration = manager.position + 1

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Prepare a loader as Accelerate does, and begin to keep its position."""
        born = states_of(GLOBAL_GENERATORS)
        loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        if id(loader) not in self._positions and (passes := Passes.of(loader, born)) is not None:
            self._positions[id(loader)] = _Position(loader, passes, self)
        return loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """Return a loader that begins after `num_batches`: the given one, if `load_state` has already put it there."""
        if (position := self._positions.get(id(dataloader))) is not None:
            if position.passes.resumed_at == num_batches:
                return dataloader
            position.passes.forget_restored(dataloader)
        return super().skip_first_batches(dataloader, num_batches)

    def backward(self, loss: Any, **kwargs: Any) -> None:
        """Run Accelerate's backward pass, and note which loaders the training takes its batches from."""
        if self._seems_to_evaluate:
            self._seems_to_evaluate = False
            warnings.warn(_NO_POSITIONS, CheckpointWarning, stacklevel=2)
        for position in self._positions.values():
            position.note_training()
        super().backward(loss, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        """Wait for the save in progress, and then release the prepared objects as Accelerate does."""
        self._close()
        self._positions = {}
        return super().free_memory(*objects)

    def end_training(self) -> None:
        """Wait for the save in progress, or raise its failure, and then end the training as Accelerate does."""
        self._close()
        super().end_training()

    def _managing(self) -> HostedManager:
        if self._manager is None:
            project, settings, folder = self.project_configuration, self._checkpointing, None
            if project.automatic_checkpoint_naming and self.project_dir is not None:
                folder = f"{os.fspath(self.project_dir)}/checkpoints", "checkpoint_", "random_states_0.pkl"
                settings = {"root": folder[0]} | settings
            if settings.get("root") is not None:
                settings = {"keep_last": project.total_limit or None} | settings
            model = self._models[0] if self._models else nn.Module()
            optimizers = [_unwrapped(optimizer) for optimizer in self._optimizers]
            self._manager = HostedManager(Objects(model, optimizers or None), settings, self._complete, folder)
        return self._manager

    @staticmethod
    def _in_run(manager: HostedManager) -> HostedManager:
        if not manager.has_root:
            raise CheckpointError(
                "No folder was given. Pass one, or checkpointing={'root': ...}, or a ProjectConfiguration with a "
                "project_dir and automatic_checkpoint_naming=True."
            )
        return manager

    def _complete(self, state: State, is_last: bool, own: Slot | None = None) -> State:
        positions = (self._positions.get(id(loader)) for loader in self._dataloaders)
        return {
            **numbered("model", self._models),
            **numbered("optimizer", map(_unwrapped, self._optimizers)),
            **numbered("lr_scheduler", (getattr(scheduler, "scheduler", scheduler) for scheduler in self._schedulers)),
            **numbered("registered", self._custom_objects),
            **numbered("dataloader", (position and Handled(None, position) for position in positions)),
            **numbered("scaler", [self.scaler]),
            "accelerator": Handled({"step": self.step}, own or Slot()),
            **{name: state[name] for name in ("extra", "rng") if name in state},
        }

    def _load(self, manager: HostedManager, path: Location, strict: bool) -> Manifest:
        own, folder, models = Slot(), manager.open(path), list(self._models)
        state = self._complete(manager.state(), False, own)
        present = manager.parts_in(path, allow_pickle=True)  # Accelerate too unpickles its registered objects.
        self._seems_to_evaluate = "optimizer" in present and not self._optimizers and bool(self._positions)
        if self._seems_to_evaluate:  # Its loaders are not the training's.
            state = {name: part for name, part in state.items() if not name.startswith("dataloader")}
        if surplus := [name for name in present if name.startswith("registered") and name not in state]:
            raise CheckpointError(
                f"{folder.url} holds {len(surplus)} more registered objects than this Accelerator has. Nothing was "
                "loaded. Call register_for_checkpointing with the same objects as before the save."
            )
        for hook in self._load_model_state_pre_hook.values():
            inner = folder.child(_HOOKS_FOLDER)
            hook(models, inner.url if inner.is_local and os.path.isdir(inner.url) else folder.url)
        taken = {name for name, model in numbered("model", self._models).items() if model not in models}
        optional = {name for name in state if name.startswith(("dataloader", "accelerator"))} | taken
        select = [name for name in state if name in present or name not in optional]
        manifest = manager.load(state, path, select=select, strict=strict, allow_pickle=True)
        self.step = (own.loaded or {}).get("step", self.step)
        return manifest

    def _run_save_hooks(self, folder: Any) -> None:
        """Call the hooks of `save_state`. A model that a hook takes out of its list is saved all the same."""
        for hook in self._save_model_state_pre_hook.values():
            if not folder.is_local:
                raise CheckpointError(
                    f"A hook of save_state cannot write to {folder.url}. Register its state as an object."
                )
            os.makedirs(folder.url, exist_ok=True)
            is_sharded = self.distributed_type in ("FSDP", "DEEPSPEED")
            hook(self._models, [] if is_sharded else [model.state_dict() for model in self._models], folder.url)

    def _close(self) -> None:
        manager, self._manager = self._manager, None
        if manager is not None:
            manager.close()


class _Position:
    """Handles a prepared loader. Only a pass that the training has taken batches from goes on after a load."""

    def __init__(self, loader: Any, passes: Passes, accelerator: Any) -> None:
        self._loader, self.passes, self._accelerator = loader, passes, accelerator
        self._trains, self._restored_at = False, 0

    def note_training(self) -> None:
        passes = self.passes
        if passes.resumed_at is not None and not passes.is_asked_for:  # The program trains on a copy that skips.
            passes.forget_restored(self._loader)
        self._trains |= not passes.is_over and passes.under_way > 0
        if self._restored_at and passes.taken > self._restored_at + self._accelerator.gradient_accumulation_steps:
            warnings.warn(
                "load_state has restored the dataloader's position, and the program has skipped batches beyond that. "
                "Drop the skipping, or use accelerator.skip_first_batches.",
                CheckpointWarning,
                stacklevel=3,
            )
        self._restored_at = 0

    def export(self, _: object, context: StateContext) -> PerRank[Any]:
        return PerRank(self.passes.position(self._loader, is_over=not self._trains))

    def prepare(self, _: object, context: LoadContext) -> Restore | None:
        saved, loader, passes = context.value_of(), self._loader, self.passes
        if "layout" not in saved:  # Accelerate's own, which is rank 0's.
            return partial(loader.load_state_dict, saved) if loader.use_stateful_dataloader else None
        restore, before, batch = passes.prepare(loader, saved, context), saved["layout"][0], batch_size_of(loader)

        if saved["taken"] and self._trains and passes.is_over:
            context.warn(
                f"The dataloader's next pass begins after batch {saved['taken']}, where the checkpoint was saved. "
                + _WHOLE_PASS
            )

        def restore_all() -> None:
            restore()
            if saved["taken"] and passes.resumed_at is None:
                taken, rest = divmod(saved["taken"] * before, batch) if before and batch else (saved["taken"], 1)
                passes.go_on_after(taken, saved)
                if rest or not passes.keeps_order(loader, saved):
                    context.warn(f"{loaders.inexact(before, batch)} {_WHOLE_PASS}")
            self._trains, self._restored_at = bool(saved["taken"]), passes.resumed_at or 0

        return restore_all


def _unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _prune_hooks(manager: HostedManager, newest: int) -> None:
    """Delete what the hooks wrote into steps that are gone, since retention deletes only ckpt's own files."""
    for folder in (manager.run.folder(number) for number in manager.run.numbers() if number < newest):
        if MANIFEST not in folder.files():
            shutil.rmtree(folder.describe(_HOOKS_FOLDER), ignore_errors=True)
            folder.prune()
