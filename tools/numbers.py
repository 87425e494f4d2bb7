"""Any stored tensor as numbers that can be compared and summed."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ckpt.core.memory import as_integers

_PART = 1 << 20


def widened(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The elements in double precision, a part at a time. Packed dtypes count as their raw integers."""
    for part in tensor.reshape(-1).split(_PART):
        try:
            yield part.to(torch.complex128 if part.is_complex() else torch.float64)
        except RuntimeError:
            yield as_integers(part).to(torch.float64)


def count_nonfinite(tensor: torch.Tensor) -> tuple[int, int]:
    """The NaNs and the infinities."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0, 0
    if tensor.dtype in (torch.float32, torch.bfloat16, torch.float64) and tensor.sum().isfinite():
        return 0, 0
    counts = [(int(part.isnan().sum()), int(part.isinf().sum())) for part in widened(tensor)]
    return sum(nans for nans, _ in counts), sum(infinities for _, infinities in counts)
