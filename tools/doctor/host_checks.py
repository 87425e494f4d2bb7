"""Checks of what the ranks need from their hosts and from the network between them."""

from __future__ import annotations

import resource

import torch
import torch.distributed as dist

from ckpt.core.devices import on_device
from ckpt.core.errors import CheckpointError
from ckpt.tools.doctor.findings import Verdict
from ckpt.tools.doctor.supervisor import within
from ckpt.tools.doctor.team import Team


def open_files(ranks: int) -> Verdict:
    """Checks the limit on open files. The store's host has a socket of torch's and up to three of ckpt's per rank."""
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], 4 * ranks + 256
    if limit == resource.RLIM_INFINITY or limit >= needed:
        return Verdict("ok", f"rank 0's host allows the {needed} that a job of this size may need")
    detail = f"rank 0's host allows {limit}, and a job of this size may need {needed}"
    return Verdict("warning", detail, f"Run `ulimit -n {needed}` before torchrun.")


def network(team: Team, device: torch.device) -> Verdict:
    """The first use of the process group, which tells a broken network from a fault of a load."""
    if f"{device.type}:" not in dist.get_backend_config():
        device = torch.device("cpu")

    def add_up() -> bool:
        with on_device(device):
            ones = torch.ones(1, dtype=torch.int32, device=device)
            dist.all_reduce(ones)
            return int(ones) == team.size

    def is_right() -> bool:
        try:
            return within(team.timeout, add_up)  # NCCL connects here, and may block for ever.
        except TimeoutError:
            raise CheckpointError(f"An all-reduce over {team.backend} did not end in {team.timeout:g} s.") from None

    if team.agree("the network", is_right, all):
        return Verdict("ok", f"an all-reduce over {team.backend} is right on every rank")
    return Verdict("failed", "an all-reduce gave a wrong sum", "Do not train here. Have the devices and links tested.")
