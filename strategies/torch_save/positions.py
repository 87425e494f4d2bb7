"""Names the parameters of an optimizer that was saved by position, from the weights that were saved beside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckpt.core.box import Shape
from ckpt.strategies.torch_save.stored_tensor import StoredTensor

_STATISTICS = ("running_mean", "running_var")


def names_by_order(optimizer: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[Any, str] | None:
    """The name of each position, if each group lists its parameters in the model's order and only one choice fits.

    A state dict does not say which of its tensors are buffers or frozen, so the shapes of the optimizer's state decide.
    """
    first_names: dict[StoredTensor, str] = {}
    for name, item in weights.items():
        if isinstance(item, StoredTensor) and _may_train(name, item):
            first_names.setdefault(item, name)
    free = {name: tensor.shape for tensor, name in first_names.items()}
    names: dict[Any, str] = {}
    waiting = [group["params"] for group in optimizer["param_groups"]]
    while waiting:
        undecided = []
        for positions in waiting:
            shapes = [_shape(optimizer["state"].get(position, {})) for position in positions]
            earliest = _first_fit(shapes, list(free.items()))
            if len(earliest) < len(shapes):
                return None
            if earliest != _first_fit(shapes[::-1], list(free.items())[::-1])[::-1]:
                undecided.append(positions)  # The other groups may take away all choices but one.
                continue
            names.update(zip(positions, earliest, strict=True))
            for name in earliest:
                del free[name]
        if len(undecided) == len(waiting):
            return None
        waiting = undecided
    return names


def _may_train(name: str, tensor: StoredTensor) -> bool:
    return (tensor.dtype.is_floating_point or tensor.dtype.is_complex) and not name.endswith(_STATISTICS)


def _shape(fields: Mapping[str, Any]) -> Shape | None:
    """The shape of the parameter with this state. None if the state does not tell, as when it is factored or empty."""
    shapes = {item.shape for item in fields.values() if isinstance(item, StoredTensor) and item.shape}
    return shapes.pop() if len(shapes) == 1 else None


def _first_fit(shapes: Sequence[Shape | None], weights: Sequence[tuple[str, Shape]]) -> list[str]:
    """The earliest weights that have these shapes in this order, as far as there are any."""
    names: list[str] = []
    for name, shape in weights:
        if len(names) < len(shapes) and shapes[len(names)] in (None, shape):
            names.append(name)
    return names
