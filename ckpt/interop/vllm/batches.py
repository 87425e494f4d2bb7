"""Joins the batches of a tensor-parallel group, whose ranks must all generate from the same prompts, and parts them."""

from __future__ import annotations

import copy
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ckpt.core.errors import CheckpointError
from ckpt.distributed.context import Timeout, context_for
from ckpt.distributed.coordinator import Coordinator


class Batches:
    """The batches of one tensor-parallel group."""

    def __init__(self, group: dist.ProcessGroup, timeout: Timeout) -> None:
        self._group, self._timeout = group, timeout
        self._lengths = [1] * group.size()
        """The number of rows that each rank brought to the last join."""

    def join(self, batch: Any) -> Any:
        if self._group.size() == 1:
            return batch
        with context_for(self._group).ranks("gathering of a batch", self._timeout) as ranks:
            self._lengths = ranks.decide("comparing batches", (_length(batch), _outline(batch)), _lengths)
            if not _is_proto(batch):
                own = _map(batch, lambda rows: rows.cpu() if torch.is_tensor(rows) else rows)
                return _joined(batch, self._gathered(own, ranks))
            # A pickled tensor would arrive on its sender's device. DataProto's `to` works in place.
            tensors = getattr(batch, "batch", None)
            devices = [item.device for item in tensors.values()] if hasattr(tensors, "values") else []  # type: ignore[union-attr]
            device = next((device for device in devices if device.type != "cpu"), None)
            whole = type(batch).concat(self._gathered(batch if device is None else copy.copy(batch).to("cpu"), ranks))
            joined = vars(whole if device is None else whole.to(device))
            vars(batch).update({name: item for name, item in joined.items() if name != "meta_info"})
            return batch

    def _gathered(self, own: Any, ranks: Coordinator) -> list[Any]:
        packed, parts = pickle.dumps(own), [b""] * self._group.size()
        ranks.barrier("packing")  # No rank waits for a batch that cannot be sent.
        dist.all_gather_object(parts, packed, self._group)
        return [pickle.loads(part) for part in parts]

    def part(self, batch: Any) -> Any:
        """This rank's rows. There may be several samples for each prompt, if they follow each other."""
        rank, size = self._group.rank(), self._group.size()
        if size == 1:
            return batch
        is_even = len(set(self._lengths)) == 1
        lengths = [1] * size if is_even else self._lengths
        if _is_proto(batch) and not hasattr(batch, "__len__"):
            return batch.chunk(size)[rank]
        repeats, rest = divmod(_length(batch), sum(lengths))
        if rest:
            raise CheckpointError(
                f"A batch of {_length(batch)} rows cannot be parted among ranks that brought {self._lengths} rows. "
                "Keep the same number of rows for each prompt."
            )
        if _is_proto(batch) and is_even:
            return batch.chunk(size)[rank]
        start = sum(lengths[:rank]) * repeats
        own = slice(start, start + lengths[rank] * repeats)
        return batch[own] if _is_proto(batch) else _map(batch, lambda rows: rows[own])


def _is_proto(batch: object) -> bool:
    return hasattr(batch, "chunk") and hasattr(batch, "concat")


def _has_rows(item: object) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, torch.Tensor | np.ndarray) and item.ndim > 0)


def _map(batch: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(batch, Mapping) and not _is_proto(batch):
        return {name: _map(item, function) for name, item in batch.items()}
    return function(batch) if _has_rows(batch) else batch


def _length(batch: Any) -> int:
    if _is_proto(batch):
        return len(batch) if hasattr(batch, "__len__") else 1
    lengths: set[int] = set()
    _map(batch, lambda rows: lengths.add(len(rows)))
    if len(lengths) != 1:
        raise CheckpointError(
            f"A batch is a tensor, or a dict of tensors, arrays and lists of one length, or has chunk and concat. "
            f"This {type(batch).__name__} has the lengths {sorted(lengths)}."
        )
    return lengths.pop()


def _outline(batch: Any) -> object:
    if _is_proto(batch):
        return type(batch).__name__
    if isinstance(batch, Mapping):
        return {name: _outline(item) for name, item in batch.items()}
    return (str(batch.dtype), tuple(batch.shape[1:])) if torch.is_tensor(batch) else _has_rows(batch)


def _lengths(reports: list[tuple[int, object]]) -> list[int]:
    for rank, (_, outline) in enumerate(reports):
        if outline != reports[0][1]:
            raise CheckpointError(
                f"The batches of a tensor-parallel group must differ in their rows alone, but its rank 0 has "
                f"{reports[0][1]!r:.300} and its rank {rank} {outline!r:.300}. Pad them alike."
            )
    return [length for length, _ in reports]


def _joined(own: Any, parts: Sequence[Any]) -> Any:
    if isinstance(own, Mapping):
        return {name: _joined(item, [part[name] for part in parts]) for name, item in own.items()}
    if not _has_rows(own):
        return own
    if isinstance(own, torch.Tensor):
        return torch.cat(list(parts)).to(own.device)
    return np.concatenate(parts) if isinstance(own, np.ndarray) else type(own)(itertools.chain(*parts))
