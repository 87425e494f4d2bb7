"""Registries, in which the parts of ckpt that know a framework are found like anybody else's."""

from __future__ import annotations

import importlib
import sys
from typing import Generic, TypeVar

T = TypeVar("T")

# For each registry, the modules that add to it on import. Each is imported once its framework has been: until then
# none of that framework's objects can turn up, and importing it would take seconds.
_MEGATRON = {"ckpt.interop.megatron.state.plugin": "megatron.core"}
_DEEPSPEED = {"ckpt.interop.deepspeed.plugin": "deepspeed.runtime.engine"}
_BUILT_IN = {
    "handlers": {"ckpt.state.handlers": "torch", **_MEGATRON, **_DEEPSPEED},
    "partitioners": _DEEPSPEED,
    "random streams": _MEGATRON,
    "run views": _MEGATRON,
    "optimizer wrappers": _MEGATRON,
    "model libraries": {"ckpt.interop.huggingface.plugin": "transformers"},
    "stream kinds": {"ckpt.interop.datasets.plugin": "datasets.iterable_dataset"},  # Many have their own "datasets".
    "weight mappers": {"ckpt.interop.megatron.weight_map": "torch", "ckpt.interop.torchtitan.weight_map": "torch"},
}


class Registry(Generic[T]):
    """The parts that are plugged in at one seam. Asking for them first imports the built-in ones that apply."""

    def __init__(self, name: str) -> None:
        self._modules = _BUILT_IN[name]
        self._parts: list[T] = []

    def add(self, part: T) -> None:
        self._parts.append(part)

    def parts(self) -> list[T]:
        """In the order in which to ask them: other people's before ckpt's own, and later ones before earlier."""
        for module, framework in self._modules.items():
            if framework in sys.modules:
                importlib.import_module(module)
        return sorted(self._parts, key=lambda part: not is_built_in(part))[::-1]


def is_built_in(part: object) -> bool:
    return getattr(part, "__module__", "").startswith("ckpt.")
