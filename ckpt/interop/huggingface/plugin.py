"""Importing this has loads and saves know the models of transformers and PEFT."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from ckpt.core.weight_map import MappedWeight
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.huggingface import hub
from ckpt.interop.huggingface.adapters.live import Adapters
from ckpt.interop.huggingface.files import describe, stored_json
from ckpt.interop.huggingface.pretrained import as_pretrained
from ckpt.interop.huggingface.skeleton import initial_values
from ckpt.interop.huggingface.ties import untied
from ckpt.state.libraries import MODEL_LIBRARIES, Adaptation, Model
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.mapped import weights_of


class HuggingFace:
    def adapt(self, model: Model, checkpoint: Checkpoint, prefix: str, has_optimizer: bool) -> Adaptation | None:
        adapters, is_pretrained = Adapters.of(model), bool(checkpoint.manifest.hints.layouts)
        if adapters and adapters.are_in(checkpoint, prefix):
            return None
        if not adapters and not (is_pretrained and self.owns(model)):
            return None
        weights, optional, notes = weights_of(checkpoint, prefix), set[str](), list[str]()
        if adapters and adapters.are_all_of(weights):
            return adapters.from_folder(weights, stored_json(checkpoint, f"{FOLDER}/{hub.ADAPTER_CONFIG}"))
        plain = adapters.base_name if adapters else str
        for inner, pretrained in _pretrained_in(model) if is_pretrained else ():
            inner, config = plain(inner), stored_json(checkpoint, f"{FOLDER}/{hub.CONFIG}")
            names = {name.removeprefix(inner) for name in map(plain, model.state_dict()) if name.startswith(inner)}
            own, weights = _split(weights, inner)
            found = as_pretrained(pretrained, own, config, names)
            weights |= {inner + name: weight for name, weight in found.weights.items()}
            optional |= {inner + name for name in found.optional}
            notes += found.notes
        found = Adaptation(weights, frozenset(optional), notes)
        found = adapters.around(found) if adapters else found
        return untied(found, model, checkpoint, has_optimizer) if is_pretrained else found

    def fresh_buffers(self, model: Model) -> dict[str, torch.Tensor]:
        plain = adapters.base_name if (adapters := Adapters.of(model)) else str
        found = {
            plain(prefix) + name: buffer
            for prefix, pretrained in _pretrained_in(model)
            for name, buffer in initial_values(pretrained).items()
        }
        names = (
            prefix + name
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers("", False, False)
        )
        return {name: found[plain(name)] for name in names if plain(name) in found} if found else {}

    def files(self, model: Model, is_whole_state: bool) -> dict[str, bytes]:
        if not (adapters := Adapters.of(model)) and not is_whole_state:
            return {}
        first = next(_pretrained_in(model), None)
        return (describe(first[1]) if first else {}) | (adapters.files() if adapters else {})

    def owns(self, model: Model) -> bool:
        return next(_pretrained_in(model), None) is not None

    def download(self, name: str, ranks: Coordinator) -> str:
        return hub.download(name, ranks.broadcast("asking the Hub", lambda: hub.newest_commit(name)))


def _pretrained_in(model: Model) -> Iterator[tuple[str, Any]]:
    """The outermost transformers models, each with its prefix. Stages of one model count once."""
    # The class is looked for where it is defined: until that module has been imported, no model can exist.
    base, prefixes = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None), list[str]()
    for prefix, module in model.named_modules() if base else ():
        if base and isinstance(module, base) and not prefix.startswith(tuple(prefixes)):
            prefixes.append(prefix)
            yield prefix, module


def _split(weights: dict[str, MappedWeight], prefix: str) -> tuple[dict[str, MappedWeight], dict[str, MappedWeight]]:
    """The weights under a prefix, without it, and the others."""
    own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    return own, {name: weight for name, weight in weights.items() if not name.startswith(prefix)}


MODEL_LIBRARIES.add(HuggingFace())
