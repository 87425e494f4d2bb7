"""Registers transformers and PEFT as a model library, when it is imported."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.weight_map import MappedWeight
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.huggingface import hub
from ckpt.interop.huggingface.adapters.live import Adapters
from ckpt.interop.huggingface.adapters.names import PREFIX
from ckpt.interop.huggingface.files import describe, stored_json
from ckpt.interop.huggingface.pretrained import as_pretrained
from ckpt.interop.huggingface.skeleton import initial_values
from ckpt.interop.huggingface.ties import untied
from ckpt.state.libraries import MODEL_LIBRARIES, Adaptation, Exceptions, Model
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.mapped import weights_of


class HuggingFace:
    """Answers what loads and saves ask about a model of transformers or PEFT."""

    def adapt(self, model: Model, checkpoint: Checkpoint, prefix: str, has_optimizer: bool) -> Adaptation | None:
        adapters, is_pretrained = Adapters.of(model), bool(checkpoint.manifest.hints.layouts)
        if adapters and adapters.are_in(checkpoint, prefix):
            return None
        if not adapters and not (is_pretrained and self.owns(model)):
            return None
        weights, optional, notes = weights_of(checkpoint, prefix), set[str](), list[str]()
        if adapters and adapters.are_all_of(weights):
            return adapters.from_folder(weights, stored_json(checkpoint, f"{FOLDER}/{hub.ADAPTER_CONFIG}"))
        if not adapters and weights and all(name.startswith(PREFIX) for name in weights):
            raise CheckpointError(
                f"{checkpoint.storage.url} holds an adapter, and this model has none. Load the base, add an adapter "
                "with peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder)), and load the folder then."
            )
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

    def frozen_exceptions(self, model: Model) -> Exceptions | None:
        """The modules that an adapter has its own copy of, and embeddings that have got new rows, as PEFT stores."""
        if not Adapters.of(model):
            return None
        resized = [
            module
            for _, pretrained in _pretrained_in(model)
            if _is_resized(pretrained)
            for module in (pretrained.get_input_embeddings(), pretrained.get_output_embeddings())
        ]
        prefixes = tuple(prefix for prefix, module in model.named_modules() if any(module is one for one in resized))
        unused = frozenset(name for name in model.state_dict() if ".original_module." in name)
        return Exceptions(unused, frozenset(name for name in model.state_dict() if name.startswith(prefixes)) - unused)

    def take_generation_config(self, model: Model, text: bytes) -> None:
        for _, pretrained in itertools.islice(_pretrained_in(model), 1):
            if (own := getattr(pretrained, "generation_config", None)) is not None:
                with contextlib.suppress(ValueError, TypeError, RecursionError):
                    stored = json.loads(text)
                    if own == type(own).from_model_config(pretrained.config) and isinstance(stored, dict):
                        pretrained.generation_config = type(own).from_dict(stored)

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


def _is_resized(pretrained: Any) -> bool:
    size = getattr(pretrained.config.get_text_config(), "vocab_size", None)
    kind: Any = type(pretrained.config)
    return _published_vocabulary(kind, pretrained.config.name_or_path) not in (None, size)


@functools.cache
def _published_vocabulary(kind: Any, name: str) -> int | None:
    """The size of a model's vocabulary by the folder that it came from, if that is on this machine."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return int(kind.from_pretrained(name, local_files_only=True).get_text_config().vocab_size) if name else None
    return None


def _split(weights: dict[str, MappedWeight], prefix: str) -> tuple[dict[str, MappedWeight], dict[str, MappedWeight]]:
    """The weights under a prefix, without it, and the others."""
    own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    return own, {name: weight for name, weight in weights.items() if not name.startswith(prefix)}


MODEL_LIBRARIES.add(HuggingFace())
