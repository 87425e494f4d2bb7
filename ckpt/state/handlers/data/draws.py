"""One pass over a sampler, recorded so that another process can draw the same indices and go on from there."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from ckpt.core.values import encode_value
from ckpt.state.handlers.data.generators import GLOBAL_GENERATORS, set_state, set_states, state_of, states_of
from ckpt.state.handlers.data.samplers import Samplers

LOOKAHEAD = 3
"""How many batches a position can be taken back."""
_COMPARED = 8
_END: Any = object()


class Draws:
    """An iterator over a sampler that notes what its order came from. Each draw is the indices of one batch.

    Args:
        prefetch: How many draws the loader makes ahead of the training.
        count: How many draws of this pass an earlier process has made.
    """

    def __init__(self, samplers: Samplers, prefetch: int, count: int = 0) -> None:
        self._samplers, self._generators = samplers, [*GLOBAL_GENERATORS, *samplers.generators]
        self._kept = max(prefetch + LOOKAHEAD, _COMPARED)
        self.count, self.is_exhausted = count, False
        self.epochs = samplers.epochs()
        """The samplers' epochs as this pass has left them. If they differ, the program has set another."""
        self._start = {"epochs": self.epochs, "random": states_of(self._generators)}
        self._start_state = samplers.state_before_pass()
        self._at_first_draw: list[Any] | None = None
        # A RandomSampler draws in chunks, and between two of them something else may use its generator.
        self._chunked = samplers.inner.generator if isinstance(samplers.inner, data.RandomSampler) else None
        self._last_chunk: tuple[int, bytes] | None = None
        self._recent: deque[Any] = deque(maxlen=self._kept)
        self._states: deque[Any] = deque([self._start_state], maxlen=self._kept + 1)
        self._again: deque[Any] = deque()
        self._indices: Iterator[Any] = iter(())

    def begin(self) -> None:
        self._indices = iter(self._samplers.outer)
        self.accept_epochs()

    def accept_epochs(self) -> None:
        """Record the samplers' present epochs as this pass's own, and not as the program's choice of another."""
        self.epochs = self._samplers.epochs()

    def __next__(self) -> Any:
        if self._again:
            return self._again.popleft()
        if self.is_exhausted:
            raise StopIteration
        if self._at_first_draw is None:
            self._at_first_draw = states_of(self._generators)
        before = None if self._chunked is None else state_of(self._chunked)
        indices = next(self._indices, _END)
        self.accept_epochs()
        if indices is _END:
            self.is_exhausted = True
            raise StopIteration
        if before is not None and before != state_of(self._chunked):
            self._last_chunk = self.count, before
        self.count += 1
        self._recent.append(_detached(indices))
        if self._samplers.stateful is self._samplers.unbatched:
            self._states.append(self._samplers.stateful.state_dict())
        return indices

    def state_after(self, count: int) -> Any:
        """The sampler's own state after one of the latest draws."""
        return self._states[count - self.count - 1]

    def record(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "is_exhausted": self.is_exhausted,
            "start": self._start,
            "start_state": self._start_state,
            "at_first_draw": self._at_first_draw,
            "last_chunk": self._last_chunk,
            "recent": list(self._recent),
            "states": list(self._states)[-2:],
        }

    def replay(self, record: dict[str, Any], taken: int) -> bool:
        """Go on with a recorded pass after `taken` draws. Returns whether the sampler gave the recorded order again.

        This changes the samplers and all generators, the global ones included.
        """
        self.count, self.is_exhausted = record["count"], record["is_exhausted"]
        self._start, self._start_state = record["start"], record["start_state"]
        self._at_first_draw, self._last_chunk = record["at_first_draw"], record["last_chunk"]
        self._recent = deque(record["recent"], maxlen=max(self._kept, len(record["recent"])))
        self._states.extend(record["states"])
        self._again = deque(list(self._recent)[len(self._recent) - (self.count - taken) :])
        is_same = self._find_place()
        if self.is_exhausted:
            next(self._indices, None)  # A sampler may count its epochs after its last index.
        return is_same

    def _find_place(self) -> bool:
        """Bring the sampler to the recorded place in its pass. Returns whether it gave the recorded order.

        A sampler's state may or may not hold that place, so each possibility is tried against the record.
        """
        has_states = self._samplers.stateful is self._samplers.unbatched
        if has_states and self.count == 0:
            self._draw_again(self._start_state, 0)
            if next(self._indices, _END) is _END:  # The state was still that of the pass before.
                self._indices = iter(self._samplers.outer)
                return True
        if has_states and self.count > 1 and self._draw_again(self._states[-2], self.count - 1):
            return True
        if self._draw_again(self._start_state, 0):
            return True
        return has_states and self._draw_again(self._states[-1], self.count) and self.count == 1

    def _draw_again(self, state: Any, first: int) -> bool:
        """Give the sampler a state, and make the draws from number `first` on. Returns whether they are as recorded."""
        self._samplers.set_epochs(self._start["epochs"])
        set_states(self._generators, self._start["random"])
        if state is not None:
            self._samplers.stateful.load_state_dict(copy.deepcopy(state))
        self._indices = iter(self._samplers.outer)
        if self._at_first_draw is not None:
            set_states(self._generators, self._at_first_draw)
        chunk, chunk_state = self._last_chunk or (-1, b"")
        # Up to a later chunk than the first, the indices are only passed over, and need not be the same.
        compared_from = max(self.count - len(self._recent), chunk + 1 if chunk > 0 else 0)
        is_same = True
        for number in range(first, self.count):
            if number == chunk:
                set_state(self._chunked, chunk_state)
            if (indices := next(self._indices, _END)) is _END:
                return False
            if number >= compared_from:
                is_same &= encode_value(indices, "indices") == encode_value(
                    self._recent[number - self.count], "indices"
                )
        return is_same


def _detached(indices: Any) -> Any:
    """A copy of a batch's indices, since a batch sampler may fill the same list again for its next batch."""
    return indices.copy() if type(indices) is list else indices
