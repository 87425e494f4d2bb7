"""How much memory this process may still take."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """What the host has available, or less under the limit of a container or a Slurm job."""
    try:
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        free = [int(fields["MemAvailable"].split()[0]) << 10]
        groups = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except (OSError, KeyError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    for controllers, path in groups:
        if controllers in ("", "memory"):  # Versions 2 and 1 of cgroups.
            limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for group in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError, KeyError):  # No limit reads "max".
                    folder = _CGROUPS / controllers / group.relative_to("/")
                    usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    free.append(int((folder / limit).read_text()) - int(usage[used]))
    return min(free)
