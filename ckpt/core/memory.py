"""Tensors as memory: their bytes, and copies that work for every dtype."""

from __future__ import annotations

from functools import lru_cache

import torch

from ckpt.core.dtypes import ITEMSIZE

TORCH_DTYPE: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEMSIZE if hasattr(torch, name)}
DTYPE_NAME = {dtype: name for name, dtype in TORCH_DTYPE.items()}

_SAMPLES = 509  # A prime, so that the samples do not fall in step with a tensor's rows.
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
    return flat_bytes(tensor).numpy().data


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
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


def carve(buffer: torch.Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor that lives in a row of bytes, from `start` on."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return buffer[start : start + size].view(dtype).view(shape)


def aligned(size: int) -> int:
    """Rounded up so that a tensor of any dtype can start after it."""
    return -(-size // 64) * 64
