"""A part of a checkpoint, for the commands that copy less than all of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import TensorEntry
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import Encoded
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.tools.keys import keys_of, matches


class Subset(Checkpoint):
    """A checkpoint that has only some keys of another. A tensor that is tied to one left out takes over its data."""

    def __init__(self, whole: Checkpoint, keys: Collection[str], metrics: Mapping[str, float] | None = None) -> None:
        self._whole = whole
        kept, stored = set(keys), whole.manifest
        tensors: dict[str, TensorEntry] = {}
        heirs: dict[str, str] = {}
        for key, entry in stored.tensors.items():
            if key in kept and entry.tied_to and entry.tied_to not in kept:
                heir = heirs.setdefault(entry.tied_to, key)
                tensors[key] = replace(entry, tied_to=None if heir == key else heir)
            elif key in kept:
                tensors[key] = entry
        changes = {
            "tensors": tensors,
            "values": {key: entry for key, entry in stored.values.items() if key in kept},
            "metrics": dict(stored.metrics if metrics is None else metrics),
        }
        super().__init__(whole.storage, stored.model_copy(update=changes))

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        stored = self._whole.manifest.tensors
        with self._whole.reporting_to(self.on_progress):
            self._whole.read([replace(s, key=stored[s.key].tied_to or s.key, data=s.init_data()) for s in shards])

    def value(self, key: str, rank: int = 0) -> Any:
        return self._whole.value(key, rank)

    def encoded(self, key: str, rank: int = 0) -> Encoded:
        return self._whole.encoded(key, rank)

    def attachment(self, name: str) -> bytes:
        return self._whole.attachment(name)

    def check_stored(self, nbytes: int, what: str) -> None:
        self._whole.check_stored(nbytes, what)


def matching(checkpoint: Checkpoint, patterns: Sequence[str] | None) -> list[str]:
    """The keys that any of the globs of `--match` covers, or all if there is none."""
    keys = keys_of(checkpoint.manifest)
    for pattern in patterns or ():
        if not any(matches(key, pattern) for key in keys):
            top = enumerate_some(dict.fromkeys(key.partition(".")[0] for key in keys))
            raise CheckpointError(f"--match {pattern!r} matches no key in {checkpoint.storage.url}, which holds {top}.")
    return [key for key in keys if not patterns or any(matches(key, pattern) for pattern in patterns)]
