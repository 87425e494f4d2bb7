"""How many bytes each rank tries: enough to measure, and little enough for the space, the memory and a minute."""

from __future__ import annotations

import contextlib
import shutil

import torch
from rich.filesize import decimal

from ckpt.core.compat.runtime import free_device_bytes
from ckpt.core.host_memory import free_memory
from ckpt.storage import Storage
from ckpt.tools.doctor.findings import RAW_READ, RAW_WRITE, Speed, Verdict
from ckpt.tools.doctor.raw import RawFile
from ckpt.tools.doctor.sample import UNIT, Sample
from ckpt.tools.doctor.team import Team

_FIRST, _MOST = 1 << 20, 1 << 30
_PASS_SECONDS = 2.0  # The trials move the data about a dozen times.
_GROWTH = 8


def measure_storage(team: Team, folder: Storage, device: torch.device, ranks_on_host: int, size: int | None) -> Verdict:
    """The raw speeds, at the share that the trials are to use. Without a `size`, that grows while time allows."""
    limit: int = team.agree(
        "sizing", lambda: room(folder, team.size, ranks_on_host, device), lambda each: min(size or _MOST, *each)
    )
    file = team.own(RAW_WRITE, lambda: RawFile(folder, f"raw{team.rank}"))

    def passes(share: int) -> tuple[float, float, float]:
        team.own(RAW_WRITE, file.delete)
        write = team.time(RAW_WRITE, lambda: file.write(share))
        team.own(RAW_READ, file.evict)
        read = team.time(RAW_READ, lambda: file.read(share))
        # Where the ranks outnumber the cores, making the values takes longer than storing them.
        fill = 0 if size else team.time("sizing", lambda: Sample("rows", share, team.rank, team.size, device).fill(1))
        return write, read, fill

    share = rounded(limit if size else min(_FIRST, limit))
    while larger := next_share(share, max(seconds := passes(share)), limit):
        share = larger
    team.own(RAW_WRITE, file.delete)
    speeds = {RAW_WRITE: Speed(share * team.size, seconds[0]), RAW_READ: Speed(share * team.size, seconds[1])}
    reason = ", for lack of free space or memory" if share == rounded(limit) < rounded(size or _MOST) else ""
    return Verdict("ok", f"the trials use {decimal(share)} on each rank{reason}", speeds=speeds)


def room(folder: Storage, ranks: int, ranks_on_host: int, device: torch.device) -> int:
    """The largest share that leaves at least half of the free space and memory alone."""
    # A host holds the state, its staged copy and a load's buffers, and a file system in memory the files too.
    limits = [free_memory() // (8 * ranks_on_host)]
    if folder.is_local and (usage := shutil.disk_usage(folder.url)).total:  # Some mounts report no size.
        limits.append(usage.free // (4 * ranks))  # A save over a checkpoint holds both for a moment.
    if device.type != "cpu":
        with contextlib.suppress(AttributeError):  # Not every kind of accelerator says.
            limits.append(free_device_bytes() // 4)
    return min(limits)


def next_share(share: int, seconds: float, limit: int) -> int | None:
    """The share to try after one that took `seconds` for a pass, or None if that one will do."""
    grown = rounded(min(int(share * min(_PASS_SECONDS / max(seconds, 1e-9), _GROWTH)), limit))
    return grown if grown >= 1.5 * share or share < grown == rounded(limit) else None


def rounded(share: int) -> int:
    return max(share // UNIT, 1) * UNIT
