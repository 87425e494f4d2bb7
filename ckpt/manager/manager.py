"""`CheckpointManager`: the three lines that make a training loop resumable."""

from __future__ import annotations

import logging
import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, NoReturn, Self

import torch.distributed as dist

from ckpt.core.errors import CheckpointError, CheckpointWarning, Preempted, enumerate_some
from ckpt.core.manifest import Manifest
from ckpt.distributed.context import DEFAULT_TIMEOUT, Context, Timeout, context_for, seconds
from ckpt.manager.attachments import Attachments
from ckpt.manager.parts import training_state
from ckpt.manager.resume import resume_run
from ckpt.manager.retention import Retention
from ckpt.manager.run import Run
from ckpt.manager.schedule import Schedule
from ckpt.manager.settings import Settings, check_metric_types, checked_metrics
from ckpt.manager.tiers.base import Tier
from ckpt.manager.tiers.node import NodeTier
from ckpt.manager.tiers.shared import SharedTier
from ckpt.manager.trigger import SaveTrigger
from ckpt.pipeline.event import Event
from ckpt.pipeline.load import LoadOptions, load_state
from ckpt.pipeline.matching import LoadReport
from ckpt.pipeline.overlap import Overlap, torch_optimizers
from ckpt.pipeline.save import SaveOptions, save_state
from ckpt.state.handlers import rng
from ckpt.state.saved import SavedTree
from ckpt.storage import Location, Storage, StorageOptions, open_storage
from ckpt.strategies.commit import Annotations
from ckpt.strategies.registry import save_strategy
from ckpt.strategies.safetensors.baseline import Baseline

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
        local_dir: A folder on each node's own disk. Saves commit there first, and are uploaded to `root` from there.
        dataloader: A StatefulDataLoader, whose position is kept.
        extra: A dict of whatever else belongs to the run, which a load fills in place.
        every: Save every so many steps, or once in such a timedelta.
        keep_last: Keep this many of the newest steps. With no `keep_` setting, all are kept.
        keep_every: Keep the steps that are multiples of this.
        keep_best: Keep this many steps with the lowest, or for `best_mode="max"` highest, `best_metric`.
        time_limit: Save and raise `Preempted` before this much time has passed since the manager was built.
        handle_signals: Save and raise `Preempted` when any rank gets SIGTERM or SIGUSR1.
        overlap: Copy parameters and optimizer state during the next forward and backward pass. The optimizer's
            next step waits for the copy.
        reuse_unchanged: Link, or on S3 copy, what has not changed since the last save or the resumed step.
        on_event: Called with the figures of each save and load, on every rank, and for a save on another thread.

    `backend`, `check_replicas`, `group`, `timeout` and `storage_options` are those of `ckpt.save`.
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
        local_dir: str | os.PathLike[str] | None = None,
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
    ) -> None:
        self._settings = Settings.checked(locals())
        save_strategy(backend)
        if root is None and (every or time_limit or keep_last or keep_every or keep_best):
            raise CheckpointError("every, time_limit and the keep_ settings need root=, the folder of the run.")
        self.model, self.optimizer, self.lr_scheduler = model, optimizer, lr_scheduler
        self.processing_class = processing_class
        self._extra, self._dataloader = extra, dataloader
        self._attachments = Attachments(model if isinstance(model, list | tuple) else [model], processing_class)
        self._state()
        self._overlap: Overlap | None = None
        if overlap:
            torch_optimizers(optimizer)
        self._run = None if root is None else Run(_open("root", root, storage_options, timeout))
        self._local = None if local_dir is None else _open("local_dir", local_dir, None, timeout)
        if self._local and (self._run is None or not self._local.is_local or self._local.url == self._run.storage.url):
            raise CheckpointError("local_dir must be a folder on each node's own disk, and needs another as root=.")
        if self._local and backend != "safetensors":
            raise CheckpointError(f"local_dir works with the safetensors backend, not with {backend!r}.")
        self._first_tier: Tier | None = None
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
        self._retention = Retention(keep_last, keep_every, keep_best, best_metric, best_mode)
        self._trigger = SaveTrigger(
            Schedule(every, time_limit), handle_signals and root is not None, dataloader, self._timeout
        )
        self._step, self._owns_root = 0, False
        self._stored_step: int | None = None  # The step last committed or resumed from. Read it after `wait`.

    def resume(self, *, select: Select = None, strict: bool = True) -> int:
        """Restore the newest good checkpoint under `root`, and return the number of steps that are done.

        That is 0 only if nothing was ever committed. A damaged step is passed over with a warning.
        """

        def load(storage: Storage) -> bool:
            report, manifest = self._load(storage, select, strict)
            left_out = {str(path[0]) for path in SavedTree(manifest).key_at} - self._state().keys()
            if left_out and select is None and self._context.rank == 0:
                log.warning("Not restored, since this manager was not given it: %s.", enumerate_some(sorted(left_out)))
            return select is None and not left_out and not report.unexpected

        self._trigger.shield_workers()
        if self._first_tier:
            self.wait()
        self._step = self._stored_step = resume_run(self._root(), self._tier(), self._context, self._timeout, load)
        self._owns_root = True
        self._trigger.schedule.restart_period()
        return self._step

    def step(self, metrics: Metrics = None) -> None:
        """One training step is done: save it in the background if it is due.

        Raises:
            Preempted: On all ranks at the same step, once that step is committed.
        """
        if not self._trigger.stepping:
            self._root()
            check_metric_types(metrics)
            self._trigger.begin(self._context, self._step, self._check_resumed)
        self._step += 1
        decision = self._trigger.decide(self._step, self._context.has_failed())
        if decision.stop:
            self._stop(self._step, metrics)
        if decision.save:
            self._save(self._step, metrics)

    def save(self, step: int, metrics: Metrics = None) -> None:
        """Save now, in the background, as `step`. A save that is still running is waited for first."""
        if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
            raise CheckpointError(f"step must be an int of 0 or more, not {step!r}.")
        self._save(operator.index(step), metrics)
        if self._trigger.must_stop_now(self._context):
            self._stop(operator.index(step), metrics)

    def wait(self) -> None:
        """Return once the save in progress is committed, in both tiers if there are two, or raise its failure."""
        try:
            root = self._run and self._run.storage.identity()  # Another manager's saves are its own to wait for.
            self._context.wait(lambda pending: not root or not pending.is_of_a_run or pending.touches(root))
        finally:
            if self._first_tier:
                self._first_tier.wait()

    def close(self) -> None:
        """Finish the save in progress, put the signal handlers back, and free the staging buffer."""
        self._close(preempted=False)

    def steps(self) -> list[int]:
        """The committed steps, ascending, but for those known to be damaged."""
        try:
            runs = [self._root(), *([Run(self._local, partial=True)] if self._local else [])]
            return sorted({step.number for run in runs for step in run.steps() if step.state == "committed"})
        except OSError as error:
            raise CheckpointError(f"Cannot list the steps: {error}. Check the root.") from error

    def save_checkpoint(self, path: Location) -> None:
        """Save to this very path, and return once it is committed. Other files in that folder are left alone."""
        save_state(
            self._state(),
            path,
            self._save_options,
            annotate=lambda: self._annotations(None, None),
            baseline=self._baseline,
            then=lambda event, _: self._announce(event),
        )
        if self._trigger.must_stop_now(self._context):
            self._close(preempted=True)
            raise Preempted(self._step)

    def load_checkpoint(
        self, path: Location | None, *, select: Select = None, strict: bool = True, allow_pickle: bool = False
    ) -> LoadReport | None:
        """Load from this very path; None does nothing. `select="model"` starts a fine-tune.

        `select=["model", "optimizer.state"]` also restores the moments, and keeps this optimizer's learning rate.
        """
        return None if path is None else self._load(path, select, strict, allow_pickle=allow_pickle)[0]

    def __enter__(self) -> Self:
        self._trigger.arm()
        return self

    def __exit__(self, *exception: object) -> None:
        # No save here, even after a signal: the objects may have moved on since the last `step()`.
        self.close()

    @cached_property
    def _context(self) -> Context:
        """The group's context. It is kept, so that a save can be waited for after the process group has gone."""
        return context_for(self._group)

    def _root(self) -> Run:
        if self._run is None:
            raise CheckpointError("This manager has no root=. Pass one, or use save_checkpoint and load_checkpoint.")
        return self._run

    def _tier(self) -> Tier:
        """Where steps go first. All ranks ask together, since finding the nodes takes a call."""
        if self._first_tier is None:
            baseline = self._baseline if self._local is None else Baseline()
            tier: Tier
            tier = shared = SharedTier(self._root(), self._retention, self._context.rank, baseline)
            if self._local is not None:
                reused = self._baseline if self._settings.reuse_unchanged else None
                with self._context.ranks("look at local_dir", self._timeout) as ranks:
                    tier = NodeTier(self._local, shared, ranks, reused, self._announce)
            self._first_tier = tier
        return self._first_tier

    def _state(self) -> dict[str, Any]:
        return training_state(self.model, self.optimizer, self.lr_scheduler, self._extra, self._dataloader)

    def _check_resumed(self) -> None:
        if not self._owns_root and (steps := self.steps()):
            raise CheckpointError(
                f"{self._root().storage.url} holds step {steps[-1]}, and counting from 0 again would overwrite its "
                "checkpoints. Call resume() before the first step(), or give this run a root of its own."
            )

    def _save(self, step: int, metrics: Metrics, last: bool = False) -> None:
        def annotate() -> Annotations:
            tier.check(step, last)
            return self._annotations(step, metrics)

        def committed(event: Event, lasting: Sequence[int]) -> None:
            tier.committed(step, lasting)
            self._stored_step = step
            self._announce(event)

        def overlap() -> Overlap:
            self._end_overlap()
            self._overlap = Overlap(self.model, self.optimizer, self._timeout)
            return self._overlap

        tier, self._owns_root = self._tier(), True
        save_state(
            self._state(),
            tier.target(step),
            self._save_options,
            in_background=True,
            annotate=annotate,
            baseline=self._baseline,
            overlap=overlap if self._settings.overlap else None,
            tidy=lambda: tier.conclude(step),
            then=committed,
        )
        self._trigger.schedule.restart_period()

    def _end_overlap(self) -> None:
        if self._overlap is not None:
            self._overlap.close()

    def _annotations(self, step: int | None, metrics: Metrics) -> Annotations:
        checked, wanted = checked_metrics(metrics), self._settings.best_metric
        if self._context.rank != 0:
            return Annotations(step=step)
        if wanted is not None and step is not None and wanted not in checked:
            log.warning("keep_best cannot rank step %s: its metrics are %s, without %r.", step, list(checked), wanted)
        return Annotations(step=step, metrics=checked, attachments=self._attachments.collect())

    def _load(
        self, path: Location, select: Select, strict: bool, allow_pickle: bool = False
    ) -> tuple[LoadReport, Manifest]:
        state = self._state()
        options = LoadOptions(
            select=list(state) if select is None else select,
            strict=strict,
            group=self._group,
            timeout=self._timeout,
            storage_options=self._save_options.storage_options,
            allow_pickle=allow_pickle,
        )
        report, manifest, event = load_state(state, path, options)
        if report.casts and select is None:
            key, (saved, here) = next(iter(report.casts.items()))
            message = f"{len(report.casts)} tensors were cast on loading, such as {key!r} from {saved} to {here}."
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        self._announce(event)
        return report, manifest

    def _announce(self, event: Event) -> None:
        self._trigger.schedule.note_duration(event.kind, event.seconds)
        if self._settings.on_event is not None:
            try:
                self._settings.on_event(event)
            except Exception:
                log.exception("on_event failed. The %s itself succeeded.", event.kind)

    def _stop(self, step: int, metrics: Metrics) -> NoReturn:
        """Save for the last time and raise `Preempted`. Nothing that went wrong before may cost this save."""
        is_clear = False
        while not is_clear:
            try:
                self._context.wait()
            except CheckpointError as error:
                log.warning("An earlier save failed: %s", error)
            is_clear = not self._context.has_failed()
        try:
            metrics = checked_metrics(metrics)
        except CheckpointError as error:
            log.warning("Saving without metrics: %s", error)
            metrics = None
        if self._stored_step != step:
            self._save(step, metrics, last=True)
        self._close(preempted=True)
        if self._context.rank == 0:
            log.warning("Preempted. resume() will go on from step %d.", step)
        raise Preempted(step)

    def _close(self, preempted: bool) -> None:
        try:
            self.wait()
        finally:
            if self._first_tier:
                self._first_tier.close()
            self._first_tier = None
            self._end_overlap()
            self._trigger.close(preempted)
            self._context.release()


def _open(argument: str, location: Location, options: StorageOptions, timeout: Timeout) -> Storage:
    try:
        return open_storage(location, options, seconds(timeout))
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use this {argument}. {error}") from None


FSDPCheckpointManager = CheckpointManager
"""The name of the class in verl and EasyR1 that this one replaces."""
