"""Accelerators: which one a state is on, and host memory that it can copy to and from on its own.

A thread's current device is 0 until it is set, and CUDA makes a context of some hundred MB on it whenever a stream,
an event or a sync of another device switches back. So all of those are used inside `on_device`, on every thread.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ckpt.core.compat.runtime import devices_in_use
from ckpt.core.memory import host_bytes

log = logging.getLogger("ckpt")

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for all devices of the process.


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device | None:
    """The accelerator of the first tensor that is on one. A process's current device need not be its own."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta), None)


def devices_of(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """The accelerators that these tensors are on, in the order in which they first appear."""
    return list({tensor.device: None for tensor in tensors if not tensor.is_cpu and not tensor.is_meta})


@contextlib.contextmanager
def on_device(device: torch.device | None) -> Iterator[None]:
    """Make `device` this thread's current one for a block, without making a context on any other."""
    with torch.accelerator.device_index(None if device is None or device.type == "cpu" else device.index):
        yield


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for all that is queued on these devices."""
    for device in devices:
        with on_device(device):
            torch.accelerator.synchronize(device)


def wait_for_transfers(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for copies with `non_blocking=True` to or from these tensors. Only pinned ones can have any under way."""
    if (devices := devices_in_use()) and any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
        synchronize(devices)


def on_devices_of(old: Any, new: Any) -> Any:
    """A loaded value, with each of its tensors on the device of the one that it replaces. Its containers are changed.

    Items beyond the end of an old sequence go where its last one is.
    """
    if isinstance(new, torch.Tensor):
        is_elsewhere = isinstance(old, torch.Tensor) and old.device != new.device and not old.is_meta
        return new.to(old.device) if is_elsewhere else new
    if isinstance(new, dict) and isinstance(old, dict):
        for name in new.keys() & old.keys():
            new[name] = on_devices_of(old[name], new[name])
    elif isinstance(new, list | deque | tuple) and isinstance(old, list | deque | tuple) and old:
        items = [on_devices_of(old[min(position, len(old) - 1)], item) for position, item in enumerate(new)]
        if any(item is not loaded for item, loaded in zip(items, new, strict=True)):
            if isinstance(new, tuple):
                return getattr(new, "_make", tuple)(items)
            new.clear()
            new.extend(items)
    return new


@contextlib.contextmanager
def pinned(memory: torch.Tensor, device: torch.device | None) -> Iterator[bool]:
    """Lock a row of host bytes for a block, if `device` is an accelerator that can. Yields whether it did.

    Torch's own pinned allocator would round the size up to a power of two, and keep the memory afterwards. The caller
    waits for its copies before it leaves the block.
    """
    cudart = getattr(getattr(torch, device.type, None), "cudart", None) if device and len(memory) else None
    if cudart is None:
        yield False
        return
    with on_device(device):
        if failure := int(cudart().cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE)):
            _forget_failure(device)
            _warn_of_pageable(failure)
    owner = os.getpid()
    try:
        yield not failure
    finally:
        # The collector also gets here: in a forked data loader's worker, and at exit. Neither can call CUDA.
        if not failure and os.getpid() == owner and not sys.is_finalizing():
            with on_device(device):
                if int(cudart().cudaHostUnregister(memory.data_ptr())):
                    _forget_failure(device)


def _forget_failure(device: torch.device | None) -> None:
    """Clear the error of a failed CUDA call, by running the kernel that raises it. Torch has no other way."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)


@functools.cache
def _warn_of_pageable(failure: int) -> None:
    log.warning(
        "Host memory could not be pinned (CUDA error %d), so copies to and from the GPU are slower, and overlap=True "
        "hides none of them. Check the node's free memory, and the container's limit on locked memory.",
        failure,
    )


class Scratch(contextlib.ExitStack):
    """A row of host bytes for each thread that asks, pinned for `device` until the `with` block ends."""

    def __init__(self, least_bytes: int, device: torch.device | None) -> None:
        super().__init__()
        self._least_bytes, self._device, self._own = least_bytes, device, threading.local()

    def take(self, size: int) -> torch.Tensor:
        """At least `size` bytes. The thread must be done with those that it took before."""
        own = self._own
        if not hasattr(own, "pin"):
            own.pin, own.memory = self.enter_context(contextlib.ExitStack()), None
        if own.memory is None or len(own.memory) < size:
            own.pin.close()
            own.memory = host_bytes(max(size, self._least_bytes))
            own.pin.enter_context(pinned(own.memory, self._device))
        memory: torch.Tensor = own.memory
        return memory
