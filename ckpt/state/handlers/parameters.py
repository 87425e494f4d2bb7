"""The model's parameters, as they lie in the tensors that an optimizer steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ckpt.core.box import Shape, boxes_of_range
from ckpt.core.plugins import Registry
from ckpt.state.tensors import ALL_RANKS, LocalTensor


class FlatRange(NamedTuple):
    """`size` elements of a flattened parameter, from `start` on, lie in a local tensor from `position` on."""

    position: int
    start: int
    size: int
    scope: int = ALL_RANKS
    """The ranks among which equal ranges are replicas, as in `LocalTensor.scope`."""

    def view(self, tensor: torch.Tensor, shape: Shape) -> LocalTensor:
        row, position, pieces = tensor.detach().view(-1), self.position, []
        for box in boxes_of_range(shape, self.start, self.start + self.size):
            pieces.append((box, row[position : position + box.numel].view(box.shape)))
            position += box.numel
        return LocalTensor(tensor.dtype, shape, pieces, scope=self.scope)


@dataclass(slots=True)
class ParamInfo:
    """One parameter of the bare model. An optimizer's tensor holds one, or with FSDP1's flat ones, many."""

    keys: dict[str, str]
    """Its names, several if it is tied, each with its key in the state."""
    shape: Shape
    range: FlatRange | None = None

    @property
    def name(self) -> str:
        return next(iter(self.keys))


def have_names(params: Sequence[ParamInfo], names: Sequence[str]) -> bool:
    """Whether these are exactly the parameters with these names, in this order."""
    return len(params) == len(names) and all(name in param.keys for param, name in zip(params, names, strict=True))


class Partitioned(Protocol):
    """Stands for a module whose parameters lie in flat partitions. Names still include the wrappers' attributes."""

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor, Shape, FlatRange | None]]:
        """Each name, the tensor that an optimizer steps for it, its true shape, and where it lies in that tensor."""

    def state_dict(self) -> dict[str, Any]: ...

    def reshard(self) -> None:
        """Drop the gathered copies of parameters, before a load."""

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Restore what is not a tensor, such as extra state. The tensors have already been filled in place."""


class Partitioner(Protocol):
    """A library that wraps a model in an engine, which holds it as `module`, and partitions its parameters."""

    def is_engine(self, module: nn.Module) -> bool: ...

    def view(self, module: nn.Module) -> Partitioned | None: ...

    def optimizer_and_scheduler(self, model: object) -> tuple[Any, Any] | None:
        """An engine's own optimizer and scheduler, or None for another model. Raises if its mode cannot be saved."""


PARTITIONERS = Registry[Partitioner]("partitioners")
