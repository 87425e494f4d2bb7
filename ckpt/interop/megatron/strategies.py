"""ckpt's save and load as the `sharded_strategy=` of `megatron.core.dist_checkpointing.save` and `load`.

Megatron keeps two files for itself, and reads them before it calls a strategy: common.pt, with all that is not sharded,
and metadata.json. Both are attachments here, so the commit holds them, and what Megatron reads is a copy.
"""

from __future__ import annotations

import contextlib
import copy
import io
import json
import os
import tempfile
import time
from dataclasses import asdict
from functools import partial
from typing import Any, Self, cast

import torch
import torch.distributed as dist

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, enumerate_some
from ckpt.core.manifest import MANIFEST, Manifest, TensorEntry, checksum
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.values import encode_value
from ckpt.distributed.background import BackgroundTask
from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout, context_for, seconds
from ckpt.interop.megatron.releases import accepted, megatron, raising_as_megatron, request_class
from ckpt.interop.megatron.state.leaves import CHUNK_NAME
from ckpt.pipeline.load import LoadOptions, load_state
from ckpt.pipeline.save import SaveOptions, save_state
from ckpt.state.tree import Whole
from ckpt.storage import Location, Storage, open_storage
from ckpt.storage.whole_files import missing_is_corrupt
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.commit import Annotations
from ckpt.strategies.folder import fixed_names
from ckpt.strategies.foreign import PlainFile
from ckpt.strategies.megatron.load import COMMON_OBJECT, MEGATRON_COMMON, MEGATRON_CONFIG, OBJECT_KEY, CommonState
from ckpt.strategies.registry import open_checkpoint
from ckpt.strategies.torch_dist.file import METADATA

_OTHER_LEAVES = "sharded leaves"

_unfinalized: set[str] = set()
"""The folders of async saves that Megatron has not finalized. Its loops make a new strategy for each call."""


class SaveStrategy:
    """The `sharded_strategy=` with which Megatron's `dist_checkpointing.save` writes and commits a ckpt checkpoint.

    Its errors are both `CheckpointError`s and Megatron's `CheckpointingException`s.

    Args:
        timeout: How long a rank waits for the others or for storage, in seconds or as a timedelta.
        check_replicas: As for `ckpt.save`.

    Attributes:
        backend: The format's name in Megatron's `metadata.json`. It is "torch_dist", which Megatron insists on,
            although the tensors are in ckpt's default format.
        version: The format's version in that file.
    """

    # For metadata.json. Under any other name 0.16 refuses `load_common_state_dict`, which takes no strategy.
    backend, version = "torch_dist", 1
    can_handle_sharded_objects = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return cast(Self, accepted(cls, "TorchDistSaveShardedStrategy", "save"))

    def __init__(self, *, timeout: Timeout = DEFAULT_TIMEOUT, check_replicas: bool = False) -> None:
        self._options = SaveOptions(timeout=seconds(timeout), check_replicas=check_replicas)

    @raising_as_megatron()
    def save(self, sharded_state_dict: dict[Any, Any], checkpoint_dir: Location) -> None:
        """Save the sharded state dict, and return once it is committed. Megatron calls it on every rank."""
        self._save(sharded_state_dict, checkpoint_dir, in_background=False)

    @raising_as_megatron()
    def async_save(
        self, sharded_state_dict: dict[Any, Any], checkpoint_dir: Location, async_strategy: str = "mcore"
    ) -> Any:
        """Stage the sharded state dict and start writing it. Megatron calls it for `async_sharded_save=True`.

        Returns:
            A request for Megatron's queue of async calls. Finalizing it waits for the commit, or raises its failure.
        """
        pending = cast(BackgroundTask, self._save(sharded_state_dict, checkpoint_dir, in_background=True))
        storage = open_storage(checkpoint_dir)
        _unfinalized.add(storage.url)
        # Megatron takes a save as done when a function returns in another process, which can only see files.
        descriptor, flag = tempfile.mkstemp(prefix="ckpt-saving-")
        os.close(descriptor)
        pending.add_done_callback(lambda _: os.unlink(flag))

        @raising_as_megatron()
        def finalize() -> None:
            try:
                if (error := pending.outcome()) is not None and not pending.done():
                    raise error
                pending.result()
            finally:
                _unfinalized.discard(storage.url)

        return request_class(async_strategy)(_wait_until_gone, (flag,), [finalize])

    def _save(self, sharded_state_dict: dict[Any, Any], folder: Location, in_background: bool) -> BackgroundTask | None:
        with context_for().preparing("save", self._options.timeout) as timeout:
            context_for().wait()
            storage = open_storage(folder, None, timeout)
            state, annotations = self._state(sharded_state_dict, storage)
        tidy = partial(_drop_replaced_dcp, storage)
        return save_state(
            state, storage, self._options, in_background=in_background, annotate=lambda: annotations, tidy=tidy
        )

    def _state(self, sharded_state_dict: dict[Any, Any], storage: Storage) -> tuple[dict[str, Any], Annotations]:
        """The leaves as a state. Rank 0 adds the plain entries of the common state, and Megatron's two files."""
        state: dict[str, Any] = {}
        common = None
        for name, branch in sharded_state_dict.items():
            for leaf in megatron("dict_utils").nested_values([branch]):
                if _key(leaf) == COMMON_OBJECT:
                    common = leaf.data
                else:
                    place = "model" if CHUNK_NAME.fullmatch(str(name)) else _OTHER_LEAVES
                    state.setdefault(place, []).append(_detached(leaf))
        if context_for().rank != 0:
            return state, Annotations()
        data, entries = _take_common_file(storage) if common is None else _pickled(common)
        taken = {_OTHER_LEAVES, *(_key(leaf) for leaves in state.values() for leaf in leaves)}
        for name, value in entries.items():
            if type(name) is str and name not in taken and not CHUNK_NAME.fullmatch(name) and _is_encodable(value):
                state[name] = Whole(value)
        config = json.dumps(asdict(megatron("core").CheckpointingConfig(self.backend, self.version)))
        step, attachments = entries.get("iteration"), {MEGATRON_COMMON: data, MEGATRON_CONFIG: config.encode()}
        return state, Annotations(step=step if type(step) is int else None, attachments=attachments)


class LoadStrategy:
    """The `sharded_strategy=` with which Megatron's `dist_checkpointing.load` reads what `SaveStrategy` wrote.

    It also reads Megatron's own `torch_dist` folders.

    Args:
        group: The `process_group` that is given to Megatron's `load`, if any.
        timeout: How long a rank waits for the others or for storage, in seconds or as a timedelta.
        allow_pickle: Let the ShardedObjects of Megatron's own format name classes outside the allow-list. That runs
            their code.
    """

    can_handle_sharded_objects = True
    cached_global_metadata = None  # Megatron's wrapper passes it on.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return cast(Self, accepted(cls, "TorchDistLoadShardedStrategy", "load"))

    def __init__(
        self, *, group: dist.ProcessGroup | None = None, timeout: Timeout = DEFAULT_TIMEOUT, allow_pickle: bool = False
    ) -> None:
        # Not strict, since it is for Megatron's `strict=` to judge the keys that nobody asks for.
        self._options = LoadOptions(
            strict=False, caller_judges=True, group=group, timeout=seconds(timeout), allow_pickle=allow_pickle
        )

    @raising_as_megatron()
    def load(self, sharded_state_dict: dict[Any, Any], checkpoint_dir: Location, async_strategy: str = "mcore") -> Any:
        """Fill the leaves, and return the same nesting with their data. Megatron calls it on every rank."""
        trees = megatron("dict_utils")
        wanted = trees.dict_list_map_outplace(_detached, sharded_state_dict)
        # A tuple, to which a load cannot add the saved values that it lacks.
        leaves = tuple(trees.nested_values(wanted))
        checked = self._check(leaves, checkpoint_dir)
        report, manifest, _ = load_state(leaves, checkpoint_dir, self._options)
        if report.missing:
            raise _lacks(str(checkpoint_dir), list(report.missing))
        if manifest.attempt != checked.attempt:
            raise CheckpointError(f"{checkpoint_dir} was replaced while it was being loaded. Load it again.")
        return trees.dict_list_map_outplace(lambda leaf: leaf.data, wanted)

    @raising_as_megatron()
    def load_tensors_metadata(self, checkpoint_dir: Location) -> dict[str, Any]:
        """Return a Megatron `ShardedTensor` without data for each saved tensor, by its key."""
        return _tensors_in(self._open(checkpoint_dir).manifest)

    @raising_as_megatron()
    def load_sharded_metadata(self, checkpoint_dir: Location) -> dict[str, Any]:
        """Return what `load_tensors_metadata` does, and a `ShardedObject` without data for each saved object."""
        manifest = self._open(checkpoint_dir).manifest
        empty = megatron("mapping").ShardedObject
        objects = {}
        for entry in manifest.values.values():
            if match := OBJECT_KEY.fullmatch(str(entry.path[-1])):
                offset, shape = (tuple(int(n) for n in numbers.split(".") if n) for numbers in match.group(2, 3))
                objects[match[0]] = empty(match[1], None, shape, offset)
        return objects | _tensors_in(manifest)

    @staticmethod
    def repair(checkpoint_dir: Location) -> None:
        """Write common.pt and metadata.json again from the commit. Call it in one process, while nothing saves."""
        checkpoint = open_checkpoint(open_storage(checkpoint_dir))
        if not checkpoint.has_checksums or MEGATRON_COMMON not in checkpoint.manifest.attachments:
            raise CheckpointError(
                f"{checkpoint_dir} was not saved by SaveStrategy, so there is nothing to repair from."
            )
        for name in checkpoint.manifest.attachments:
            checkpoint.storage.put(name, checkpoint.attachment(name))

    @raising_as_megatron()
    def check_backend_compatibility(self, loaded_backend: str) -> None:
        """Raise unless the format that the folder's `metadata.json` names is "torch_dist"."""
        if loaded_backend != SaveStrategy.backend:
            raise CheckpointError(f"ckpt does not read Megatron's {loaded_backend!r} format. Convert it to torch_dist.")

    @raising_as_megatron()
    def check_version_compatibility(self, loaded_version: int) -> None:
        """Raise unless the version that the folder's `metadata.json` names is one that ckpt reads."""
        if loaded_version != SaveStrategy.version:
            raise CheckpointError(
                f"The checkpoint has version {loaded_version} of torch_dist: upgrade ckpt to read it."
            )

    @raising_as_megatron()
    def remove_sharded_tensors(self, checkpoint_dir: Location, key_prefix: str) -> None:
        """Always raise, since a committed checkpoint is never changed."""
        raise CheckpointError("ckpt never changes a committed checkpoint. Save a new one without those tensors.")

    def _open(self, checkpoint_dir: Location) -> Checkpoint:
        storage = open_storage(checkpoint_dir, None, seconds(self._options.timeout))
        return open_checkpoint(storage, allow_pickle=self._options.allow_pickle)

    def _check(self, leaves: tuple[Any, ...], checkpoint_dir: Location) -> Manifest:
        """The manifest, if it has these leaves and fits common.pt. Otherwise this raises on all ranks."""
        with context_for(self._options.group).ranks("load", self._options.timeout) as ranks:
            storage = open_storage(checkpoint_dir, None, ranks.timeout)
            _check_finalized(storage)
            checkpoint = open_checkpoint(storage, ranks, self._options.allow_pickle)
            manifest = checkpoint.manifest
            if checkpoint.has_checksums:
                expected = ranks.broadcast("checking the common state", lambda: _common_checksum(checkpoint))
                with missing_is_corrupt(storage, MEGATRON_COMMON):
                    intact = checksum(storage.get(MEGATRON_COMMON)) == expected
                if not intact:
                    raise CorruptCheckpointError(
                        f"{storage.describe(MEGATRON_COMMON)} is not the one that was committed with the tensors: it "
                        f"is damaged, or a later save was cut short. LoadStrategy.repair({storage.url!r}) puts it back."
                    )
            saved = {entry.path[-1] for entry in manifest.tensors.values()}
            saved |= {entry.path[-1] for entry in manifest.values.values()}
            if missing := [key for key in dict.fromkeys(map(_key, leaves)) if key not in saved]:
                raise _lacks(storage.url, missing)
        return manifest


def _wait_until_gone(flag: str) -> None:
    parent = os.getppid()
    while os.path.exists(flag) and os.getppid() == parent:  # A killed trainer leaves the flag behind.
        time.sleep(0.02)


def _key(leaf: Any) -> str:
    return str(getattr(leaf, "unique_key", leaf.key))


def _detached(leaf: Any) -> Any:
    """A leaf on the same memory but not on the parameter, whose fp32 master is for Megatron's loop to see to."""
    leaf = copy.copy(leaf)
    if hasattr(leaf, "init_data"):
        leaf.data = None if leaf.data is None else leaf.data.detach()
    return leaf


def _tensors_in(manifest: Manifest) -> dict[str, Any]:
    sharded = megatron("mapping").ShardedTensor

    def whole(entry: TensorEntry) -> Any:
        shape, axes = entry.shape, len(entry.shape)
        return sharded(entry.path[-1], None, TORCH_DTYPE[entry.dtype], shape, shape, (0,) * axes, (1,) * axes)

    return {tensor.key: tensor for tensor in map(whole, manifest.tensors.values())}


def _lacks(url: str, keys: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{url} lacks {enumerate_some(keys)}. Check the model's configuration, or pass strict='log_unexpected' to "
        "Megatron's load to go without."
    )


def _is_encodable(value: object) -> bool:
    try:
        encode_value(value, "")
    except CheckpointError:
        return False
    return True


def _pickled(common: dict[Any, Any]) -> tuple[bytes, dict[Any, Any]]:
    """The bytes of common.pt, for newer releases, which hand the common state over and read it back from there."""
    torch.save(common, data := io.BytesIO())
    return data.getvalue(), common


def _take_common_file(storage: Storage) -> tuple[bytes, dict[Any, Any]]:
    """The common.pt that 0.16 has just written. If that was over a checkpoint, the old one goes back for now."""
    try:
        with missing_is_corrupt(storage, MEGATRON_COMMON):
            data = storage.get(MEGATRON_COMMON)
        _check_finalized(storage)
        common = CommonState(PlainFile(storage, MEGATRON_COMMON), 0, len(data))
        return data, {name: common.read(name) for name in common.names() if common.is_plain(name)}
    finally:
        # There may be no checkpoint here, or one that is too damaged to keep.
        with contextlib.suppress(CheckpointError):
            LoadStrategy.repair(storage.url)


def _check_finalized(storage: Storage) -> None:
    """Refuse a folder with an async save under way, of which Megatron may have seen either step's common.pt."""
    if storage.url in _unfinalized:
        raise CheckpointError(f"An async save to {storage.url} has not been finalized. Finalize its request first.")


def _common_checksum(checkpoint: Checkpoint) -> str:
    storage, manifest = checkpoint.storage, checkpoint.manifest
    if METADATA in storage.files() and METADATA not in fixed_names(manifest):
        raise CheckpointError(
            f"{storage.url} holds two checkpoints, ckpt's and Megatron's own, and either may be the newer. "
            f"Delete {MANIFEST} to keep Megatron's, or {METADATA} to keep ckpt's."
        )
    if MEGATRON_COMMON not in manifest.attachments:
        raise CheckpointError(f"{storage.url} was not saved by SaveStrategy. Load it with ckpt.load.")
    return checksum(checkpoint.attachment(MEGATRON_COMMON))


def _drop_replaced_dcp(storage: Storage) -> None:
    """Delete a checkpoint of Megatron's own format, whose tensors its loader would join to the new common.pt."""
    if METADATA in (files := storage.files()):
        storage.delete([METADATA])
        storage.delete(name for name in files if name.endswith(".distcp"))
