"""Copies checkpoints from the nodes' disks to the shared store, in the background, and commits them there."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ckpt.core.context import Call, Context, PendingSave
from ckpt.core.errors import CheckpointError, CorruptCheckpointError, MissingRankError
from ckpt.core.manifest import Manifest, StoredFile, checksum
from ckpt.pipeline.event import Event
from ckpt.storage import Storage
from ckpt.storage.attempt import Attempt
from ckpt.storage.folder import read_manifest
from ckpt.storage.run import Run
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.safetensors.file import DataFile

log = logging.getLogger("ckpt")


@dataclass(frozen=True, slots=True)
class Upload:
    step: int
    source: Storage
    local_to: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """On rank 0, the ranks that can read each file, where that may not be the rank that wrote it."""


class Uploader:
    """One for each rank. All are offered the same steps in the same order, if not at quite the same moment."""

    def __init__(self, run: Run, context: Context, name: str, timeout: float, done: Callable[[Event], object]) -> None:
        self._run, self._context, self._name, self._timeout, self._done = run, context, name, timeout, done
        self._changed = threading.Condition()
        self._offers = self._calls = 0
        self._waiting: dict[int, Upload] = {}
        self._taken: dict[int, Upload] = {}
        self._draining: PendingSave | None = None
        self._running = self._choosing = False
        self._failure: CheckpointError | None = None
        self._call = f"upload to {run.storage.url}"

    def offer(self, upload: Upload, lasting: Collection[int] = ()) -> None:
        """Steps that are still waiting are passed over for this one, but for those that are `lasting`."""
        with self._changed:
            self._offers += 1
            self._waiting = {n: u for n, u in self._waiting.items() if u.step in lasting and u.step != upload.step}
            self._waiting[self._offers] = upload
            if self._choosing:
                self._taken[self._offers] = upload
            self._changed.notify_all()
            if not self._running:
                if self._draining is not None:
                    self._draining.outcome()
                    self._draining.dismiss()
                self._running = True
                self._draining = PendingSave(self._call, self._timeout, self._drain).start()

    def needed(self) -> set[int]:
        """The steps that must stay on the disk for now."""
        with self._changed:
            return {upload.step for upload in (*self._waiting.values(), *self._taken.values())}

    def check(self) -> None:
        """Raise, once, if the last upload failed."""
        failure, self._failure = self._failure, None
        if failure is not None:
            if self._draining is not None and not self._running:
                self._draining.exception()
            raise failure

    def wait(self) -> None:
        """Return once all that was offered is in the shared store or passed over, or raise why it is not."""
        self.join()
        self.check()

    def join(self) -> None:
        while (draining := self._draining) is not None:
            calls = self._calls
            error = draining.outcome()
            if draining.done():
                draining.dismiss()
                self._draining = None
            elif calls == self._calls and error is not None:  # Each upload has a deadline of its own.
                raise error

    def _drain(self) -> None:
        while self._take_stock():
            self._calls += 1
            ranks = Call(self._context, f"{self._name}/{self._calls}", self._call, self._timeout)
            try:
                event = self._upload_one(ranks)
            except CheckpointError as error:
                log.warning("An upload failed: %s", error)
                self._failure = error
                if isinstance(error, MissingRankError):
                    self._waiting = {}
            else:
                self._failure = None
                self._done(event)
        if self._failure is not None:
            raise self._failure

    def _take_stock(self) -> bool:
        """Hold on to all that is waiting, if anything is, since the ranks may choose any of it."""
        with self._changed:
            self._taken = dict(self._waiting)
            self._running = self._choosing = bool(self._taken)
            return self._running

    def _upload_one(self, ranks: Call) -> Event:
        with ranks:
            # The newest that any rank knows of. It is committed everywhere, so the others are about to hear of it.
            with self._changed:
                view = self._offers, max(self._taken)
            number = ranks.decide("choosing", view, lambda views: max(views)[1])
            with self._changed:
                if not self._changed.wait_for(lambda: self._offers >= number, self._timeout):
                    raise MissingRankError("This rank never learnt of the step that the others are uploading.")
                upload, self._choosing = self._taken[number], False
                self._waiting.pop(number, None)
                self._taken = {number: upload}
            started, target = time.perf_counter(), self._run.folder(upload.step)
            nbytes = _copy(upload, target, ranks)
        with self._changed:
            self._taken = {}
        return Event("upload", upload.step, target.url, nbytes, 0.0, time.perf_counter() - started).logged(ranks.rank)


def _copy(upload: Upload, target: Storage, ranks: Call) -> int:
    manifest: Manifest | None = None
    attempt: Attempt | None = None

    def begin(_: object) -> tuple[tuple[int, int], list[list[StoredFile]]]:
        nonlocal manifest, attempt
        manifest = read_manifest(upload.source)
        attempt = Attempt(target, manifest.attempt)
        attempt.begin()
        shares: list[list[StoredFile]] = [[] for _ in range(ranks.size)]
        for file in manifest.files:
            readers = upload.local_to.get(file.name) or [file.rank % ranks.size]
            shares[readers[file.rank % len(readers)]].append(file)
        return (manifest.nbytes, manifest.block_bytes), shares

    def commit() -> None:
        assert manifest is not None and attempt is not None
        checkpoint = Checkpoint(upload.source, manifest)
        attempt.commit(manifest, {name: checkpoint.attachment(name) for name in manifest.attachments})

    try:
        with ranks.guard():
            sizes, files = ranks.scatter("starting", None, begin)
            nbytes, block_bytes = sizes
            for file in files:
                _copy_file(upload.source, target, file, block_bytes)
            ranks.broadcast("copying", commit)
    except BaseException as error:
        if attempt is not None:
            attempt.abandon(writers_stopped=isinstance(error, Exception) and not isinstance(error, MissingRankError))
        raise
    return nbytes


def _copy_file(source: Storage, target: Storage, file: StoredFile, block_bytes: int) -> None:
    """Verified on the way, so that damage on a node's disk is never committed to the shared store."""
    if file.role == "placements":
        data = source.get(file.name)
        if checksum(data) != file.checksum:
            raise CorruptCheckpointError(f"{source.describe(file.name)} fails its checksum.")
        target.put(file.name, data)
        return
    with target.create(file.name, file.size) as writer:
        for part in DataFile(source, file, block_bytes).stream():
            writer.write(part)
