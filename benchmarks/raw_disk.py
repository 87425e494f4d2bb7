"""The hardware's limit: the same bytes moved with no format, checksum, packing or coordination."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.contenders import Contender, Wait
from benchmarks.workloads import State

REQUEST_BYTES = 4 << 20
REQUESTS_IN_FLIGHT = 4


class PackedState:
    """Page-aligned memory, as direct I/O needs, with a view for each local tensor of a state."""

    def __init__(self, state: State) -> None:
        tensors = [tensor.to_local() for tensor in state.values()]
        sizes = [tensor.nbytes for tensor in tensors]
        padding = -sum(sizes) % mmap.PAGESIZE
        memory = mmap.mmap(-1, sum(sizes) + padding, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)  # Fewer pages to pin, and fewer segments in a request.
        self.bytes = memoryview(memory)
        # Zeroing takes the page faults now, off the clock.
        pieces = torch.frombuffer(memory, dtype=torch.uint8).zero_()[: sum(sizes)].split(sizes)
        self.views = [piece.view(like.dtype).view(like.shape) for piece, like in zip(pieces, tensors, strict=True)]


class RawDisk(Contender):
    """`O_DIRECT` between one file and memory that is already packed. Its stall is a plain copy into reused memory."""

    measures = ("save", "cold load", "async stall")

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.tensors = [tensor.to_local() for tensor in state.values()]
        self.outgoing, self.incoming = PackedState(state), PackedState(state)
        self.pool = ThreadPoolExecutor(REQUESTS_IN_FLIGHT)
        self._copy()

    def save(self, path: Path) -> None:
        path.mkdir(exist_ok=True)
        with open(path / f"rank{dist.get_rank()}.bin", "wb", buffering=0, opener=_open_direct) as file:
            # Writes that grow a file take its lock in turn.
            os.posix_fallocate(file.fileno(), 0, len(self.outgoing.bytes))
            self._transfer(os.pwritev, file.fileno(), self.outgoing.bytes)
            os.fsync(file.fileno())

    def async_save(self, path: Path) -> Wait:
        self._copy()
        return lambda: None

    def load(self, target: State, path: Path) -> None:
        with open(path / f"rank{dist.get_rank()}.bin", "rb", buffering=0, opener=_open_direct) as file:
            self._transfer(os.preadv, file.fileno(), self.incoming.bytes)

    def unpack(self, target: State) -> None:
        for tensor, view in zip(target.values(), self.incoming.views, strict=True):
            tensor.to_local().copy_(view)
            view.fill_(torch.nan)  # Or the next load would pass its check on these bytes.

    def _copy(self) -> None:
        for view, tensor in zip(self.outgoing.views, self.tensors, strict=True):
            view.copy_(tensor)

    def _transfer(self, call: Callable[[int, list[memoryview], int], int], descriptor: int, memory: memoryview) -> None:
        def request(offset: int) -> int:
            return call(descriptor, [memory[offset : offset + REQUEST_BYTES]], offset)

        moved = sum(self.pool.map(request, range(0, len(memory), REQUEST_BYTES)))
        if moved != len(memory):
            raise OSError(f"direct I/O moved {moved} of {len(memory)} bytes")


def _open_direct(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_DIRECT, 0o644)
