"""How much room a run needs on each node's disk, and whether it has that. This is worked out at a job's first save."""

from __future__ import annotations

import contextlib
import logging
import shutil
import socket
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.filesize import decimal

from ckpt.core.errors import CheckpointWarning
from ckpt.core.host_memory import free_memory
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.retention import Retention
from ckpt.manager.tiers.holders import Nodes
from ckpt.storage import Storage
from ckpt.storage.local import mounts

log = logging.getLogger("ckpt")


class _Disk(NamedTuple):
    name: str
    room: int
    """What is free, and what the run takes up already."""
    is_memory: bool


class _Verdict(NamedTuple):
    """Whether the room is enough, on the node that is worst off."""

    message: str
    is_memory: bool
    is_tight: bool
    is_hopeless: bool


def check_room(
    local: Storage,
    nbytes: int,
    nodes: Nodes,
    receivers: Mapping[int, Sequence[int]],
    retention: Retention,
    ranks: Coordinator,
) -> str | None:
    """Log or warn of the room that the run needs, given that this rank writes `nbytes` of each step.

    Returns the reason for refusing the save, if a node has no room even for one step.
    """

    def judge(reports: list[tuple[int, _Disk | None]]) -> _Verdict | None:
        copies: Counter[int] = Counter()
        for rank, others in receivers.items():
            copies.update(dict.fromkeys(others, reports[rank][0]))
        sizes = [
            (disk, sum(reports[rank][0] for rank in members), sum(copies[rank] for rank in members))
            for leader, members in nodes.items()
            if (disk := reports[leader][1]) is not None
        ]
        worst = max(sizes, key=lambda node: sum(node[1:]) / max(node[0].room, 1), default=None)
        return worst and _verdict(*worst, retention, bool(copies))

    verdict = ranks.decide("measuring local_dir", (nbytes, _measure(local) if ranks.rank in nodes else None), judge)
    if verdict is None or verdict.is_hopeless:
        return verdict and verdict.message
    if verdict.is_tight:
        warnings.warn(verdict.message, CheckpointWarning, stacklevel=2)
    elif verdict.is_memory and ranks.rank == 0:
        log.log(logging.WARNING if retention.keeps_all else logging.INFO, "%s", verdict.message)
    return None


def _verdict(disk: _Disk, own: int, copies: int, retention: Retention, has_peers: bool) -> _Verdict:
    # Beside the kept ones: one is being written, one uploaded, one copied, and one is the last that is protected.
    count = (retention.keep_last or 1) + (retention.keep_best or 0) + 2 + 2 * has_peers
    need = count * (own + copies)
    size = decimal(own + copies) + (f", of which {decimal(copies)} are other nodes' copies" if copies else "")
    growth = "each step stays, so that grows with every save. Set keep_last"
    more = (
        growth if retention.keeps_all else "the steps that keep_every keeps come on top" if retention.keep_every else ""
    )
    message = (
        f"local_dir {disk.name} needs up to {decimal(need)}{' of memory' * disk.is_memory}, and has "
        f"{decimal(disk.room)}. A step takes {size}, and up to {count} are there at once{more and '; ' + more}."
    )
    advice = " Make room, choose another local_dir, or keep fewer steps or copies." * (need > disk.room)
    return _Verdict(message + advice, disk.is_memory, need > disk.room, own + copies > disk.room)


def _measure(local: Storage) -> _Disk | None:
    with contextlib.suppress(OSError):
        usage, is_memory = shutil.disk_usage(local.url), mounts.file_system_type(local.url) == "tmpfs"
        free = min(usage.free, free_memory()) if is_memory else usage.free
        if usage.total:  # Some mounts do not say.
            taken = sum(info.size for info in local.walk().values())
            return _Disk(f"{local.url} on {socket.gethostname()}", free + taken, is_memory)
    return None
