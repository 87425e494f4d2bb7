"""The files of an earlier save, from which a later one takes those that it would write again byte for byte."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ckpt.core.errors import CorruptCheckpointError, StorageError
from ckpt.core.manifest import BLOCK_BYTES, StoredFile
from ckpt.storage import Storage
from ckpt.strategies.data_file import DataFile

log = logging.getLogger("ckpt")


@dataclass(slots=True)
class Baseline:
    """One rank's tensor files in the last checkpoint. That may since have been deleted or damaged."""

    storage: Storage | None = None
    files: tuple[StoredFile, ...] = ()
    _proofs: dict[str, str] = field(default_factory=dict)
    """By name, the store's tag for each file whose bytes are known to be right."""

    def advance(self, storage: Storage, files: Iterable[StoredFile], rank: int) -> None:
        """Make this rank's tensor files of a checkpoint the baseline, once that has been committed or loaded."""
        self.storage = storage
        self.files = tuple(file for file in files if file.role == "tensors" and file.rank == rank)
        self._proofs = {file.name: self._proofs[file.name] for file in self.files if file.name in self._proofs}

    def indexes(self) -> list[tuple[StoredFile, DataFile]]:
        """Open the files that can still be read, the largest first."""
        found = []
        for file in sorted(self.files, key=lambda file: -file.size):
            assert self.storage is not None
            with contextlib.suppress(OSError, StorageError, CorruptCheckpointError):
                found.append((file, DataFile(self.storage, file, BLOCK_BYTES)))
        return found

    def provide(self, file: StoredFile, target: Storage, on_progress: Callable[[], object] = lambda: None) -> bool:
        """Make `file` in `target` from an intact one of the same content. If this says no, the caller writes it."""
        same = next((old for old in self.files if (old.size, old.checksum) == (file.size, file.checksum)), None)
        if same is None or self.storage is None:
            return False
        proof, interrupted = self._proofs.get(same.name), False

        def report() -> None:
            nonlocal interrupted
            interrupted = True
            on_progress()
            interrupted = False

        try:
            tag = target.clone(file.name, self.storage, same.name, file.size, proof, report)
            # The clone is read rather than its source, which could change or go in between.
            if proof is None or tag != proof:
                for _ in DataFile(target, file, BLOCK_BYTES).stream():
                    report()
        except (OSError, StorageError, CorruptCheckpointError) as error:
            if interrupted:  # Another rank's failure, which says nothing about this file.
                raise
            with contextlib.suppress(OSError, StorageError):
                target.delete([file.name])
            source = self.storage.describe(same.name)
            if isinstance(error, CorruptCheckpointError):
                log.warning("Writing afresh, since %s cannot be reused: it is damaged, as is any link to it.", source)
            else:
                log.info("Writing afresh, since %s cannot be reused: %s", source, error)
            return False
        if tag is not None:
            self._proofs[file.name] = tag
        return True
