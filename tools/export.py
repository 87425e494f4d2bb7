"""`ckpt-inspect export`: finds a checkpoint's model, its config and its base, and writes the folder."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Collection
from pathlib import Path

from rich.filesize import decimal

from ckpt.core.errors import CheckpointError
from ckpt.core.memory import TORCH_DTYPE
from ckpt.interop.huggingface import hub
from ckpt.interop.huggingface.export import has_tokenizer
from ckpt.interop.huggingface.folder import Folder
from ckpt.interop.weights.export import files_of, folder_of
from ckpt.pipeline.pretrained import may_be_on_a_hub
from ckpt.pipeline.progress import progress_bar
from ckpt.storage import Storage, open_storage
from ckpt.storage.output import check_vacant
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.huggingface.load import companions_in
from ckpt.tools.terminal import Report, line


def export(
    source: Checkpoint, output: Storage, arguments: argparse.Namespace, open_base: Callable[[str], Checkpoint]
) -> Report:
    check_vacant(output)
    if arguments.base is not None and not arguments.merge:
        raise CheckpointError(
            "--base is for --merge. An adapter's folder holds no base, so add --merge or drop --base."
        )
    base = None if arguments.base is None else open_base(_local(arguments.base, with_weights=True))
    given = {} if arguments.hf_config is None else _files_at(Path(_local(arguments.hf_config)))
    own = files_of(source)
    files = files_of(base) | given | own | {name: given[name] for name in given.keys() & {hub.CONFIG}}
    if arguments.tokenizer is not None:
        found = _files_at(Path(_local(arguments.tokenizer)), required=())
        if not has_tokenizer(found):
            raise CheckpointError(f"--tokenizer {arguments.tokenizer} holds no tokenizer. Pass its folder or Hub id.")
        files |= {name: found[name] for name in found.keys() - {hub.CONFIG, hub.GENERATION_CONFIG}}

    dtype = TORCH_DTYPE[arguments.dtype] if arguments.dtype else None
    folder = folder_of(source, base, files, dtype, arguments.merge, arguments.max_shard_size)
    if hub.CONFIG in own and files[hub.CONFIG] != own[hub.CONFIG]:
        note = "--hf-config has replaced the config that was trained with. To take only a tokenizer, use --tokenizer."
        folder = Folder(folder.weights, folder.files, [*folder.notes, note])
    weights = [weight for shard in folder.weights.values() for weight in shard]
    nbytes = sum(weight.nbytes for weight in weights)
    stored = sum(weight.source.manifest.tensors[weight.name].nbytes for weight in weights)
    with progress_bar(base or source, "Exporting", stored):
        folder.write(output)
    data = {"tensors": len(weights), "nbytes": nbytes, "files": [*folder.weights, *folder.files], "notes": folder.notes}
    summary = f"Exported {len(weights)} tensors, {decimal(nbytes)}, from {source.storage.url} to {output.url}."
    return Report(
        {"path": output.url, "source": source.storage.url, **data},
        [line(summary), *(line(note, "yellow") for note in folder.notes)],
    )


def _files_at(path: Path, required: Collection[str] = (hub.CONFIG,)) -> dict[str, bytes]:
    if not path.is_dir():
        return {hub.CONFIG: path.read_bytes()}
    folder = open_storage(path)
    return {name: folder.get(name) for name in {*required, *companions_in(folder, folder.files())}}


def _local(location: str, with_weights: bool = False) -> str:
    """The same path or URL, or for the id of a model on the Hub, its folder in the cache."""
    if not may_be_on_a_hub(location) or os.path.lexists(location.partition("/")[0]):
        return os.path.expanduser(location)
    return hub.download(location, hub.newest_commit(location), with_weights, with_companions=True)
