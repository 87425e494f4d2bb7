"""What outlives a call, kept once for each process group.

A context holds the client of the group's key-value store, cached plans, staging buffers, spare groups and the pending
saves. `release` frees them. A forked child starts with no contexts, and so never waits for its parent's saves.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from ckpt.core.compat.runtime import store_of
from ckpt.core.compat.threads import is_exiting
from ckpt.core.errors import CheckpointError
from ckpt.distributed.background import BackgroundTask
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.plan_cache import PlanCache
from ckpt.distributed.stager import Stager
from ckpt.distributed.store_client import StoreClient
from ckpt.distributed.transport.group import OwnGroup
from ckpt.distributed.turns import Turn, Turns

Timeout = float | timedelta
DEFAULT_TIMEOUT = 600.0
_MOST_PENDING = 4


class PendingSave(NamedTuple):
    """A background save that nobody has waited for yet."""

    task: BackgroundTask
    call_id: str
    url: str
    """Its folder, or that of its run."""
    is_of_a_run: bool
    stager: Stager

    def touches(self, url: str) -> bool:
        """Whether one of the two folders is, or lies inside, the other."""
        return f"{self.url}/".startswith(f"{url}/") or url.startswith(f"{self.url}/")


class Context:
    """The state of ckpt in one process group. It starts each call, and keeps track of the pending saves."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = None if group is None else weakref.ref(group)
        self.client: StoreClient | None = None
        if group is not None and group.size() > 1:
            self.client = StoreClient(store_of(group), group.rank(), group.size())
            weakref.finalize(self, self.client.close).atexit = False
        self._turns = Turns(self.client is not None)
        self.plans = PlanCache()
        self._stagers: list[Stager] = []
        self.spare_groups: dict[str, OwnGroup] = {}
        """By the kind of device, a group of ckpt's own that a call has left for the next."""
        weakref.finalize(self, _close_all, self.spare_groups)
        self._pending: list[PendingSave] = []
        self._listing = threading.Lock()
        self._calls = self._calls_at_release = 0

    @property
    def group(self) -> dist.ProcessGroup | None:
        return None if self._group is None else self._group()

    @property
    def rank(self) -> int:
        return 0 if self.client is None else self.client.rank

    def turn(self) -> contextlib.AbstractContextManager[Turn]:
        """A context that keeps other threads' calls out for the length of a call.

        A background save does not wait for a turn, since the thread that has the turn may be waiting for that save.
        """
        return contextlib.nullcontext(Turn()) if self._is_in_background() else self._turns.take()

    def ranks(self, call: str, timeout: Timeout = DEFAULT_TIMEOUT) -> Coordinator:
        """Start a call. Calls are matched across ranks by their order, so only the training thread starts them."""
        if self._is_in_background():
            raise CheckpointError(f"A {call} cannot start from inside a background save. Make it in the training loop.")
        self._calls += 1
        return Coordinator(self, self.client, self._calls, call, seconds(timeout))

    @contextlib.contextmanager
    def preparing(self, call: str, timeout: Timeout) -> Iterator[float]:
        """A context for what a rank does just before it starts a call. A failure in it fails that call on all ranks.

        Yields the timeout in seconds.
        """
        checked = DEFAULT_TIMEOUT
        try:
            yield (checked := seconds(timeout))
        except BaseException:
            with self.ranks(call, checked).guard():
                raise

    def idle_stager(self, is_same_state: Callable[[Stager], bool]) -> Stager:
        """A stager that no save is using.

        This waits for the last save of the same tensors, and until fewer than four saves are pending.
        """
        oldest = self._pending[: 1 - _MOST_PENDING]
        self.wait(lambda pending: pending in oldest or is_same_state(pending.stager))
        idle = [stager for stager in self._stagers if all(stager is not pending.stager for pending in self._pending)]
        if not idle:
            self._stagers.append(Stager())
            return self._stagers[-1]
        return next(filter(is_same_state, idle), idle[0]) if len(idle) > 1 else idle[0]

    def running_save(self, is_chosen: Callable[[Stager], bool]) -> PendingSave | None:
        """The newest save, if it is still running and its stager is chosen."""
        return next((last for last in self._pending[-1:] if not last.task.done() and is_chosen(last.stager)), None)

    def spare_stager(self, is_same_state: Callable[[Stager], bool]) -> Stager | None:
        """The stager for the next save of some tensors, or None while a save is using it. This waits for nothing."""
        if (stager := next(filter(is_same_state, self._stagers), None)) is None:
            self._stagers.append(stager := Stager())
        return None if any(pending.stager is stager for pending in self._pending) else stager

    def in_background(
        self, ranks: Coordinator, url: str, is_of_a_run: bool, stager: Stager, work: Callable[[], object]
    ) -> BackgroundTask:
        """Start the rest of a save on a thread, and list it as pending."""
        listed = threading.Event()
        task = BackgroundTask(ranks.call, ranks.timeout, lambda: listed.wait() and work())
        with self._listing:
            self._pending = [*self._pending, PendingSave(task, ranks.id, url, is_of_a_run, stager)]
        listed.set()
        if is_exiting():  # The hook that waits for pending saves has already run.
            task.result()
        return task

    def has_failed(self) -> bool:
        """Whether a pending save has failed, so that the next save would raise that."""
        return any(pending.task.has_failed() for pending in self._pending)

    def note_reported(self, call_id: str) -> None:
        """Dismiss the failure of a pending save, which another rank has already raised on all ranks."""
        for pending in self._pending:
            if pending.call_id == call_id and not pending.task.is_current():
                pending.task.dismiss()

    def join(self) -> None:
        """Wait for the pending saves, and raise a failure that the caller has not seen. Any thread may call this."""
        for pending in () if self._is_in_background() else self._pending:
            if (error := pending.task.unreported_failure()) is not None:
                raise error

    def wait(self, is_chosen: Callable[[PendingSave], bool] = lambda pending: True) -> None:
        """Like `join`, for the chosen saves. A failure is raised only once, and the stagers are free again."""
        chosen = [] if self._is_in_background() else list(filter(is_chosen, self._pending))
        failures = [(pending.task, error) for pending in chosen if (error := pending.task.unreported_failure())]
        if failures and failures[0][0].done():
            failures[0][0].dismiss()
        with self._listing:
            self._pending = [p for p in self._pending if not p.task.done() or p.task.has_failed()]
        if failures:
            raise failures[0][1]

    def drain(self, report: Callable[[CheckpointError], object]) -> None:
        """Wait for all pending saves, and report their failures rather than raise them, so that none costs the next."""
        is_clear = False
        while not is_clear:
            try:
                self.wait()
            except CheckpointError as error:
                report(error)
            is_clear = not self.has_failed()

    def release(self) -> None:
        with self.turn():
            try:
                self.wait()
            finally:
                self.plans = PlanCache()
                while self._stagers:
                    self._stagers.pop().free()
                _close_all(self.spare_groups)
                if self.client is not None:
                    if self._calls != self._calls_at_release and self.client.start_afresh_if_broken():
                        self._calls = 0
                    self._calls_at_release = self._calls
                    self.client.close()

    def _is_in_background(self) -> bool:
        return any(pending.task.is_current() for pending in self._pending)


def _close_all(groups: dict[str, OwnGroup]) -> None:
    while groups:
        groups.popitem()[1].close()


def seconds(timeout: Timeout) -> float:
    value = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CheckpointError(f"timeout must be a positive number of seconds or a timedelta, not {timeout!r}.")
    return min(float(value), threading.TIMEOUT_MAX / 4)


_contexts: weakref.WeakKeyDictionary[object, Context] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_contexts.clear)


def context_for(group: dist.ProcessGroup | None = None) -> Context:
    """The context of a group: by default of all ranks, or of this process alone if there is no process group."""
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise CheckpointError(f"group must be a ProcessGroup that this rank belongs to, not {group!r}.")
    owner = Context if group is None else group
    if owner not in _contexts:
        _contexts[owner] = Context(group)
    return _contexts[owner]


def release(group: dist.ProcessGroup | None = None) -> None:
    """Finish the group's pending saves, and free its staging buffers, cached plans, connections and threads.

    Later calls still work, and set up again what they need. After a call has timed out, ckpt refuses further calls on
    the group until every rank has called this.

    Args:
        group: The process group that the calls were made with. By default all ranks, or this process alone.

    Raises:
        CheckpointError: If a pending save has failed. Everything is freed all the same.
    """
    context_for(group).release()
