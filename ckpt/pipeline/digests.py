"""Digests of tensors, by which ranks compare what they hold without sending it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import xxhash

from ckpt.core.manifest import BLOCK_BYTES
from ckpt.core.memory import as_integers, block_views, bytes_of, flat_bytes, is_dense

_BATCH_BYTES = 16 << 20
"""What is reduced at a time. The temporary memory is at most five times this."""
_WIDE_ROW, _NARROW_ROW = 256 << 10, 2 << 10
"""The bytes that give one sum: in a tensor of four wide rows or more, and in a smaller one."""


def hashed(tensor: torch.Tensor) -> bytes:
    """The hash of a CPU tensor's elements in row-major order."""
    if is_dense(tensor):
        return xxhash.xxh3_64_digest(bytes_of(tensor))
    digest = xxhash.xxh3_64()
    for block in block_views(tensor, BLOCK_BYTES // tensor.itemsize):
        digest.update(bytes_of(block))
    return digest.digest()


def summed(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """A digest of every element of each tensor, reduced on its own device. The host waits once for each device.

    The bytes are cut into rows, and a row's 32-bit words are summed with 64-bit weights. Integer sums do not depend on
    the order of a kernel's threads, and no single word can change without changing its row's sum.
    """
    batches: dict[tuple[torch.device, int], _RowSums] = {}
    for number, tensor in enumerate(tensors):
        kind = tensor.device, _WIDE_ROW if tensor.nbytes >= 4 * _WIDE_ROW else _NARROW_ROW
        if kind not in batches:
            batches[kind] = _RowSums(*kind)
        for block in block_views(tensor, _BATCH_BYTES // tensor.itemsize):
            batches[kind].add(number, block)
    digests = [xxhash.xxh3_64() for _ in tensors]
    for batch, sums in zip(batches.values(), on_host([batch.sums() for batch in batches.values()]), strict=True):
        start = 0
        for number, rows in batch.owners:
            digests[number].update(sums[start : (start := start + 8 * rows)])
    return [digest.digest() for digest in digests]


def on_host(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """The elements of small tensors, with one transfer from each device, since each transfer waits for it."""
    found = [b""] * len(tensors)
    for device in {tensor.device for tensor in tensors}:
        rows = {number: _row(tensor) for number, tensor in enumerate(tensors) if tensor.device == device}
        data, start = bytes_of(torch.cat(list(rows.values()))), 0
        for number, row in rows.items():
            found[number] = bytes(data[start : (start := start + len(row))])
    return found


class _RowSums:
    """Weighted sums of rows of one length on one device. Small tensors share their kernels."""

    def __init__(self, device: torch.device, row_bytes: int) -> None:
        self.owners: list[tuple[int, int]] = []
        """Whose the sums are: each block's tensor, and its number of rows."""
        self._row_bytes = row_bytes
        self._weights = _weights(row_bytes // 4, device)
        self._zeros = torch.zeros(row_bytes, dtype=torch.uint8, device=device)
        self._waiting: list[torch.Tensor] = []
        self._waiting_bytes = 0
        self._sums: list[torch.Tensor] = []

    def add(self, owner: int, block: torch.Tensor) -> None:
        padding = -block.nbytes % self._row_bytes
        size = block.nbytes + padding
        if self._waiting_bytes + size > _BATCH_BYTES:
            self._reduce()
        self._waiting += [_row(block), self._zeros[:padding]] if padding else [_row(block)]
        self._waiting_bytes += size
        self.owners.append((owner, size // self._row_bytes))

    def sums(self) -> torch.Tensor:
        self._reduce()
        return torch.cat(self._sums)

    def _reduce(self) -> None:
        words = torch.cat(self._waiting).view(torch.int32).view(-1, len(self._weights))
        self._waiting, self._waiting_bytes = [], 0
        self._sums.append((words * self._weights).sum(1))


def _weights(count: int, device: torch.device) -> torch.Tensor:
    """The weights of a row's words: odd numbers without a pattern, computed on the device since a copy would sync."""
    weights = torch.arange(1, count + 1, device=device)
    for _ in range(3):
        weights = weights * 0x2545F4914F6CDD1D
        weights = weights.bitwise_xor(weights // 2**29)
    return weights * 2 + 1


def _row(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as bytes on the same device, which are a copy unless the tensor is dense."""
    return flat_bytes(tensor if is_dense(tensor) else as_integers(tensor).contiguous())
