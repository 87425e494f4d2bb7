"""What the kernel has counted of the ranks' memory and I/O. All ranks call these together."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.ranks import on_each_rank


@contextmanager
def extra_memory(megabytes: list[float]) -> Iterator[None]:
    """Append the most that any rank's resident set rose during the block, by the kernel's high-water mark."""
    ctypes.CDLL(None).malloc_trim(0)  # Or what the contender before has freed would be this one's at no cost.
    Path("/proc/self/clear_refs").write_text("5")
    start = counter("status", "VmRSS")
    yield
    megabytes.append(max(on_each_rank(counter("status", "VmHWM") - start)) * 1024 / 1e6)


@contextmanager
def bytes_read(megabytes: list[float]) -> Iterator[None]:
    """Append what all ranks asked for or what the disk gave them, whichever is more."""
    start = {field: counter("io", field) for field in ("rchar", "read_bytes")}
    yield
    megabytes.append(max(sum(on_each_rank(counter("io", field) - first)) for field, first in start.items()) / 1e6)


@contextmanager
def bytes_written(megabytes: list[list[float]]) -> Iterator[None]:
    """Append what each rank sent to the disk."""
    start = counter("io", "write_bytes")
    yield
    megabytes.append(on_each_rank((counter("io", "write_bytes") - start) / 1e6))


def counter(file: str, field: str) -> int:
    return int(re.findall(rf"^{field}:\s+(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[0])
