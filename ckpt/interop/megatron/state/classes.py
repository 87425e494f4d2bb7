"""Recognises megatron-core's classes by name, since importing it takes seconds and its modules move."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from torch import nn

from ckpt.core.compat.tensors import WRAPPER_ATTRIBUTES

PARALLEL_LAYERS = ("ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding")


@lru_cache(maxsize=1024)
def _names(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__ if base.__module__.startswith("megatron."))


def is_a(value: object, *names: str) -> bool:
    cls: type = type(value)
    return not _names(cls).isdisjoint(names)


def is_leaf(value: object) -> bool:
    """Whether it is one of the things that a sharded state dict is made of."""
    return is_a(value, "ShardedBase", "LocalNonpersistentObject")


def wrappers_of(chunk: nn.Module) -> list[Any]:
    """From the outermost wrapper down to the bare model."""
    children = dict(chunk.named_children())
    if is_a(chunk, "_BaseDataParallel", "Float16Module") or isinstance(chunk, nn.parallel.DistributedDataParallel):
        return [chunk, *wrappers_of(children["module"])]
    return [chunk, *next((wrappers_of(children[name]) for name in WRAPPER_ATTRIBUTES & children.keys()), ())]


def listed(value: Any) -> list[Any]:
    """A rank's chunks or optimizers, given as one or as a list."""
    return list(value) if type(value) in (list, tuple, nn.ModuleList) else [value]


def chunks_in(value: object) -> list[nn.Module]:
    """The chunks of a Megatron model, given as one or as a list. For anything else, none."""
    return chunks if all(map(is_model, chunks := listed(value))) else []


def is_model(value: object) -> bool:
    """Whether it has parts that are split over ranks although they look like plain tensors."""
    return isinstance(value, nn.Module) and any(
        is_a(module, "MegatronModule", *PARALLEL_LAYERS) for module in value.modules()
    )
