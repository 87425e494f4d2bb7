"""Copies checkpoints from the nodes' disks to the shared store, in the background, and commits them there."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from ckpt.core.errors import CorruptCheckpointError, MissingRankError
from ckpt.core.manifest import Lineage, Manifest, StoredFile, checksum
from ckpt.distributed.background import BackgroundTask
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.store_client import StoreLostError
from ckpt.manager.failures import Failures
from ckpt.manager.history import Base
from ckpt.manager.tiers.shared import SharedTier
from ckpt.pipeline.event import Event
from ckpt.storage import Storage
from ckpt.strategies.attempt import Attempt
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.data_file import DataFile
from ckpt.strategies.folder import read_manifest
from ckpt.strategies.safetensors.baseline import Baseline

log = logging.getLogger("ckpt")


@dataclass(frozen=True, slots=True)
class Upload:
    step: int
    source: Storage
    is_first: bool = True
    """Only the first upload of a save keeps its names. Any other gets new ones, so that none is written twice."""


class Uploader:
    """One rank's queue of uploads. All ranks are offered the same steps in the same order, if not at one moment."""

    def __init__(
        self,
        shared: SharedTier,
        ranks: Coordinator,
        baseline: Baseline | None,
        done: Callable[[Event], object],
        failures: Failures,
    ) -> None:
        """All ranks build it in one call. `baseline` is the last upload, if unchanged files are to be taken from it."""
        self._shared, self._baseline, self._done, self._failures = shared, baseline, done, failures
        self._context, self._timeout = ranks.context, ranks.timeout
        self._client = self._context.client and self._context.client.apart(ranks.unique_name())
        self._call = f"upload to {shared.run.storage.url}"
        self._changed = threading.Condition()
        self._offers = self._calls = 0
        self._waiting: dict[int, Upload] = {}  # By the number of the offer, until uploaded or passed over.
        self._failed: dict[int, BaseException] = {}  # These are tried again only by `wait`.
        self._taken: dict[int, Upload] = {}
        self._draining: BackgroundTask | None = None
        self._running = self._choosing = self._is_tolerated = False
        self._begun: set[int] = set()
        self._unraised: BaseException | None = None

    def offer(self, upload: Upload, lasting: Collection[int] = ()) -> None:
        """Queue a step. Those that are still waiting are passed over for it, unless they are `lasting`."""
        with self._changed:
            self._offers += 1
            self._waiting = {n: u for n, u in self._waiting.items() if u.step in lasting and u.step != upload.step}
            self._waiting[self._offers] = upload
            if self._choosing:
                self._taken[self._offers] = upload
            self._changed.notify_all()
            self._start()

    def needed(self) -> set[int]:
        """The steps that must stay on the disk for now."""
        with self._changed:
            return {upload.step for upload in (*self._waiting.values(), *self._taken.values())}

    def check(self) -> None:
        """Raise, once, if an upload has failed."""
        failure, self._unraised = self._unraised, None
        if failure is not None:
            raise failure

    def clear(self) -> None:
        """Wait, and forget the steps that could not be uploaded."""
        self.join()
        self._waiting, self._failed, self._unraised = {}, {}, None

    def wait(self, is_final: bool) -> None:
        """Return once all that was offered is in the shared store or passed over, or raise why it is not."""
        self.join()
        if self._waiting and not is_final and self._is_tolerated:
            return
        if self._waiting:
            with self._changed:
                self._failed.clear()
                self._start()
            self.join()
        self._unraised = None
        if self._waiting:
            raise self._failed[max(self._waiting)]

    def join(self) -> None:
        if (draining := self._draining) is not None:
            error = draining.outcome()
            if error is not None and not draining.done():
                raise error
            draining.dismiss()

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _start(self) -> None:
        if not self._running:
            self.join()
            self._running = True
            self._draining = BackgroundTask(self._call, self._timeout, self._drain)

    def _drain(self) -> None:
        while (lost := self._take_stock()) is None:
            self._calls += 1
            ranks = Coordinator(self._context, self._client, self._calls, self._call, self._timeout)
            ranks.allow_late_ranks()
            started = time.monotonic()
            try:
                self._upload_one(ranks)
            except BaseException as error:
                is_at_once = self._choosing and time.monotonic() - started < self._timeout / 2
                if isinstance(error, MissingRankError) and not isinstance(error, StoreLostError) and is_at_once:
                    continue  # The others gave this call up while this rank was slow. It catches up with them.
                step = self._taken[max(self._taken)].step if self._taken else None
                self._is_tolerated = self._failures.tolerates("upload", step, self._shared.run.storage.url, error)
                with self._changed:
                    self._failed |= dict.fromkeys(self._taken, error)
                    self._unraised = None if self._is_tolerated else error
        if lost:  # For the exit hook, in case nobody waits.
            raise lost[-1]

    def _take_stock(self) -> list[BaseException] | None:
        """Hold on to all that the ranks may choose next. If there is nothing, return why anything still waits."""
        with self._changed:
            self._taken = {number: upload for number, upload in self._waiting.items() if number not in self._failed}
            self._running = self._choosing = bool(self._taken)
            return None if self._running else [self._failed[number] for number in self._waiting]

    def _upload_one(self, ranks: Coordinator) -> None:
        with ranks:
            # The newest that any rank knows of. It is committed everywhere, so the others are about to hear of it.
            with self._changed:
                view = self._offers, max(self._taken)
            number = ranks.decide("choosing", view, lambda views: max(views)[1])
            with self._changed:
                if not self._changed.wait_for(lambda: self._offers >= number, self._timeout):
                    raise MissingRankError("This rank never learnt of the step that the others are uploading.")
                upload, self._choosing = self._taken[number], False
                self._taken = {number: upload}
            started, target = time.perf_counter(), self._shared.run.folder(upload.step)
            upload = replace(upload, is_first=upload.is_first and number not in self._begun)
            self._begun.add(number)
            nbytes = _copy(upload, self._shared, ranks, self._note_progress, self._baseline)
        self._failures.succeeded("upload")
        with self._changed:
            self._waiting.pop(number, None)
            self._taken = {}
        self._done(
            Event("upload", upload.step, target.url, nbytes, 0.0, time.perf_counter() - started).logged(ranks.rank)
        )

    def _note_progress(self) -> None:
        if self._draining is not None:
            self._draining.note_progress()


def _copy(
    upload: Upload, shared: SharedTier, ranks: Coordinator, on_progress: Callable[[], object], baseline: Baseline | None
) -> int:
    manifest: Manifest | None = None
    attempt: Attempt | None = None
    checked_in, target = 0.0, shared.run.folder(upload.step).deferring_names()
    attachments: dict[str, bytes] = {}

    def begin() -> tuple[tuple[int, int], list[list[tuple[str, StoredFile]]]]:
        nonlocal manifest, attempt
        stored = read_manifest(upload.source)
        # A successor on this node may have saved the step again, and uploads that under its own names.
        claimed = shared.owner.history if shared.owner else None
        is_own = claimed is not None and claimed.generation_of(stored) == claimed.generation
        manifest = stored if upload.is_first and is_own else _renamed(stored, upload.step)
        attachments.update({name: Checkpoint(upload.source, stored).attachment(name) for name in stored.attachments})
        attempt = shared.attempt(upload.step, target, manifest.attempt, False)
        attempt.begin()
        shares: list[list[tuple[str, StoredFile]]] = [[] for _ in range(ranks.size)]
        for original, file in zip(stored.files, manifest.files, strict=True):
            readers = upload.source.file_holders.get(original.name) or [file.rank % ranks.size]
            shares[readers[file.rank % len(readers)]].append((original.name, file))
        return (manifest.nbytes, manifest.block_bytes), shares

    def commit() -> None:
        assert manifest is not None and attempt is not None
        attempt.commit(manifest, attachments, ranks.timeout)

    @contextlib.contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise shared.owner.explain(error) if shared.owner else error from error.__cause__

    def all_done(done: bool) -> bool:
        nonlocal checked_in
        on_progress()
        result = ranks.decide("copying", done, all)
        checked_in = time.monotonic()
        return result

    def check_in() -> None:
        """Tell the others now and then that this rank is only slow. The deadline is for one that is stuck."""
        if time.monotonic() - checked_in > ranks.timeout / 8:
            all_done(False)

    try:
        with ranks.guard():
            sizes, files = ranks.scatter("starting", None, lambda _: explained()(begin)())
            (nbytes, block_bytes), checked_in = sizes, time.monotonic()
            for name, file in files:
                with explained():
                    if baseline is None or not baseline.provide(file, target, check_in):
                        _copy_file(upload.source, name, target, file, block_bytes, check_in)
            while not all_done(True):
                pass
            ranks.broadcast("committing", explained()(commit))
    except BaseException as error:
        if attempt is not None:
            attempt.abandon(writers_stopped=isinstance(error, Exception) and not isinstance(error, MissingRankError))
        raise
    if baseline is not None:
        baseline.advance(target, [file for _, file in files], ranks.rank)
    return nbytes


def _renamed(manifest: Manifest, step: int) -> Manifest:
    """The same checkpoint, as a new attempt's."""
    attempt = secrets.token_hex(6)
    files = tuple(replace(file, name=file.name.replace(manifest.attempt, attempt)) for file in manifest.files)
    lineage = replace(manifest.lineage or Lineage("", 0, Base(), step), first_attempt=manifest.save_id)
    return manifest.model_copy(update={"attempt": attempt, "files": files, "lineage": lineage})


def _copy_file(
    source: Storage, name: str, target: Storage, file: StoredFile, block_bytes: int, check_in: Callable[[], object]
) -> None:
    """Copy a file and verify it on the way, so that damage on a node's disk is never committed to the shared store."""
    if file.role == "placements":
        data = source.get(name)
        if checksum(data) != file.checksum:
            raise CorruptCheckpointError(f"{source.describe(name)} fails its checksum.")
        target.put(file.name, data)
        return
    with target.create(file.name, file.size) as writer:
        for part in DataFile(source, replace(file, name=name), block_bytes).stream():
            writer.write(part)
            check_in()
