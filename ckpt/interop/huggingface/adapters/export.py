"""Lays a checkpoint's adapters out as PEFT's `save_pretrained` would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ckpt.core.errors import CheckpointError
from ckpt.interop.huggingface.adapters.names import AdapterNames, base_name
from ckpt.interop.huggingface.adapters.record import AdapterRecord
from ckpt.interop.huggingface.folder import Folder, Weight, as_json
from ckpt.interop.huggingface.hub import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.huggingface.load import SAFETENSORS
from ckpt.strategies.mapped import MappedCheckpoint, weights_of

_EMBEDDINGS = ("embed_tokens", "lm_head")
"""PEFT keeps these with an adapter that targets them, since their vocabulary has often been changed."""


def adapter_folder(
    model: Checkpoint, record: AdapterRecord, files: Mapping[str, bytes], dtype: torch.dtype | None
) -> Folder:
    """The folder of the active adapter, with any others in subfolders. `model` holds weights under their own names."""
    names, weights = AdapterNames(record.markers), weights_of(model, "")
    if record.merged and model.manifest.hints.frozen:
        raise CheckpointError("The adapter was merged into the base when it was saved. Export it with --merge.")
    # Whatever a Trainable has stored may have changed, such as a norm layer's statistics.
    changed = set(weights if model.manifest.hints.frozen else record.trained)
    changed |= {name for name in weights if name.endswith((".running_mean", ".running_var")) or _is_embedding(name)}
    contents: dict[str, Sequence[Weight]] = {}
    configs: dict[str, bytes] = {}
    for adapter in dict.fromkeys([*record.active, *record.configs]):
        own = [name for name in weights if names.owner(name) == adapter and "trainable_tokens_original" not in name]
        if not own:
            continue
        replaced = {base_name(name) for name in own}
        own += [n for n in weights if n in changed and not names.owner(n) and base_name(n) not in replaced]
        source = MappedCheckpoint(model, {names.in_folder(name): weights[name] for name in own}, prefix="")
        folder = f"{adapter}/" if contents else ""
        contents[folder + SAFETENSORS.adapter] = [Weight.of(source, name, dtype) for name in source.manifest.tensors]
        configs = {folder + ADAPTER_CONFIG: as_json(record.configs[adapter])} | configs
    if not contents:
        raise CheckpointError(
            f"{model.storage.url} holds no adapter's weights, since all were frozen when it was saved."
        )
    notes = [f"Another adapter is in the folder {name.partition('/')[0]!r}." for name in contents if "/" in name]
    # With the base's config beside it, transformers would look for the base's weights here.
    kept = {name: content for name, content in files.items() if name not in (CONFIG, GENERATION_CONFIG)}
    return Folder(contents, kept | configs, notes)


def _is_embedding(name: str) -> bool:
    return any(f".{embedding}.base_layer." in name for embedding in _EMBEDDINGS)
