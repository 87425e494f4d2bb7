"""One job's dealings with its run: finding a step to go on from, and taking the run over before it writes."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

from ckpt.core.errors import CheckpointError, StorageError
from ckpt.core.manifest import Manifest
from ckpt.distributed.context import Context
from ckpt.manager.failures import Failures
from ckpt.manager.history import Origin
from ckpt.manager.owner import superseded
from ckpt.manager.position import Position
from ckpt.manager.resume import Load, Resumer
from ckpt.manager.retention import Retention
from ckpt.manager.steps import RunFolder, Step
from ckpt.manager.tiers.base import Found, Tier
from ckpt.manager.tiers.disks import is_usable, with_local_commits
from ckpt.manager.tiers.local_tier import LocalTier
from ckpt.manager.tiers.node import NodeTier
from ckpt.manager.tiers.shared import SharedTier
from ckpt.pipeline.event import Event
from ckpt.pipeline.save import SaveOptions
from ckpt.storage import Storage
from ckpt.strategies.registry import save_strategy
from ckpt.strategies.safetensors.baseline import Baseline

log = logging.getLogger("ckpt")


class Places(NamedTuple):
    """Where a run's steps go, and which stay."""

    root: Storage
    local: Storage | None
    local_tier: LocalTier | None
    retention: Retention
    reuse_unchanged: bool


class Session:
    """Holds a job's position in its run and its tiers, from the resume to the close. All ranks make the same calls."""

    def __init__(
        self,
        places: Places,
        context: Context,
        timeout: float,
        baseline: Baseline,
        failures: Failures,
        announce: Callable[[Event], object],
    ) -> None:
        self.run, self.position = RunFolder(places.root), Position()
        self._places, self._context, self._timeout = places, context, timeout
        self._baseline, self._failures, self._announce = baseline, failures, announce
        self._tier: Tier | None = None
        self._is_claim_put_off = False
        self._loaded: tuple[Origin, Callable[[], bytes], bytes] | None = None

    def tier(self) -> Tier:
        """The tier to which steps go first. With `local_dir`, all ranks must first ask for it together."""
        if self._tier is None:
            _, local, settings, retention, reuse = self._places
            baseline = self._baseline if local is None else Baseline()
            tier: Tier
            tier = shared = SharedTier(self.run, retention, self._context.rank, baseline, self._timeout)
            if local is not None and settings is not None:
                with self._context.ranks("look at local_dir", self._timeout) as ranks:
                    reused = self._baseline if reuse else None
                    tier = NodeTier(local, settings, shared, ranks, reused, self._announce, self._failures)
            self._tier = tier
        return self._tier

    def resume(self, load: Load, start: Callable[[], int] | None) -> bool:
        """Load the newest step and return True. If there is none, `start` loads another state and gives its step."""
        resumer = self._resumer()
        step, history = found = resumer.load_newest(load)
        if step is None:
            resumer.check_fresh_start(history, start is not None)
        self.position.move_to(step.number if step else start() if start else 0, _origin(found), history.generation)
        return step is not None

    def rollback(self, number: int, load: Load) -> None:
        position = self.position
        seen = position.seen
        try:
            found = self._resumer().load_step(number, load)
        except CheckpointError as error:  # A successor's retention may have taken the step.
            with self._context.ranks(f"look at {self.run.storage.url}", self._timeout) as ranks:
                generation = ranks.finish("listing", None, lambda _: self.run.history().generation)
            if seen in (None, generation):
                raise
            raise superseded(self.run) from error
        origin = cast(Origin, _origin(found))._replace(is_local=self._places.local is not None)
        position.move_to(number, origin, found.history.generation if seen is None else seen)
        self._take(is_rollback=True)

    def note_load(self, manifest: Manifest, url: str, weights: Callable[[], bytes]) -> None:
        """The whole state has been loaded from a path. If that was a step of this run, the job is now at that step.

        `weights` gives a digest of the model's weights, by which a later save tells whether they have been trained.
        """
        if (number := manifest.lineage.step if manifest.lineage else manifest.step) is None:
            return

        def identify() -> tuple[Origin | None, int]:
            history = self.run.history()
            origin = history.origin_of(number, manifest)
            is_ours = origin.generation or self.run.inspect(number, history).version == (number, manifest.save_id)
            return origin if is_ours and manifest.step is not None else None, history.generation

        self.wait(is_final=False)
        with self._context.ranks(f"look at {self.run.storage.url}", self._timeout) as ranks:
            origin, generation = ranks.finish("listing", None, lambda _: identify())
        if origin is None:
            self.position.note_outside_state(number, url, is_exact=manifest.step is not None)
        else:
            self.position.move_to(number, origin, generation if self.position.seen is None else self.position.seen)
            self._loaded = origin, weights, weights()

    def note_state(self, number: int) -> None:
        """A trainer has brought the state to this step of the run, from a checkpoint that it keeps elsewhere."""
        resumer, later = self._resumer(), list[Step]()
        while (found := resumer.find(later)).step and (found.step.number > number or found.step.state != "committed"):
            later.append(found.step)
        self.position.move_to(number, _origin(found), found.history.generation)

    def newest(self) -> Step | None:
        return self._resumer().find([]).step

    def put_off_claim(self) -> None:
        """Write nothing before the first save."""
        self._is_claim_put_off = True

    def claim(self, saving: int | None) -> None:
        """Take the run, unless this job has it. `saving` is None if it is about to count steps."""
        position, url = self.position, self.run.storage.url
        if position.seen is None:
            resumer, tried = self._resumer(), list[Step]()
            while (found := resumer.find(tried)).step is not None and found.step.state == "damaged":
                tried.append(found.step)
            if found.step is not None and saving is None:
                raise CheckpointError(
                    f"{url} holds step {found.step.number}, and counting from 0 again would overwrite its checkpoints. "
                    "Call resume() before the first step(), or give this run a root of its own."
                )
            position.adopt(_origin(found), found.history.generation)
            if found.step is not None and saving is not None and saving > found.step.number and not self._context.rank:
                log.warning("Saving to %s without resume(). Its steps count as this job's for the keep_ rules.", url)
        is_doubtful = saving is not None and (not position.may_overwrite(saving) or self._is_untrained(saving))
        if saving is not None and position.origin and is_doubtful:
            if (occupant := self._resumer().find([], saving).step) and occupant.state == "committed":
                position.forget_adoption()
                raise CheckpointError(
                    f"{url} holds step {saving}, which this save would overwrite with another step's state. Call "
                    "resume() or rollback() first, save under a new number, or use save_checkpoint()."
                )
            if self._context.rank == 0 and saving < position.origin.step:
                message = "%s holds step %d, which is after the step %d being saved, and is what resume() will pick."
                log.warning(message, url, position.origin.step, saving)
        if position.claimed is None:
            self._take(is_rollback=False)

    def count_step(self, may_fail: bool) -> None:
        """The first step takes the run. If storage is down and the job `may_fail`, that is left to its next save."""
        if self.position.claimed is None and not self._is_claim_put_off:
            try:
                self.claim(None)
            except StorageError:
                if not may_fail or self.position.seen is None:
                    raise
                self._is_claim_put_off = True
        self.position.advance()

    def options_for(self, step: int, options: SaveOptions) -> SaveOptions:
        """The options to save a step with. A contested step takes the safetensors backend, whose names are unique.

        A superseded job could still write over the fixed file names of another backend.
        """
        assert self.position.claimed is not None
        if step not in self.position.claimed.contested or not save_strategy(options.backend).fixed_names:
            return options
        if self._context.rank == 0:
            log.warning(
                "Step %d is saved with the safetensors backend, since an earlier job that may still be alive was cut "
                "short in that folder. `ckpt-inspect convert --backend %s` makes a copy in the usual format.",
                *(step, options.backend),
            )
        return replace(options, backend="safetensors")

    def wait(self, is_final: bool) -> None:
        root = self.run.storage.identity()
        try:  # Another manager's saves are its own to wait for.
            self._context.wait(lambda pending: not pending.is_of_a_run or pending.touches(root))
        finally:
            if self._tier:
                self._tier.wait(is_final)

    def close(self) -> None:
        if self._tier:
            self._tier.close()
        self._tier = None
        self.position.release()

    def _is_untrained(self, saving: int) -> bool:
        """Whether the weights are still those that `load_checkpoint` gave, of an earlier step than `saving`."""
        if self._loaded is None or self._loaded[0] != self.position.origin or self.position.step >= saving:
            return False
        _, weights, loaded = self._loaded
        with self._context.ranks(f"save of step {saving}", self._timeout) as ranks:
            return ranks.finish("comparing", weights() == loaded, all)

    def _resumer(self) -> Resumer:
        return Resumer(self.run, self.tier(), self._context, self._timeout)

    def _take(self, is_rollback: bool) -> None:
        tier, position = self.tier(), self.position
        with self._context.ranks(f"claim of {self.run.storage.url}", self._timeout) as ranks:
            position.take(tier.claim(ranks, position.seen, position.origin, is_rollback))
        self._is_claim_put_off = False


def committed_steps(places: Places) -> list[int]:
    """The committed steps on the chain, in the root or on this node's disk."""
    root = RunFolder(places.root)
    local = RunFolder(places.local, partial=True).steps() if places.local else []
    history = with_local_commits(root.history(), local)
    steps = root.steps(history)
    in_root = {step.number for step in steps if step.manifest}
    usable = [step.judged(True) for step in local if is_usable(step, history, step.number in in_root)]
    return sorted({step.number for step in (*steps, *usable) if step.state == "committed"})


def _origin(found: Found) -> Origin | None:
    step, history = found
    if step is None:
        return None
    return history.origin_of(step.number, step.manifest) if step.manifest else Origin(step.number, None)
