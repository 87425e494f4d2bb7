"""The state of a loader's workers, which comes with each batch and goes back to them when they start again."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from ckpt.state.handlers.data.generators import GLOBAL_GENERATORS, set_states, states_of
from ckpt.state.tree import is_stateful


@dataclass(frozen=True)
class ReportingCollate:
    """A `collate_fn` that returns the batch, the worker's number, and that worker's state after the batch."""

    inner: Callable[[Any], Any]

    def __call__(self, samples: Any) -> tuple[Any, int, bytes]:
        batch, worker = self.inner(samples), get_worker_info()
        assert worker is not None
        dataset: Any = worker.dataset
        state = {
            "random": states_of(GLOBAL_GENERATORS),
            "dataset": dataset.state_dict() if is_stateful(dataset) else None,
        }
        return batch, worker.id, pack(state)


@dataclass(frozen=True)
class RestoringInit:
    """A `worker_init_fn` that gives each worker the state that it reported last."""

    inner: Callable[[int], object] | None
    reports: Mapping[int, bytes]

    def __call__(self, worker_id: int) -> None:
        if self.inner is not None:
            self.inner(worker_id)
        if worker_id in self.reports:
            state = unpack(self.reports[worker_id])
            if state["dataset"] is not None:
                worker: Any = get_worker_info()
                worker.dataset.load_state_dict(state["dataset"])
            set_states(GLOBAL_GENERATORS, state["random"])


def pack(state: dict[str, Any]) -> bytes:
    """A worker's state for the way between two processes, and never for a file.

    The worker's queue would pickle it too, but on another thread, while the next batch is already changing it.
    """
    return pickle.dumps(state)


def unpack(report: bytes) -> Any:
    return pickle.loads(report)
