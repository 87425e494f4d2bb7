"""`ckpt.read`: a checkpoint as whole tensors and values, in one process and with no state to fill."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointWarning, enumerate_some
from ckpt.core.manifest import TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.context import Context, context_for
from ckpt.pipeline.load import LoadOptions
from ckpt.pipeline.matching import check_selection
from ckpt.state.own_copies import is_own_copy
from ckpt.state.saved import SavedTree
from ckpt.state.selection import Selection
from ckpt.state.tree import is_container, items_of
from ckpt.storage import Location
from ckpt.strategies.folder import noticing_deletion
from ckpt.strategies.registry import open_checkpoint
from ckpt.strategies.source import open_source


def read_state(path: Location, options: LoadOptions) -> Any:
    with (alone := Context(None)).preparing("read", options.timeout) as timeout:
        context_for().join()
        source, selection = open_source(path, options.storage_options, timeout), Selection(options.select)
    with alone.ranks(f"read of {source.storage.url}", timeout), contextlib.ExitStack() as reading:
        checkpoint = open_checkpoint(source, None, options.allow_pickle)
        manifest = checkpoint.manifest
        selection = selection.among([*manifest.tensors, *manifest.values])
        reading.enter_context(noticing_deletion(checkpoint.storage, manifest))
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
        tree = SavedTree(manifest).build(
            (),
            tensor,
            lambda key: pruned(checkpoint.value(key), key),
            lambda key: keep(key) and not is_own_copy(key, manifest),
        )
        check_selection(selection, [*manifest.tensors, *manifest.values], source.storage.url, found)
        checkpoint.read(list(shards.values()))
    if manifest.world_size > 1 and (own := [k for k, entry in manifest.values.items() if entry.per_rank and keep(k)]):
        message = (
            f"{enumerate_some(own)} differed between ranks. The result has the first rank's value, normally rank 0's."
        )
        warnings.warn(message, CheckpointWarning, stacklevel=3)
    return tree
