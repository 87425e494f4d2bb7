"""Lays a model out as `save_pretrained` would: its names, its ties and its dtypes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.memory import DTYPE_NAME
from ckpt.core.weight_map import MappedWeight
from ckpt.interop.huggingface.architecture import Architecture, UnknownArchitectureError, with_dtype
from ckpt.interop.huggingface.conversions import FromFile, Traits, to_file
from ckpt.interop.huggingface.files import bulk_dtype
from ckpt.interop.huggingface.folder import Folder, Weight, as_json, in_shards
from ckpt.interop.huggingface.hub import CONFIG
from ckpt.interop.huggingface.quantized import block_size, scales_in
from ckpt.pipeline.slabs import same_tensor
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.mapped import MappedCheckpoint, weights_of

_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "shared.weight", "word_embeddings.weight", "embed_in.weight")


class ModelExport:
    """Plans the export of one model.

    `model` holds the weights under their own names, and `traits` are those that were stored with it.
    """

    def __init__(self, model: Checkpoint, config: Mapping[str, Any], traits: Traits | None) -> None:
        self._model, self._config, self._notes = model, dict(config), list[str]()
        if block_size(config.get("quantization_config")) and not scales_in(weights_of(model, "")):
            del self._config["quantization_config"]
            self._notes.append("The weights are not quantized, so the config's quantization_config was left out.")
        self._architecture: Architecture | None = None
        try:
            self._architecture = Architecture.of(config, len(model.manifest.tensors))
        except UnknownArchitectureError as reason:
            self._notes.append(f"The weights were not checked against the config, since {reason}.")
        if self._architecture is not None and not model.manifest.hints.layouts:
            self._model = _unwrapped(model, self._architecture.first_names)
        self._traits = traits or (self._architecture.traits if self._architecture else Traits(tied=[_HEAD]))

    def folder(self, files: Mapping[str, bytes], dtype: torch.dtype | None, max_shard_bytes: int) -> Folder:
        """What the exported folder is to hold. `files` go beside the weights and the config."""
        stored, parts = self._as_it_is() if self._model.manifest.hints.layouts else self._as_saved()
        kept = self._float32_names(dtype) if dtype and dtype.itemsize < 4 else set()
        kept |= scales_in(weights_of(self._model, ""))
        weights = [Weight.of(stored, name, dtype if kept.isdisjoint(own) else None) for name, own in parts.items()]
        config = self._config
        if bulk := bulk_dtype((w.dtype, w.shape.numel()) for w in weights if kept.isdisjoint(parts[w.name])):
            config = with_dtype(config, DTYPE_NAME[bulk])
            self._note_wider(
                [w.name for w in weights if w.dtype.is_floating_point and w.dtype.itemsize > bulk.itemsize], parts, bulk
            )
        if not has_tokenizer(files):
            self._notes.append("There is no tokenizer to export. --tokenizer takes one from the folder that it names.")
        shards, index = in_shards(weights, max_shard_bytes)
        others = {name: content for name, content in files.items() if name != CONFIG}
        return Folder(shards, others | index | {CONFIG: as_json(config)}, self._notes)

    def _as_saved(self) -> tuple[Checkpoint, dict[str, set[str]]]:
        """The file's tensors, and for each the names of the model's weights that it is made of."""
        if self._architecture is not None:
            self._check({name: entry.shape for name, entry in self._model.manifest.tensors.items()})
        weights = self._without_ties(
            {n: w for n, w in weights_of(self._model, "").items() if n not in self._traits.unsaved}
        )
        if self._architecture is not None:
            weights = to_file(self._architecture.model, weights, self._traits.conversions)
        return MappedCheckpoint(self._model, weights, prefix=""), {n: w.origins() for n, w in weights.items()}

    def _as_it_is(self) -> tuple[Checkpoint, dict[str, set[str]]]:
        """As `_as_saved`, for weights that are laid out as in a file already. They keep their names."""
        weights = weights_of(self._model, "")
        parts = {name: {name} for name in self._without_ties(weights)}
        if self._architecture is not None and not self._config.get("quantization_config"):
            loaded = FromFile(self._architecture.model).map(weights)[0]
            self._check({name: weight.shape for name, weight in loaded.items()})
            for name, weight in loaded.items():
                for origin in weight.origins() & parts.keys():
                    parts[origin].add(name)
        return self._model, parts

    def _check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if self._architecture and (mismatch := self._architecture.mismatch(shapes, "the checkpoint")):
            raise CheckpointError(
                f"The weights do not fit the config: {mismatch}. The export would differ from what was trained. "
                "Pass the right config with --hf-config, or save the transformers model itself under 'model'."
            )

    def _without_ties(self, weights: dict[str, MappedWeight]) -> dict[str, MappedWeight]:
        """The weights with one name for each tie, the one that `save_pretrained` keeps. Those that differ all stay."""
        weights = dict(weights)
        groups = [(names, held) for names in self._ties(weights) if (held := [n for n in names if n in weights])]
        if apart := [n for _, held in groups for n in held[1:] if not same_tensor(self._model, held[0], n)]:
            self._untie(apart)
        for names, held in groups if not self._model.manifest.hints.layouts else ():
            weights |= {name: weights[held[0]] for name in names if name not in held}
        for names in self._ties(weights):
            alike = sorted(name for name in names if name in weights and name not in apart)
            spare = [name for name in alike if any(re.search(pattern, name) for pattern in self._traits.tied)]
            for name in spare[: len(alike) - 1]:
                del weights[name]
        return weights

    def _ties(self, names: Mapping[str, object]) -> list[list[str]]:
        """The groups of names that loading would tie. Without an architecture, only the usual one can be told."""
        if self._architecture is None:
            embedding = next((name for name in names if name.endswith(_EMBEDDINGS)), None)
            is_tied = embedding and _HEAD in names and self._config.get("tie_word_embeddings") is not False
            return [[str(embedding), _HEAD]] if is_tied else []
        groups: dict[str, list[str]] = {}
        for name, first in self._architecture.first_names.items():
            groups.setdefault(first, []).append(name)
        return [group for group in groups.values() if group[1:]]

    def _untie(self, apart: list[str]) -> None:
        """Turn `tie_word_embeddings` off, except for a class that ties anyway and reads another meaning into it."""
        config = _untied(self._config)
        if self._architecture is not None:
            untied = Architecture.of(config, len(self._model.manifest.tensors))
            if all(untied.first_names.get(name) != name for name in apart):
                return
            self._architecture = untied
        self._config = config
        self._notes.append(
            f"{enumerate_some(apart)} trained apart from the embedding, so tie_word_embeddings is now false."
        )

    def _float32_names(self, dtype: torch.dtype) -> set[str]:
        listed = {name for name in self._model.manifest.tensors if self._traits.keeps_float32(name, dtype)}
        return listed | (self._architecture.float32_names(dtype) if self._architecture else set())

    def _note_wider(self, names: list[str], parts: Mapping[str, set[str]], bulk: torch.dtype) -> None:
        kept = (
            self._float32_names(bulk) | scales_in(weights_of(self._model, "")) if names and bulk.itemsize < 4 else set()
        )
        if rounded := [name for name in names if kept.isdisjoint(parts[name])]:
            self._notes.append(
                f"The config's dtype is {DTYPE_NAME[bulk]}, like most weights. from_pretrained will round "
                f"{enumerate_some(rounded, 3)} to it, unless it is given a wider dtype."
            )


def _unwrapped(model: Checkpoint, expected: Collection[str]) -> Checkpoint:
    """The weights without the attribute under which a wrapper, such as a LightningModule, holds them all."""
    names = list(model.manifest.tensors)
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    common = [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)]
    for prefix in ("".join(f"{part}." for part in common[:length]) for length in range(len(common) + 1)):
        if any(name.removeprefix(prefix) in expected for name in names):
            return MappedCheckpoint(model, weights_of(model, prefix), prefix="") if prefix else model
    return model


def has_tokenizer(files: Iterable[str]) -> bool:
    return any("token" in name or "vocab" in name or "processor" in name for name in files)


def _untied(config: Mapping[str, Any]) -> dict[str, Any]:
    parts = {
        key: _untied(part) for key, part in config.items() if isinstance(part, dict) and part.get("tie_word_embeddings")
    }
    return {**config, **parts, "tie_word_embeddings": False}
