"""Gloo's and NCCL's communicators, made directly.

`new_group` must be called by every rank of the job, in one order, and cannot be given up halfway. These are known to
nothing but their owner, so any set of ranks can make one, on any thread.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ckpt.core.compat import private

Backend = Any

CAN_BE_NON_BLOCKING = torch.__version__ >= "2.11"
"""Earlier, torch's watchdog races with a non-blocking launch, and NCCL hangs at random (pytorch#170424)."""
_FEATURE = "Sending tensors between ranks"
_NEVER = timedelta(days=20)  # The owner keeps the deadlines. At one of its own, NCCL's watchdog ends the process.


@private(_FEATURE)
def new_gloo(store: dist.Store, rank: int, size: int) -> Backend:
    """A gloo communicator in which two ranks connect at their first message, and not all pairs at the start."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    devices = [gloo.create_device(interface=name, lazy_init=True) for name in interfaces]
    options._devices = devices or [gloo.create_default_device(lazy_init=True)]
    options._timeout = _NEVER
    return gloo(store, rank, size, options)


@private(_FEATURE)
def new_nccl(store: dist.Store, rank: int, size: int, device: torch.device) -> Backend:
    """One communicator for all operations. Only a non-blocking one can be aborted while it connects."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    if CAN_BE_NON_BLOCKING and "TORCH_NCCL_USE_COMM_NONBLOCKING" not in os.environ:
        options.config.blocking = 0
    options._timeout = _NEVER
    backend = nccl(store, rank, size, options)
    backend.eager_connect_single_device(device)
    return backend


@private(_FEATURE)
def send_and_receive(
    backend: Backend, sends: Sequence[tuple[torch.Tensor, int]], receives: Sequence[tuple[torch.Tensor, int]]
) -> list[dist.Work]:
    """Launch messages as one batch, so that none waits for another. Each is a tensor and a peer."""
    if backend.supports_coalescing:
        backend._start_coalescing()
    works = [backend.recv([tensor], peer, 0) for tensor, peer in receives]
    works += [backend.send([tensor], peer, 0) for tensor, peer in sends]
    return [backend._end_coalescing()] if backend.supports_coalescing else works


@private(_FEATURE)
def all_gather(backend: Backend, rows: torch.Tensor, rank: int) -> dist.Work:
    """Launch an all-gather in place: each rank has filled its own row."""
    work: dist.Work = backend._allgather_base(rows.view(-1), rows[rank])
    return work
