"""Finds the weight map for a model or a checkpoint whose tensors are not laid out as Hugging Face's weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from ckpt.core.errors import CheckpointError
from ckpt.core.plugins import Registry
from ckpt.distributed.coordinator import Coordinator
from ckpt.state.tensors import LocalTensor
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.mapped import MappedCheckpoint


class MappedModel(NamedTuple):
    """A live model under Hugging Face's names."""

    views: dict[str, LocalTensor]
    """What this rank holds of each weight."""
    required: set[str]
    """The weights that must be on some rank."""
    ties: dict[str, str]


class WeightMapper(Protocol):
    """Knows one framework's layouts. For any other, its methods return None."""

    def map_live(self, chunks: Sequence[nn.Module], config: Any, ranks: Coordinator) -> MappedModel | None: ...

    def map_stored(self, checkpoint: Checkpoint, config: Callable[[], Any]) -> MappedCheckpoint | None: ...


WEIGHT_MAPPERS = Registry[WeightMapper]("weight mappers")


def with_huggingface_names(checkpoint: Checkpoint, config: Callable[[], Any]) -> tuple[Checkpoint, Sequence[str]]:
    """The checkpoint, through a map if it needs one, and notes for the user. Only a map asks for the `config`."""
    mapped = next(filter(None, (mapper.map_stored(checkpoint, config) for mapper in WEIGHT_MAPPERS.parts())), None)
    return (checkpoint, ()) if mapped is None else (mapped, mapped.notes)


def chunks_of(models: Any) -> list[nn.Module]:
    chunks = list(models) if isinstance(models, list | tuple | nn.ModuleList) else [models]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise CheckpointError(f"Pass a model or the list of this rank's chunks, not {models!r:.80}.")
    return chunks
