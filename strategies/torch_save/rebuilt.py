"""Stand-ins for pickled objects, and the values that are rebuilt from some of them once they are asked for."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ckpt.core import limits
from ckpt.core.compat.tensors import quantized
from ckpt.core.errors import CheckpointError
from ckpt.strategies.torch_save.stored_tensor import StoredTensor

_CODES = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


class StandIn:
    """Takes the place of a pickled class or function, and only records what it is given."""

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> StandIn:
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def fields(self) -> dict[str, Any]:
        """The attributes of an object that was pickled in the default way, with or without slots."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {name: item for part in parts for name, item in (part or {}).items()}


def stand_in(name: str) -> type[StandIn]:
    return type(name, (StandIn,), {})


class Rebuilt(StandIn):
    """A stand-in for a value that is safe to make after the unpickling, but not to hand to the pickle."""

    def tensors(self) -> list[StoredTensor]:
        """Those that `resolve` reads."""
        return []

    def resolve(self) -> Any:
        raise NotImplementedError


class Dtype(Rebuilt):
    """A NumPy dtype. The real class would take its flags from the pickle, and could treat bytes as pointers."""

    def resolve(self) -> np.dtype[Any]:
        dtype = np.dtype(str(self.args[0]))
        if dtype.kind not in "biufcSU":
            raise CheckpointError(f"A pickled NumPy array has the dtype {dtype}. Only numbers and text can be read.")
        return dtype.newbyteorder(self.state[1])


class Range(Rebuilt):
    """A range. A real one could be handed to `list`, which would fill the memory from a few bytes."""

    __hash__ = None  # type: ignore[assignment]

    def resolve(self) -> range:
        return range(*self.args)


class Array(Rebuilt):
    """A NumPy array. A real one could be handed to `list` too, with any number of empty rows."""

    def resolve(self) -> np.ndarray[Any, Any]:
        version, shape, dtype, fortran, data = self.state
        array = np.empty(0, np.uint8)
        array.__setstate__((version, shape, Dtype.resolve(dtype), fortran, data))
        return np.array(array)


class SparseTensor(Rebuilt):
    def tensors(self) -> list[StoredTensor]:
        return [part for part in self.args[1] if isinstance(part, StoredTensor)]

    def resolve(self) -> torch.Tensor:
        layout, parts = self.args
        if layout != str(torch.sparse_coo):
            raise CheckpointError("Of the sparse layouts in a pickle, only COO is read. Name the rest with select=.")
        indices, values = (tensor.load() for tensor in self.tensors())
        tensor = torch.sparse_coo_tensor(indices, values, limits.checked_shape(parts[2]), check_invariants=True)
        return tensor.coalesce() if parts[3:] == (True,) else tensor


class QuantizedTensor(Rebuilt):
    def tensors(self) -> list[StoredTensor]:
        """The codes, and the scales and zero points if each channel has its own."""
        (record, dtype), start, shape, strides, parameters = self.args[:5]
        codes = StoredTensor(record, _CODES[dtype], tuple(shape), tuple(strides), start)
        return [codes, *(part for part in parameters if isinstance(part, StoredTensor))]

    def resolve(self) -> torch.Tensor:
        (scheme, *parameters), loaded = self.args[4], [tensor.load() for tensor in self.tensors()]
        if scheme is torch.per_tensor_affine:
            return quantized("per_tensor", *loaded, *parameters)
        return quantized("per_channel", *loaded, parameters[-1])
