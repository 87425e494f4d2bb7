"""What the Hugging Face folder of a checkpoint's model is to hold."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.weight_map import MappedWeight
from ckpt.interop.huggingface import hub
from ckpt.interop.huggingface.adapters.base import with_base
from ckpt.interop.huggingface.adapters.export import adapter_folder
from ckpt.interop.huggingface.adapters.names import AdapterNames
from ckpt.interop.huggingface.adapters.record import ADAPTERS, AdapterRecord
from ckpt.interop.huggingface.conversions import Traits
from ckpt.interop.huggingface.export import ModelExport
from ckpt.interop.huggingface.files import TRAITS, stored_json
from ckpt.interop.huggingface.folder import Folder
from ckpt.interop.huggingface.pretrained import constant
from ckpt.interop.weights.lora import refuse_adapters
from ckpt.interop.weights.maps import with_huggingface_names
from ckpt.pipeline.slabs import model_prefix
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.foreign import parsing
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.mapped import MappedCheckpoint, weights_of

T = TypeVar("T")


def folder_of(
    source: Checkpoint,
    base: Checkpoint | None,
    files: dict[str, bytes],
    dtype: torch.dtype | None,
    merge: bool,
    max_shard_size: int,
) -> Folder:
    def config() -> dict[str, Any]:
        return _config(files.get(hub.CONFIG), source)

    record, traits = _stored(source, ADAPTERS, AdapterRecord), _stored(source, TRAITS, Traits)
    if traits is not None:
        with parsing(source.storage.describe(TRAITS)):
            traits.check_patterns()
    model, notes = _model_of(source, config, has_config=record is not None or hub.CONFIG in files)
    frozen = {key.removeprefix(model_prefix(source.manifest)): own for key, own in source.manifest.hints.frozen.items()}
    if is_folder := record is None and hub.ADAPTER_CONFIG in files and bool(source.manifest.hints.layouts):
        record = AdapterRecord.of_folder(stored_json(source, f"{FOLDER}/{hub.ADAPTER_CONFIG}") or {})
        names = AdapterNames(record.markers)
        weights = {names.in_model(name, "default"): weight for name, weight in weights_of(model, "").items()}
        model, record = MappedCheckpoint(model, weights, prefix=""), record.model_copy(update={"trained": [*weights]})
    if record is not None:
        record.check_exportable()
    if record is not None and not merge:
        folder = adapter_folder(model, record, files, dtype)
        return Folder(folder.weights, folder.files, [*notes, *folder.notes])
    if record is None:
        if merge:
            raise CheckpointError(f"{source.storage.url} holds no adapter to merge. Drop --merge.")
        refuse_adapters([name for name in model.manifest.tensors if ".parametrizations." not in name])
        if frozen:
            raise CheckpointError(
                f"{source.storage.url} holds only what trained, and lacks {enumerate_some(frozen, 3)}. Load it into "
                "its model, and save and export that."
            )
        settings = config()
    else:
        if base is not None:
            base, of_base = _model_of(base, config, has_config=True)
            notes += [f"In the base: {note}" for note in of_base]
        model, settings, more = with_base(
            model, base, record, config() if base or not is_folder else {}, None if is_folder else frozen
        )
        notes += more
    files = {name: content for name, content in files.items() if name != hub.ADAPTER_CONFIG}
    folder = ModelExport(model, settings, traits).folder(files, dtype, max_shard_size)
    return Folder(folder.weights, folder.files, [*notes, *folder.notes])


def _model_of(source: Checkpoint, config: Callable[[], Any], has_config: bool) -> tuple[Checkpoint, list[str]]:
    """The model's weights under their own names, and notes for the user."""
    source, mapping_notes = with_huggingface_names(source, config)
    prefix, notes = model_prefix(source.manifest), list(mapping_notes)
    weights: dict[str, MappedWeight] = weights_of(source, prefix)
    for key in (key for key in source.manifest.values if key.startswith(prefix)):
        if not isinstance(value := source.value(key), torch.Tensor):
            raise CheckpointError(
                f"{key!r} is no tensor, so the export would lack it. Save the model alone under 'model'."
            )
        weights[key.removeprefix(prefix)] = constant(value)
        notes.append(f"{key!r} differed between ranks. The export has the first rank's.")
    if not weights or not (prefix or has_config):
        raise CheckpointError(
            f"{source.storage.url} has no tensors under 'model', which is what is exported. If it is a model's state "
            "dict itself, pass the config with --hf-config."
        )
    return MappedCheckpoint(source, weights, prefix=""), notes


def _config(text: bytes | None, source: Checkpoint) -> dict[str, Any]:
    if text is None:
        raise CheckpointError(f"{source.storage.url} holds no Hugging Face config. Pass one with --hf-config.")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"The config is not valid JSON ({error}). Pass a good one with --hf-config.") from None
    if not isinstance(config, dict):
        raise CheckpointError("The config is not a JSON object. Pass a good one with --hf-config.")
    if not isinstance(config.get("architectures"), list | None):
        raise CheckpointError("The config's architectures are not a list. Pass a good one with --hf-config.")
    return config


def _stored(source: Checkpoint, name: str, kind: type[T]) -> T | None:
    if name not in source.manifest.attachments:
        return None
    with parsing(source.storage.describe(name)):
        return TypeAdapter(kind).validate_json(source.attachment(name))


def files_of(source: Checkpoint | None) -> dict[str, bytes]:
    if source is None:
        return {}
    names = (name for name in source.manifest.attachments if name.startswith(f"{FOLDER}/"))
    return {name.removeprefix(f"{FOLDER}/"): source.attachment(name) for name in names}
