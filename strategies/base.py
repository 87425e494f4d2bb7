"""The strategy interfaces.

A strategy of your own implements `save` or `load`. The other methods are how `ckpt.save` and `ckpt.load` drive a
strategy; their defaults are built on those two, and the built-in strategies override them.
"""

from __future__ import annotations

import pathlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path, StoredFile, TensorEntry
from ckpt.core.memory import DTYPE_NAME, copy
from ckpt.core.shard import ShardedTensor, is_main_replica
from ckpt.core.values import Encoded
from ckpt.distributed.coordinator import Coordinator
from ckpt.planning.metadata import RankMetadata, TensorMetadata
from ckpt.storage import Storage
from ckpt.storage.registry import StorageUrl
from ckpt.storage.whole_files import check_whole_file, describe_whole_file
from ckpt.strategies.checkpoint import Checkpoint, ShardReader

ShardedStateDict = Mapping[Any, Any]
"""Shards in any nesting of dicts and lists. A shard is stored under its own key, not under its name here."""


@dataclass(frozen=True, slots=True)
class Destination:
    """Where a save is being written, and by which ranks. ckpt makes it and passes it to a backend's `write_shards`.

    Attributes:
        storage: The checkpoint's folder, to write the files to.
        attempt: The id of this save, 12 random hex digits. A file named `rank{R}-{attempt}.{letters and dots}` is
            known to belong to this save, and is cleaned up with it.
        ranks: The ranks that save. It has `rank` and `size`. Its `barrier(phase)` waits for all ranks, and its
            `decide(phase, report, function)` gives every rank what `function` makes of all ranks' reports on rank 0.
            `phase` is any text, for error messages. Neither uses the process group.
        tensors: On rank 0, the manifest's entry for each tensor of the checkpoint, by key, with its `dtype`, `shape`
            and `tied_to`. On the other ranks it is empty.
        values: The plain values that the commit stores for this rank, already encoded. A backend needs them only to
            copy them out for other tools.
    """

    storage: Storage
    attempt: str
    ranks: Coordinator
    tensors: Mapping[str, TensorEntry]
    values: Mapping[str, Encoded] = field(default_factory=dict)
    paths: Mapping[str, Path] = field(default_factory=dict)
    """Where each key lies in the state. Only rank 0 has them."""
    blobs: Mapping[str, bytes] = field(default_factory=dict)
    """This rank's values and attachments as they are stored, for the default backend to put with its tensors."""
    is_snapshot: bool = False
    """Whether the shards are a copy in host memory that nothing changes before the save ends."""


SAVE_IN_PROGRESS: ContextVar[tuple[Destination, list[StoredFile]] | None] = ContextVar("save", default=None)
"""Set while a strategy's `save` runs inside a commit, so that a backend to which it delegates joins that commit."""


class SaveShardedStrategy(ABC):
    """The interface of a strategy that writes shards, as in Megatron. Subclass it and implement `save`.

    Pass an instance to `ckpt.save` as `strategy=`. ckpt then stores the plain values itself, takes a checksum of each
    file that the strategy has left in the folder, and commits those files.

    Args:
        backend: The name of the format, which is recorded in the manifest.
        version: The version of that format, which is recorded too.

    Attributes:
        fixed_names: Whether a second save would write files of the same names, which is the default. Such a save
            cannot replace a checkpoint atomically, so it refuses a path that holds one.
    """

    fixed_names = True

    def __init__(self, backend: str, version: int) -> None:
        self.backend, self.version = backend, version

    @abstractmethod
    def save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Any) -> None:
        """Write the shards for which `is_main_replica(shard.replica_id)` holds. It is called on every rank.

        Under `ckpt.async_save` it runs on another thread, and must not use the training's process group.

        Args:
            sharded_state_dict: `ShardedTensor`s in any nesting of dicts and lists. Each is stored under its own `key`.
            checkpoint_dir: The folder. ckpt passes a `pathlib.Path` on a disk, and a URL elsewhere.
        """

    def elect(self, shards: Sequence[ShardedTensor], ranks: Coordinator) -> Sequence[ShardedTensor]:
        """Choose which shards this rank writes. By default the shards stay as they are.

        It runs on every rank in the foreground, before anything is staged, so it may move data between ranks.

        Args:
            shards: The shards that this rank holds.
            ranks: The ranks that save, as in `Destination.ranks`.

        Returns:
            Shards of the same tensors, in which those that this rank writes are the main replicas.
        """
        return shards

    def folders(self, tensors: Mapping[str, TensorEntry]) -> Sequence[str]:
        """Name the folders and the files of fixed names that the save will write, so that a clean-up can delete them.

        Args:
            tensors: The tensors of the checkpoint, as in `Destination.tensors`.

        Returns:
            Names directly inside the checkpoint's folder. By default there are none.
        """
        return ()

    def write(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        """Write this rank's part of a save that the caller commits. `ckpt.save` calls it on every rank.

        By default it calls `save`, and then takes a checksum of each file that is new or changed.

        Args:
            shards: What `elect` has returned.
            destination: Where to write.

        Returns:
            The files to list in the manifest.
        """
        storage, ranks = destination.storage, destination.ranks
        before = ranks.broadcast("listing", storage.walk)
        delegated: list[StoredFile] = []
        token = SAVE_IN_PROGRESS.set((destination, delegated))
        try:
            self.save(by_name(shards), folder_argument(storage))
        finally:
            SAVE_IN_PROGRESS.reset(token)

        def written() -> list[tuple[str, int]]:
            changed = {name: info for name, info in storage.walk().items() if before.get(name) != info}
            return sorted((name, info.size) for name, info in changed.items() if destination.attempt not in name)

        mine = ranks.broadcast("writing", written)[ranks.rank :: ranks.size]
        return delegated + [describe_whole_file(storage, name, size, ranks.rank) for name, size in mine]


class LoadShardedStrategy(ABC):
    """The interface of a strategy that reads shards, as in Megatron. Subclass it and implement `load`.

    Pass an instance to `ckpt.load` as `strategy=`. ckpt reads the plain values itself, and verifies the files that a
    save strategy of your own has written before it calls `load`.
    """

    @abstractmethod
    def load(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Any) -> Any:
        """Read the wanted shards from a checkpoint.

        Args:
            sharded_state_dict: `ShardedTensor`s in any nesting of dicts and lists. Each names the key and the box that
                is wanted, and its `data` may be None.
            checkpoint_dir: The folder. ckpt passes a `pathlib.Path` on a disk, and a URL elsewhere.

        Returns:
            The same nesting with a tensor in the place of each shard: the shard's `data`, filled, or a new tensor.
        """

    def load_tensors_metadata(self, checkpoint_dir: Any) -> Mapping[str, ShardedTensor]:
        """List the tensors of the checkpoint in `checkpoint_dir`, without reading them.

        Returns:
            For each key, a `ShardedTensor` that has no data and covers the whole tensor.

        Raises:
            CheckpointError: If the strategy does not implement this method.
        """
        raise CheckpointError(f"{type(self).__name__} cannot list tensors. Implement load_tensors_metadata on it.")

    def check_backend_compatibility(self, loaded_backend: str) -> None:  # noqa: B027
        """Raise if this strategy cannot read what the backend `loaded_backend` wrote. By default it accepts any."""

    def check_version_compatibility(self, loaded_version: int) -> None:  # noqa: B027
        """Raise if this strategy cannot read version `loaded_version` of its backend. By default it accepts any."""

    def reader(self, checkpoint_dir: Any, ranks: Coordinator, opened: Checkpoint | None = None) -> ShardReader:
        """Open a checkpoint, on every rank. `opened` is the same checkpoint, if the caller has read its manifest."""
        if opened is not None:
            for file in [file for file in opened.manifest.files if file.role == "other"][ranks.rank :: ranks.size]:
                check_whole_file(opened.storage, file)
            ranks.barrier("verifying")
        return _StrategyReader(self, checkpoint_dir)


@dataclass(frozen=True)
class _StrategyReader(ShardReader):
    """A reader that fills shards by calling a strategy's `load`."""

    strategy: LoadShardedStrategy
    checkpoint_dir: Any

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        named = by_name(shards)
        loaded = self.strategy.load({name: s.with_data(s.data, 0) for name, s in named.items()}, self.checkpoint_dir)
        for name, shard in named.items():
            tensor = loaded.get(name) if isinstance(loaded, Mapping) else None
            if not isinstance(tensor, torch.Tensor) or tensor.shape != shard.box.shape:
                raise CheckpointError(
                    f"{type(self.strategy).__name__}.load did not return a tensor of shape {shard.box.shape} for "
                    f"{name!r}. It must return a dict with the same keys, holding the loaded tensors."
                )
            if shard.data is None:
                shard.data = tensor.to(shard.dtype)
            else:
                copy(shard.data, tensor)


def folder_argument(storage: Storage) -> pathlib.Path | str:
    """The `checkpoint_dir` that a strategy is given: a Path on a disk, and a URL elsewhere."""
    return pathlib.Path(storage.url) if storage.is_local else StorageUrl.of(storage)


def describe_shards(shards: Iterable[ShardedTensor], kind: str = "") -> RankMetadata:
    """The keys, dtypes, shapes and boxes of these shards, in the form that the planners take."""
    by_key: dict[str, TensorMetadata] = {}
    alike: dict[object, TensorMetadata] = {}
    for shard in shards:
        box, shape, is_main = shard.box, tuple(shard.global_shape), is_main_replica(shard.replica_id)
        if (own := alike.get(form := (shard.dtype, shape, box.offset, box.shape, is_main))) is None:
            if shard.dtype not in DTYPE_NAME:
                raise CheckpointError(f"{shard.key!r} has the dtype {shard.dtype}, which cannot be sharded. Cast it.")
            pieces = () if 0 in box.shape else ((box, is_main),)
            own = alike[form] = TensorMetadata(DTYPE_NAME[shard.dtype], shape, pieces, kind)
        if (first := by_key.get(shard.key)) is not None and first[:2] != own[:2]:
            raise CheckpointError(
                f"The shards of {shard.key!r} disagree: one is of a {first.dtype} tensor of shape {first.shape}, "
                f"another of a {own.dtype} tensor of shape {own.shape}. Give different tensors different keys."
            )
        by_key[shard.key] = own if first is None else first._replace(pieces=first.pieces + own.pieces)
    return RankMetadata.of(by_key)


def by_name(shards: Iterable[ShardedTensor]) -> dict[str, ShardedTensor]:
    """A flat sharded state dict. A shard is named by its key, with a number after it if that key is taken."""
    named: dict[str, ShardedTensor] = {}
    for shard in shards:
        named[f"{shard.key}#{len(named)}" if shard.key in named else shard.key] = shard
    return named


def map_shards(function: Callable[[ShardedTensor], object], tree: Any) -> Any:
    """The same nesting, with each shard replaced."""
    if isinstance(tree, ShardedTensor):
        return function(tree)
    if isinstance(tree, Mapping):
        return {name: map_shards(function, item) for name, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_shards(function, item) for item in tree]
    raise CheckpointError(
        f"A sharded state dict holds ckpt.ShardedTensors only, not a {type(tree).__name__}. "
        "ckpt.save and ckpt.load take any state."
    )


def shards_in(tree: ShardedStateDict) -> list[ShardedTensor]:
    found: list[ShardedTensor] = []
    map_shards(found.append, tree)
    return found


def load_with(reader: ShardReader, sharded_state_dict: ShardedStateDict) -> Any:
    """`LoadShardedStrategy.load` in terms of a reader."""
    wanted = map_shards(lambda s: s.with_data(None if s.data is None else s.data.detach(), 0), sharded_state_dict)
    shards = shards_in(wanted)
    reader.read(shards)
    loaded = iter(shards)

    def result(shard: ShardedTensor) -> torch.Tensor:
        data = next(loaded).init_data()
        return data if shard.data is None else shard.data

    return map_shards(result, sharded_state_dict)
