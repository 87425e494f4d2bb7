"""How ranks agree to save or to stop when only some of them see a reason, such as a signal or their own clock.

Nothing is sent until a rank wants something. It then calls a vote, which a thread on every rank is waiting for. Each
thread names the next step that its rank will finish, and the decision holds for the latest of those.
"""

from __future__ import annotations

import atexit
import math
import os
import threading
from typing import NamedTuple

from ckpt.core.compat.threads import start_thread
from ckpt.core.errors import CheckpointError, MissingRankError
from ckpt.distributed.context import Context
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.store_client import StoreClient, StoreLostError

_TIME_TO_CLOSE = 5.0


class Decision(NamedTuple):
    """What is to happen after a step, or what one rank would like to."""

    save: bool = False
    stop: bool = False


class _Ballot(NamedTuple):
    """One rank's vote, and also the result. Steps are counted from the start of the voting."""

    step: int
    decision: Decision
    closed_by: int | None
    """A rank that has left, and will never finish `step`."""


class Votes:
    """One rank's side of the voting, from a manager's first step until it closes."""

    def __init__(self, context: Context, client: StoreClient, timeout: float) -> None:
        self._context, self._client, self._timeout, self._pid = context, client, timeout, os.getpid()
        self._changed = threading.Condition()
        self._number = self._steps_done = 0
        self._wish = Decision()
        self._is_voting = self._is_leaving = False
        self._results: list[_Ballot] = []
        self._end: _Ballot | CheckpointError | None = None
        start_thread("ckpt-votes", self._watch)
        atexit.register(self.close)

    def decide(self, wish: Decision) -> Decision:
        """The decision for the step that has just ended. This waits only during a vote, and never for a step."""
        with self._changed:
            self._wish, step = wish, self._steps_done + 1
            while True:
                if not self._changed.wait_for(lambda: not self._is_voting, 2 * self._timeout + 5):
                    raise StoreLostError.because("a vote on whether to save has no result")
                if self._end is not None or not self._is_news(wish):
                    break
                self._call_vote()
            if isinstance(self._end, CheckpointError):
                raise self._end
            if self._end is not None and step >= self._end.step and any(wish):
                raise MissingRankError(
                    f"A save is due, but rank {self._end.closed_by} has closed its manager at an earlier step. "
                    "Call manager.step() equally often on all ranks."
                )
            due = [result.decision for result in self._results if result.step == step]
            self._results = [result for result in self._results if result.step > step]
            self._wish, self._steps_done = Decision(), step
        return Decision(any(decision.save for decision in due), any(decision.stop for decision in due))

    def leave(self) -> None:
        """End the voting on all ranks, since no save can take place without this one."""
        with self._changed:
            self._is_leaving = True
            if self._end is None and not self._is_voting and os.getpid() == self._pid:
                self._call_vote()

    def close(self) -> None:
        """`leave`, and wait for the thread. The store's host must not exit before the others have their result."""
        atexit.unregister(self.close)
        if os.getpid() == self._pid:
            self.leave()
            with self._changed:
                self._changed.wait_for(lambda: self._end is not None, _TIME_TO_CLOSE)

    def _is_news(self, wish: Decision) -> bool:
        decided = [result.decision for result in self._results]
        return (wish.save and not decided) or (wish.stop and not any(decision.stop for decision in decided))

    def _call_vote(self) -> None:
        self._is_voting, key = True, f"call/{self._number}"
        self._client.submit(lambda connection: connection.store.set(key, "1"))

    def _watch(self) -> None:
        result: _Ballot | CheckpointError
        while self._end is None:
            try:
                result = self._vote(f"call/{self._number}")
            except CheckpointError as error:
                result = error
            with self._changed:
                self._number, self._is_voting = self._number + 1, False
                if isinstance(result, CheckpointError) or result.closed_by is not None:
                    self._end = result
                    self._client.close()
                    atexit.unregister(self.close)
                else:
                    self._results += [result] if any(result.decision) else []
                    if self._is_leaving:
                        self._call_vote()
                self._changed.notify_all()

    def _vote(self, call: str) -> _Ballot:
        self._client.call(lambda connection: connection.wait([call], math.inf), math.inf)
        with self._changed:
            self._is_voting = True
            ballot = _Ballot(self._steps_done + 1, self._wish, self._client.rank if self._is_leaving else None)
        ranks = Coordinator(self._context, self._client, self._number, "manager.step()", self._timeout)
        result = ranks.finish("voting", ballot, _tally)
        if ranks.rank == 0:
            self._client.call(lambda connection: connection.store.delete_key(call), self._timeout)
        return result


def _tally(ballots: list[_Ballot]) -> _Ballot:
    if closed := [ballot for ballot in ballots if ballot.closed_by is not None]:
        return min(closed)
    wishes = [ballot.decision for ballot in ballots]
    decision = Decision(any(wish.save for wish in wishes), any(wish.stop for wish in wishes))
    return _Ballot(max(ballot.step for ballot in ballots), decision, None)
