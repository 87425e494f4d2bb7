"""torchtitan's CheckpointManager, whose checkpoints are a run of ckpt's. Its private methods are all here."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torchtitan.components.checkpointer import dcp

from ckpt.api import read
from ckpt.core.errors import CheckpointWarning
from ckpt.core.manifest import Manifest
from ckpt.interop.trainers.host import Host
from ckpt.interop.trainers.manager import HostedManager, Objects, State, checked_settings
from ckpt.state.handler import Handled, Restore
from ckpt.state.handlers.dataloader import OwnPosition
from ckpt.state.load_context import LoadContext
from ckpt.storage import Location, Storage

_HOST = Host("torchtitan", "0.4.0")
_RELIED_ON = {
    "__init__": "config model_parts optimizers lr_schedulers ema extra_states sd_adapter",
    "load": "step",
    "_load_checkpoint": "states checkpoint_id from_hf from_quantized",
    "_states_to_load": "model_only",
    "_save": "curr_step last_step",
    "_should_save": "curr_step last_step",
    "_save_last_step": "curr_step",
    "_close": "",
}
_METADATA = ".metadata"
_RESTARTS = (
    "The dataloader cannot keep its position on another number of data-parallel ranks, so it starts again and repeats "
    "its data. To go on exactly, resume on as many."
)


class CheckpointManager(dcp.CheckpointManager):
    """torchtitan's checkpoint manager, with checkpoints that are verified, atomic and saved on a signal.

    torchtitan builds and calls it. In a recipe, set `config.checkpointer = CheckpointManager.Config(...)`.

    Args:
        config: A `CheckpointManager.Config`. It has the fields of torchtitan's own, and `checkpointing`.
        parts: The model, the optimizers and the other objects, as torchtitan passes them.

    Raises:
        CheckpointError: If `checkpointing` has an unknown name, or the installed torchtitan has changed a method that
            this class relies on.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(dcp.CheckpointManager.Config):
        """The fields of torchtitan's own checkpoint config, and one more.

        Attributes:
            async_mode: "async" by default. With "disabled", the training waits for each commit.
            checkpointing: The keyword arguments of a `ckpt.CheckpointManager`. By default `root` is the config's
                `folder`, and `keep_last` is `keep_latest_k`.
        """

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
        checkpointing: dict[str, Any] = field(default_factory=dict)

    def __init__(self, config: Any, **parts: Any) -> None:
        _HOST.require(dcp.CheckpointManager, _RELIED_ON)
        self._manager: HostedManager | None = None
        own = checked_settings(config.checkpointing)
        # torchtitan's threads and process group would have nothing to do.
        super().__init__(replace(config, async_mode="disabled", keep_latest_k=0), **parts)
        self._waits, self._has_begun = config.async_mode == "disabled", False
        settings = {"root": self.folder, "keep_last": config.keep_latest_k or None} | own
        optimizers = getattr(parts["optimizers"], "optimizers", None)
        objects = Objects(list(parts["model_parts"]), optimizers and list(optimizers), parts["lr_schedulers"])
        self._manager = HostedManager(
            objects, settings, self._complete, (self.folder, "step-", _METADATA, _is_export), self.purge_exempt
        )

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Resume from the run, or else load as torchtitan does: its own steps, a seed checkpoint or initial weights.

        Args:
            step: The step to load, or -1 for the newest good one. Unless `load_only` is set, later steps of the run
                become abandoned.

        Returns:
            Whether anything was loaded.
        """
        manager, loaded = self._running(), list[bool]()

        def own(path: Location) -> Manifest:
            loaded.append(True)
            return self._load_own(self._states_to_load(False), path)

        def torchtitans() -> int:
            loaded.append(super(CheckpointManager, self).load(step))
            return int(self.states["train_state"].state_dict()["step"])

        if step == -1:
            manager.resume_newest(own, torchtitans)
        elif self.load_only and step in manager.on_rank_0("listing of the steps", manager.steps):
            own(manager.run.folder(step))
        elif step in manager.on_rank_0("listing of the steps", manager.run.numbers):
            manager.resume_from(manager.run.folder(step), own)
        elif self.load_only:
            torchtitans()
        else:
            manager.start_at(torchtitans())
        self._has_begun = True
        if not self.load_only:
            manager.arm()
        return any(loaded)

    def _load_checkpoint(self, states: State, checkpoint_id: str, *, from_hf: bool, from_quantized: bool) -> None:
        manager = self._running()
        present = set() if from_hf else manager.parts_in(checkpoint_id)
        if "rng" in present:
            self._load_own(states, checkpoint_id)
            return
        if "dataloader" in states and "dataloader" in present:
            saved = read(manager.open(checkpoint_id), select="dataloader")["dataloader"]
            if not _fits(saved, states["dataloader"]):
                warnings.warn(_RESTARTS, CheckpointWarning, stacklevel=2)
                states = {name: part for name, part in states.items() if name != "dataloader"}
        super()._load_checkpoint(states, checkpoint_id, from_hf=from_hf, from_quantized=from_quantized)

    def _load_own(self, wanted: State, path: Location) -> Manifest:
        manager = self._running()
        state, also = self._complete(manager.state(), False), ("extra", "rng") if len(wanted) > 1 else ()
        manifest = manager.load({name: state[name] for name in (*wanted, *also) if name in state}, path)
        if "ema" in self.states and "ema" not in wanted:
            self.states["ema"].load_state_dict({})
        return manifest

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if self.load_only:
            return False
        manager, is_due = self._running(), self._should_save(curr_step, last_step)
        is_exported = last_step and (self.last_save_model_only or not curr_step)
        if is_exported:  # Other tools expect this one under torchtitan's name and in its format.
            self._save_last_step(curr_step)
        if curr_step:
            if not self._has_begun:
                manager.start_at(curr_step - 1)
                self._has_begun = True
            manager.count(curr_step, is_due)
        if is_due and (self._waits or last_step):
            manager.wait()
        return bool(is_due)

    def maybe_wait_for_saving(self) -> None:
        """Return once the save in progress is committed, or raise its failure."""
        if getattr(self, "_manager", None) is not None:
            self._running().wait()

    def _close(self) -> None:
        manager, self._manager = getattr(self, "_manager", None), None
        if manager is not None:
            manager.close()

    def _complete(self, state: State, is_last: bool) -> State:
        others = {
            name: part for name, part in self.states.items() if name not in ("model", "optimizer", "lr_scheduler")
        }
        loader = {"dataloader": Handled(others["dataloader"], _Loader())} if "dataloader" in others else {}
        return state | others | loader

    def _running(self) -> HostedManager:
        assert self._manager is not None, "This checkpointer has been closed."
        return self._manager


class _Loader(OwnPosition):
    """Handles a loader whose state has an entry for each data-parallel rank, and their number."""

    def _prepare(self, loader: Any, context: LoadContext, nearest: Any) -> Restore:
        wanted = loader.state_dict().keys()
        for saved in map(context.value_of, context.savers()):
            if not _fits(saved, loader) or not (context.same_ranks or "dp_world_size" in saved):
                break
            if saved.keys() == wanted or "dp_world_size" not in saved:
                return partial(loader.load_state_dict, saved)
        context.warn(_RESTARTS)
        return lambda: None


def _is_export(folder: Storage) -> bool:
    """Whether torchtitan has written only the model here. DCP's metadata spells out every key."""
    return _METADATA in folder.files() and b"train_state" not in folder.get(_METADATA)


def _fits(saved: dict[str, Any], loader: Any) -> bool:
    return bool(saved.get("dp_world_size") == loader.state_dict().get("dp_world_size"))
