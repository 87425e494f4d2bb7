"""The backends by name, and the load strategy that reads any of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt.core.agreement import Ranks
from ckpt.core.box import Box
from ckpt.core.context import Call, context_for
from ckpt.core.errors import CheckpointError, NoCheckpointError, enumerate_some
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.storage import Storage
from ckpt.storage.folder import manifest_bytes
from ckpt.storage.urls import Source, open_source
from ckpt.strategies.base import LoadShardedStrategy, SaveShardedStrategy, ShardedStateDict, ShardReader, load_with
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.formats import FORMATS, Recognised, open_foreign, recognise
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint
from ckpt.strategies.safetensors.save import SafetensorsSaveStrategy


@dataclass(frozen=True, slots=True)
class _Backend:
    writer: Callable[[], SaveShardedStrategy]
    reader: Callable[[Storage, Manifest], Checkpoint]
    version: int = 1


def _zarr_writer(zstd_level: int | None = None) -> SaveShardedStrategy:
    from ckpt.strategies.zarr.save import ZarrSaveStrategy

    return ZarrSaveStrategy(zstd_level)


def _zarr_reader(storage: Storage, manifest: Manifest) -> Checkpoint:
    from ckpt.strategies.zarr.load import ZarrCheckpoint

    return ZarrCheckpoint(storage, manifest)


def _torch_dist_writer() -> SaveShardedStrategy:
    from ckpt.strategies.torch_dist.save import TorchDistSaveStrategy

    return TorchDistSaveStrategy()


def _torch_dist_reader(storage: Storage, manifest: Manifest) -> Checkpoint:
    from ckpt.strategies.torch_dist.verified import TorchDistCheckpoint

    return TorchDistCheckpoint(storage, manifest)


_BACKENDS = {
    "safetensors": _Backend(SafetensorsSaveStrategy, SafetensorsCheckpoint),
    "zarr": _Backend(_zarr_writer, _zarr_reader),
    "zarr-zstd": _Backend(lambda: _zarr_writer(zstd_level=3), _zarr_reader),
    "torch_dist": _Backend(_torch_dist_writer, _torch_dist_reader),
}


def register_backend(
    name: str,
    writer: Callable[[], SaveShardedStrategy],
    reader: Callable[[Storage, Manifest], Checkpoint],
    version: int = 1,
) -> None:
    """Make `backend=name` save with `writer()`, and let `load` detect it. Call it on every rank.

    Args:
        reader: Opens the checkpoints of strategies whose `backend` is `name`.
        version: The newest version of the backend's format that `reader` understands.
    """
    if not isinstance(name, str) or not name or not callable(writer) or not callable(reader):
        raise CheckpointError("register_backend takes a name, a save strategy's class and a Checkpoint's class.")
    backend = _Backend(writer, reader, version)
    if _BACKENDS.setdefault(name, backend) != backend:
        raise CheckpointError(f"There is already a backend {name!r}. Choose another name.")


def save_strategy(backend: str) -> SaveShardedStrategy:
    if backend not in _BACKENDS:
        raise CheckpointError(f"There is no backend {backend!r}. Choose from {enumerate_some(_BACKENDS)}.")
    strategy = _BACKENDS[backend].writer()
    if strategy.backend not in _BACKENDS:
        raise CheckpointError(
            f"The backend {backend!r} calls its checkpoints {strategy.backend!r}, for which no reader is registered. "
            "Register it under that name."
        )
    return strategy


def open_checkpoint(where: Storage | Source, ranks: Ranks | None = None, allow_pickle: bool = False) -> Checkpoint:
    """Rank 0 reads the manifest for all, so they see one checkpoint even while another job replaces it."""
    source = where if isinstance(where, Source) else Source(where)
    storage = source.storage

    def look() -> bytes | Recognised:
        try:
            return manifest_bytes(storage)
        except NoCheckpointError:
            if (recognised := recognise(source)) is None:
                raise
            return recognised

    data = ranks.broadcast("opening", look) if ranks else look()
    if isinstance(data, Recognised):
        return open_foreign(source, data, allow_pickle)
    manifest = Manifest.from_bytes(data, storage.describe(MANIFEST))
    backend = _BACKENDS.get(manifest.backend)
    if backend is None and any(file.role == "tensors" for file in manifest.files):
        return SafetensorsCheckpoint(storage, manifest)  # A strategy of the user's has delegated to it.
    if backend is not None and manifest.backend_version > backend.version:
        raise CheckpointError(
            f"{storage.url} has version {manifest.backend_version} of the {manifest.backend} backend, and this "
            f"ckpt reads up to {backend.version}: upgrade ckpt to read it."
        )
    return (backend.reader if backend else Checkpoint)(storage, manifest)


class CheckpointLoadStrategy(LoadShardedStrategy):
    """Reads a checkpoint of any known backend. On its own, each rank reads all that it needs."""

    def load(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Any) -> Any:
        context_for().join()
        return load_with(open_checkpoint(open_source(checkpoint_dir)), sharded_state_dict)

    def load_tensors_metadata(self, checkpoint_dir: Any) -> Mapping[str, ShardedTensor]:
        return {
            key: ShardedTensor(key, None, TORCH_DTYPE[entry.dtype], entry.shape, Box.whole(entry.shape))
            for key, entry in open_checkpoint(open_source(checkpoint_dir)).manifest.tensors.items()
        }

    def check_backend_compatibility(self, loaded_backend: str) -> None:
        if loaded_backend not in _BACKENDS and loaded_backend not in FORMATS:
            raise CheckpointError(
                f"The checkpoint was written by the backend {loaded_backend!r}, and the known ones are "
                f"{enumerate_some(_BACKENDS)}. Pass a strategy= that reads it."
            )

    def check_version_compatibility(self, loaded_version: int) -> None:
        if loaded_version > max(backend.version for backend in _BACKENDS.values()):
            raise CheckpointError(f"The checkpoint has the backend version {loaded_version}: upgrade ckpt to read it.")

    def reader(self, checkpoint_dir: Any, ranks: Call, opened: Checkpoint | None = None) -> ShardReader:
        if type(self).load is not CheckpointLoadStrategy.load:  # A subclass that overrides it expects it to be called.
            return super().reader(checkpoint_dir, ranks, opened)
        return opened or open_checkpoint(open_source(checkpoint_dir), ranks)
