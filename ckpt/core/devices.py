"""Accelerators: which one a state is on, and host memory that it can copy to and from on its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device | None:
    """The accelerator of the first tensor that is on one. A process's current device need not be its own."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta), None)


@contextlib.contextmanager
def on_device(device: torch.device | None) -> Iterator[None]:
    """Make `device` this thread's current one for a block, without making a context on any other."""
    if device is not None and device.type != "cpu":
        torch.accelerator.set_device_index(device)
    yield


@contextlib.contextmanager
def pinned(memory: torch.Tensor, device: torch.device | None) -> Iterator[bool]:
    """Lock a row of host bytes for a block, if `device` is an accelerator that can. Yields whether it did."""
    is_locked = False
    if device is not None and device.type == "cuda" and len(memory):
        with on_device(device):
            is_locked = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 1)) == 0
    try:
        yield is_locked
    finally:
        if is_locked:
            torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
