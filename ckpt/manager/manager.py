"""`CheckpointManager`: the three lines that make a training loop resumable."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Literal, NoReturn, Self

import torch.distributed as dist

from ckpt.core.errors import CheckpointError, Preempted, StorageError, redirecting
from ckpt.core.manifest import Lineage, Manifest
from ckpt.distributed.context import DEFAULT_TIMEOUT, Context, Timeout, context_for, seconds
from ckpt.manager.attachments import Attachments
from ckpt.manager.failures import Failures
from ckpt.manager.metrics import check_metric_types, checked_metadata, checked_metrics, warn_of_metrics
from ckpt.manager.parts import (
    parts_left_out,
    sample_of_weights,
    training_state,
    warn_of_casts,
    warn_of_no_step,
    warn_of_resizing,
)
from ckpt.manager.reservation import Reservation
from ckpt.manager.retention import Retention
from ckpt.manager.run import checked_step
from ckpt.manager.schedule import Schedule
from ckpt.manager.session import Places, Session, committed_steps
from ckpt.manager.settings import Settings, open_argument, places_of
from ckpt.manager.siblings import Sibling
from ckpt.manager.start import load_step_of
from ckpt.manager.tiers.local_tier import LocalTier
from ckpt.manager.trigger import SaveTrigger, announce
from ckpt.pipeline.event import Event
from ckpt.pipeline.load import LoadOptions, load_state
from ckpt.pipeline.matching import LoadReport
from ckpt.pipeline.overlap import Overlap, check_overlap
from ckpt.pipeline.save import SaveOptions, save_state
from ckpt.state.handlers import rng
from ckpt.state.handlers.dataloader import check_positions, track_loaders
from ckpt.state.load_walk import Extra
from ckpt.state.renaming import Rename
from ckpt.state.selection import Selection
from ckpt.storage import Location, StorageOptions
from ckpt.strategies.commit import Annotations
from ckpt.strategies.registry import save_strategy
from ckpt.strategies.safetensors.baseline import Baseline

log = logging.getLogger("ckpt")

Select = str | Sequence[str] | None
Metrics = Mapping[str, Any] | None

_FOR_OWN_STEPS = "This is a step of the run itself, so pass the keyword to resume() without start_from."
_FOR_A_ROLLBACK = "rollback() takes no such keyword. Pass it to resume() in a new root, with this step as start_from."


class CheckpointManager:
    """Saves a training run as it goes, and resumes it exactly. Every rank builds one, and makes the same calls.

    Use it in a `with` block: call `resume()` once before the loop, and `step()` at the end of each training step.
    Building a manager writes nothing. The random generators are always saved, together with the objects given here.

    Args:
        model: A module, however it is wrapped or sharded, or the list of this rank's pipeline stages.
        optimizer: An optimizer, or a list of them.
        lr_scheduler: A scheduler, or a list of them.
        processing_class: A tokenizer or processor, stored under `huggingface/` with the model's config.
        root: The run's folder or URL, which all ranks must see. Step 20 is `root/step_00000020`. A manager without a
            root serves only for `save_checkpoint` and `load_checkpoint`, and handles no signals.
        local_dir: A folder on each node's own disk, or a `LocalTier`. Saves commit there, and are then uploaded.
        dataloader: A DataLoader, a StatefulDataLoader or a stream with a `state_dict`, whose position is kept.
        extra: A dict of whatever else belongs to the run, which a load fills in place.
        every: Save every so many steps, or once in such a timedelta. By default only `save()` and a preemption save.
        keep_last: Keep this many of the newest steps. A step stays if any `keep_` setting keeps it, and the newest
            always stays. With no `keep_` setting, all are kept.
        keep_every: Keep the steps that are multiples of this.
        keep_best: Keep this many steps with the best value of `best_metric`.
        best_metric: The name, in the metrics given to `step()` or `save()`, by which `keep_best` ranks the steps.
        best_mode: "min" if the lowest value is the best, or "max" if the highest is.
        time_limit: Save and raise `Preempted` before this much time has passed since the manager was built, in seconds
            or as a timedelta.
        handle_signals: Save and raise `Preempted` when any rank gets SIGTERM or SIGUSR1.
        overlap: Copy parameters and optimizer state during the next forward and backward pass. The optimizer's
            next step waits for the copy.
        reuse_unchanged: Link, or on S3 copy, what has not changed since the last save or the resumed step.
        on_event: Called on every rank with an `Event` for each save, load, upload and peer copy. Background work calls
            it on its own thread. An exception in it is logged, and training goes on.
        backend: The format to write.
        check_replicas: Refuse declared replicas that differ, as for `ckpt.save`.
        group: The ranks that hold the state. By default all, or this process if there is no process group.
        timeout: How long a rank waits for the others in each phase, in seconds or as a timedelta.
        storage_options: For a URL, the arguments of its fsspec file system, such as `endpoint_url` for S3.
        max_failures: Train on through this many failed saves in a row, and as many uploads or peer copies.
        metadata: The run's configuration, which is stored with each step for people to read, and never restored. It
            may take up to 1 MiB as JSON.

    Raises:
        CheckpointError: If a setting is invalid, or one of the objects cannot be saved and restored.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        processing_class: Any = None,
        *,
        root: Location | None = None,
        local_dir: Location | LocalTier | None = None,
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
        overlap: bool = False,
        reuse_unchanged: bool = False,
        on_event: Callable[[Event], object] | None = None,
        backend: str = "safetensors",
        check_replicas: bool = False,
        group: dist.ProcessGroup | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
        storage_options: StorageOptions = None,
        max_failures: int = 0,
        metadata: Any = None,
    ) -> None:
        self._settings = Settings.checked(locals())
        save_strategy(backend)  # Refuses an unknown backend.
        if root is None and (every or time_limit or keep_last or keep_every or keep_best):
            raise CheckpointError("every, time_limit and the keep_ settings need root=, the folder of the run.")
        self.model, self.optimizer, self.lr_scheduler = model, optimizer, lr_scheduler
        self.processing_class = processing_class
        self._extra, self._dataloader = extra, dataloader
        self._attachments = Attachments(model, processing_class)
        self._tracked = track_loaders(dataloader, extra)
        self._state()  # Refuses objects of the wrong kind.
        self._hooks = contextlib.ExitStack()  # Those of the last overlapped save.
        if overlap:
            check_overlap(optimizer)
        retention = Retention(keep_last, keep_every, keep_best, best_metric, best_mode)
        self._places = places_of(root, local_dir, retention, self._settings, storage_options)
        schedule = Schedule(every, time_limit)
        self._announce = partial(announce, schedule, on_event)
        self._metadata, self._failures = checked_metadata(metadata), Failures(max_failures, self._announce)
        self._group, self._timeout = group, seconds(timeout)
        self._baseline = Baseline()
        self._save_options = SaveOptions(
            backend=backend,
            group=group,
            timeout=timeout,
            check_replicas=check_replicas,
            reuse_unchanged=reuse_unchanged,
            storage_options=storage_options,
        )
        self._save_options.check_reuse()
        self._trigger = SaveTrigger(schedule, handle_signals and root is not None, dataloader, self._timeout)
        self._sibling = Sibling(self._places.root.url if self._places else "", weakref.WeakMethod(self._finish))
        self._reservation = Reservation(self._timeout)
        self._stored_step: int | None = None  # The step last committed or resumed from. Read it after `wait`.

    def resume(
        self,
        start_from: Location | None = None,
        *,
        select: Select = None,
        strict: bool = True,
        rename: Rename = None,
        resize: str | Sequence[str] = (),
        allow_pickle: bool = False,
    ) -> int:
        """Restore the newest good step under `root` into the manager's objects.

        A damaged step is passed over with a warning. A resume does not take the run from a job that is training.

        Args:
            start_from: A checkpoint or a run, of any format, to go on from while `root` has no step. The other
                arguments then apply to it alone, and a selection without the optimizer starts at step 0.
            select: A name such as "model", a glob, or a list of these. Only those parts are restored.
            strict: Refuse missing and unexpected keys, as for `ckpt.load`.
            rename: Maps saved keys to the state's, as a dict of patterns or a function.
            resize: Names or globs of tensors whose shape has changed. Their overlap is loaded, with a warning.
            allow_pickle: Let a DCP or `torch.save` checkpoint name classes outside the allow-list. That runs its code.

        Returns:
            The number of steps that are done. For a new run that is 0, and nothing has been loaded.

        Raises:
            CorruptCheckpointError: If every step is damaged.
            CheckpointError: If storage cannot be read, the step does not fit the objects, or `root` holds only another
                tool's checkpoints and there is no `start_from`.
        """
        options = LoadOptions(select=select, strict=strict, rename=rename, resize=resize, allow_pickle=allow_pickle)

        def start() -> int:
            assert start_from is not None
            source = open_argument("start_from", start_from, self._save_options.storage_options, self._timeout)
            step = load_step_of(start_from, source, partial(self._restore, options), self._context, self._timeout)
            if not Selection(select).covers("optimizer"):
                return 0
            if step is None and "optimizer" in self._state():
                warn_of_no_step(source.url)
            return step or 0

        self._trigger.shield_workers()
        self._session.wait(is_final=False)
        if start_from is None:
            is_own = self._session.resume(partial(self._restore, options), None)
        else:
            is_own = self._session.resume(redirecting(_FOR_OWN_STEPS)(partial(self._restore, LoadOptions())), start)
        return self._moved(is_stored=is_own or start_from is None)

    def rollback(self, step: int) -> int:
        """Load a step of the run, and go on from it. Later steps become abandoned at once, also for the next job.

        Args:
            step: The step to load. It may be an abandoned one, which undoes an earlier rollback.

        Returns:
            `step`, which is the number of steps that are done.

        Raises:
            Superseded: If a newer job has taken the run over since this one last looked.
            CheckpointError: If the run has no such step, or it cannot be loaded.
        """
        self._session.wait(is_final=False)
        with redirecting(_FOR_A_ROLLBACK):
            self._session.rollback(checked_step(step), partial(self._restore, LoadOptions()))
        return self._moved(is_stored=True)

    def step(self, metrics: Metrics = None) -> None:
        """Count one finished training step, and save it in the background if it is due.

        Call it after the optimizer and the scheduler have stepped.

        Args:
            metrics: Names with numbers or one-element tensors, such as `{"loss": loss}`. Rank 0's are stored with a
                step that is saved. A tensor's value is fetched only then.

        Raises:
            Preempted: On all ranks at the same step, once that step is committed.
            Superseded: If a newer job has taken the run over.
            CheckpointError: If a save has failed, beyond what `max_failures` allows, or if `root` holds steps and
                `resume()` was not called.
        """
        self._step(metrics, is_due=False)

    def save(self, step: int, metrics: Metrics = None) -> None:
        """Save now, in the background, whether or not a save is due. A save that is still running is waited for first.

        Args:
            step: The number to save under. It must not be lower than the step that the state was loaded from.
            metrics: As for `step()`.

        Raises:
            Preempted: In a loop that never calls `step()`, if the job is to stop, once this step is committed.
            Superseded: If a newer job has taken the run over.
            CheckpointError: If this or an earlier save has failed, beyond what `max_failures` allows, or if it would
                replace a step that this job has not come to itself.
        """
        self._save(number := checked_step(step), metrics)
        if not self._trigger.stepping:
            self._sibling.note_step(number)
            if self._trigger.must_stop_now(self._context) or self._sibling.is_told_to_stop:
                self._stop(number, metrics)

    def wait(self) -> None:
        """Return once the save in progress is committed, in both tiers if there are two, or raise its failure."""
        self._wait(is_final=False)

    def close(self) -> None:
        """Finish the save in progress, put the signal handlers back, and free the staging buffer.

        Leaving the `with` block calls this. It starts no new save.

        Raises:
            CheckpointError: If the job's last save or upload has failed, whatever `max_failures` allows.
        """
        self._close(None)
        self._failures.raise_if_last_save_failed()

    def steps(self) -> list[int]:
        """The run's committed steps, ascending, without those that are abandoned or known to be damaged.

        With `local_dir`, the steps on this node's disk are included. One rank may call this alone.
        """
        try:
            return committed_steps(self._root())
        except OSError as error:
            raise CheckpointError(f"Cannot list the steps: {error}. Check the root.") from error

    def save_checkpoint(self, path: Location) -> None:
        """Save the manager's objects to a folder of your choice, and return once the checkpoint is committed.

        Args:
            path: The checkpoint's folder or URL. Other files in it are left alone, and no `keep_` setting applies.

        Raises:
            Preempted: In a loop that never calls `step()`, if the job is to stop, once the checkpoint is committed.
            CheckpointError: On every rank, if any fails.
        """
        lineage = self._session.position.lineage() if self._trigger.stepping else None
        save_state(
            self._state_to_save(is_last=False),
            path,
            replace(self._save_options, is_last=self._is_stopping()),
            annotate=lambda: self._annotations(None, None, lineage),
            baseline=self._baseline,
            then=lambda event, _: self._announce(event),
        )
        if self._trigger.must_stop_now(self._context):
            self._raise_preempted(self._session.position.step if self._places else 0)

    def load_checkpoint(
        self,
        path: Location | None,
        *,
        select: Select = None,
        strict: bool = True,
        rename: Rename = None,
        resize: str | Sequence[str] = (),
        allow_pickle: bool = False,
    ) -> LoadReport | None:
        """Restore the manager's objects from the checkpoint at `path`.

        Loading a step of this manager's own run, with its model and optimizer, moves the step count to that step.

        Args:
            path: A checkpoint of any format that `ckpt.load` reads. None does nothing.
            select: The parts to restore. "model" starts a fine-tune. `["model", "optimizer.state"]` also restores the
                moments, and keeps this optimizer's learning rate.
            strict: Refuse missing and unexpected keys, rather than list them in the report.
            rename: Maps saved keys to the state's, as a dict of patterns or a function.
            resize: Names or globs of tensors whose shape has changed. Their overlap is loaded, and the rest stays.
            allow_pickle: Let a DCP or `torch.save` checkpoint name classes outside the allow-list. That runs its code.

        Returns:
            The `LoadReport`, or None if `path` is None.

        Raises:
            CorruptCheckpointError: On every rank, if stored data is damaged.
            CheckpointError: On every rank, for any other failure.
        """
        if path is None:
            return None
        options = LoadOptions(select=select, strict=strict, rename=rename, resize=resize, allow_pickle=allow_pickle)
        report, manifest, url = self._load(self._state(), path, options)
        if self._places and all(map(Selection(select).covers, ("model", "optimizer"))):
            self._session.note_load(manifest, url, partial(sample_of_weights, self.model))
            self._stored_step = None
        return report

    @staticmethod
    def get_rng_state() -> dict[str, Any]:
        """This rank's random generators, under the keys "cpu", "numpy", "random" and the accelerator's name."""
        return rng.get_rng_state()

    @staticmethod
    def load_rng_state(state: dict[str, Any]) -> None:
        """Set this rank's random generators to a `state` that `get_rng_state` has returned."""
        rng.set_rng_state(state)

    def __enter__(self) -> Self:
        """Install the signal handlers, if the manager handles signals, and return the manager."""
        self._trigger.arm()
        if self._places:
            self._sibling.join(context_for(self._group), self._stored_step or 0)
        return self

    def __exit__(self, *exception: object) -> None:
        """Call `close`."""
        # No save here, even after a signal: the objects may have moved on since the last `step()`.
        self.close()

    @cached_property
    def _context(self) -> Context:
        """The group's context. It is kept, so that a save can be waited for after the process group has gone."""
        return context_for(self._group)

    @cached_property
    def _session(self) -> Session:
        return Session(self._root(), self._context, self._timeout, self._baseline, self._failures, self._announce)

    def _root(self) -> Places:
        if self._places is None:
            raise CheckpointError("This manager has no root=. Pass one, or use save_checkpoint and load_checkpoint.")
        return self._places

    def _state(self) -> dict[str, Any]:
        return training_state(self.model, self.optimizer, self.lr_scheduler, self._extra, self._dataloader)

    def _state_to_save(self, is_last: bool) -> dict[str, Any]:
        """A hook for subclasses that save less or more than they load. `is_last` marks a preemption's save."""
        return self._state()

    def _moved(self, is_stored: bool) -> int:
        """Note that a load has moved the job to another step, which the run holds if `is_stored`. Returns the step."""
        step = self._session.position.step
        self._stored_step = step if is_stored else None
        self._sibling.join(self._context, step)
        self._trigger.schedule.restart_period()
        return step

    def _step(self, metrics: Metrics, is_due: bool) -> None:
        position = self._session.position
        if not self._trigger.stepping:
            check_metric_types(metrics)
            self._trigger.begin(self._context, position.step, partial(check_positions, self._tracked))
            self._sibling.join(self._context, position.step)
        self._session.count_step(may_fail=self._failures.limit > 0)
        self._sibling.note_step(position.step)
        decision = self._trigger.decide(position.step, self._context.has_failed())
        if decision.stop or self._sibling.is_told_to_stop:
            self._stop(position.step, metrics)
        elif decision.save or is_due:
            self._save(position.step, metrics)
        else:
            self._reservation.note_step(self._context, self._state)

    def _save(self, step: int, metrics: Metrics, last: bool = False) -> None:
        def annotate() -> Annotations:
            tier.check(step)
            return self._annotations(step, metrics, lineage)

        def committed(event: Event, lasting: Sequence[int]) -> None:
            self._failures.succeeded("save")
            tier.committed(step, lasting)
            self._stored_step = step
            self._announce(event)

        def overlap() -> Overlap:
            self._hooks.close()
            return self._hooks.enter_context(contextlib.closing(Overlap(self.model, self.optimizer, self._timeout)))

        session, may_fail = self._session, self._failures.limit > 0 and not last
        tolerates = partial(self._failures.tolerates, "save", step, session.run.folder(step).url)
        self._reservation.end()
        with self._context.turn():
            session.position.check_save(step)
            self._trigger.schedule.restart_period()
            try:
                session.claim(step)
            except StorageError as error:
                if may_fail and tolerates(error):
                    return
                raise
            tier, lineage = session.tier(), session.position.saving(step)
            save_state(
                self._state_to_save(last),
                tier.target(step),
                replace(session.options_for(step, self._save_options), is_last=last or self._is_stopping()),
                in_background=True,
                annotate=annotate,
                baseline=self._baseline,
                overlap=overlap if self._settings.overlap else None,
                tidy=lambda: tier.conclude(step),
                then=committed,
                tolerates=tolerates if may_fail else None,
            )
            self._trigger.schedule.restart_period()
            if not last:
                tier.raise_failure()

    def _is_stopping(self) -> bool:
        return self._trigger.wants_to_stop() or self._sibling.is_told_to_stop

    def _annotations(self, step: int | None, metrics: Metrics, lineage: Lineage | None) -> Annotations:
        checked = checked_metrics(metrics)
        if self._context.rank != 0:
            return Annotations(step=step)
        warn_of_metrics(step, checked, self._settings.best_metric)
        files = self._attachments.collect()
        return Annotations(step=step, metrics=checked, attachments=files, lineage=lineage, metadata=self._metadata)

    def _restore(self, options: LoadOptions, path: Location) -> tuple[Manifest, bool]:
        """Load a step for a resume. Returns its manifest, and whether all of it was read, and thereby verified."""
        report, manifest, _ = self._load(self._state(), path, options, is_resume=True)
        is_plain = options.select is None and options.rename is None
        log_them = options.select is None and self._context.rank == 0
        left_out = parts_left_out(manifest, self._state(), options.rename, log_them)
        warn_of_resizing(report)
        return manifest, is_plain and not (left_out or report.unexpected or report.resized)

    def _load(
        self, state: dict[str, Any], path: Location, options: LoadOptions, is_resume: bool = False
    ) -> tuple[LoadReport, Manifest, str]:
        select = options.select
        options = replace(
            options,
            select=list(state) if select is None else select,
            group=self._group,
            timeout=self._timeout,
            storage_options=self._save_options.storage_options,
            extra=Extra(("extra",), is_fresh=not self._trigger.stepping, is_resume=is_resume),
        )
        report, manifest, event = load_state(state, path, options)
        if select is None:
            warn_of_casts(report)
        self._announce(event)
        return report, manifest, event.path

    def _stop(self, step: int, metrics: Metrics) -> None:
        """Save for the last time, and raise `Preempted` unless another manager has yet to."""
        self._context.drain(lambda error: log.warning("An earlier save failed: %s", error))
        try:
            metrics = checked_metrics(metrics)
        except CheckpointError as error:
            log.warning("Saving without metrics: %s", error)
            metrics = None
        if self._stored_step != step:
            self._save(step, metrics, last=True)
        if self._sibling.may_stop(self._context, self._timeout):
            self._raise_preempted(step)

    def _raise_preempted(self, step: int) -> NoReturn:
        def closed(stop: Preempted) -> Preempted:  # In a frame of its own, so that `stop` is in no reference cycle.
            self._close(stop)
            if self._context.rank == 0:
                log.warning("Preempted. resume() will go on from step %d.", step)
            return stop

        raise closed(Preempted(step))

    def _wait(self, is_final: bool) -> None:
        if self._places:
            self._session.wait(is_final)
        else:
            self._context.wait()

    def _finish(self) -> None:
        """Close, because another manager of this process is about to raise `Preempted`."""
        self._close(Preempted(self._session.position.step))

    def _close(self, stop: Preempted | None) -> None:
        try:
            self._wait(is_final=True)
        finally:
            if self._places:
                self._session.close()
            self._hooks.close()
            self._reservation = Reservation(self._timeout)
            self._sibling.leave()
            self._trigger.close(stop)
            self._context.release()
