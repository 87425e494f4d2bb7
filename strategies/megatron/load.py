"""Reads what Megatron's own torch_dist save wrote: a DCP checkpoint, and the state that all ranks have in common."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpt.core.errors import LOAD_AN_EARLIER, CheckpointError, CorruptCheckpointError
from ckpt.core.manifest import ValueEntry
from ckpt.storage import FileInfo, Storage
from ckpt.strategies.foreign import Found, PlainFile
from ckpt.strategies.torch_dist.load import DcpCheckpoint
from ckpt.strategies.torch_save.pickles import materialize, not_allowed, open_archive, refused_in

_METADATA_CLASSES = {
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "megatron.core.dist_checkpointing.strategies.filesystem_async": "_StoragePrefix",
}
MEGATRON_CONFIG, MEGATRON_COMMON = "metadata.json", "common.pt"
OBJECT_KEY = re.compile(r"(.+)/shard_([\d.]*)_([\d.]*)")
"""A ShardedObject's unique key: its key, its offset and its global shape."""
COMMON_OBJECT = "common_state/shard_0_1"
"""Where newer releases keep what older ones write to common.pt."""


def saved_by_megatron(storage: Storage, files: Mapping[str, FileInfo]) -> bool:
    """Whether a folder of DCP files is Megatron's. Other programs leave a metadata.json there too."""
    return MEGATRON_COMMON in files or (
        MEGATRON_CONFIG in files and b'"sharded_backend"' in storage.get(MEGATRON_CONFIG)
    )


class CommonState:
    """The top-level entries of a pickled common state. One that needs code, as `args` does, spoils no other."""

    def __init__(self, file: PlainFile, offset: int, size: int) -> None:
        self._archive, self._url = (file, offset, size), file.url
        self._entries = self._dict(open_archive(*self._archive, defer_refusals=True))

    def names(self) -> list[Any]:
        return list(self._entries)

    def is_plain(self, name: Any) -> bool:
        return refused_in(self._entries[name]) is None

    def read(self, name: Any, allow_pickle: bool = False) -> Any:
        if (refused := refused_in(self._entries[name])) is None:
            return materialize(self._entries[name])
        if not allow_pickle:
            refusal = not_allowed(f"{name!r} in {self._url}", refused)
            raise CheckpointError(f"{refusal} To do without {name!r}, name the rest with select= (--match).")
        return materialize(self._dict(open_archive(*self._archive, allow_pickle=True))[name])

    def _dict(self, unpickled: Any) -> dict[Any, Any]:
        entries = unpickled[0] if type(unpickled) is list and unpickled else unpickled
        if not isinstance(entries, dict):
            raise CorruptCheckpointError(f"{self._url} does not hold Megatron's common state.")
        return entries


class MegatronCheckpoint(DcpCheckpoint):
    """Tensors have Megatron's keys, ShardedObjects their unique keys, and common entries their own names."""

    def __init__(self, found: Found) -> None:
        super().__init__(found, _METADATA_CLASSES)
        values = {key: entry for key, entry in self.manifest.values.items() if key != COMMON_OBJECT}
        attachments: tuple[str, ...] = ()
        if MEGATRON_COMMON in found.files:  # Megatron prefers the file too.
            self._common = CommonState(PlainFile(self.storage, MEGATRON_COMMON), 0, found.files[MEGATRON_COMMON].size)
            attachments = tuple(name for name in (MEGATRON_COMMON, MEGATRON_CONFIG) if name in found.files)
        elif COMMON_OBJECT in self._items:
            file, offset, length = self._items[COMMON_OBJECT].places[0]
            self._common = CommonState(self._data[file], offset, length)
        else:
            raise CorruptCheckpointError(f"{self.storage.describe(MEGATRON_COMMON)} is missing.").advising(
                LOAD_AN_EARLIER
            )
        self._common_names: dict[str, Any] = {}
        for name in self._common.names():
            key = str(name)
            while key in values or key in self.manifest.tensors:
                key += ".#2"
            self._common_names[key], values[key] = name, ValueEntry((key,), ranks=((0, 1),))
        changes = {"backend": "megatron", "values": values, "attachments": attachments}
        self.manifest = self.manifest.model_copy(update=changes)

    def value(self, key: str, rank: int = 0) -> Any:
        if key in self._common_names:
            return self._common.read(self._common_names[key], self._allow_pickle)
        value = super().value(key, rank)
        if not OBJECT_KEY.fullmatch(key):
            return value
        # Megatron stores a list of the replicas that one rank held.
        if type(value) is not list or not value:
            raise CorruptCheckpointError(f"{key!r} in {self.storage.url} is not a ShardedObject as Megatron saves it.")
        return value[0]

    def attachment(self, name: str) -> bytes:
        return self.storage.get(name)
