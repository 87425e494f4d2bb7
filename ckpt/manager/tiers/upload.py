"""Copies checkpoints from the nodes' disks to the shared store, in the background, and commits them there."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, MissingRankError
from ckpt.core.manifest import Manifest, StoredFile, checksum
from ckpt.distributed.background import BackgroundTask
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.run import Run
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


class Uploader:
    """One rank's queue of uploads. All ranks are offered the same steps in the same order, if not at one moment."""

    def __init__(
        self, run: Run, ranks: Coordinator, baseline: Baseline | None, done: Callable[[Event], object]
    ) -> None:
        """All ranks build it in one call. `baseline` is the last upload, if unchanged files are to be taken from it."""
        self._run, self._baseline, self._done = run, baseline, done
        self._context, self._timeout = ranks.context, ranks.timeout
        self._client = self._context.client and self._context.client.apart(ranks.unique_name())
        self._call = f"upload to {run.storage.url}"
        self._changed = threading.Condition()
        self._offers = self._calls = 0
        self._waiting: dict[int, Upload] = {}  # By the number of the offer, until uploaded or passed over.
        self._failed: dict[int, BaseException] = {}  # These are tried again only by `wait`.
        self._taken: dict[int, Upload] = {}
        self._draining: BackgroundTask | None = None
        self._running = self._choosing = False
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

    def wait(self) -> None:
        """Return once all that was offered is in the shared store or passed over, or raise why it is not."""
        self.join()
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
            try:
                self._upload_one(Coordinator(self._context, self._client, self._calls, self._call, self._timeout))
            except BaseException as error:
                log.warning("An upload failed: %s", error)
                with self._changed:
                    self._failed |= dict.fromkeys(self._taken, error)
                    self._unraised = error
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
            started, target = time.perf_counter(), self._run.folder(upload.step)
            nbytes = _copy(upload, target, ranks, self._note_progress, self._baseline)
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
    upload: Upload, target: Storage, ranks: Coordinator, on_progress: Callable[[], object], baseline: Baseline | None
) -> int:
    manifest: Manifest | None = None
    attempt: Attempt | None = None
    checked_in = 0.0

    def begin(_: object) -> tuple[tuple[int, int], list[list[StoredFile]]]:
        nonlocal manifest, attempt
        manifest = read_manifest(upload.source)
        attempt = Attempt(target, manifest.attempt)
        attempt.begin()
        shares: list[list[StoredFile]] = [[] for _ in range(ranks.size)]
        for file in manifest.files:
            readers = upload.source.file_holders.get(file.name) or [file.rank % ranks.size]
            shares[readers[file.rank % len(readers)]].append(file)
        return (manifest.nbytes, manifest.block_bytes), shares

    def commit() -> None:
        assert manifest is not None and attempt is not None
        checkpoint = Checkpoint(upload.source, manifest)
        attempt.commit(manifest, {name: checkpoint.attachment(name) for name in manifest.attachments})
        with contextlib.suppress(OSError, CheckpointError):  # What a killed job's upload of this step left open.
            target.abort_uploads({file.name for file in manifest.files}.__contains__)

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
            sizes, files = ranks.scatter("starting", None, begin)
            (nbytes, block_bytes), checked_in = sizes, time.monotonic()
            for file in files:
                if baseline is None or not baseline.provide(file, target, check_in):
                    _copy_file(upload.source, target, file, block_bytes, check_in)
            while not all_done(True):
                pass
            ranks.broadcast("committing", commit)
    except BaseException:
        if attempt is not None:
            # Another job may upload this same attempt, so its files are left to go when the marker expires.
            attempt.abandon(writers_stopped=False)
        raise
    if baseline is not None:
        baseline.advance(target, files, ranks.rank)
    return nbytes


def _copy_file(
    source: Storage, target: Storage, file: StoredFile, block_bytes: int, check_in: Callable[[], object]
) -> None:
    """Copy a file and verify it on the way, so that damage on a node's disk is never committed to the shared store."""
    if file.role == "placements":
        data = source.get(file.name)
        if checksum(data) != file.checksum:
            raise CorruptCheckpointError(f"{source.describe(file.name)} fails its checksum.")
        target.put(file.name, data)
        return
    with target.create(file.name, file.size) as writer:
        for part in DataFile(source, file, block_bytes).stream():
            writer.write(part)
            check_in()
