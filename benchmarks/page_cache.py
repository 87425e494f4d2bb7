"""Put a checkpoint's files in a known state before a timed load. All ranks call these together."""

import os
import shutil
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import torch.distributed as dist


def evict(checkpoint: Path) -> None:
    for file in _my_files(checkpoint):
        os.fsync(file.fileno())  # The kernel drops only clean pages.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def flush(checkpoint: Path) -> None:
    for file in _my_files(checkpoint):
        os.fsync(file.fileno())


def size(checkpoint: Path) -> int:
    return sum(path.stat().st_size for path in checkpoint.rglob("*") if path.is_file())


def warm(checkpoint: Path) -> None:
    """Read every file, since a save or load by direct I/O leaves nothing in the cache."""
    buffer = bytearray(4 << 20)
    for file in _my_files(checkpoint):
        while file.readinto(buffer):
            pass


def delete(checkpoint: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0 and checkpoint.exists():
        shutil.rmtree(checkpoint)
        os.sync()  # Or the next contender's fsync would pay for this deletion.
    dist.barrier()


def _my_files(checkpoint: Path) -> Iterator[BufferedReader]:
    dist.barrier()
    paths = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    for path in paths[dist.get_rank() :: dist.get_world_size()]:
        with path.open("rb") as file:
            yield file
