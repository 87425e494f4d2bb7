"""How a block reaches the other ranks that want it."""

import torch
import torch.distributed as dist

from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.transport.base import Transfer, Transport
from ckpt.distributed.transport.point_to_point import PointToPoint

__all__ = ["Transfer", "Transport", "open_transport"]


def open_transport(
    ranks: Coordinator,
    *,
    group: dist.ProcessGroup | None = None,
    device: torch.device | None = None,
    bucket_bytes: int = 16 << 20,
) -> Transport:
    """The transport for a call on several ranks. `group` holds the same ranks, and stands in for the call's own.

    `device` is where the data mostly is. It travels from there if the group can send it.
    """
    group = group or ranks.context.group
    assert group is not None
    return PointToPoint(group, ranks.timeout, device, bucket_bytes)
