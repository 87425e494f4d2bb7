"""Importing this registers what a save or a load needs to know of a streaming dataset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import datasets

from ckpt.interop.datasets import stream as streams
from ckpt.state.handlers.data.streams import STREAM_KINDS


class DatasetsStreams:
    """The `StreamKind` for an `IterableDataset` of `datasets`."""

    def matches(self, dataset: object) -> bool:
        return isinstance(dataset, datasets.IterableDataset)

    def adopt(self, stream: Any) -> None:
        if type(stream) is datasets.IterableDataset:
            streams.ResumableStream.adopt(stream)

    def is_split(self, stream: Any) -> bool:
        return streams.is_split(stream)

    def epoch_in(self, state: object) -> int | None:
        return max((found[streams.EPOCH] for found in _states_in(state)), default=None)

    def for_next_loop(self, state: Any) -> Any:
        """The state to load. One whose pass had ended is moved to the start of the next pass.

        A program that calls `set_epoch` says itself when the next pass begins, so its state stays as it is.
        """
        is_done = state.get(streams.IS_OVER) and not state.get(streams.COUNTS_EPOCHS)
        return {**state, streams.POSITION: None, streams.IS_OVER: False} if is_done else state

    def losses(self, stream: Any, state: object) -> list[str]:
        states, losses = list(_states_in(state)), []
        if any(found.get(streams.IN_WORKERS) for found in states):
            losses.append(
                "was read by a loader's workers, and the saved stream knows nothing of their positions, so it begins "
                "its epoch again. Give the manager a StatefulDataLoader over it as dataloader=."
            )
        if (sizes := streams.buffer_sizes(stream)) and (in_pass := sum(map(streams.is_in_pass, states))):
            losses.append(
                f"loses its shuffle buffer, which datasets does not save: about {sum(sizes) * in_pass} samples of this "
                "rank are skipped in this epoch, and the order differs. For an exact resume, shuffle the data before "
                "streaming it, and leave shuffle() out."
            )
        return losses


def _states_in(state: object) -> Iterator[dict[str, Any]]:
    """The states of streams within a state. A loader has one for each of its workers."""
    if isinstance(state, dict) and streams.POSITION in state and streams.EPOCH in state:
        yield state
    elif isinstance(state, dict):
        for item in state.values():
            yield from _states_in(item)


STREAM_KINDS.add(DatasetsStreams())
