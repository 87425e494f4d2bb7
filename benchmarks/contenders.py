"""ckpt and its peers behind one interface. Every save is durable by the time that it is done."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import ckpt
from benchmarks import page_cache
from benchmarks.workloads import State

Wait = Callable[[], object]
DCP = ("dcp", "dcp-tuned")  # A target is held against the faster.
DCP_PROCESS = "dcp-process"


class Contender(ABC):
    """Saves one state again and again, as a training run does, so it may keep plans and buffers."""

    measures: tuple[str, ...] = ("save", "cold load", "warm load", "async stall")
    keeps_caches = False  # Then its first save, which plans and allocates, is left off the clock.

    def __init__(self, state: State) -> None:
        self.state = state

    @abstractmethod
    def save(self, path: Path) -> None: ...

    @abstractmethod
    def load(self, target: State, path: Path) -> None: ...

    def async_save(self, path: Path) -> Wait:
        """Return as soon as the state may change, with a function that waits for the rest. By default, block."""
        self.save(path)
        return lambda: None

    def unpack(self, target: State) -> None:  # noqa: B027
        """Untimed, after a load: lets a contender that stands for a hardware limit have its bytes checked."""


class Ckpt(Contender):
    keeps_caches = True

    def save(self, path: Path) -> None:
        ckpt.save(self.state, path)

    def async_save(self, path: Path) -> Wait:
        return ckpt.async_save(self.state, path).result

    def load(self, target: State, path: Path) -> None:
        ckpt.load(target, path)


class Dcp(Contender):
    """torch.distributed.checkpoint with its defaults, which include fsync."""

    mode = AsyncCheckpointerType.THREAD

    def __init__(self, state: State) -> None:
        super().__init__(state)
        # Its background collectives hang if they share a group with the foreground's.
        self.background_group = dist.new_group(backend="gloo")
        self.stager: DefaultStager | None = None

    def save_arguments(self, path: Path) -> dict[str, Any]:
        return {"checkpoint_id": path}

    def save(self, path: Path) -> None:
        state_dict_saver.save(self.state, **self.save_arguments(path))

    def async_save(self, path: Path) -> Wait:
        future = state_dict_saver.async_save(
            self.state,
            process_group=self.background_group,
            async_checkpointer_type=self.mode,
            async_stager=self.stager,
            **self.save_arguments(path),
        )
        assert isinstance(future, Future), "staging must be over when async_save returns"
        return future.result

    def load(self, target: State, path: Path) -> None:
        state_dict_loader.load(target, checkpoint_id=path)


class TunedDcp(Dcp):
    """With two writer threads, the plan cache, and a stager that keeps its buffers."""

    keeps_caches = True

    def __init__(self, state: State) -> None:
        super().__init__(state)
        if torch.__version__ < "2.13":  # The stager of torch 2.11 fails on a DTensor.
            return
        pinned = next(iter(state.values())).is_cuda
        self.stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=pinned,
                use_shared_memory=self.mode is AsyncCheckpointerType.PROCESS,
                use_async_staging=False,
                use_non_blocking_copy=pinned,
            )
        )

    def save_arguments(self, path: Path) -> dict[str, Any]:
        return {
            "storage_writer": FileSystemWriter(path, thread_count=2),
            "planner": DefaultSavePlanner(enable_plan_caching=True),
        }


class ProcessDcp(TunedDcp):
    """Writes from a process of its own, which keeps its plans, and is handed the stager's buffers as shared memory."""

    mode = AsyncCheckpointerType.PROCESS

    def __init__(self, state: State) -> None:
        super().__init__(state)
        # By default each tensor's memory is handed over in a handshake of its own, on a thread of the training's.
        torch.multiprocessing.set_sharing_strategy("file_system")


class TorchSave(Contender):
    """One file of local tensors for each rank: no metadata, no commit and no resharding."""

    measures = ("save", "cold load", "warm load")

    def save(self, path: Path) -> None:
        path.mkdir(exist_ok=True)
        with open(path / f"rank{dist.get_rank()}.pt", "wb") as file:
            torch.save({key: tensor.to_local() for key, tensor in self.state.items()}, file)
            file.flush()
            os.fsync(file.fileno())

    def load(self, target: State, path: Path) -> None:
        loaded = torch.load(path / f"rank{dist.get_rank()}.pt", weights_only=True, mmap=True)
        for key, tensor in target.items():
            tensor.to_local().copy_(loaded[key])


class TorchCheckpointing(Contender):
    """Meta's torch_checkpointing, in the one configuration that runs on a CPU: blocking, buffered, no resharder."""

    measures = ("save", "cold load", "warm load")

    def __init__(self, state: State) -> None:
        from torch_checkpointing.checkpoint_manager import CheckpointManager
        from torch_checkpointing.config import SyncCheckpointSaverConfig
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(state)
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        self.manager = CheckpointManager.Config(save=SyncCheckpointSaverConfig(), storage_config=storage).build()

    def save(self, path: Path) -> None:
        self.manager.save(str(path), {"state": self.state})
        page_cache.flush(path)  # It has no fsync of its own.

    def load(self, target: State, path: Path) -> None:
        self.manager.load(path, into={"state": target})


CKPT_AND_DCP: dict[str, Callable[[State], Contender]] = {"ckpt": Ckpt, "dcp": Dcp, "dcp-tuned": TunedDcp}
