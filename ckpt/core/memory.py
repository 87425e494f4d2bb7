"""Tensors as memory: their bytes, and copies that work for every dtype."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ckpt.core.box import Box
from ckpt.core.buffers import page_buffer
from ckpt.core.compat.tensors import foreach_copy, local_tensor
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError


class _Dtypes(dict[str, torch.dtype]):
    def __missing__(self, name: str) -> torch.dtype:
        ITEMSIZE[name]  # A KeyError, unless a newer torch may know the name.
        raise CheckpointError(
            f"The checkpoint holds the dtype {name}, which torch {torch.__version__} lacks. Upgrade torch, or leave "
            "those keys out with select=."
        )


_ALL_DTYPES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
DTYPE_NAME = {dtype: name for dtype, name in _ALL_DTYPES.items() if not name.startswith(("qint", "quint"))}
"""Every dtype of the installed torch whose tensors are plain memory."""
TORCH_DTYPE = _Dtypes({name: dtype for dtype, name in DTYPE_NAME.items()})
ITEMSIZE.update({name: dtype.itemsize for name, dtype in TORCH_DTYPE.items()})

_SAMPLES = 509  # A prime, so that the samples do not fall in step with a tensor's rows.
_Memory: Any = ctypes.c_char * sys.maxsize
_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a dtype that every kernel supports and that compares bit by bit."""
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.dtype == torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGER[tensor.itemsize])


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced elements, the first and the last among them, as integers."""
    integers = as_integers(tensor)
    return integers.take(_sample_positions(integers.numel(), integers.device))


@lru_cache(maxsize=256)
def _sample_positions(numel: int, device: torch.device) -> torch.Tensor:
    return torch.arange(_SAMPLES, device=device) * (numel - 1) // (_SAMPLES - 1)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is exactly its elements, in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a dense tensor as one row of bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The elements in row-major order: the tensor's own memory if it is dense and on the CPU, else a copy."""
    if not (tensor.is_cpu and is_dense(tensor)):
        tensor = copy(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), tensor)
    memory = _Memory.from_address(tensor.data_ptr())  # A view through NumPy would make the tensor unresizable for good.
    memory.owner = tensor
    return memoryview(memory).cast("B")[: tensor.nbytes]


def block_views(tensor: torch.Tensor, max_numel: int) -> list[torch.Tensor]:
    """Views of at most `max_numel` elements each, which follow each other in row-major order."""
    if tensor.numel() <= max_numel:
        return [tensor]
    whole = Box.whole(tensor.shape)
    return [tensor[block.slices(whole)] for block in whole.blocks(max_numel)]


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether the tensor reaches past its storage, as it does once an offloader has resized that."""
    size, start = tensor.untyped_storage().nbytes(), tensor.storage_offset()
    if tensor.is_contiguous():
        return size < tensor.nbytes + (start and start * tensor.itemsize) and tensor.numel() > 0
    last = start + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return size < (last + 1) * tensor.itemsize


def dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its dimensions, from the outermost in memory to the innermost."""
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim]))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, and any other tensor itself."""
    return local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def storage_address(tensor: torch.Tensor) -> int:
    """The address of the allocation behind a tensor. 0 for a sparse one, or a subclass with no memory of its own."""
    local = local_of(tensor)
    try:
        return local.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def first_bytes(tensor: torch.Tensor) -> bytes:
    """Up to a cache line from the start of a CPU tensor, at almost no cost."""
    size = min(tensor.nbytes, 64 if tensor.is_contiguous() else tensor.itemsize)
    return ctypes.string_at(tensor.data_ptr(), size)


def host_bytes(size: int) -> torch.Tensor:
    """A row of bytes that go back to the system when they are freed, where malloc would keep them."""
    return torch.frombuffer(page_buffer(size), dtype=torch.uint8)


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """`target.copy_(source)` for every dtype. It costs nothing if the two are the same dense memory."""
    if (
        target.data_ptr() == source.data_ptr()
        and target.dtype == source.dtype
        and is_dense(target)
        and is_dense(source)
    ):
        return target  # Torch would refuse if the two differ in the stride of an axis of length one.
    try:
        target.copy_(source, non_blocking)
    except NotImplementedError:
        # Torch has no copy kernel for its packed and sub-byte dtypes.
        if target.dtype != source.dtype:
            raise
        as_integers(target).copy_(as_integers(source), non_blocking)
    return target


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], non_blocking: bool = False) -> None:
    try:
        foreach_copy(targets, sources, non_blocking)
    except NotImplementedError:
        for target, source in zip(targets, sources, strict=True):
            copy(target, source, non_blocking)


def carve(buffer: torch.Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor that lives in a row of bytes, from `start` on."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return buffer[start : start + size].view(dtype).view(shape)


def aligned(size: int) -> int:
    """Rounded up so that a tensor of any dtype can start after it."""
    return -(-size // 64) * 64
