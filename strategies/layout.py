"""The plan that a commit is checked against: which rank writes which box. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt.core.box import tiling_fault
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import TensorEntry
from ckpt.core.placement import Placement, compress
from ckpt.strategies.inventory import Report, survey

_REGULAR_RUNS = 32


@dataclass(frozen=True, slots=True)
class Layout:
    tensors: dict[str, TensorEntry]
    regular: tuple[Placement, ...]
    """Short enough for the manifest. The first is that of a tensor with no data of its own."""
    irregular: tuple[Placement, ...]
    workloads: tuple[tuple[int, int], ...]
    """How many shards and bytes each rank is to write."""


def plan_layout(reports: Sequence[Report]) -> Layout:
    """Raises unless the main replicas cover each tensor exactly once."""
    counts, sizes = [0] * len(reports), [0] * len(reports)
    placed = []
    for family in survey(reports):
        dtype, shape = family.layout()
        owners = [(box, rank) for rank, holding in family.holders for box, main in holding.pieces if main]
        if fault := tiling_fault([box for box, _ in owners], shape):
            raise CheckpointError(
                f"Cannot save {family.keys[0]!r}: {fault}. Each element must be in exactly one shard with "
                "replica_id 0. Nothing was written."
            )
        for box, rank in owners:
            counts[rank] += len(family.keys)
            sizes[rank] += len(family.keys) * box.numel * ITEMSIZE[dtype]
        placed.append((family.keys, dtype, shape, compress(owners)))
    distinct = dict.fromkeys([(), *(placement for *_, placement in placed)])
    regular = tuple(placement for placement in distinct if len(placement) <= _REGULAR_RUNS)
    irregular = tuple(placement for placement in distinct if len(placement) > _REGULAR_RUNS)
    numbers = {placement: number for number, placement in enumerate(regular + irregular)}
    tensors: dict[str, TensorEntry] = {}
    for keys, dtype, shape, placement in placed:
        number = numbers[placement]
        tensors |= {key: TensorEntry((key,), dtype, shape, number, sharded=True) for key in keys}
    return Layout(tensors, regular, irregular, tuple(zip(counts, sizes, strict=True)))
