"""transformers' Trainer, whose checkpoints are a run of ckpt's. The private methods that it relies on are all here."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import accelerate
import transformers
from accelerate.utils import is_peft_model
from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerState

from ckpt.core.errors import CheckpointError, CheckpointWarning
from ckpt.core.manifest import Manifest
from ckpt.interop.huggingface.trainer_data import Place, TrainingData
from ckpt.interop.trainers.host import Host
from ckpt.interop.trainers.manager import HostedManager, Objects, Slot, State, checked_settings
from ckpt.interop.trainers.retention import BEST_STEP
from ckpt.manager import journal
from ckpt.state.handler import Handled
from ckpt.state.handlers.rng import get_rng_state, set_rng_state
from ckpt.state.trainable import Trainable
from ckpt.state.tree import PerRank
from ckpt.storage import Location, Storage
from ckpt.strategies.folder import STEP, step_name
from ckpt.strategies.trainers import TRAINER_STATE

_HOST = Host("transformers", "5.27")
_RELIED_ON = {
    "train": "resume_from_checkpoint trial",
    "set_initial_training_values": "args dataloader",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
    "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "get_resumed_dataloader": "dataloader num_batches",
    "_load_rng_state": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time",
    "_save_checkpoint": "model trial",
    "_load_callback_state": "",
    "_load_best_model": "",
    "_finalize_training": "trial num_train_samples start_time",
    "_get_output_dir": "trial",
    "_push_from_checkpoint": "checkpoint_folder",
}
_PREFIX = "checkpoint-"
_NOT_PUSHED = ("/step_*/", f"/{journal.FOLDER}/", "/earlier-*/", f"/replaced-*-{_PREFIX}*/")
_BYPASSED = (
    "_save",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
)


@dataclasses.dataclass
class _Training:
    """What lasts for one call of `train`."""

    manager: HostedManager
    data: TrainingData
    prepared: tuple[Any, Any]
    """The wrapped model and the loader, which the Trainer asks for after it has asked for the step."""
    is_saving: bool
    """False if the Trainer was told to write no checkpoints."""
    epoch: int = 0
    batches_in_epoch: int = 1
    place: Place = dataclasses.field(default_factory=Place)
    seen: int = 0
    """The last step that the Trainer has logged and evaluated."""
    counted: int = 0
    is_held_back: bool = False
    """Whether a save is due that waits for the end of its epoch."""
    best: int | None = None
    """The best step that has been saved."""
    source: str = ""
    """The checkpoint that was loaded."""
    random_state: dict[str, Any] | None = None
    unlogged: tuple[float, int] | None = None
    """This rank's loss since the last log, and the step of that log."""


_Base: Any = object


class TrainerMixin(_Base):
    """Gives ckpt's checkpoints to a subclass of transformers' Trainer, such as one of TRL's.

    It must be the first base class: `class MyTrainer(TrainerMixin, SFTTrainer)`. All other arguments of the
    constructor go to the Trainer.

    Args:
        checkpointing: A dict of the keyword arguments of a `CheckpointManager`. By default `root` is the `output_dir`,
            and `keep_last` the `save_total_limit`.

    Raises:
        CheckpointError: If the mixin comes after the Trainer, `checkpointing` has an unknown name, or the installed
            transformers has changed a method that the mixin relies on.
    """

    state: Any
    control: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise CheckpointError(f"TrainerMixin would have no effect in {cls.__name__}. Make it the first base class.")

    def __init__(self, *args: Any, checkpointing: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        _HOST.require(transformers.Trainer, _RELIED_ON)
        _warn_of_overrides(type(self))
        self._checkpointing = checked_settings(checkpointing)
        self._training: _Training | None = None
        self._resume_from: Location | bool | None = None
        super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: Location | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train as transformers' Trainer does, and return its result once all saves are committed.

        Args:
            resume_from_checkpoint: True goes on from the newest good checkpoint, and starts at step 0 if there is
                none. A path or URL goes on from that checkpoint. None begins a new run, and moves a run that is
                already in the root to `earlier-1`.

        Raises:
            Preempted: After SIGTERM, SIGUSR1 or the `time_limit`, once the current step is committed.
        """
        self._resume_from = resume_from_checkpoint
        try:
            return super().train(None, *args, **kwargs)
        finally:
            self._end_training()

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Upload `output_dir` as transformers' Trainer does, but without the run's steps."""
        self._keep_steps_off_the_hub()
        return super().push_to_hub(*args, **kwargs)

    # Starting.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._train_loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(self, max_steps: int, steps_in_epoch: int, epochs: int, _: object, trial: Any) -> Any:
        """Resume. Only a load shows which step is good, so the optimizer is made and loaded earlier than usual."""
        self._end_training()
        super()._init_training_state(max_steps, steps_in_epoch, epochs, None, trial)
        prepared = super()._prepare_for_training(max_steps, self._train_loader, None)
        self._train_loader = None
        self._training = training = self._new_training(prepared, self._get_output_dir(trial))
        if self._resume_from is True:
            training.manager.resume_newest(self._load)
        elif self._resume_from:
            training.manager.resume_from(self._resume_from, self._load)
        elif training.is_saving:
            training.manager.start_at(0)
        if training.is_saving:
            training.manager.arm()
        self.state.init_training_references(self, max_steps, epochs, trial)
        self._find_best_of_another_run()
        self._point_at_best(wait=True)

        training.seen = training.counted = step = self.state.global_step
        by_step = Place(step // steps_in_epoch, step % steps_in_epoch * self.args.gradient_accumulation_steps)
        training.place = place = training.data.place or by_step
        return place.epoch, 0 if self.args.ignore_data_skip else place.batches

    def _prepare_for_training(self, *_: object) -> tuple[Any, Any]:
        return self._run().prepared

    def _new_training(self, prepared: tuple[Any, Any], output_dir: str) -> _Training:
        args, (model, loader) = self.args, prepared
        limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        settings: dict[str, Any] = {"root": output_dir, "keep_last": limit} | self._checkpointing
        if output_dir != args.output_dir and "root" in self._checkpointing:  # A trial of a search.
            root, trial = settings["root"], os.path.basename(output_dir)
            settings["root"] = root.child(trial) if isinstance(root, Storage) else f"{os.fspath(root)}/{trial}"
        objects = Objects(
            Trainable(model) if is_peft_model(self.accelerator.unwrap_model(model)) else model,
            _inside(self.optimizer, accelerate.optimizer.AcceleratedOptimizer, "optimizer"),
            _inside(self.lr_scheduler, accelerate.scheduler.AcceleratedScheduler, "scheduler"),
            self.processing_class if hasattr(self.processing_class, "save_pretrained") else None,
        )
        manager = HostedManager(objects, settings, self._complete, (output_dir, _PREFIX, TRAINER_STATE))
        accumulation = args.gradient_accumulation_steps
        data = TrainingData(loader, self.get_total_train_batch_size(args) // accumulation, accumulation)
        is_saving = args.save_strategy != "no" or bool(self._checkpointing) or args.enable_jit_checkpoint
        return _Training(manager, data, prepared, is_saving)

    def _load(self, path: Location) -> Manifest:
        training, own, unlogged = self._run(), Slot(), Slot()
        state = self._with_own(training.manager.state(), Handled(None, own), Handled(None, unlogged))
        present, url = training.manager.parts_in(path), training.manager.open(path).url
        left_out = [name for name in ("optimizer", "lr_scheduler") if name not in present]
        optional = {*left_out, "scaler", "loss", "dataloader", "extra"} - present
        if self.args.ignore_data_skip:
            optional.add("dataloader")
        state = {name: part for name, part in state.items() if name not in optional}
        manifest = training.manager.load(state | {"rng": state.pop("rng")}, path)
        if left_out:
            message = f"{url} holds no {' and no '.join(left_out)}, as with save_only_model, so that starts afresh."
            warnings.warn(message, CheckpointWarning, stacklevel=2)

        fields = {field.name for field in dataclasses.fields(TrainerState)}
        saved = own.loaded or vars(self.state) | {"global_step": manifest.step or 0}
        self.state = TrainerState(**{name: item for name, item in saved.items() if name in fields})
        self._load_callback_state()
        best = manifest.metrics.get(BEST_STEP)
        training.best, training.source = None if best is None else int(best), training.manager.open(path).identity()
        training.random_state, training.unlogged = get_rng_state(), unlogged.loaded
        if "dataloader" not in present and manifest.world_size != self.args.world_size and self.state.global_step:
            warnings.warn(
                f"{url} was saved on {manifest.world_size} ranks. Unless a step has as many samples as it had then, "
                "the dataloader cannot keep its position, and some samples of this epoch are repeated or skipped.",
                CheckpointWarning,
                stacklevel=2,
            )
        return manifest

    def _find_best_of_another_run(self) -> None:
        """If this run has started from another run's step, point `best_model_checkpoint` into that other run."""
        training = self._run()
        manager, best = training.manager, training.best
        if best is None or best in manager.on_rank_0("listing of the steps", manager.steps):
            return
        training.best = None
        if best == self.state.global_step:
            self.state.best_model_checkpoint = training.source
        elif STEP.fullmatch((parts := training.source.rpartition("/"))[2]):
            self.state.best_model_checkpoint = f"{parts[0]}/{step_name(best)}"

    def _run_epoch(self, **arguments: Any) -> Any:
        training = self._run()
        training.epoch, training.batches_in_epoch = arguments["epoch"], arguments["steps_in_epoch"]
        if training.random_state is None:
            return super()._run_epoch(**arguments)
        set_rng_state(training.random_state)
        if training.unlogged is not None:
            loss, self._globalstep_last_logged = training.unlogged
            self._tr_loss += loss
            self._total_loss_scalar -= loss
        try:
            if self.state.global_step >= self.state.max_steps:  # The Trainer would notice only after one more step.
                self.control.should_training_stop = True
                return None
            return super()._run_epoch(**arguments | {"resume_from_checkpoint": True})
        finally:
            training.random_state = None

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._training is None or not self._training.data.can_skip:
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._training.data.go_on_after(num_batches)
        return dataloader

    def _load_rng_state(self, checkpoint: object) -> None:
        training = self._run()
        if training.random_state is not None and not training.data.can_skip:
            set_rng_state(training.random_state)

    # Saving.

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls this after each step, and again after each epoch. An epoch's last step is saved then."""
        training, control = self._run(), self.control
        is_after_step, training.seen = self.state.global_step > training.seen, self.state.global_step
        batches = round((self.state.epoch - training.epoch) * training.batches_in_epoch)
        is_last = batches >= training.batches_in_epoch or control.should_epoch_stop
        is_over = is_last or not (is_after_step or control.should_training_stop)
        training.place = Place(training.epoch + 1) if is_over else Place(training.epoch, batches)
        if is_after_step and is_last:
            training.is_held_back, control.should_save = control.should_save, False
        elif training.is_held_back:
            training.is_held_back, control.should_save = False, True
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if training.is_saving and training.counted < training.seen and not (is_after_step and is_last):
            self._count(is_due=False)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if (training := self._training) is None:
            super()._save_checkpoint(model, trial)
            return
        if not training.is_saving:  # A callback has asked for it.
            training.is_saving = True
            if not self._resume_from:
                training.manager.start_at(0)
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._count(is_due=True)
        pushes = self.args.push_to_hub and self.args.hub_strategy != "end"
        self._point_at_best(wait=pushes or any(map(_reads_checkpoints, self.callback_handler.callbacks)))
        if pushes:
            self._keep_steps_off_the_hub()
            self.save_model(_internal_call=True)
            self._push_from_checkpoint(self._path_of(self.state.global_step))

    def _count(self, is_due: bool) -> None:
        """Give the manager the finished step, with the metrics that were logged for it."""
        training, step = self._run(), self.state.global_step
        logged = [entry for entry in self.state.log_history[-8:] if entry.get("step") == step]
        metrics = {name: x for entry in logged for name, x in entry.items() if isinstance(x, Real) and name != "step"}
        best = step if self.state.best_global_step == step else training.best
        training.counted, training.best = step, best if is_due else training.best
        training.manager.count(step, is_due, metrics if best is None else metrics | {BEST_STEP: best})
        self._point_at_best(wait=False)

    def _complete(self, state: State, is_last: bool) -> State:
        """Add the Trainer's own parts to the state that is about to be saved."""
        exported: Any = [
            one for one in (*self.callback_handler.callbacks, self.control) if isinstance(one, ExportableState)
        ]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=exported).stateful_callbacks
        own = Handled(vars(self.state), Slot()) if self.is_world_process_zero() else None
        loss = float(getattr(self, "_tr_loss", 0.0)), getattr(self, "_globalstep_last_logged", 0)
        state = self._with_own(state, own, PerRank(loss))
        left_out = ("optimizer", "lr_scheduler", "scaler") if self.args.save_only_model and not is_last else ()
        return {name: part for name, part in state.items() if name not in left_out}

    def _with_own(self, state: State, own: object, loss: object) -> State:
        training = self._run()
        data = Handled(training.place, training.data)
        parts = {"trainer": own, "loss": loss, "scaler": self.accelerator.scaler, "dataloader": data}
        return state | {name: part for name, part in parts.items() if part is not None}

    def _point_at_best(self, wait: bool) -> None:
        """Set `best_model_checkpoint` to the best step, but only once that step is committed."""
        training = self._run()
        if wait:
            training.manager.wait()
        if training.best is not None and training.best <= (training.manager.stored_step or -1):
            self.state.best_model_checkpoint = self._path_of(training.best)

    def _path_of(self, step: int) -> str:
        folder = self._run().manager.run.folder(step)
        named = os.path.join(self.args.output_dir, f"{_PREFIX}{step}")
        return named if folder.is_local and os.path.realpath(named) == folder.identity() else folder.url

    # Ending.

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        training = self._run()
        self._point_at_best(wait=True)
        if training.is_saving:
            best = training.best if self.args.save_total_limit == 1 and "keep_last" not in self._checkpointing else None
            training.manager.finish(only=best)
            self._point_at_best(wait=False)
        # The Trainer would delete its own earlier checkpoints now, and cannot compare them with a URL.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            return super()._finalize_training(*args, **kwargs)
        finally:
            self.args.save_total_limit = limit

    def _load_best_model(self) -> None:
        if self._training is None:
            super()._load_best_model()
            return
        manager, best = self._training.manager, self._training.best
        path = self.state.best_model_checkpoint if best is None else manager.run.folder(best)
        manager.load({"model": manager.model}, path)

    def _end_training(self) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.manager.close()

    def _run(self) -> _Training:
        assert self._training is not None
        return self._training

    def _keep_steps_off_the_hub(self) -> None:
        """List the run's folders in `.gitignore`. A push uploads all else but for the Trainer's own checkpoints."""
        if self.is_world_process_zero():
            with contextlib.suppress(FileNotFoundError), Path(self.args.output_dir, ".gitignore").open("a+") as file:
                file.seek(0)
                present = file.read().splitlines()
                if lacking := [pattern for pattern in _NOT_PUSHED if pattern not in present]:
                    file.write("\n".join(["", *lacking, ""]))


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers' Trainer, with checkpoints that are saved in the background and resume on any number of ranks.

    It takes the arguments of `transformers.Trainer`, and one more. `train` is that of `TrainerMixin`.

    Args:
        checkpointing: A dict of the keyword arguments of a `CheckpointManager`. By default `root` is the `output_dir`,
            and `keep_last` the `save_total_limit`.
    """


def _warn_of_overrides(kind: type) -> None:
    """Warn if a subclass overrides a method for the Trainer's own checkpoints, since ckpt does not call those."""
    later = kind.__mro__[kind.__mro__.index(TrainerMixin) + 1 :]
    names = [
        f"{base.__name__}.{name}"
        for base in kind.__mro__
        for name in (*_BYPASSED, *["_save_checkpoint"] * (base in later))
        if name in vars(base) and base.__module__.partition(".")[0] not in ("transformers", "trl")
    ]
    if names:
        warnings.warn(
            f"ckpt's checkpoints are not made by {', '.join(names)}, so they lack any state that is stored there. "
            "Pass that state as checkpointing={'extra': {...}}.",
            CheckpointWarning,
            stacklevel=3,
        )


def _inside(wrapper: Any, kind: type, attribute: str) -> Any:
    while isinstance(wrapper, kind):
        wrapper = getattr(wrapper, attribute)
    return wrapper


def _reads_checkpoints(callback: Any) -> bool:
    """Whether a callback may look into the folder that has just been saved. Two loggers do so only on request."""
    if getattr(callback.on_save, "__func__", None) is TrainerCallback.on_save:
        return False
    idle = {
        "WandbCallback": getattr(callback, "_log_model", None) != "checkpoint",
        "MLflowCallback": not getattr(callback, "_log_artifacts", False),
    }
    return not idle.get(type(callback).__name__, False)
