"""An `IterableDataset` whose state is always its position, and whose loaded state applies to one pass.

The class of `datasets` applies a loaded state to every later pass of that epoch. And until a pass has given its first
example, the state that it reports is neither the loaded one nor that of the new pass.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import datasets
import torch
from torch.utils import data

from ckpt.core.errors import CheckpointWarning

POSITION, EPOCH, IS_OVER, IN_WORKERS = "examples_iterable", "epoch", "is_over", "is_read_by_workers"
COUNTS_EPOCHS = "counts_epochs"
_END = object()


class ResumableStream(datasets.IterableDataset, data.IterableDataset[Any]):  # type: ignore[misc]
    """The class of a stream that ckpt has been given. Its states also load into the class of `datasets`."""

    _loaded: dict[str, Any] | None = None
    """The state that the next example is to follow."""
    _counters_at_load: object = None
    """The counters that `datasets` had at the load.

    Each pass makes new ones, so a change shows that an iterator from before `adopt` has taken up the loaded state.
    """
    _unmoved: dict[str, Any] | None = None
    """The state that this pass began with, until it has given an example."""
    _is_open = _is_over = _counts_epochs = False
    _in_workers: torch.Tensor

    @classmethod
    def adopt(cls, stream: Any) -> None:
        stream.__class__ = cls
        stream._in_workers = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()
        stream._loaded = stream._starting_state_dict

    def state_dict(self) -> dict[str, Any]:
        loaded = self._loaded if self._counters_at_load is self._state_dict else None
        state = loaded or self._unmoved or {**super().state_dict(), IS_OVER: self._is_over}
        if state[EPOCH] != self.epoch and not self._is_open:  # The program has gone on to another epoch.
            state = {POSITION: None, EPOCH: self.epoch}
        in_workers = data.get_worker_info() is None and bool(self._in_workers)
        return {**state, IN_WORKERS: in_workers, COUNTS_EPOCHS: self._counts_epochs}

    def set_epoch(self, epoch: int) -> None:
        self._counts_epochs = True
        super().set_epoch(epoch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded, self._counters_at_load = state_dict, self._state_dict
        self._counts_epochs = bool(state_dict.get(COUNTS_EPOCHS))
        super().load_state_dict(None if state_dict[POSITION] is None else state_dict)

    def __iter__(self) -> Iterator[Any]:
        return self._pass(self._take_start(), super().__iter__)

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        return self._pass(self._take_start(), partial(super().iter, batch_size, drop_last_batch))

    def _take_start(self) -> dict[str, Any]:
        self._in_workers.fill_(data.get_worker_info() is not None)
        is_taken = self._counters_at_load is not None and self._counters_at_load is not self._state_dict
        start = {POSITION: None, EPOCH: self.epoch} if is_taken or not self._loaded else self._loaded
        self._unmoved, self._loaded, self._counters_at_load = start, None, None
        return start

    def _pass(self, start: dict[str, Any], begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """The examples from `start` on. After a load, they go on from the loaded state."""
        examples, self._is_open = None, True
        try:
            while True:
                if self._loaded:
                    start, examples = self._take_start(), None
                if examples is None:
                    self._warn_of_dropped_rest(start)
                    super().load_state_dict(None if start[POSITION] is None else start)
                    examples = begin()
                example = next(examples, _END)
                self._unmoved, self._is_over = None, example is _END
                if self._is_over:
                    return
                yield example
        finally:
            self._is_open = False

    def _warn_of_dropped_rest(self, start: dict[str, Any]) -> None:
        if is_in_pass(start) and start[EPOCH] != self.epoch:
            message = f"set_epoch({self.epoch}) drops the rest of epoch {start[EPOCH]}, which was restored."
            warnings.warn(f"{message} Count epochs from dataset.epoch.", CheckpointWarning, stacklevel=3)


def is_in_pass(state: dict[str, Any]) -> bool:
    return state[POSITION] is not None and not state.get(IS_OVER)


def is_split(stream: Any) -> bool:
    """Whether `split_dataset_by_node` has made the stream."""
    return stream._distributed is not None


def buffer_sizes(stream: Any) -> list[int]:
    """The size of each shuffle buffer in a stream."""
    stages = [stream._ex_iterable]
    for stage in stages:
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return [stage.buffer_size for stage in stages if hasattr(stage, "buffer_size")]
