"""One try at saving to a folder: a marker first, kept fresh, then the commit."""

from __future__ import annotations

import contextlib
import errno
import threading
import time
from collections.abc import Collection, Iterable, Mapping

from ckpt.core.compat.threads import start_thread
from ckpt.core.errors import CheckpointError, CorruptCheckpointError, StorageError
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.distributed.context import DEFAULT_TIMEOUT
from ckpt.storage.base import Storage
from ckpt.storage.local import mounts
from ckpt.strategies import cleanup, folder
from ckpt.strategies.folder import Marker

CLAIM_LIFETIME = 60.0
_REFRESHES_PER_LIFETIME = 20
_REVIVALS = 3
# How long a rank looks for the marker. By default NFS remembers for up to a minute that a name was not found.
_PATIENCE_WITH_CACHES, _PATIENCE = 65.0, 3.0


class Attempt:
    """The side of a save that one rank runs for all who share a folder.

    With `claim`, the save writes files of fixed names. It then has the folder to itself, and refuses one that
    holds a committed checkpoint, which it could not replace atomically.

    The names of the files that any rank writes through `storage` are made durable together, by the commit.
    """

    def __init__(self, storage: Storage, attempt_id: str, claim: bool = False) -> None:
        self.storage, self.id, self._claim = storage.deferring_names(), attempt_id, claim
        self._name, self._witness = folder.marker_name(attempt_id, claim), folder.witness_name(attempt_id)
        self._marker = Marker(created=time.time())
        self._lifetime = CLAIM_LIFETIME if claim else folder.MARKER_LIFETIME
        self._refreshed, self._has_lapsed = time.time(), False
        self._writing_marker = threading.Lock()
        self._stopped = threading.Event()
        self._may_be_committed = False

    def begin(self, fixed_names: Collection[str] = ()) -> None:
        """Write the marker. `fixed_names` are the files and folders to come whose names do not carry the id."""
        self._replaced()
        self._make_room()
        self.storage.put_empty(self._witness)
        self._refresh()
        start_thread("ckpt-marker", self._beat)
        if self._claim:
            self._wait_for_rivals()
            if (damaged := self._replaced()) is not None:
                folder.retire(self.storage, damaged)
        if names := set(fixed_names):
            # A kill can leave a folder that was made but never filled.
            filled = {name.partition("/")[0] for name in self.storage.names_below(names & set(self.storage.folders()))}
            if taken := filled | (names & self.storage.skim().keys()):
                raise CheckpointError(
                    f"{self.storage.describe(min(taken))} is in the way of this save. Delete it, or save elsewhere."
                )
            self.own(fixed_names)

    def check_shared(self, timeout: float) -> None:
        """On any other rank: raise unless the marker shows, well within the `timeout` that the others wait."""
        started = time.monotonic()
        if self._sees_marker():
            return
        kind = mounts.file_system_type(self.storage.url) if self.storage.is_local else None
        has_caches = self.storage.is_local and not mounts.is_of_one_host(kind)
        patience = min(_PATIENCE_WITH_CACHES if has_caches else _PATIENCE, timeout / 2)
        while (waited := time.monotonic() - started) < patience:
            time.sleep(min(0.05 + waited / 4, patience - waited))
            if self._sees_marker():
                return
        mount = f", on a mount of type {kind}" if kind else ""
        caches = " If the path is shared, make its mount remember absent names for less time." if has_caches else ""
        raise StorageError(
            f"{self.storage.url} is not the same storage on all nodes: a file that rank 0 has just written is not "
            f"there after {patience:.3g} seconds{mount}. Save to a shared file system or to object storage, and give a "
            f"manager this path as its local_dir.{caches}"
        )

    def _sees_marker(self) -> bool:
        try:
            self.storage.get(self._name)
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and error.errno != errno.ESTALE:
                raise
            return False
        return True

    def own(self, names: Iterable[str]) -> None:
        """Declare files and folders of fixed names before writing them, so that they can be cleaned up."""
        self._marker = Marker(created=self._marker.created, owns=(*self._marker.owns, *names))
        self._refresh()

    def commit(self, manifest: Manifest, attachments: Mapping[str, bytes], timeout: float = DEFAULT_TIMEOUT) -> None:
        """Write the manifest, and delete what it replaces. The other ranks wait for this for `timeout` seconds."""
        transients = set(folder.transients_in(self.storage.skim())) - {self._name, self._witness}
        rivals = folder.markers_in(transients)
        declared = folder.names_in_use(self.storage, [], rivals)
        previous = self._replaced()
        if previous is None and attachments:
            self.own(attachments)
            self._copy_out(attachments)
        obsolete = [name for name in folder.fixed_names(previous) if name not in attachments] if previous else []
        if previous is not None:
            Marker(created=time.time(), owns=tuple(obsolete)).write(self.storage, folder.marker_name(previous.attempt))
        self._publish(manifest, previous)
        self._stopped.set()
        if previous is not None:
            self._copy_out(attachments)

        def clean_up() -> None:
            self._stop()
            self.storage.delete([self._witness, self._name])
            if previous is not None:
                folder.discard(self.storage, previous.attempt, obsolete, folder.marker_name(previous.attempt))
            if transients:
                self._tidy(set(rivals.values()))

        # The next save may use a fixed name again, so a deletion of one must not be left running.
        cleanup.run(self.storage, clean_up, timeout, may_linger=not obsolete and not declared)

    def explain(self, error: BaseException) -> BaseException:
        """The error to give the ranks when this attempt has failed. A subclass may know a more exact cause."""
        return error

    def _publish(self, manifest: Manifest, previous: Manifest | None) -> None:
        """Write the manifest. Once this has returned, `previous` is known to be replaced."""
        data = manifest.to_bytes()
        self._prepare(manifest)
        self._may_be_committed = True
        self.storage.publish(MANIFEST, data)
        if previous is not None and folder.read_manifest(self.storage).attempt == previous.attempt:
            raise StorageError(
                f"{self.storage.url} accepted the new manifest, but still has the old one, so the save was not "
                "committed. The old checkpoint is intact. Check that the store is strongly consistent."
            )

    def _make_room(self) -> None:
        """Sweep before writing, since what a killed save has left may be what fills the disk."""
        with contextlib.suppress(OSError, StorageError):
            folder.leftovers(self.storage).delete()

    def _prepare(self, manifest: Manifest) -> None:
        """Just before the manifest is written: make the files' names durable, and raise unless the files are safe."""
        self.storage.settle_names()
        for _ in range(_REVIVALS):
            if self._is_stale():
                self._refresh()
            was_fresh = not self._is_stale()
            files = self.storage.skim().keys()
            if not files >= {self._name, self._witness}:
                raise self._swept()
            if self._has_lapsed and self._holds_all_files():  # The sweepers of the first release know no witness.
                listed = {file.name for file in manifest.files}
                folders = {name.partition("/")[0] for name in listed if "/" in name}
                if listed.difference(files, self.storage.names_below(folders)):
                    raise self._swept()
            if was_fresh and not self._is_stale():
                return
        raise StorageError(
            f"The save to {self.storage.url} was not committed: {_REVIVALS} times in a row, the store took more than "
            f"{self._lifetime / 2:g} seconds to write and list its marker. Save again once the store has recovered."
        )

    def _holds_all_files(self) -> bool:
        """Whether this folder gets the files of all ranks, which a node's own disk does not."""
        return True

    def _swept(self) -> StorageError:
        return StorageError(
            f"The save to {self.storage.url} was not committed: its marker expired or was deleted, and a clean-up "
            "may have taken its files. Save again."
        )

    def _tidy(self, rivals: set[str]) -> None:
        if rivals:
            self._discard_overtaken(rivals)
        folder.leftovers(self.storage).delete()

    def _discard_overtaken(self, rivals: set[str]) -> None:
        """Delete the files of a commit that another replaced without having seen it, as when two land at one moment.

        Both attempts then come here. One whose marker is gone has made its commit, so if the manifest that is read
        after the listing is another's, it has been replaced.
        """
        files = self.storage.skim()
        finished = {self.id, *rivals} - set(folder.markers_in(files).values())
        with contextlib.suppress(CheckpointError):
            replaced = finished - {folder.read_manifest(self.storage).attempt}
            self.storage.delete(name for name, writer in folder.data_in(files).items() if writer in replaced)

    def abandon(self, *, writers_stopped: bool) -> None:
        """Give up. While some rank may still be writing, the marker stays, and the files go when it expires."""
        self._stop()
        if writers_stopped and not self._may_be_committed:
            with contextlib.suppress(OSError, CheckpointError):
                folder.discard(self.storage, self.id, self._still_owned(), self._name)
                self.storage.prune()

    def _still_owned(self) -> list[str]:
        """The fixed names that this attempt may delete. A save that found its marker expired may have taken some."""
        if not self._marker.owns:
            return []
        files = self.storage.skim()
        others = folder.markers_in(files).keys() - {self._name} if self._witness not in files else ()
        current = None
        with contextlib.suppress(FileNotFoundError, CorruptCheckpointError):
            current = Manifest.from_bytes(self.storage.get(MANIFEST), MANIFEST)
        return folder.unused(self._marker.owns, folder.names_in_use(self.storage, [current], others))

    def _replaced(self) -> Manifest | None:
        """The checkpoint that a commit would replace. Raises if there is one that must not be replaced."""
        try:
            previous = Manifest.from_bytes(self.storage.get(MANIFEST), self.storage.describe(MANIFEST))
        except (FileNotFoundError, CorruptCheckpointError):
            return None
        if problem := folder.misnamed(self.storage, previous):  # It may be the last copy of its step.
            raise CheckpointError(f"This save would delete another step. {problem}")
        # A run that has fallen back from a damaged step must be able to save that step again.
        if self._claim and not folder.known_damaged(previous, self.storage.files()):
            raise CheckpointError(
                f"{self.storage.url} holds a checkpoint, and this backend cannot replace one atomically. "
                "Save to a new path, or use the safetensors backend."
            )
        return previous

    def _wait_for_rivals(self) -> None:
        """Wait until no other job claims the folder. Raise if an older claim shows by a refresh that it is alive."""
        first_seen: dict[str, float] = {}
        while True:
            files = self.storage.files()
            rivals = {name: id for name, id in folder.markers_in(files).items() if ".claim" in name and id != self.id}
            if not rivals:
                return
            if self._name not in files:
                raise self._swept()
            now = files[self._name].modified + time.time() - self._refreshed
            for name, attempt in rivals.items():
                rival = Marker.read(self.storage, name)
                if now - files[name].modified > CLAIM_LIFETIME:
                    if folder.condemn(self.storage, {name: files[name]}):
                        self._replaced()
                        folder.discard(self.storage, attempt, rival.owns, name)
                elif files[name].modified != first_seen.setdefault(name, files[name].modified) and (
                    (rival.created, attempt) < (self._marker.created, self.id)
                ):
                    raise CheckpointError(f"Another job is saving to {self.storage.url}. Give each job its own path.")
            time.sleep(CLAIM_LIFETIME / 240)

    def _copy_out(self, attachments: Mapping[str, bytes]) -> None:
        for name, data in attachments.items():
            self.storage.put(name, data)

    def _refresh(self) -> None:
        with self._writing_marker:
            if self._stopped.is_set():
                return
            started = time.time()
            self._marker.write(self.storage, self._name)
            self._has_lapsed |= self._is_stale()
            self._refreshed = started

    def _is_stale(self) -> bool:
        # Half of the marker's lifetime is left for the commit itself and for clocks that differ.
        return time.time() - self._refreshed > self._lifetime / 2

    def _beat(self) -> None:
        while not self._stopped.wait(self._lifetime / _REFRESHES_PER_LIFETIME):
            with contextlib.suppress(OSError, StorageError):  # `commit` notices if this goes on for too long.
                self._refresh()

    def _stop(self) -> None:
        self._stopped.set()
        with self._writing_marker:  # A refresh that is under way must not land after the marker has been deleted.
            pass
