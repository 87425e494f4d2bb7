"""Reads what Megatron's own torch_dist save wrote: a DCP checkpoint, and the state that all ranks have in common."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckpt.core.errors import LOAD_AN_EARLIER, CheckpointError, CorruptCheckpointError
from ckpt.core.manifest import Manifest, ValueEntry
from ckpt.storage import FileInfo, Storage
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.foreign import Found, PlainFile, parsing
from ckpt.strategies.torch_dist.load import DcpCheckpoint
from ckpt.strategies.torch_save.load import read_value
from ckpt.strategies.torch_save.pickles import LEAVE_OUT, materialize, not_allowed, open_archive, refused_in
from ckpt.strategies.torch_save.rebuilt import StandIn

_METADATA_CLASSES = {
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "megatron.core.dist_checkpointing.strategies.filesystem_async": "_StoragePrefix",
}
_OPTIMIZER_CLASSES = {
    (module, name): f"{module}.{name}"
    for module, name in (
        ("torch.optim.adam", "Adam"),
        ("torch.optim.adamw", "AdamW"),
        ("torch.optim.sgd", "SGD"),
        ("apex.optimizers.fused_adam", "FusedAdam"),
        ("apex.optimizers.fused_sgd", "FusedSGD"),
        ("transformer_engine.pytorch.optimizers.fused_adam", "FusedAdam"),
        ("transformer_engine.pytorch.optimizers.fused_sgd", "FusedSGD"),
    )
}
"""An offloading optimizer's groups hold classes, which it never reads from there. Their names stand in for them."""
MEGATRON_CONFIG, MEGATRON_COMMON = "metadata.json", "common.pt"
OBJECT_KEY = re.compile(r"(.+)/shard_([\d.]*)_([\d.]*)")
"""A ShardedObject's unique key: its key, its offset and its global shape."""
_TRAIN_STATE = "train_state.pt"
COMMON_OBJECT = "common_state/shard_0_1"
"""Where newer releases keep what older ones write to common.pt."""


def saved_by_megatron(storage: Storage, files: Mapping[str, FileInfo]) -> bool:
    """Whether a folder of DCP files is Megatron's. Other programs leave a metadata.json there too."""
    return MEGATRON_COMMON in files or (
        MEGATRON_CONFIG in files and b'"sharded_backend"' in storage.get(MEGATRON_CONFIG)
    )


class _Attachment(PlainFile):
    """The committed common.pt, of which the file is only a copy."""

    def __init__(self, storage: Storage, data: bytes) -> None:
        super().__init__(storage, MEGATRON_COMMON)
        self._data = io.BytesIO(data)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self._data.seek(offset)
        for buffer in buffers:
            self._data.readinto(buffer)


class CommonState:
    """The top-level entries of a pickled common state. One that needs code, as `args` does, spoils no other."""

    def __init__(self, file: PlainFile, offset: int, size: int) -> None:
        self._archive, self._url = (file, offset, size), file.url
        self._entries = self._dict(open_archive(*self._archive, _OPTIMIZER_CLASSES, defer_refusals=True))

    def names(self) -> list[Any]:
        return list(self._entries)

    def is_plain(self, name: Any) -> bool:
        return refused_in(self._entries[name]) is None

    def read(self, name: Any, allow_pickle: bool = False) -> Any:
        if (refused := refused_in(self._entries[name])) is None:
            return materialize(self._entries[name])
        if not allow_pickle:
            refusal = not_allowed(f"{name!r} in {self._url}", refused)
            raise CheckpointError(f"{refusal} {LEAVE_OUT}")
        return materialize(self._dict(open_archive(*self._archive, allow_pickle=True))[name])

    def arguments(self) -> dict[str, Any]:
        """Those of the `args` of Megatron-LM that are numbers, switches or text."""
        with parsing(self._url):
            saved = args.fields if isinstance(args := self._entries.get("args"), StandIn) else {}
        return {name: value for name, value in saved.items() if isinstance(value, int | float | str | None)}

    def _dict(self, unpickled: Any) -> dict[Any, Any]:
        entries = unpickled[0] if type(unpickled) is list and unpickled else unpickled
        if not isinstance(entries, dict):
            raise CorruptCheckpointError(f"{self._url} does not hold Megatron's common state.")
        return entries


class MegatronCheckpoint(DcpCheckpoint):
    """The reader of Megatron's torch_dist folders.

    Tensors have Megatron's keys, ShardedObjects their unique keys, and the common state's entries their own names.
    """

    stand_ins = _OPTIMIZER_CLASSES

    def __init__(self, found: Found) -> None:
        super().__init__(found, _METADATA_CLASSES)
        values = {key: entry for key, entry in self.manifest.values.items() if key != COMMON_OBJECT}
        attachments: tuple[str, ...] = ()
        if MEGATRON_COMMON in found.files:  # Megatron prefers the file too.
            self.common = CommonState(PlainFile(self.storage, MEGATRON_COMMON), 0, found.files[MEGATRON_COMMON].size)
            attachments = tuple(name for name in (MEGATRON_COMMON, MEGATRON_CONFIG) if name in found.files)
        elif COMMON_OBJECT in self._items:
            file, offset, length = self._items[COMMON_OBJECT].places[0]
            self.common = CommonState(self._data[file], offset, length)
        else:
            raise CorruptCheckpointError(f"{self.storage.describe(MEGATRON_COMMON)} is missing.").advising(
                LOAD_AN_EARLIER
            )
        self._common_names: dict[str, Any] = {}
        for name in self.common.names():
            key = str(name)
            while key in values or key in self.manifest.tensors:
                key += ".#2"
            self._common_names[key], values[key] = name, ValueEntry((key,), ranks=((0, 1),))
        has_step = "iteration" in self.common.names() and self.common.is_plain("iteration")
        step = self.common.read("iteration") if has_step else None
        changes: dict[str, Any] = {"step": step if type(step) is int and step >= 0 else None}
        changes |= {"backend": "megatron", "values": values, "attachments": attachments}
        self.manifest = self.manifest.model_copy(update=changes)

    def value(self, key: str, rank: int = 0) -> Any:
        if key in self._common_names:
            return self.common.read(self._common_names[key], self._allow_pickle)
        value = super().value(key, rank)
        if not OBJECT_KEY.fullmatch(key):
            return value
        # Megatron stores a list of the replicas that one rank held.
        if type(value) is not list or not value:
            raise CorruptCheckpointError(f"{key!r} in {self.storage.url} is not a ShardedObject as Megatron saves it.")
        return value[0]

    def attachment(self, name: str) -> bytes:
        return self.storage.get(name)


def is_of_megatron(manifest: Manifest) -> bool:
    """Whether Megatron has saved it, with its own strategy or with ckpt's."""
    return manifest.backend == "megatron" or MEGATRON_COMMON in manifest.attachments


def _common_state(checkpoint: Checkpoint) -> CommonState | None:
    if isinstance(checkpoint, MegatronCheckpoint):
        return checkpoint.common
    if MEGATRON_COMMON not in checkpoint.manifest.attachments:
        return None
    data = checkpoint.attachment(MEGATRON_COMMON)
    return CommonState(_Attachment(checkpoint.storage, data), 0, len(data))


def saved_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """The plain ones among the `args` that Megatron-LM has saved, or none for any other checkpoint."""
    return {} if (common := _common_state(checkpoint)) is None else common.arguments()


def saved_progress(checkpoint: Checkpoint) -> dict[str, int]:
    """The counts of samples. Megatron-Bridge and newer releases keep them in a file of their own, and not in `args`."""
    storage = checkpoint.storage
    with parsing(storage.url):
        files = storage.files()
        counts = read_value(Found(storage, files, False), _TRAIN_STATE) if _TRAIN_STATE in files else {}
        counts = saved_arguments(checkpoint) | counts
        return {
            name: int(count) for name, count in counts.items() if re.fullmatch(r"(consumed|skipped)_\w+_samples", name)
        }
