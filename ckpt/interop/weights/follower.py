"""`WeightFollower`: brings a model to the newest published version of its weights, in place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ckpt.core.compat.tensors import TorchShardedTensor
from ckpt.core.errors import CheckpointError, CorruptCheckpointError, NoCheckpointError
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.context import DEFAULT_TIMEOUT, Context, Timeout, context_for, seconds
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.weights.versions import Versions
from ckpt.manager.settings import open_argument
from ckpt.pipeline.load import LoadOptions, Opener, load_state
from ckpt.state.tree import leaves_of
from ckpt.storage import Location, StorageOptions
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.registry import CheckpointLoadStrategy


class WeightFollower:
    """Follows what a `WeightPublisher` publishes under `root`. It only reads there.

    Args:
        group: The ranks that hold the target together, and so must get the same version. By default that is all
            ranks for a target with sharded tensors, and this process alone for any other.
    """

    def __init__(
        self,
        root: Location,
        *,
        group: dist.ProcessGroup | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
        storage_options: StorageOptions = None,
    ) -> None:
        self._versions = Versions(open_argument("root", root, storage_options, timeout))
        self._group, self._timeout, self._alone = group, seconds(timeout), Context(None)

    def update(self, target: Any) -> int:
        """Bring a module or a dict of tensors, in any layout, to the newest version, and return its number.

        The target may hold anything. Each block that is not that of a known version is fetched whole.

        Raises:
            CheckpointError: If nothing has been published yet, or the target has other names or shapes.
            CorruptCheckpointError: If the version is damaged. The target may then hold a mix of versions.
        """
        if not isinstance(target, nn.Module | Mapping | list | tuple):
            raise CheckpointError(f"The target must be a module or a dict of tensors, not a {type(target).__name__}.")
        context = self._alone if self._group is None and not _is_sharded(target) else context_for(self._group)
        options = LoadOptions(strategy=CheckpointLoadStrategy(), timeout=self._timeout, context=context)
        state, tried = {"model": dict(target) if isinstance(target, Mapping) else target}, list[object]()

        def open_newest(ranks: Coordinator) -> Checkpoint:
            tried.append(None)
            step = ranks.broadcast("listing", self._versions.find)
            tried[-1] = step.version
            return self._versions.open(step, ranks)

        while True:
            try:
                return load_state(state, Opener(self._versions.root.url, open_newest), options)[1].step or 0
            except (CorruptCheckpointError, NoCheckpointError):
                if tried.count(tried[-1]) > 1:  # Until then, the publisher may just have deleted what was being read.
                    raise


def _is_sharded(target: Any) -> bool:
    def is_sharded(leaf: object) -> bool:
        if not isinstance(leaf, nn.Module):
            return isinstance(leaf, DTensor | ShardedTensor | TorchShardedTensor) or hasattr(leaf, "ds_tensor")
        # Between a forward pass and the next resharding, FSDP's parameters are plain tensors.
        has_fsdp = any(isinstance(module, FullyShardedDataParallel | FSDPModule) for module in leaf.modules())
        return has_fsdp or any(map(is_sharded, leaf.parameters()))

    return any(is_sharded(leaf) for _, _, leaf in leaves_of(dict(target) if isinstance(target, Mapping) else target))
