"""`CheckpointManager`: the three lines that make a training loop resumable."""

from __future__ import annotations

import logging
import operator
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, Self

import torch.distributed as dist

from ckpt.core.context import DEFAULT_TIMEOUT, Context, Timeout, context_for, seconds
from ckpt.core.errors import CheckpointError, CheckpointWarning, Preempted, name_ranks
from ckpt.manager.data import position_of
from ckpt.manager.huggingface import HuggingFaceFiles
from ckpt.manager.preemption import ShieldedInit, SignalWatch
from ckpt.manager.resume import resume_run
from ckpt.manager.retention import Retention
from ckpt.manager.schedule import Schedule
from ckpt.manager.settings import Settings, checked_metrics
from ckpt.manager.votes import Votes, Wish
from ckpt.pipeline.event import Event
from ckpt.pipeline.load import LoadOptions, load_state
from ckpt.pipeline.matching import LoadReport
from ckpt.pipeline.save import Annotations, Save, SaveOptions
from ckpt.state import rng
from ckpt.state.tree import is_stateful
from ckpt.storage import Location, open_storage
from ckpt.storage.run import Run
from ckpt.strategies.backends import save_strategy

log = logging.getLogger("ckpt")

Select = str | Sequence[str] | None
Metrics = Mapping[str, Any] | None


class CheckpointManager:
    """Saves a training run as it goes, and resumes it exactly. Every rank builds one, and makes the same calls.

    Args:
        model: A module, however it is wrapped or sharded, or the list of this rank's pipeline stages.
        optimizer: One or a list. So is `lr_scheduler`.
        processing_class: A tokenizer or processor, stored under `huggingface/` with the model's config.
        root: The run's folder. Step 20 is `root/step_00000020`.
        dataloader: A StatefulDataLoader, whose position is kept.
        extra: A dict of whatever else belongs to the run, which a load fills in place.
        every: Save every so many steps, or once in such a timedelta.
        keep_last: Keep this many of the newest steps. With no `keep_` setting, all are kept.
        keep_every: Keep the steps that are multiples of this.
        keep_best: Keep this many steps with the lowest, or for `best_mode="max"` highest, `best_metric`.
        time_limit: Save and raise `Preempted` before this much time has passed since the manager was built.
        handle_signals: Save and raise `Preempted` when any rank gets SIGTERM or SIGUSR1.
        on_event: Called with the figures of each save and load, on every rank, and for a save on another thread.

    `backend`, `check_replicas`, `group` and `timeout` are those of `ckpt.save`.
    """

    get_rng_state = staticmethod(rng.get_rng_state)
    load_rng_state = staticmethod(rng.set_rng_state)

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        processing_class: Any = None,
        *,
        root: Location | None = None,
        dataloader: Any = None,
        extra: Any = None,
        every: int | timedelta | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        time_limit: Timeout | None = None,
        handle_signals: bool = True,
        on_event: Callable[[Event], object] | None = None,
        backend: str = "safetensors",
        check_replicas: bool = False,
        group: dist.ProcessGroup | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> None:
        self._settings = Settings.checked(
            every=every,
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            best_metric=best_metric,
            best_mode=best_mode,
            time_limit=time_limit,
            handle_signals=handle_signals,
            on_event=on_event,
            backend=backend,
            check_replicas=check_replicas,
            timeout=timeout,
        )
        save_strategy(backend)
        if root is None and (every or time_limit or keep_last or keep_every or keep_best):
            raise CheckpointError("every, time_limit and the keep_ settings need root=, the folder of the run.")
        self.model, self.optimizer, self.lr_scheduler = model, optimizer, lr_scheduler
        self.processing_class = processing_class
        if extra is not None and not (isinstance(extra, dict | list) or is_stateful(extra)):
            raise CheckpointError(f"extra must be a dict, so that a load can fill it, not a {type(extra).__name__}.")
        self._extra, self._dataloader = extra, dataloader
        self._position = None if dataloader is None else position_of(dataloader)
        self._huggingface = HuggingFaceFiles(model if isinstance(model, list | tuple) else [model], processing_class)
        self._state()
        try:
            self._run = None if root is None else Run(open_storage(root))
        except CheckpointError as error:
            error.args = (f"Cannot use this root. {error}",)
            raise
        self._group, self._timeout = group, seconds(timeout)
        self._save_options = SaveOptions(backend, None, group, timeout, check_replicas)
        self._schedule = Schedule(every, time_limit)
        self._retention = Retention(keep_last, keep_every, keep_best, best_metric, best_mode)
        self._signals = SignalWatch() if handle_signals and root is not None else None
        self._votes: Votes | None = None
        self._stepping = False
        self._step = 0
        self._stored_step: int | None = None  # The step last committed or resumed from. Read it after `wait`.

    def resume(self, *, select: Select = None) -> int:
        """Restore the newest good checkpoint under `root`, and return the number of steps that are done.

        That is 0 only if nothing was ever committed. A damaged step is passed over with a warning.
        """
        self._shield_workers()
        self._step = resume_run(self._root(), self._context, self._timeout, lambda path: self._load(path, select))
        self._stored_step = self._step
        self._schedule.restart_period()
        return self._step

    def step(self, metrics: Metrics = None) -> None:
        """One training step is done: save it in the background if it is due.

        Raises:
            Preempted: On all ranks at the same step, once that step is committed.
        """
        if not self._stepping:
            self._begin_stepping()
        self._step += 1
        self._schedule.note_step()
        wish = self._votes.count() if self._votes else self._wish()
        if wish.stop:
            self._stop(metrics)
        if wish.save or self._schedule.due_at(self._step):
            self.save(self._step, metrics)
        if self._votes:
            self._votes.cast(self._wish())

    def save(self, step: int, metrics: Metrics = None) -> None:
        """Save now, in the background, as `step`. A save that is still running is waited for first."""
        if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
            raise CheckpointError(f"step must be an int of 0 or more, not {step!r}.")
        run, step = self._root(), operator.index(step)
        save = Save(self._state(), run.folder(step), self._save_options, lambda: self._annotations(step, metrics))
        save.in_background(lambda: self._retention.apply(run, step), self._committed)
        self._schedule.restart_period()
        # A loop that only calls `save` holds no votes, and must not swallow the signal.
        if not self._stepping and self._signals and self._signals.is_installed and self._signalled_anywhere():
            self._step = step
            self._stop(metrics)

    def wait(self) -> None:
        """Return once the save in progress is committed, or raise its failure."""
        self._context.wait()

    def close(self) -> None:
        """Finish the save in progress, put the signal handlers back, and free the snapshot buffer."""
        try:
            if self._votes:
                self._votes.close()
            self._context.release()
        finally:
            self._votes, self._stepping = None, False
            if self._signals:
                self._signals.uninstall()
            if isinstance(init := getattr(self._dataloader, "worker_init_fn", None), ShieldedInit):
                self._dataloader.worker_init_fn = init.inner

    def steps(self) -> list[int]:
        """The committed steps, ascending, but for those known to be damaged."""
        try:
            return [step.number for step in self._root().steps() if step.state == "committed"]
        except OSError as error:
            raise CheckpointError(f"Cannot list the steps: {error}. Check the root.") from error

    def save_checkpoint(self, path: Location) -> None:
        """Save to this very path, and return once it is committed. Other files in that folder are left alone."""
        self._announce(Save(self._state(), path, self._save_options, lambda: self._annotations(None, None)).now())

    def load_checkpoint(self, path: Location | None, *, select: Select = None) -> LoadReport | None:
        """Load from this very path; None does nothing. `select="model"` starts a fine-tune.

        `select=["model", "optimizer.state"]` also restores the moments, and keeps this optimizer's learning rate.
        """
        return None if path is None else self._load(path, select)

    def __enter__(self) -> Self:
        if self._signals:
            self._signals.install()
            self._shield_workers()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and self._signals:
                self.wait()  # Before the vote, so that a signal during the last save counts.
                if (self._stepping or self._stored_step is not None) and self._signalled_anywhere():
                    if not self._stepping:  # Nobody has counted steps, so there is no newer one to save.
                        self._step = self._stored_step or 0
                    self._stop(None)
        finally:
            self.close()

    @cached_property
    def _context(self) -> Context:
        """Kept, so that a save can be waited for even after the process group has been destroyed."""
        return context_for(self._group)

    def _root(self) -> Run:
        if self._run is None:
            raise CheckpointError("This manager has no root=. Pass one, or use save_checkpoint and load_checkpoint.")
        return self._run

    def _state(self) -> dict[str, Any]:
        state = {"model": self.model, "optimizer": self.optimizer, "lr_scheduler": self.lr_scheduler}
        for name, part in state.items():
            items = part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else [part]
            if (part is not None or name == "model") and not (items and all(map(is_stateful, items))):
                raise CheckpointError(
                    f"{name} must have state_dict and load_state_dict, or be a list of such, not {part!r:.80}."
                )
        state |= {"extra": self._extra, "dataloader": self._position, "rng": rng.RandomState()}
        return {name: part for name, part in state.items() if part is not None}

    def _annotations(self, step: int | None, metrics: Metrics) -> Annotations:
        checked, wanted = checked_metrics(metrics), self._settings.best_metric
        if self._context.rank != 0:
            return Annotations(step)
        if wanted is not None and checked and wanted not in checked:
            log.warning("keep_best cannot rank step %s: its metrics are %s, without %r.", step, list(checked), wanted)
        return Annotations(step, checked, self._huggingface.collect())

    def _load(self, path: Location, select: Select) -> LoadReport:
        state = self._state()
        options = LoadOptions(list(state) if select is None else select, group=self._group, timeout=self._timeout)
        report, _, event = load_state(state, path, options)
        if report.casts and select is None:
            key, (saved, here) = next(iter(report.casts.items()))
            message = f"{len(report.casts)} tensors were cast on loading, such as {key!r} from {saved} to {here}."
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        self._announce(event)
        return report

    def _committed(self, event: Event) -> None:
        self._stored_step = event.step
        self._announce(event)

    def _announce(self, event: Event) -> None:
        self._schedule.note_duration(event.seconds)
        if self._settings.on_event is not None:
            try:
                self._settings.on_event(event)
            except Exception:
                log.exception("on_event failed. The %s itself succeeded.", event.kind)

    def _shield_workers(self) -> None:
        loader = self._dataloader
        has_workers = bool(getattr(loader, "num_workers", 0))
        if self._signals and has_workers and not isinstance(loader.worker_init_fn, ShieldedInit):
            loader.worker_init_fn = ShieldedInit(loader.worker_init_fn)

    def _begin_stepping(self) -> None:
        self._root()
        self.__enter__()
        votes = self._signals is not None or self._schedule.uses_clock

        def agree(plans: list[str]) -> str:
            if others := [rank for rank, plan in enumerate(plans) if plan != plans[0]]:
                raise CheckpointError(
                    f"The managers differ. Rank 0 has {plans[0]}, and {name_ranks(others)} {plans[others[0]]}. "
                    "Build them alike, and call resume() on all ranks."
                )
            return f"votes/{secrets.token_hex(6)}"

        with self._context.ranks("first manager.step()", self._timeout) as ranks:
            name = ranks.decide("comparing", f"step={self._step}, every={self._settings.every!r}, votes={votes}", agree)
        if votes and self._context.mailbox is not None:
            self._votes = Votes(self._context.mailbox, name, self._timeout)
        self._stepping = True

    def _wish(self) -> Wish:
        # Saving is also how a failure in the background gets raised, on all ranks at one step.
        failed = self._context.has_failed() and (self._votes is not None or self._context.mailbox is None)
        signalled = self._signals is not None and self._signals.received
        return Wish(failed or self._schedule.period_is_over(), signalled or self._schedule.time_is_running_out())

    def _signalled_anywhere(self) -> bool:
        if self._signals is None or (self._context.mailbox is not None and not dist.is_initialized()):
            return False
        with self._context.ranks("end of the manager", self._timeout) as ranks:
            return ranks.decide("voting", self._signals.received, any)

    def _stop(self, metrics: Metrics) -> None:
        self.wait()
        if self._stored_step != self._step:
            self.save(self._step, metrics)
            self.wait()
        if self._signals:
            self._signals.received = False
        if self._context.rank == 0:
            log.warning("Preempted. resume() will go on from step %d.", self._step)
        self.close()
        raise Preempted(self._step)


FSDPCheckpointManager = CheckpointManager
"""The name of the class in verl and EasyR1 that this one replaces."""
