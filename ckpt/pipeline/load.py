"""A load: open the checkpoint, match the state against it, read, and hand objects their state."""

from __future__ import annotations

import socket
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ckpt.core.box import Box
from ckpt.core.context import DEFAULT_TIMEOUT, Call, Context, Timeout, context_for, seconds
from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError, enumerate_some
from ckpt.core.manifest import Manifest, TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.pipeline.event import Event
from ckpt.pipeline.garbage import collection_paused
from ckpt.pipeline.matching import LoadReport, check_selection, match
from ckpt.pipeline.progress import showing_progress
from ckpt.state.objects import Objects
from ckpt.state.saved import SavedTree
from ckpt.state.target import Target
from ckpt.state.tree import Selection, is_container, items_of
from ckpt.storage import Location, StorageOptions
from ckpt.storage.urls import open_source
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper, LoadShardedStrategy
from ckpt.strategies.backends import open_checkpoint
from ckpt.strategies.base import folder_argument
from ckpt.strategies.checkpoint import Checkpoint

_VERIFY_HINT = "`ckpt-inspect verify RUN` lists the good ones."


@dataclass(frozen=True, slots=True)
class Opener:
    """Stands for a path, for a caller that opens the checkpoint itself, within the load's call."""

    open: Callable[[Call], Checkpoint]


@dataclass(frozen=True, slots=True)
class LoadOptions:
    select: str | Sequence[str] | None = None
    strict: bool = True
    strategy: LoadShardedStrategy | None = None
    group: dist.ProcessGroup | None = None
    timeout: Timeout = DEFAULT_TIMEOUT
    storage_options: StorageOptions = field(default=None, repr=False)
    local_to: Mapping[str, Sequence[int]] | None = None
    """On rank 0, see `Checkpoint.local_to`."""
    allow_pickle: bool = False


def load_state(state: object, path: Location | Opener, options: LoadOptions) -> tuple[LoadReport, Manifest, Event]:
    started = time.perf_counter()
    with collection_paused(), context_for(options.group).ranks("load") as ranks:
        ranks.timeout = seconds(options.timeout)
        ranks.context.wait()
        selection = Selection(options.select)
        checkpoint = path.open(ranks) if isinstance(path, Opener) else open_for_load(path, options, ranks)
        storage, manifest, checkpoint.local_to = checkpoint.storage, checkpoint.manifest, options.local_to or {}
        strategy = options.strategy or default_strategy(checkpoint, ranks)
        if not isinstance(strategy, LoadShardedStrategy):
            raise CheckpointError(f"strategy must be a ckpt.strategies.LoadShardedStrategy, not {strategy!r}.")
        strategy.check_backend_compatibility(manifest.backend)
        strategy.check_version_compatibility(manifest.backend_version)
        overwritten = ""
        try:
            Objects(state).settle(ranks)
            target = Target(state, checkpoint, selection, ranks.rank, ranks.size)
            report = match(target, ranks, options.strict)
            reader = strategy.reader(folder_argument(storage), ranks, checkpoint)
            overwritten = " The target is now partly overwritten."
            with showing_progress(checkpoint, ranks.rank):
                reader.read(target.tensors.shards)
        except CorruptCheckpointError as error:
            if error.rank is None:
                error.args = (f"{error}{overwritten} Load an earlier checkpoint; {_VERIFY_HINT}",)
            raise
        # Objects take their state only if every rank has its data: doing so may involve collectives.
        ranks.barrier("reading")
        try:
            target.finish()
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"An object refused its state from {storage.url}: {type(error).__name__}: {error}. The target is now "
                "partly overwritten. Check that the objects are built as they were for the save."
            ) from error
    for message in target.warnings:
        warnings.warn(message, CheckpointWarning, stacklevel=3)
    elapsed = time.perf_counter() - started
    nbytes = manifest.nbytes
    if selection.names is not None:
        nbytes = sum(t.nbytes for key, t in manifest.tensors.items() if selection.covers(key) and not t.tied_to)
    return report, manifest, Event("load", manifest.step, storage.url, nbytes, elapsed, elapsed).logged(ranks.rank)


def open_for_load(path: Location, options: LoadOptions, ranks: Call) -> Checkpoint:
    source = open_source(path, options.storage_options, ranks.timeout)
    ranks.call = f"load from {source.storage.url}" + ("" if options.strict else " with strict=False")
    return open_checkpoint(source, ranks, options.allow_pickle)


def default_strategy(checkpoint: Checkpoint, ranks: Call) -> LoadShardedStrategy:
    """Skip the exchange only where the data is in the page cache of the one host: copying from there is faster."""

    def cached(hosts: list[str]) -> bool:
        largest = max(checkpoint.manifest.files, key=lambda file: file.size, default=None)
        return len(set(hosts)) == 1 and largest is not None and checkpoint.storage.in_memory(largest.name)

    direct = CheckpointLoadStrategy()
    if ranks.size == 1 or ranks.decide("choosing readers", socket.gethostname(), cached):
        return direct
    return FullyParallelLoadStrategyWrapper(direct)


def read_state(path: Location, options: LoadOptions) -> Any:
    with Context(None).ranks("read", options.timeout) as ranks:
        context_for().join()
        source, selection = open_source(path, options.storage_options, ranks.timeout), Selection(options.select)
        storage = source.storage
        ranks.call = f"read of {storage.url}"
        checkpoint = open_checkpoint(source, None, options.allow_pickle)
        manifest = checkpoint.manifest
        shards: dict[str, ShardedTensor] = {}
        found: set[str] = set()

        def tensor(key: str, entry: TensorEntry) -> torch.Tensor:
            key = entry.tied_to or key
            whole = ShardedTensor(key, None, TORCH_DTYPE[entry.dtype], entry.shape, Box.whole(entry.shape))
            return shards.setdefault(key, whole).init_data()

        def pruned(value: Any, key: str) -> Any:
            """The selected parts of a plain value."""
            if selection.covers(key):
                found.update(selection.matching(key))
                return value
            items = (
                (index, item, f"{key}.{index}") for index, item in (items_of(value) if is_container(value) else ())
            )
            return {i: pruned(item, at) for i, item, at in items if selection.covers(at) or selection.reaches_into(at)}

        def keep(key: str) -> bool:
            return selection.covers(key) or (key in manifest.values and selection.reaches_into(key))

        wanted = {entry.tied_to or key: entry.nbytes for key, entry in manifest.tensors.items() if keep(key)}
        checkpoint.check_stored(sum(wanted.values()), "the tensors to read")
        tree = SavedTree(manifest).build((), tensor, lambda key: pruned(checkpoint.value(key), key), keep)
        check_selection(selection, [*manifest.tensors, *manifest.values], storage.url, found)
        checkpoint.read(list(shards.values()))
    if manifest.world_size > 1 and (own := [k for k, entry in manifest.values.items() if entry.per_rank and keep(k)]):
        message = (
            f"{enumerate_some(own)} differed between ranks. The result has the first rank's value, normally rank 0's."
        )
        warnings.warn(message, CheckpointWarning, stacklevel=3)
    return tree
