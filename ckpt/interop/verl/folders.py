"""The folders that a verl manager saves: the exports inside them, and their rotation."""

from __future__ import annotations

import json
import logging
import posixpath
import warnings
from collections.abc import Sequence

from ckpt.core.errors import CheckpointError, CheckpointWarning, NoCheckpointError, redirecting
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.huggingface.adapters.record import ADAPTERS
from ckpt.interop.huggingface.folder import write_weights
from ckpt.interop.huggingface.hub import CONFIG
from ckpt.interop.weights.export import files_of, folder_of
from ckpt.storage import Storage
from ckpt.strategies import folder
from ckpt.strategies.registry import open_checkpoint

_APART = "hf_model"
_SHARD_BYTES = 5 * 10**9
_EXPORT_BY_HAND = (
    "That is a flag of `ckpt-inspect export`. The checkpoint is committed, so export it with that command, and leave "
    "hf_model out of save_contents."
)

log = logging.getLogger("ckpt")


def export_into(storage: Storage, inner: str, merge: bool, ranks: Coordinator) -> list[str]:
    """Export the checkpoint in `storage` to a folder inside it, each rank some files. Returns the names of all."""
    source = open_checkpoint(storage, ranks)
    committed = source.manifest.attachments
    merge &= ADAPTERS in committed and not source.manifest.hints.frozen
    with redirecting(_EXPORT_BY_HAND, r" --\w"):
        export = folder_of(source, None, files_of(source), None, merge, _SHARD_BYTES)
    notes = list(export.notes)
    name, config = f"{inner}/{CONFIG}", export.files.get(CONFIG)
    if config and name in committed and _meaning(config) != _meaning(source.attachment(name)):
        notes.append(f"The export needs another config than the one in {inner}/, so it is in {_APART}/.")
        inner = _APART
    for note in notes:
        warnings.warn(note, CheckpointWarning, stacklevel=2)
    output = storage.child(inner)
    files = {name: content for name, content in export.files.items() if f"{inner}/{name}" not in committed}

    def clear() -> None:
        output.delete([*files, *(name for name in output.files() if ".safetensors" in name)])

    def finish(_: object) -> None:
        for name, content in files.items():
            output.put(name, content)

    ranks.broadcast("clearing", clear)
    for name in list(export.weights)[ranks.rank :: ranks.size]:
        write_weights(export.weights[name], output, name)
    ranks.decide("exporting", None, finish)
    return [f"{inner}/{name}" for name in (*export.weights, *files)]


def _meaning(config: bytes) -> list[object]:
    """The settings that an export may change in a config, and without which its weights would be misread."""
    return [json.loads(config).get(name) for name in ("tie_word_embeddings", "quantization_config")]


class SavedFolders:
    """The checkpoints that one manager has saved, the oldest first, each with the names of its exported files."""

    def __init__(self) -> None:
        self._saved: dict[str, tuple[Storage, Sequence[str]]] = {}

    def add(self, storage: Storage, exported: Sequence[str]) -> None:
        self._saved.pop(storage.identity(), None)
        self._saved[storage.identity()] = storage, exported

    def keep_last(self, count: int) -> None:
        """Delete all but the newest `count`, and no file that the manager did not write. A failure only warns."""
        for identity, (storage, exported) in list(self._saved.items())[:-count]:
            try:
                storage.delete(exported)
                for inner in {posixpath.dirname(name) for name in exported}:
                    while inner:
                        storage.child(inner).prune()
                        inner = posixpath.dirname(inner)
                folder.retire(storage, folder.read_manifest(storage))
            except NoCheckpointError:
                pass
            except (OSError, CheckpointError) as error:
                log.warning("Could not delete %s, and will try again: %s", storage.url, error)
                continue
            del self._saved[identity]
