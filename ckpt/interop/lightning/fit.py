"""The checkpointing of one call of a Trainer's `fit`, `validate`, `test` or `predict`."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import signal
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import lightning
from lightning.fabric.utilities.cloud_io import _load as load_pickle
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader

from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.interop.lightning import contents, files, internals
from ckpt.interop.lightning.position import PositionHandler, position_of
from ckpt.interop.trainers.manager import HostedManager, Objects, State, numbered
from ckpt.manager.run import Run
from ckpt.state.handler import Handled
from ckpt.state.handlers.data.generators import states_of
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.handlers.modules import Stages
from ckpt.state.handlers.rng import get_rng_state, set_rng_state
from ckpt.state.tree import is_stateful
from ckpt.storage import Location, Storage
from ckpt.strategies.folder import read_manifest

log = logging.getLogger("ckpt")

Checkpoint = dict[str, Any]
LoadOwn = Callable[[Location], Checkpoint]


class _Nothing(Checkpoint):
    """A checkpoint from which Lightning restores nothing."""

    def __bool__(self) -> bool:
        return False


class _Manager(HostedManager):
    def _state(self) -> State:
        """Lightning's optimizers are no pipeline stages, and two of them may train the same parameter."""
        return super()._state() | numbered("optimizer", self.optimizer or ())


class Fit:
    """Saves and loads for one call of a Trainer.

    The saves that the manager decides on, such as on a signal, are steps of a run. Each save that ModelCheckpoint asks
    for is a folder under the name that ModelCheckpoint has chosen.
    """

    def __init__(self, strategy: Any, settings: Mapping[str, Any], last_position: object) -> None:
        self._strategy, self._trainer = strategy, strategy.lightning_module.trainer
        self._callbacks = [one for one in internals.model_checkpoints(self._trainer) if one.dirpath is not None]
        self._has_own_root = "root" in settings
        if self._is_fitting and not self._has_own_root and (self._callbacks or settings):
            beside = self._callbacks[0].dirpath if self._callbacks else self._trainer.default_root_dir
            settings = {"root": f"{os.fspath(beside)}/{files.RUN}", "keep_last": 2} | dict(settings)
        elif not self._has_own_root:
            settings = {
                name: settings[name] for name in settings.keys() & {"storage_options", "timeout", "backend", "extra"}
            }
        self._settings = settings
        self._manager = _Manager(Objects(strategy.model), settings, self._complete, may_share=True)
        self._janitor = files.Janitor(strategy.checkpoint_io.remove_checkpoint)
        self._loops: internals.Loops | None = None
        self.last_position = last_position
        """Where an earlier `fit` has stopped, for a save that comes after it."""
        self._source: Location | None = None
        """The checkpoint of which the optimizers, or the position, have yet to be loaded."""
        self._present: set[str] = set()
        self._weights_only: bool | None = None
        self._is_last = self._is_placed = self._is_due = self._has_optimizers = self._is_set_up = False
        self.has_loaded_weights = False
        self._counted, self._pass_starts = 0, dict[int, list[Any]]()
        self._random_state: dict[str, Any] | None = None
        self._loaded: Checkpoint = {}

    # Loading.

    def load(self, path: Location, load_own: LoadOwn, is_new_version: bool, weights_only: bool | None) -> Checkpoint:
        """Load a checkpoint, and return what Lightning is to restore. `load_own` reads a file that Lightning wrote."""
        if weights_only is not None:  # `restore_again` does not pass it on.
            self._weights_only = weights_only
        self._is_last, self._source, self._loaded = (
            path == internals.LAST,
            None,
            _Nothing({"pytorch-lightning_version": lightning.__version__}),
        )
        if not self._is_last:
            self._load_path(os.fspath(self._strategy.broadcast(path)), load_own)
            return self._loaded
        internals.set_ckpt_path(self._trainer, None)
        damage: CorruptCheckpointError | None = None
        for _, url in self._candidates(is_new_version):
            try:
                self._load_path(url, load_own)
            except CorruptCheckpointError as error:
                damage = error
                continue
            if damage is not None:
                warnings.warn(f"{damage.problem} Resumed from {url}.", CheckpointWarning, stacklevel=2)
            return self._loaded
        if damage is not None:
            raise damage
        if self._trainer.is_global_zero:
            log.warning("There is no checkpoint to go on from, so nothing is restored.")
        return self._loaded

    @property
    def has_loaded_own(self) -> bool:
        """Whether the last load was ckpt's, and not Lightning's."""
        return self._source is not None

    def load_optimizers(self, checkpoint: Mapping[str, Any], load_own: Callable[[Mapping[str, Any]], None]) -> None:
        """Load the optimizers, which Lightning makes last. If those of "last" are damaged, restore all once more.

        `load_own` is Lightning's method, for states that a hook has put in the place of the saved ones.
        """
        assert self._source is not None
        kept = sum(isinstance(state, contents.Withheld) for state in checkpoint["optimizer_states"])
        if not (kept or self._has_optimizers):
            load_own(checkpoint)
            return
        if kept != len(self._withheld()):
            raise CheckpointError(contents.WITHHELD)
        if self._has_optimizers:
            return
        try:
            self._manager.load(self._with_optimizers({}), self._source, select=list(self._optimizers()))
        except CorruptCheckpointError:
            if not self._is_last:
                raise
            internals.restore_again(self._trainer)

    def _candidates(self, is_new_version: bool) -> list[files.Candidate]:
        """The checkpoints that `ckpt_path="last"` may stand for, the newest first."""
        manager = self._manager

        def look() -> list[files.Candidate]:
            found = [one for callback in self._callbacks for one in look_into(manager.open(callback.dirpath), callback)]
            on_exception = (getattr(callback, "ckpt_path", None) for callback in self._trainer.callbacks)
            saved = [manager.open(path) for path in on_exception if isinstance(path, str)]
            found += [files.Candidate(own.files()[MANIFEST].modified, own.url) for own in saved if files.is_ours(own)]
            if found or newest is not None or not is_new_version:
                return found
            for earlier in files.earlier_versions(manager.open((first := self._callbacks[0]).dirpath), manager.open):
                if found := look_into(earlier, first):
                    break
            return found

        def look_into(directory: Storage, callback: Any) -> list[files.Candidate]:
            found = files.candidates_in(directory, callback.CHECKPOINT_NAME_LAST, callback.FILE_EXTENSION)
            run = Run(root := directory.child(files.RUN))
            if not (manager.has_root and manager.run.storage.identity() == root.identity()) and (steps := run.steps()):
                found.append(files.Candidate(read_manifest(manager.open(run.path(steps[-1]))).created, root.url))
            return found

        manager.wait()
        newest = manager.newest_time() if manager.has_root else None
        found = manager.on_rank_0("search for the last checkpoint", look)
        return sorted(
            {*found, *([] if newest is None else [files.Candidate(newest, manager.run.storage.url)])}, reverse=True
        )

    def _load_path(self, url: str, load_own: LoadOwn) -> None:
        manager, source = self._manager, self._manager.open(url)
        manager.wait()
        has_run = manager.has_root and self._is_fitting
        if manager.has_root and manager.is_in_run(source):
            (manager.resume_from if has_run else manager.start_from)(source, self._load)
            self._is_placed = has_run
            return
        if not manager.on_rank_0(f"look at {url}", partial(files.is_folder, source)):
            self._loaded = load_own(url)
            internals.set_ckpt_path(self._trainer, url)
        else:
            manager.start_from(source, self._load)
        is_of_this_run = self._is_last or any(
            source.url.startswith(f"{manager.open(one.dirpath).url}/") for one in self._callbacks
        )
        if has_run:
            (manager.go_on_at if is_of_this_run else manager.start_at)(self._loaded.get("global_step", 0))
            self._is_placed = True

    def _load(self, path: Location) -> Manifest:
        manager, strategy, module = self._manager, self._strategy, self._strategy.lightning_module
        self._present, self._source, folder = manager.parts_in(path), path, manager.open(path)
        rest, weights = contents.Tree(), contents.Tree()
        # A hook may change the weights before Lightning loads them, unless the strategy shards the model.
        is_for_hook = not strategy.restore_checkpoint_after_setup and is_overridden("on_load_checkpoint", module)
        state: State = {self._model_name(): Handled(None, weights) if is_for_hook else strategy.model}
        state |= {"trainer": Handled(None, rest)} if "trainer" in self._present else {}
        state |= {name: part for name, part in manager.state().items() if name == "extra" and name in self._present}
        has_optimizers = bool(withheld := self._withheld())
        self._has_optimizers = has_optimizers and self._is_fitting and bool(strategy.optimizers) and self._is_set_up
        if self._has_optimizers and not is_for_hook:
            state |= self._optimizers()
        manifest = manager.load(state, path, strict=module.strict_loading)
        if self._has_optimizers and is_for_hook:
            manager.load(self._with_optimizers({}), path, select=list(self._optimizers()))

        if rest.loaded is None and files.METADATA not in folder.files():
            raise CheckpointError(f"{folder.url} was not saved by Lightning. Load it with ckpt.load, before the fit.")
        self._loaded = rest.loaded or load_pickle(folder.describe(files.METADATA), "cpu", self._weights_only)
        self._loaded["state_dict"] = weights.loaded if is_for_hook else dict(Stages([strategy.model]).state_dict())
        self._loaded |= {"optimizer_states": withheld} if has_optimizers else {}
        self.has_loaded_weights = not is_for_hook
        internals.set_ckpt_path(self._trainer, folder.url)
        return manifest

    def _withheld(self) -> list[contents.Withheld]:
        return [contents.Withheld() for name in self._present if re.fullmatch(r"optimizer(_\d+)?", name)]

    def _model_name(self) -> str:
        return "state_dict" if "state_dict" in self._present else "model"

    def _optimizers(self) -> State:
        if "optimizer_0" in self._present:  # As Lightning numbers them.
            return {f"optimizer_{index}": one for index, one in enumerate(self._strategy.optimizers)}
        return numbered("optimizer", self._strategy.optimizers)

    def _with_optimizers(self, state: State) -> State:
        return {self._model_name(): self._strategy.model, **self._optimizers(), **state}

    # Training.

    def note_setup(self) -> None:
        """Give the manager the wrapped model and the optimizers, which Lightning has just made."""
        self._is_set_up = True
        self._manager.model, self._manager.optimizer = self._strategy.model, list(self._strategy.optimizers) or None

    def begin(self) -> None:
        """Restore the position and the random state, and begin to catch signals, as the training starts."""
        manager, trainer = self._manager, self._trainer
        if self._loops is not None:  # A tuner runs the loop several times.
            self._loops.close()
        self._loops, self._counted = internals.Loops(trainer, self), trainer.global_step
        if self._source is not None and "position" in self._present:
            position = Handled(None, PositionHandler(self._loops, str(trainer.ckpt_path), self.before_pass))
            manager.load({"position": position, "rng": manager.state()["rng"]}, self._source)
            self._random_state = get_rng_state()
        self._source = None
        if not manager.has_root:
            return
        if not self._is_placed:
            (manager.go_on_at if trainer.global_step else manager.start_at)(trainer.global_step)
            self._is_placed = True
        handler = (number := internals.requeue_signal(trainer)) and signal.getsignal(number)
        manager.arm(claims_late=not self._has_own_root)
        if number and callable(handler):
            signal.signal(number, handler)

    def before_pass(self, loader: Any) -> None:
        if is_stateful(loader) and isinstance(loader, DataLoader):
            self._pass_starts[id(loader)] = states_of(Samplers(loader).generators)

    def before_first_batch(self) -> None:
        if self._random_state is not None:
            set_rng_state(self._random_state)

    def before_batch(self) -> None:
        step, is_due = self._trainer.global_step, self._is_due
        if self._manager.has_root and step > self._counted:
            self._counted, self._is_due = step, False
            wanted = self._settings.get("best_metric")
            self._manager.count(
                step, is_due, {name: x for name, x in self._trainer.callback_metrics.items() if name == wanted}
            )

    def end(self) -> None:
        if self._is_due:
            self._counted = min(self._counted, self._trainer.global_step - 1)
            self.before_batch()
        self._manager.wait()

    def close(self) -> None:
        try:
            self._manager.close()
        finally:
            self._janitor.close()
            if self._loops is not None:
                with contextlib.suppress(CheckpointError):
                    self.last_position = position_of(self._loops, self._pass_starts)
                self._loops.close()

    # Saving.

    def save(self, checkpoint: Checkpoint, path: Location) -> None:
        """Save in the background if ModelCheckpoint asks. For any other caller, return only after the commit."""
        manager, trainer = self._manager, self._trainer
        is_callbacks = any(path in internals.paths_of(callback) for callback in self._callbacks)
        target = manager.open(self._strategy.broadcast(path))
        aside = manager.on_rank_0(f"look at {target.url}", partial(self._janitor.make_room, target))
        task = manager.save_in_background(self._state_of(checkpoint, manager.state()), target, trainer.global_step)
        if task is not None:
            self._janitor.note_save(task)
        if aside is not None:
            self.remove(aside)
        self._is_due |= is_callbacks and self._has_own_root and "optimizer_states" in checkpoint
        if not is_callbacks or self._loops is None or internals.is_read_at_once(trainer):
            manager.wait()

    def remove(self, path: Location) -> None:
        if self._trainer.is_global_zero:
            self._janitor.remove(self._manager.open(path))

    def _complete(self, state: State, is_last: bool) -> State:
        return self._state_of(internals.dump(self._trainer), state)

    def _state_of(self, checkpoint: Checkpoint, managers: State) -> State:
        state: State = {
            "model": contents.model_in(checkpoint, self._strategy.model, self._strategy.take_given_weights())
        }
        if "optimizer_states" in checkpoint:
            position: Any = self.last_position if self._loops is None else position_of(self._loops, self._pass_starts)
            if position is not None and "loops" in checkpoint:
                checkpoint["loops"]["fit_loop"].get("state_dict", {}).pop("combined_loader", None)
                checkpoint["loops"]["fit_loop"]["epoch_progress"] = position["notes"]["epochs"]
            state |= numbered("optimizer", self._strategy.optimizers)
            state |= {"position": Handled(position, PositionHandler())}
            state |= {name: managers[name] for name in ("extra", "rng") if name in managers}
        return state | {"trainer": contents.rest_of(checkpoint)}

    @property
    def _is_fitting(self) -> bool:
        return bool(self._trainer.state.fn == "fit" and not self._trainer.fast_dev_run)
