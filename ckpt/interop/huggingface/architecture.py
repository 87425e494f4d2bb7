"""Checks a model's weights against its config, since transformers and vLLM only warn of what they drop or make up."""

from __future__ import annotations

import importlib.util
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch

from ckpt.core.box import Shape
from ckpt.core.errors import CheckpointError, enumerate_some

_KERNEL = re.compile(r"(attn|experts)_implementation")


class UnknownArchitectureError(CheckpointError):
    """There is no telling which weights a config calls for."""


@dataclass(frozen=True)
class Architecture:
    name: str
    shapes: dict[str, Shape]
    first_names: dict[str, str]
    """For each weight, the first of the names that are tied to it."""
    model: Any = field(repr=False)
    """On the meta device."""

    @staticmethod
    def of(config: Mapping[str, Any]) -> Architecture:
        return _build(json.dumps(config, default=str))

    @cached_property
    def stored(self) -> Architecture:
        """As it is in a file. For some models, such as those with experts, transformers has another layout there."""
        weights = self.model.state_dict(keep_vars=True)
        stored = self.as_stored(weights)
        is_same = all(tensor is weights.get(name) for name, tensor in stored.items())
        # A tie keeps its first name, although the conversion sorts the weights.
        later = {name for name, first in self.first_names.items() if name != first}
        renamed_later = self.as_stored({name: weights[name] for name in later}).keys()
        ordered = dict(sorted(stored.items(), key=lambda item: item[0] in renamed_later))
        return self if is_same else _architecture(self.name, self.model, ordered)

    def as_stored(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        stored: dict[str, torch.Tensor] = revert_weight_conversion(self.model, dict(weights))
        return stored

    def mismatch(self, shapes: Mapping[str, Shape], source: str) -> str | None:
        """How these weights differ from the architecture's, if they do."""
        present = {self.first_names.get(key) for key in shapes}
        problems = {
            f"{source} lacks": [key for key, first in self.first_names.items() if first not in present],
            f"{self.name} has no place for": [key for key in shapes if key not in self.shapes],
            f"{self.name} has another shape for": [
                k for k, shape in shapes.items() if self.shapes.get(k, shape) != shape
            ],
        }
        return "; ".join(f"{what} {enumerate_some(keys, 4)}" for what, keys in problems.items() if keys) or None


@lru_cache(maxsize=4)  # A sync asks in every step, and building a large model takes seconds even without memory.
def _build(text: str) -> Architecture:
    if importlib.util.find_spec("transformers") is None:
        raise UnknownArchitectureError("transformers is not installed")
    import transformers

    # These settings change no shape, and can name a repository from which transformers would fetch and run a kernel.
    config = json.loads(text, object_hook=lambda fields: {k: v for k, v in fields.items() if not _KERNEL.search(k)})
    name = next(iter(config.get("architectures") or ()), None)
    architecture = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
        raise UnknownArchitectureError(f"transformers has no architecture {name!r}")
    try:
        settings: Any = architecture.config_class
        with torch.device("meta"):
            model = architecture(settings.from_dict(config))
    except Exception as error:
        raise CheckpointError(f"transformers cannot build a {name} from the config: {error}") from error
    return _architecture(str(name), model, model.state_dict(keep_vars=True))


def _architecture(name: str, model: Any, weights: Mapping[str, torch.Tensor]) -> Architecture:
    firsts: dict[int, str] = {}
    first_names = {key: firsts.setdefault(id(tensor), key) for key, tensor in weights.items()}
    return Architecture(name, {key: tuple(tensor.shape) for key, tensor in weights.items()}, first_names, model)
