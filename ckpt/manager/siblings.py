"""Lets the managers of one process, such as an actor's and a critic's, all save before any of them stops the job."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable

import torch.distributed as dist

from ckpt.distributed.context import Context

_MOST_DEFERRALS = 2
_turns = itertools.count(1)
_all: weakref.WeakSet[Sibling] = weakref.WeakSet()


class Sibling:
    """One manager's progress, as the others see it. Each saves only in its own call, when its state is at a step."""

    def __init__(self, root: str, finish: weakref.WeakMethod[Callable[[], None]]) -> None:
        self._root, self._finish = root, finish
        self._ranks: list[int] | None = None
        self.leave()

    def join(self, context: Context, step: int) -> None:
        """Note the step that the manager is at, before it has counted any."""
        self._ranks = dist.get_process_group_ranks(context.group) if context.client and context.group else []
        self._step = self._last_step = step
        _all.add(self)

    def leave(self) -> None:
        _all.discard(self)
        self.is_told_to_stop = self._has_saved = False
        self._step = self._last_step = self._turn = self._last_turn = self._deferrals = 0

    def note_step(self, step: int) -> None:
        self._last_step, self._step, self._last_turn, self._turn = self._step, step, self._turn, next(_turns)

    def may_stop(self, context: Context, timeout: float) -> bool:
        """Note that this manager has begun its last save. False if the loop must go on until the others have too."""
        self.is_told_to_stop = self._has_saved = True
        others = {s._root: s for s in _all if s._ranks == self._ranks and s._root != self._root and self._works_with(s)}
        # A manager that was dropped without being closed may have been collected on some ranks only.
        with context.ranks("stop of the managers", timeout) as ranks:
            roots = ranks.finish("comparing", set(others), lambda sets: sorted(set.intersection(*sets)))
        siblings = [others[root] for root in roots]
        for sibling in siblings:
            sibling.is_told_to_stop = True
        if self._deferrals < _MOST_DEFERRALS and any(not s._has_saved or s._step == self._last_step for s in siblings):
            self._deferrals += 1
            return False
        for sibling in siblings:
            if sibling._has_saved and (finish := sibling._finish()) is not None:
                finish()
        return True

    def _works_with(self, other: Sibling) -> bool:
        """Whether the other manager takes its steps in the same loop as this one."""
        return other._has_saved or other._turn > self._last_turn or other._step == self._last_step
