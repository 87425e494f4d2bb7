"""megatron-core's fully parallel torch_dist checkpoints, as a contender on a CPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.contenders import Contender
from benchmarks.workloads import State


class MegatronTorchDist(Contender):
    """With its caches of the distribution and the plan on. Its writers fsync."""

    measures = ("save", "cold load", "warm load")
    keeps_caches = True

    def __init__(self, state: State) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Megatron lists the GPU libraries that it lacks.
            from megatron.core import dist_checkpointing
            from megatron.core.dist_checkpointing.strategies import fully_parallel
            from megatron.core.dist_checkpointing.strategies import torch as torch_dist

        super().__init__(state)
        self.api = dist_checkpointing
        self.saver = fully_parallel.FullyParallelSaveStrategyWrapper(
            torch_dist.TorchDistSaveShardedStrategy("torch_dist", 1, cached_metadata=True), do_cache_distribution=True
        )
        self.loader = fully_parallel.FullyParallelLoadStrategyWrapper(torch_dist.TorchDistLoadShardedStrategy())
        self.has_saved = False

    def save(self, path: Path) -> None:
        path.mkdir(exist_ok=True)
        dist.barrier()
        with _without_cuda():
            # As Megatron's trainer does for a constant structure, only the first save is validated.
            self.api.save(
                self._sharded(self.state), str(path), self.saver, validate_access_integrity=not self.has_saved
            )
        self.has_saved = True

    def load(self, target: State, path: Path) -> None:
        with _without_cuda():
            loaded = self.api.load(self._sharded(target), str(path), self.loader)
        for key, tensor in target.items():
            if loaded[key].data_ptr() != tensor.to_local().data_ptr():
                tensor.to_local().copy_(loaded[key])

    def _sharded(self, state: State) -> dict[str, Any]:
        rows = (0, dist.get_rank(), dist.get_world_size())
        return {key: self.api.ShardedTensor.from_rank_offsets(key, t.to_local(), rows) for key, t in state.items()}


@contextmanager
def _without_cuda() -> Iterator[None]:
    """It waits for the device, and keeps the flags that its ranks vote with there."""
    make_tensor: Any = torch.tensor
    with (
        mock.patch.object(torch.cuda, "synchronize", lambda: None),
        mock.patch.object(torch.cuda, "current_device", lambda: "cpu"),
        mock.patch.object(torch, "tensor", lambda *args, **options: make_tensor(*args, **options | {"device": "cpu"})),
    ):
        yield
