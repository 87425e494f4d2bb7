"""`WeightFollower`: brings a model to the newest published version of its weights, in place."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ckpt.core.compat.tensors import TorchShardedTensor
from ckpt.core.errors import CheckpointError, CorruptCheckpointError, MismatchError, NoCheckpointError
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.context import DEFAULT_TIMEOUT, Context, Timeout, context_for, seconds
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.weights.versions import Versions
from ckpt.manager.settings import open_argument
from ckpt.pipeline.load import LoadOptions, Opener, load_state
from ckpt.state.tensors import is_tensor
from ckpt.state.tree import leaves_of
from ckpt.storage import Location, StorageOptions
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.registry import CheckpointLoadStrategy

# These replace a load's own advice, which is for a caller of `ckpt.load`.
_IF_DAMAGED = (
    "The target may now hold a mix of versions. Update it again after the next whole version, such as the first of a "
    "new WeightPublisher."
)
_IF_UNFIT = "The target needs exactly the published names and shapes. `ckpt-inspect` on a version's folder lists them."


class WeightFollower:
    """Brings a model to the newest version that a `WeightPublisher` has published, and fetches only what differs.

    It shares no process group with the publisher, and only reads under `root`. Keep one follower for each target.

    Args:
        root: The publisher's folder or URL.
        group: The ranks that hold the target together, and so must get the same version. By default that is all
            ranks for a target with sharded tensors, and this process alone for any other.
        timeout: How long a rank waits for the others or for storage, in seconds or as a timedelta.
        storage_options: Options for the store, if `root` is a URL.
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
        """Bring `target` to the newest version, in place.

        Args:
            target: A module or a dict of tensors, in any layout and dtype, with the published names and shapes. Its
                values may be anything: each block that is not that of a known version is fetched whole.

        Returns:
            The number of the version that the target holds.

        Raises:
            CheckpointError: If nothing has been published yet, or the target has other names or shapes.
            CorruptCheckpointError: If the version is damaged. The target may then hold a mix of versions.
        """
        state, tried = {"model": dict(target) if isinstance(target, Mapping) else target}, list[object]()
        parts = _parts_of(state["model"])
        context = context_for(self._group) if self._group is not None or any(map(_is_sharded, parts)) else self._alone
        is_for_inference = any(isinstance(part, torch.Tensor) and part.is_inference() for part in parts)
        options = LoadOptions(strategy=CheckpointLoadStrategy(), timeout=self._timeout, context=context)

        def open_newest(ranks: Coordinator) -> Checkpoint:
            tried.append(None)
            step = ranks.broadcast("listing", self._versions.find)
            tried[-1] = step.version
            return self._versions.open(step, ranks)

        while True:
            try:
                with torch.inference_mode() if is_for_inference else contextlib.nullcontext():
                    return load_state(state, Opener(self._versions.root.url, open_newest), options)[1].step or 0
            except (CorruptCheckpointError, NoCheckpointError) as error:
                if tried.count(tried[-1]) > 1:  # Until then, the publisher may just have deleted what was being read.
                    if isinstance(error, CorruptCheckpointError):
                        error.advising(_IF_DAMAGED)
                    raise
            except MismatchError as error:
                error.advising(_IF_UNFIT)
                raise


def _parts_of(target: Any) -> list[object]:
    """The target's modules and tensors. Raises if the published weights would not make it the trainer's model."""
    leaves = [leaf for _, _, leaf in leaves_of(target)] if isinstance(target, nn.Module | dict | list | tuple) else []
    inner = [part for leaf in leaves if isinstance(leaf, nn.Module) for part in (*leaf.modules(), *leaf.parameters())]
    if not inner and not any(map(is_tensor, leaves)):
        raise CheckpointError(
            f"The target must be a module or a dict of tensors, to be filled in place, not {target!r:.60}. To get new "
            "tensors, use ckpt.read on a version's folder."
        )
    if any(hasattr(part, "peft_config") for part in inner):
        raise CheckpointError(
            "The target has adapters, which would act on top of the published weights, in which the trainer's are "
            "merged already. Pass a model without adapters."
        )
    return [*leaves, *inner]


def _is_sharded(part: object) -> bool:
    """Whether a tensor or module is sharded. After a forward pass, only its modules may show that of an FSDP model."""
    kinds = DTensor | ShardedTensor | TorchShardedTensor | FullyShardedDataParallel | FSDPModule
    return isinstance(part, kinds) or hasattr(part, "ds_tensor")
