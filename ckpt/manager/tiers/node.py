"""Each node's own disk: a save commits there, and is copied to other nodes and uploaded in the background."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError, StorageError
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.store_client import StoreClient
from ckpt.manager.attempts import OwnerAttempt
from ckpt.manager.failures import Failures
from ckpt.manager.history import History, Origin, without
from ckpt.manager.owner import Owner
from ckpt.manager.steps import RunFolder, Step
from ckpt.manager.tiers.base import Damage, Found, OpenStep, Tier, name_on_nodes
from ckpt.manager.tiers.cluster import find_cluster
from ckpt.manager.tiers.disks import Disks
from ckpt.manager.tiers.local_tier import LocalTier
from ckpt.manager.tiers.peers import PeerCopier
from ckpt.manager.tiers.queue import Offer, StepQueue
from ckpt.manager.tiers.room import check_room
from ckpt.manager.tiers.shared import SharedTier
from ckpt.manager.tiers.upload import upload_step
from ckpt.pipeline.event import Event
from ckpt.pipeline.save import SaveTarget
from ckpt.storage import Storage
from ckpt.strategies.attempt import Attempt
from ckpt.strategies.safetensors.baseline import Baseline

_TIME_TO_MEET = 10.0

log = logging.getLogger("ckpt")


class NodeTier(Tier):
    """The tier on the nodes' own disks, in front of the shared one.

    A node is a set of ranks that see the same `local_dir`. Its first rank leads it, and keeps that folder.
    """

    def __init__(
        self,
        local: Storage,
        settings: LocalTier,
        shared: SharedTier,
        ranks: Coordinator,
        baseline: Baseline | None,
        announce: Callable[[Event], object],
        failures: Failures,
    ) -> None:
        """All ranks build it in one call. With a `baseline`, saves, copies and uploads reuse unchanged files."""
        self.local, self._baseline, self._upload_every = RunFolder(local, partial=True), baseline, settings.upload_every
        self._shared, self._context, self._announce = shared, ranks.context, announce
        self._timeout, self._tidying = ranks.timeout, threading.Lock()
        self._cluster = find_cluster(local, shared.run.storage, settings, ranks)
        self._is_leader = ranks.rank in self._cluster.nodes
        self._disks = Disks(self.local, shared, self._cluster.nodes, ranks.rank)
        self._is_measured = False
        self._not_uploaded: list[OpenStep] = []
        """The step that was resumed, if the root lacks it, after the kept ones before it that it lacks too."""
        self._start_from(-1)

        def own_client(name: str) -> StoreClient | None:
            return self._context.client and self._context.client.apart(f"{ranks.unique_name()}/{name}")

        upload, root = partial(upload_step, shared, baseline and shared.baseline), shared.run.storage.url
        self._uploads = StepQueue("upload", root, upload, self._uploaded, failures, ranks, own_client("uploads"))
        self._copier = self._copies = None
        if self._cluster.copies and (client := own_client("copies")):
            self._copier = PeerCopier(self.local, self._cluster.receivers, client, baseline is not None)
            self._copies = StepQueue(
                "peer copy", "other nodes", self._copier.copy, self._protect, failures, ranks, client
            )
        self._queues = list(filter(None, (self._uploads, self._copies)))

    def _start_from(self, origin: int) -> None:
        self._origin = self._last_released = origin
        self._newest_local = self._newest_shared = -1
        self._owner: Owner | None = None
        self._has_protected = False
        self._held: dict[int, Offer] = {}
        """The steps whose upload is not due yet: the newest, and those that are `_lasting`."""
        self._lasting: Sequence[int] = ()
        self._inherited: Sequence[int] = ()
        self._unconfirmed: set[int] = set()
        """The steps whose save has begun, and has not been committed on all nodes. This node may have done so."""

    def claim(self, ranks: Coordinator, seen: int | None, origin: Origin | None, is_rollback: bool) -> History:
        for queue in self._queues:
            queue.clear()
        history = self._shared.claim(ranks, seen, origin, is_rollback)
        self._start_from(origin.step if origin else -1)
        if self._not_uploaded and origin and self._not_uploaded[-1].step.version == (origin.step, origin.save_id):
            self._upload_inherited()
        self._not_uploaded = []
        return history

    def target(self, step: int) -> SaveTarget:
        lack_of_room: str | None = None

        def measure(nbytes: int, ranks: Coordinator) -> None:
            nonlocal lack_of_room
            nodes, _, receivers = self._cluster
            lack_of_room = check_room(self.local.storage, nbytes, nodes, receivers, self._shared.retention, ranks)
            self._is_measured = lack_of_room is None

        def new_attempt(storage: Storage, attempt_id: str, has_fixed_names: bool) -> Attempt:
            if lack_of_room is not None:
                raise StorageError(lack_of_room)
            if not self._is_leader:
                return Attempt(storage, attempt_id, has_fixed_names)
            assert self._shared.owner is not None
            self._owner = self._owner or Owner.follow(self.local, self._shared.run, self._shared.owner.history)
            # A kill in the commit of the step that was resumed may have left this node with files but no manifest.
            return OwnerAttempt(self._owner, step, storage, attempt_id, has_fixed_names, self._uploads.needed())

        self._unconfirmed.add(step)
        name, root = f"step {step} in local_dir", self._shared.run.storage
        leaders, planned = tuple(self._cluster.nodes), None if self._is_measured else measure
        return SaveTarget(self.local.folder(step), name, root, leaders, new_attempt, planned)

    def check(self, step: int) -> None:
        if step in self._held:  # The new save may replace it on some nodes and then fail, so it goes to the root first.
            self._release()
        for queue in self._queues:
            if step in queue.needed():  # Saving a step again deletes its files.
                queue.join()

    def raise_failure(self) -> None:
        with self._context.ranks("look at the uploads", self._timeout):
            for queue in self._queues:
                queue.check()

    def conclude(self, step: int) -> Sequence[int]:
        steps = {s.number: s.manifest.metrics for s in self.local.steps() if s.state == "committed" and s.manifest}
        return sorted(self._shared.retention.lasting(without(steps, self._unconfirmed - {step})))

    def committed(self, step: int, lasting: Sequence[int]) -> None:
        self._unconfirmed.discard(step)
        source = self.local.folder(step)
        if self._owner is not None and step in self._owner.history.guarded:
            source = self.local.open(self.local.inspect(step, self._owner.history))
        if self._copies:
            self._copies.offer(Offer(step, source))
        held = {number: offer for number, offer in self._held.items() if number in lasting and number != step}
        self._held, self._lasting, every = held | {step: Offer(step, source)}, lasting, self._upload_every
        if every is None or step // every != max(self._last_released, 0) // every:
            self._release()
        self._newest_local = step
        self._tidy_local()

    def newest(self, ranks: Coordinator, tried: Sequence[Step] = (), number: int | None = None) -> Found:
        return self._disks.newest(ranks, tried, number)

    def open(self, step: Step, ranks: Coordinator) -> OpenStep:
        return self._disks.open(step, ranks)

    def salvage(self, opened: OpenStep, ranks: Coordinator) -> OpenStep:
        return self._disks.salvage(opened, ranks)

    def resumed(self, opened: OpenStep | None, is_whole: bool, damage: Damage) -> None:
        self._disks.close()
        self._shared.resumed(opened, False, damage)
        for failed, problem in damage if self._is_leader else ():
            self.local.note_damage(failed, problem)
        # It is uploaded once the job has taken the run, or else as it ends.
        self._not_uploaded = [*self._open_kept(opened.step.number), opened] if opened and opened.needs_upload else []
        if opened is not None and (manifest := opened.step.manifest):
            if self._baseline:
                files = [replace(f, name=name_on_nodes(manifest, f.name)) for f in manifest.files]
                self._baseline.advance(self.local.folder(opened.step.number), files, self._context.rank)
            if is_whole and self._is_leader:
                self.local.note_damage(opened.step, None)

    def wait(self, is_final: bool) -> None:
        try:
            if self._held and self._all_are_here():
                self._release()
            self._uploads.wait(is_final)
            if is_final and self._not_uploaded:  # The job has only resumed, perhaps from the run's very last step.
                self._upload_inherited()
                self._uploads.clear()
        finally:
            if self._copies:  # A failure no longer matters, if the step is in the root, or else that one is raised.
                self._copies.clear()
            self._shared.wait(is_final)

    def close(self) -> None:
        if self._copier:
            self._copier.close()
        for queue in self._queues:
            queue.close()

    def _all_are_here(self) -> bool:
        """Whether all ranks have come to upload. One that is leaving with an exception waits for them only briefly."""
        is_failing = isinstance(sys.exception(), Exception | KeyboardInterrupt)
        timeout = min(self._timeout, _TIME_TO_MEET) if is_failing else self._timeout
        try:
            with self._context.ranks(f"upload to {self._shared.run.storage.url}", timeout):
                return True
        except CheckpointError as error:
            if not is_failing:
                raise
            log.warning("Step %d is not uploaded, and stays on the nodes' disks: %s", max(self._held), error)
            self._held = {}
            return False

    def _open_kept(self, before: int) -> Iterator[OpenStep]:
        """The steps that an earlier job had to keep, and was stopped before it had uploaded."""
        with self._context.ranks("search for kept steps", self._timeout) as ranks:
            steps = self._disks.kept_on_nodes_only(before, ranks)
        for step in steps:
            try:
                with self._context.ranks(f"search for step {step.number}", self._timeout) as ranks:
                    opened = self._disks.open(step, ranks)
                    ranks.barrier("opening")
                yield opened
            except CorruptCheckpointError as error:
                message = f"Step {step.number} was to be kept, and is lost: {error.problem}"
                warnings.warn(message, CheckpointWarning, stacklevel=2)
            finally:
                self._disks.close()

    def _upload_inherited(self) -> None:
        steps, self._not_uploaded = self._not_uploaded, []
        metrics = {opened.step.number: own.metrics for opened in steps if (own := opened.step.manifest)}
        self._inherited = [*(opened.step.number for opened in steps[:-1]), *self._shared.retention.lasting(metrics)]
        for opened in steps:
            self._uploads.offer(Offer(opened.step.number, opened.storage, is_first=False), self._inherited)

    def _release(self) -> None:
        """Upload the steps that were held back."""
        for offer in self._held.values():
            self._uploads.offer(offer, [*self._lasting, *self._inherited])
            self._last_released = offer.step
        self._held = {}

    def _protect(self, event: Event) -> None:
        self._has_protected = True
        self._announce(event)
        self._tidy_local()

    def _needed(self) -> set[int]:
        """The steps that must stay on the disk for now."""
        needed = set(self._held).union(*(queue.needed() for queue in self._queues))
        if self._copies is None:
            return needed
        # Until this job has protected a step, any that an earlier one has left may be the last that is protected.
        inherited = [] if self._has_protected else [n for n in self.local.numbers() if n <= self._origin]
        return needed.union(inherited, [] if self._copies.last_sent is None else [self._copies.last_sent])

    def _uploaded(self, event: Event) -> None:
        self._newest_shared = max(self._newest_shared, event.step or 0)
        if self._context.rank == 0:
            self._shared.conclude(self._newest_shared)
        self._tidy_local()
        self._announce(event)

    def _tidy_local(self) -> None:
        def is_useless(step: Step) -> bool:
            """Whether it is incomplete, or belongs to a life that the run has left behind."""
            is_stale = step.state == "damaged" or (step.state == "abandoned" and not retention.keeps_all)
            is_ours = step.manifest is not None and step.manifest.step in (None, step.number)
            is_ours &= step.manifest is None or step.manifest.lineage is None or step.manifest.lineage.run == run
            return is_stale and is_ours and step.number not in needed and not self.local.folder(step.number).is_link()

        if (owner := self._owner) is not None and self._newest_local >= 0:
            with self._tidying, contextlib.suppress(OSError, CheckpointError):
                retention, needed, run = self._shared.retention, self._needed(), owner.history.run
                retention.apply(owner, self._newest_local, spare=needed)
                # Until a step of this job's is safe, they may be all there is.
                if self._newest_shared >= 0 or self._has_protected:
                    useless = list(filter(is_useless, self.local.steps(owner.history)))
                    owner.retire(lambda now: [step for step in useless if step.number not in now.writing])
