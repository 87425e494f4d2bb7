"""Checks a model's weights against its config, since transformers and vLLM only warn of what they drop or make up."""

from __future__ import annotations

import importlib.util
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch

from ckpt.core import limits
from ckpt.core.box import Shape
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.memory import DTYPE_NAME
from ckpt.core.weight_map import MappedWeight, WeightMap
from ckpt.interop.huggingface.conversions import Traits, may_be_absent, to_file
from ckpt.interop.huggingface.skeleton import on_parameters

_KERNEL = re.compile(r"(attn|experts)_implementation")
_LAYERS = re.compile(r"(?!max_)(\w+_)?(layers?|depths?|num_blocks)")
_SPARE_WEIGHTS = 4096


class UnknownArchitectureError(CheckpointError):
    """There is no telling which weights a config calls for."""


@dataclass(frozen=True)
class Architecture:
    """The weights that a config calls for, learnt by building its model on the meta device."""

    name: str
    shapes: dict[str, Shape]
    first_names: dict[str, str]
    """For each weight, the first of the names that are tied to it."""
    model: Any = field(repr=False)
    """On the meta device."""

    @staticmethod
    def of(config: Mapping[str, Any], tensors: int | None = None) -> Architecture:
        """Build a config's architecture. It is refused if it calls for far more weights than there are `tensors`."""
        return _build(json.dumps(config, default=str), tensors)

    @cached_property
    def traits(self) -> Traits:
        return Traits.of(self.model)

    @cached_property
    def file_map(self) -> WeightMap:
        """The tensors of a file, as made of the model's. A tied weight is there once, by its first name."""
        return self._to_file(dict.fromkeys(self.first_names.values()))

    @cached_property
    def stored(self) -> Architecture:
        """This architecture as a file holds it. Some models, such as those with experts, have another layout there."""
        weights = dict(self.file_map)
        first_of = {weight.segments[0].source: name for name, weight in weights.items() if weight.segments}
        first_names = {name: name for name in weights}
        for name, weight in self._to_file(n for n, first in self.first_names.items() if n != first).items():
            weights[name], first_names[name] = weight, first_of.get(weight.segments[0].source, name)
        return Architecture(
            self.name, {name: weight.shape for name, weight in weights.items()}, first_names, self.model
        )

    def kept_in(self, dtype: torch.dtype, as_stored: bool = False) -> set[str]:
        """The weights that the class lists as float32 in a model of `dtype`, by their names in it or in a file."""
        names = {name for name in self.shapes if self.traits.keeps_float32(name, dtype)}
        return {name for name, weight in self.file_map.items() if weight.origins() & names} if as_stored else names

    def float32_names(self, dtype: torch.dtype) -> set[str]:
        """The weights of `kept_in`, and those that are built in float32. It sets torch's default dtype for a moment."""
        usual, config = torch.get_default_dtype(), with_dtype(self.model.config.to_dict(), DTYPE_NAME[dtype])
        torch.set_default_dtype(dtype)
        try:
            narrow = _new_model(type(self.model), config, None)
        finally:
            torch.set_default_dtype(usual)
        wide = {name for name, tensor in narrow.state_dict().items() if tensor.dtype == torch.float32}
        return wide | self.kept_in(dtype)

    def _to_file(self, names: Iterable[str]) -> dict[str, MappedWeight]:
        return to_file(self.model, {n: MappedWeight.of(self.first_names[n], "float32", self.shapes[n]) for n in names})

    def mismatch(self, shapes: Mapping[str, Shape], source: str) -> str | None:
        """How these weights differ from the architecture's, if they do."""
        present = {self.first_names.get(key) for key in shapes}
        problems = {
            f"{source} lacks": [
                key
                for key, first in self.first_names.items()
                if first not in present and not may_be_absent(self.model, key)
            ],
            f"{self.name} has no place for": [key for key in shapes if key not in self.shapes],
            f"{self.name} has another shape for": [
                k for k, shape in shapes.items() if self.shapes.get(k, shape) != shape
            ],
        }
        return "; ".join(f"{what} {enumerate_some(keys, 4)}" for what, keys in problems.items() if keys) or None


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """The config with this dtype, also for those of its parts that name one."""

    def changed(part: Mapping[str, Any]) -> dict[str, Any]:
        parts = {k: changed(v) for k, v in part.items() if isinstance(v, dict) and "model_type" in v}
        return {**part, **parts} | {key: dtype for key in ("dtype", "torch_dtype") if part.get(key)}

    return changed(config) | {"dtype": dtype}


@lru_cache(maxsize=4)  # A sync asks in every step, and building a large model takes seconds even without memory.
def _build(text: str, tensors: int | None) -> Architecture:
    config = json.loads(text, object_hook=_checked)
    if importlib.util.find_spec("transformers") is None:
        raise UnknownArchitectureError("transformers is not installed")
    import transformers

    name = next(iter(config.get("architectures") or ()), None)
    architecture = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
        raise UnknownArchitectureError(f"transformers has no architecture {name!r}")
    model = _new_model(architecture, config, tensors)
    weights, firsts = model.state_dict(keep_vars=True), dict[int, str]()
    first_names = {key: firsts.setdefault(id(tensor), key) for key, tensor in weights.items()}
    return Architecture(str(name), {key: tuple(tensor.shape) for key, tensor in weights.items()}, first_names, model)


def _checked(fields: dict[str, Any]) -> Any:
    if fields.keys() == {"__float__"} and fields["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(fields["__float__"])  # As transformers writes what JSON has no number for.
    for name, value in fields.items():
        counts = value if isinstance(value, list) else [value]
        if _LAYERS.fullmatch(name) and any(isinstance(n, int | float) and n > limits.LAYERS for n in counts):
            raise CheckpointError(
                f"The config has {name}={value!s:.40}, and ckpt's limit is {limits.LAYERS:,} layers. Check the config."
            )
    # These settings change no shape, and can name a repository from which transformers would fetch and run a kernel.
    return {name: value for name, value in fields.items() if not _KERNEL.search(name)}


def _new_model(architecture: Any, config: dict[str, Any], tensors: int | None) -> Any:
    made = itertools.count()

    def count(_: object) -> None:
        if tensors is not None and next(made) > 4 * tensors + _SPARE_WEIGHTS:
            raise OverflowError(f"it calls for far more weights than the {tensors:,} that there are")

    try:
        with torch.device("meta"), on_parameters(count):
            return architecture(architecture.config_class.from_dict(config))
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot build a {architecture.__name__} from the config: {error}"
        ) from error
