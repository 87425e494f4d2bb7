"""Model libraries, such as transformers: how their files fit their models, and what a state dict of theirs lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ckpt.core.plugins import Registry
from ckpt.core.weight_map import WeightMap
from ckpt.distributed.coordinator import Coordinator
from ckpt.strategies.checkpoint import Checkpoint


class Model(Protocol):
    """A module or the stages of one, under the names that it has without torch's wrappers."""

    def named_modules(self) -> Iterable[tuple[str, nn.Module]]:
        """Each module, outer ones first, with the prefix of its tensors' names."""

    def state_dict(self) -> Mapping[str, Any]: ...


class Adaptation(NamedTuple):
    """What a checkpoint holds for a model, under the model's own names."""

    weights: WeightMap
    optional: frozenset[str] = frozenset()
    """The names that may stay as they are."""
    notes: Sequence[str] = ()
    """Warnings for the user."""
    changes: Mapping[str, Callable[[], None]] = {}
    """For some names, what to do to the model once they are loaded."""


class Exceptions(NamedTuple):
    """The frozen tensors that `Trainable` treats otherwise, since the program may not make them alike again."""

    unused: frozenset[str] = frozenset()
    """The names that are left out, and not compared."""
    stored: frozenset[str] = frozenset()
    """The names that are saved although they are frozen."""


class ModelLibrary(Protocol):
    """What ckpt asks of a library of models. For a model of any other library, its methods return nothing."""

    def adapt(self, model: Model, checkpoint: Checkpoint, prefix: str, has_optimizer: bool) -> Adaptation | None:
        """How the keys under `prefix` fit the model, or None if they are the model's own already.

        It must not wait for other ranks.
        """

    def fresh_buffers(self, model: Model) -> Mapping[str, torch.Tensor]:
        """The buffers that are not persistent, with the values that a newly built model has."""

    def files(self, model: Model, is_whole_state: bool) -> dict[str, bytes]:
        """The files to store with the model for an export, by name.

        If the model is only a part of the state, they are limited to what no other source could supply.
        """

    def frozen_exceptions(self, model: Model) -> Exceptions | None: ...

    def take_generation_config(self, model: Model, text: bytes) -> None:
        """Give the model a saved generation config, unless the program has given it one of its own."""

    def owns(self, model: Model) -> bool: ...

    def download(self, name: str, ranks: Coordinator) -> str:
        """The local folder of a model on the library's hub. All ranks call it together."""


MODEL_LIBRARIES = Registry[ModelLibrary]("model libraries")


def frozen_exceptions(model: Model) -> Exceptions:
    return next(filter(None, (library.frozen_exceptions(model) for library in MODEL_LIBRARIES.parts())), Exceptions())


def fresh_buffers(model: Model) -> dict[str, torch.Tensor]:
    return {name: item for library in MODEL_LIBRARIES.parts() for name, item in library.fresh_buffers(model).items()}
