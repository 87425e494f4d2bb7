"""The formats by name: the backends that ckpt writes, and other tools' formats, which it only reads.

Each is imported on first use.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError, NoCheckpointError, enumerate_some
from ckpt.core.extras import lazy
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.context import context_for
from ckpt.distributed.coordinator import Coordinator
from ckpt.storage import FileInfo, Storage
from ckpt.strategies import paged_manifest
from ckpt.strategies.base import LoadShardedStrategy, SaveShardedStrategy, ShardedStateDict, load_with
from ckpt.strategies.checkpoint import Checkpoint, ShardReader
from ckpt.strategies.folder import data_in, manifest_bytes, markers_in
from ckpt.strategies.foreign import Found, parsing
from ckpt.strategies.huggingface import PICKLED_WEIGHTS
from ckpt.strategies.source import TORCH_SUFFIXES, Source, open_source
from ckpt.strategies.trainers import TRAINER_STATE, ZERO_MODEL_FILE


@dataclass(frozen=True, slots=True)
class _Backend:
    writer: Callable[[], SaveShardedStrategy]
    reader: Callable[[Storage, Manifest], Checkpoint]
    version: int = 1


@dataclass(frozen=True, slots=True)
class _ForeignFormat:
    telltale: re.Pattern[str]
    reader: Callable[[Found], Checkpoint]
    confirm: Callable[[Storage, Mapping[str, FileInfo]], bool] | None


_BACKENDS: dict[str, _Backend] = {}
_FOREIGN: dict[str, _ForeignFormat] = {}


def register_backend(
    name: str,
    writer: Callable[[], SaveShardedStrategy],
    reader: Callable[[Storage, Manifest], Checkpoint],
    version: int = 1,
) -> None:
    """Give a backend a name, so that `backend=name` saves with it and a load detects it. Call it on every rank.

    Args:
        name: The name for `backend=`. It may also stand for settings of a backend that is already registered.
        writer: Makes the save strategy when it is called without arguments, as a subclass of
            `CommittingSaveStrategy` does.
        reader: A subclass of `Checkpoint`. It opens the checkpoints of strategies whose `backend` is `name`.
        version: The newest version of the backend's format that `reader` understands. A newer one is refused.

    Raises:
        CheckpointError: If another backend has that name.
    """
    if not isinstance(name, str) or not name or not callable(writer) or not callable(reader):
        raise CheckpointError("register_backend takes a name, a save strategy's class and a Checkpoint's class.")
    backend = _Backend(writer, reader, version)
    if _BACKENDS.setdefault(name, backend) != backend:
        raise CheckpointError(f"There is already a backend {name!r}. Choose another name.")


def register_format(
    name: str,
    telltale: str,
    reader: Callable[[Found], Checkpoint],
    confirm: Callable[[Storage, Mapping[str, FileInfo]], bool] | None = None,
) -> None:
    """Read a folder with `reader` if a file's name matches `telltale`, `confirm` agrees, and no earlier format fits."""
    _FOREIGN[name] = _ForeignFormat(re.compile(telltale), reader, confirm)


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


def open_checkpoint(
    where: Storage | Source, ranks: Coordinator | None = None, allow_pickle: bool = False
) -> Checkpoint:
    """Open a checkpoint of any format with its reader.

    With `ranks`, rank 0 reads the manifest for all, so they see one checkpoint even while another job replaces it.
    """
    source = where if isinstance(where, Source) else Source(where)
    storage = source.storage

    def look() -> bytes | _Recognised:
        try:
            return manifest_bytes(storage)
        except NoCheckpointError:
            if (recognised := _recognise(source)) is None:
                _point_at_files(storage)
                raise
            return recognised

    data = _share(look, storage, ranks) if ranks else look()
    if isinstance(data, _Recognised):
        folder = source.parent if data.one_file and source.parent else storage
        with parsing(folder.url):
            checkpoint = _FOREIGN[data.format].reader(Found(folder, data.files, allow_pickle, data.one_file))
        checkpoint.manifest.check_limits(folder.url)
        return checkpoint
    manifest = Manifest.from_bytes(data, storage.describe(MANIFEST)) if isinstance(data, bytes) else data
    backend = _BACKENDS.get(manifest.backend)
    if backend is None and any(file.role == "tensors" for file in manifest.files):
        return _BACKENDS["safetensors"].reader(storage, manifest)  # A strategy of the user's has delegated to it.
    if backend is not None and manifest.backend_version > backend.version:
        raise CheckpointError(
            f"{storage.url} has version {manifest.backend_version} of the {manifest.backend} backend, and this "
            f"ckpt reads up to {backend.version}: upgrade ckpt to read it."
        )
    return (backend.reader if backend else Checkpoint)(storage, manifest)


class _Recognised(NamedTuple):
    format: str
    files: dict[str, FileInfo]
    one_file: bool


def _share(
    look: Callable[[], bytes | _Recognised], storage: Storage, ranks: Coordinator
) -> bytes | _Recognised | Manifest:
    """Give all ranks what rank 0 finds with `look`. In a job of many ranks, the others get a manifest in pages."""
    board = ranks.board()

    def answer(_: object) -> tuple[bytes | _Recognised | paged_manifest.Summary, list[Manifest | None]]:
        # A few ranks need most of the files, and are quicker if they all parse the manifest at once.
        if isinstance(found := look(), _Recognised) or ranks.size <= paged_manifest.RANKS_PER_PAGE:
            return found, [None]
        manifest = Manifest.from_bytes(found, storage.describe(MANIFEST))
        summary, pages = paged_manifest.split(manifest)
        board.post(pages)
        return summary, [manifest]

    found, whole = ranks.scatter(f"opening {storage.url}", None, answer)
    if isinstance(found, paged_manifest.Summary):
        return whole or paged_manifest.PagedManifest.of(found, board, storage)
    return found


def _recognise(source: Source) -> _Recognised | None:
    """The other tool's format that the folder or file has, judged by the names of its files, or None."""
    files: dict[str, FileInfo] = {}
    with contextlib.suppress(NotADirectoryError):
        files = source.storage.files()
    if one_file := not files and source.parent is not None:
        named = source.storage.url.rpartition("/")[2]
        files = {name: info for name, info in (source.parent or source.storage).files().items() if name == named}
        if files and named.endswith(TORCH_SUFFIXES):  # Even if it is named like a part of another format.
            return _Recognised("torch_save", files, one_file)
    elif any(name.endswith(".claim.json") for name in markers_in(files)):  # One of our backends is still writing these.
        return None
    else:
        ours = data_in(files)
        files = {name: info for name, info in files.items() if name not in ours}
    for name, known in _FOREIGN.items():
        if any(map(known.telltale.fullmatch, files)) and (not known.confirm or known.confirm(source.storage, files)):
            return _Recognised(name, files, one_file)
    return None


def _point_at_files(storage: Storage) -> None:
    """Raise for a folder with files of `torch.save`. Even a single one may be a data position and not the model."""
    with contextlib.suppress(NotADirectoryError):
        files = storage.skim()
        names = sorted(name for name in files if name.endswith(TORCH_SUFFIXES))
        if names and not markers_in(files) and not any(name.startswith("step_") for name in storage.folders()):
            raise NoCheckpointError(
                f"There is no checkpoint at {storage.url}, but it holds {enumerate_some(names)}. To load such a file, "
                f"pass its own path, such as {storage.describe(names[-1])}."
            ) from None


class CheckpointLoadStrategy(LoadShardedStrategy):
    """The load strategy that reads every registered backend, and every other format that `ckpt.load` recognises.

    On its own, each rank reads all that it needs. Inside a `FullyParallelLoadStrategyWrapper`, one rank reads what
    several need.
    """

    def load(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Any) -> Any:
        """Read the wanted shards from the checkpoint at `checkpoint_dir`, whatever layout saved it.

        Returns:
            The nesting of `sharded_state_dict`, with a loaded tensor in the place of each shard.

        Raises:
            CheckpointError: If a key is not stored or has another shape, or if the checkpoint is absent or damaged.
        """
        context_for().join()
        return load_with(open_checkpoint(open_source(checkpoint_dir)), sharded_state_dict)

    def load_tensors_metadata(self, checkpoint_dir: Any) -> Mapping[str, ShardedTensor]:
        """List the stored tensors: for each key, a `ShardedTensor` that has no data and covers the whole tensor."""
        return {
            key: ShardedTensor(key, None, TORCH_DTYPE[entry.dtype], entry.shape, Box.whole(entry.shape))
            for key, entry in open_checkpoint(open_source(checkpoint_dir)).manifest.tensors.items()
        }

    def check_backend_compatibility(self, loaded_backend: str) -> None:
        """Raise `CheckpointError` unless that is a registered backend or another format that ckpt reads."""
        if loaded_backend not in _BACKENDS and loaded_backend not in _FOREIGN:
            raise CheckpointError(
                f"The checkpoint was written by the backend {loaded_backend!r}, and the known ones are "
                f"{enumerate_some(_BACKENDS)}. Pass a strategy= that reads it."
            )

    def check_version_compatibility(self, loaded_version: int) -> None:
        """Raise `CheckpointError` if that version is newer than those of all registered backends."""
        if loaded_version > max(backend.version for backend in _BACKENDS.values()):
            raise CheckpointError(f"The checkpoint has the backend version {loaded_version}: upgrade ckpt to read it.")

    def reader(self, checkpoint_dir: Any, ranks: Coordinator, opened: Checkpoint | None = None) -> ShardReader:
        if type(self).load is not CheckpointLoadStrategy.load:  # A subclass that overrides it expects it to be called.
            return super().reader(checkpoint_dir, ranks, opened)
        return opened or open_checkpoint(open_source(checkpoint_dir), ranks)


def _built_in(name: str) -> Callable[..., Any]:
    return lazy(f"ckpt.strategies.{name}")


register_backend(
    "safetensors",
    _built_in("safetensors.save:SafetensorsSaveStrategy"),
    _built_in("safetensors.load:SafetensorsCheckpoint"),
)
_ZARR = _built_in("zarr.save:ZarrSaveStrategy"), _built_in("zarr.load:ZarrCheckpoint")
register_backend("zarr", *_ZARR)
register_backend("zarr-zstd", partial(_ZARR[0], zstd_level=3), _ZARR[1])
register_backend(
    "torch_dist",
    _built_in("torch_dist.save:TorchDistSaveStrategy"),
    _built_in("torch_dist.verified:TorchDistCheckpoint"),
)
register_backend("delta", _built_in("delta.save:DeltaSaveStrategy"), _built_in("delta.load:DeltaCheckpoint"))

# A trainer's folder may hold exported weights too, so the formats with more in them come first.
_PER_RANK_FILE, _DCP_FILE = r"(model|optim|extra_state)_world_size_\d+_rank_\d+\.pt", r"\.metadata|.*\.distcp"
register_format("per_rank", _PER_RANK_FILE, _built_in("torch_save.per_rank:PerRankCheckpoint"))
register_format("trainer", re.escape(TRAINER_STATE), _built_in("trainers.folders:trainer_folder"))
register_format("accelerate", r"random_states_\d+\.pkl", _built_in("trainers.folders:accelerate_folder"))
register_format("deepspeed", ZERO_MODEL_FILE, _built_in("trainers.zero:ZeroCheckpoint"))
register_format(
    "megatron", _DCP_FILE, _built_in("megatron.load:MegatronCheckpoint"), _built_in("megatron.load:saved_by_megatron")
)
register_format("dcp", _DCP_FILE, _built_in("torch_dist.load:DcpCheckpoint"))
register_format("huggingface", r".*\.safetensors(\.index\.json)?", _built_in("huggingface.load:HuggingFaceCheckpoint"))
register_format("deepspeed run", "latest", _built_in("trainers.zero:newest_in"), _built_in("trainers.zero:names_a_tag"))
register_format("torch_save", rf"{PICKLED_WEIGHTS}(\.index\.json)?", _built_in("torch_save.load:TorchSaveCheckpoint"))
