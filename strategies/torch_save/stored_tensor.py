"""A tensor that `torch.save` wrote, described without being read."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from ckpt.core import limits
from ckpt.core.box import Box, Shape
from ckpt.core.buffers import page_buffer
from ckpt.core.manifest import BLOCK_BYTES
from ckpt.core.memory import bytes_of, carve, copy
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.block_reads import BlockRead, read_blocks
from ckpt.strategies.foreign import PlainFile, row_major_reads


class StoredBytes(Protocol):
    """A storage in a file. Finding its offset may take a read."""

    @property
    def file(self) -> PlainFile: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def crc32(self) -> int:
        """As the archive lists it, which is 0 if torch was told not to compute it."""


@dataclass(frozen=True)
class StoredTensor:
    """A strided view of stored bytes. Tied tensors are equal."""

    storage: StoredBytes
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    start: int
    """In elements, like the strides."""

    def __post_init__(self) -> None:
        limits.checked_shape(self.shape)
        if any(type(n) is not int or not 0 <= n < 2**63 for n in (*self.strides, self.start)):
            raise ValueError("a tensor's shape, strides or offset are not counts")
        if self.span and (self.start + self.span) * self.dtype.itemsize > self.storage.nbytes:
            raise ValueError(f"a tensor of shape {self.shape} reaches beyond its storage")
        if self.nbytes > max(self.storage.nbytes, limits.UNBACKED_BYTES):  # A stride of 0 repeats one element.
            raise ValueError(f"a tensor of shape {self.shape} claims more bytes than its storage holds")

    def __setstate__(self, state: object) -> None:
        raise ValueError("a tensor has no state")  # A pickle could otherwise get round the checks above.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """How many stored elements lie from its first to its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + 1

    @property
    def offset(self) -> int:
        """Where its first element is in the file."""
        return self.storage.offset + self.start * self.dtype.itemsize

    @property
    def is_row_major(self) -> bool:
        return all(n == 1 or self.strides[d] == math.prod(self.shape[d + 1 :]) for d, n in enumerate(self.shape))

    def fingerprint(self) -> tuple[torch.dtype, Shape, int]:
        """The dtype, the shape and the data's CRC. For a whole storage, the archive's directory already has that."""
        crc = self.storage.crc32
        if not (crc and self.is_row_major and self.nbytes == self.storage.nbytes):
            crc = 0
            for block in Box.whole(self.shape).blocks(BLOCK_BYTES // self.dtype.itemsize):
                crc = zlib.crc32(bytes_of(self.narrow(block).load()), crc)
        return self.dtype, self.shape, crc

    def equals(self, other: StoredTensor) -> bool:
        """Compare by checksum. Replicas are usually the same view of equal storages, which takes no read to tell."""
        mine, theirs = ((t.storage.crc32, t.dtype, t.shape, t.strides, t.start) for t in (self, other))
        return self is other or (bool(mine[0]) and mine == theirs) or self.fingerprint() == other.fingerprint()

    def narrow(self, box: Box) -> StoredTensor:
        skipped = sum(start * stride for start, stride in zip(box.offset, self.strides, strict=True))
        return replace(self, shape=box.shape, start=self.start + skipped)

    def reads(self, stored_box: Box, shard: ShardedTensor) -> Iterator[BlockRead]:
        """The reads that give a shard its part of this tensor, which is the box `stored_box` of the global one."""
        if (common := stored_box.intersect(shard.box)) is None:
            return
        if self.is_row_major:
            yield from row_major_reads(self.storage.file, self.offset, stored_box, self.dtype, shard)
            return
        boxes = [common]
        while boxes:
            box = boxes.pop()
            within = tuple(start - origin for start, origin in zip(box.offset, stored_box.offset, strict=True))
            part = self.narrow(Box(within, box.shape))
            if max(part.span, box.numel) * self.dtype.itemsize <= BLOCK_BYTES:
                yield BlockRead(_Gathered(part), 0, part.nbytes, 0, box, self.dtype, [shard])
            else:
                # Cutting the dimension with the longest stride keeps the halves apart in the file.
                dim = max((d for d, size in enumerate(box.shape) if size > 1), key=self.strides.__getitem__)
                boxes += _halves(box, dim)

    def load(self) -> torch.Tensor:
        whole = ShardedTensor("", None, self.dtype, self.shape, Box.whole(self.shape))
        tensor = whole.init_data()
        read_blocks(list(self.reads(whole.box, whole)), None, lambda done, expected: None)
        return tensor


class _Gathered:
    """A small strided tensor, as a file that holds it in row-major order."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor, self.url = tensor, tensor.storage.file.url

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        tensor, (buffer,) = self._tensor, buffers
        nbytes = tensor.span * tensor.dtype.itemsize
        # Pages of its own go back to the system at once, where malloc would keep them for each thread.
        span = torch.frombuffer(page_buffer(nbytes), dtype=torch.uint8)[:nbytes]
        tensor.storage.file.read_into(tensor.offset, [bytes_of(span)])
        target = carve(torch.frombuffer(buffer, dtype=torch.uint8), 0, tensor.dtype, tensor.shape)
        copy(target, span.view(tensor.dtype).as_strided(tensor.shape, tensor.strides))

    def verify(self, block: int, offset: int, data: memoryview, key: str) -> None:
        pass


def _halves(box: Box, dim: int) -> list[Box]:
    start, size = box.offset[dim], box.shape[dim]
    return [
        Box((*box.offset[:dim], at, *box.offset[dim + 1 :]), (*box.shape[:dim], length, *box.shape[dim + 1 :]))
        for at, length in ((start, size // 2), (start + size // 2, size - size // 2))
    ]
