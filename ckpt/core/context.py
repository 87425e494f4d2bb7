"""Everything that outlives a call, kept once for each process group.

A context holds the connection to the group's store, cached plans, the snapshot buffer, a side group and the pending
save. `release` frees them. A forked child starts with no contexts, and so never waits for its parent's save.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import os
import secrets
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ckpt.core.agreement import Ranks
from ckpt.core.compat.runtime import store_of
from ckpt.core.compat.threads import before_pools_shut_down, reserve_threads, start_thread
from ckpt.core.errors import CheckpointError, StorageError
from ckpt.core.mailbox import Mailbox
from ckpt.core.snapshot import Snapshot

T = TypeVar("T")
Common = TypeVar("Common")
Own = TypeVar("Own")

Timeout = float | timedelta
DEFAULT_TIMEOUT = 600.0


class PendingSave(Future[None]):
    """A background save. Done without an exception means committed."""

    def __init__(self, call: str, timeout: float, work: Callable[[], object]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.reported = False
        self.progress = 0
        """Work that counts this up is waited for as long as it does."""
        # A daemon, so that a write which never returns cannot keep the process alive. The exit hook waits for it.
        self._work = work
        self.thread: threading.Thread | None = None
        self._call = call
        # Long enough for the save to name a missing rank itself, which says more than our giving up would.
        self._patience = 2 * timeout + 5

    def start(self) -> PendingSave:
        _unreported.add(self)
        reserve_threads()
        start_thread("ckpt-save", self._run)
        return self

    def _run(self) -> None:
        self.thread, work = threading.current_thread(), self._work
        del self._work
        try:
            work()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.dismiss()
            self.set_result(None)

    def dismiss(self) -> None:
        """The exit hook has nothing more to do for it."""
        _unreported.discard(self)

    def has_failed(self) -> bool:
        return self.done() and not self.reported and self.outcome() is not None

    def outcome(self) -> BaseException | None:
        """Wait for the save, without counting as the caller's look at its failure."""
        while True:
            progress = self.progress
            with contextlib.suppress(TimeoutError):
                return super().exception(self._patience)
            if progress != self.progress:
                continue
            return StorageError(
                f"The background {self._call} has still not finished after {self._patience:g} s. "
                "Check the storage. If it is only slow, raise timeout=."
            )

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.reported = True
        return error


class PlanCache:
    """The last plan of one kind. It holds no tensors, and is reused only if no rank's description has changed."""

    def __init__(self) -> None:
        self._description: object = None
        self._id = ""
        self._plan: Any = None
        self.derived: dict[str, Any] = {}
        """For what a rank works out from the plan, and may keep for as long."""

    def get(
        self,
        ranks: Ranks,
        phase: str,
        description: object,
        report: Callable[[], T],
        plan: Callable[[list[T]], tuple[Common, Sequence[Own]]],
    ) -> tuple[Common, Own]:
        mine = self._id if description == self._description else ""
        agreed = ranks.decide(
            phase, mine, lambda ids: ids[0] if ids[0] and len(set(ids)) == 1 else secrets.token_hex(8)
        )
        if agreed != mine:
            self._plan = ranks.scatter(phase, report(), plan)
            self._description, self._id, self.derived = description, agreed, {}
        cached: tuple[Common, Own] = self._plan
        return cached


class Context:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = None if group is None else weakref.ref(group)
        self.mailbox: Mailbox | None = None
        if group is not None and group.size() > 1:
            self.mailbox = Mailbox(store_of(group), group.rank(), group.size())
            weakref.finalize(self, self.mailbox.close).atexit = False
        self.plans: defaultdict[str, PlanCache] = defaultdict(PlanCache)
        self.snapshot = Snapshot()
        self._side_group: dist.ProcessGroup | None = None
        self._pending: PendingSave | None = None
        self._calls = 0

    @property
    def group(self) -> dist.ProcessGroup | None:
        return None if self._group is None else self._group()

    @property
    def rank(self) -> int:
        return 0 if self.mailbox is None else self.mailbox.rank

    def side_group(self, ranks: Ranks) -> dist.ProcessGroup | None:
        """The same ranks, for transfers beside the caller's collectives. All of them ask for it together.

        None for a part of the job's ranks, which cannot reliably make a group without the others.
        """
        if (
            ranks.size > 1
            and self.group is dist.group.WORLD
            and ranks.decide("connecting", self._side_group is None, any)
        ):
            self.drop_side_group()
            self._side_group = dist.new_group(timeout=timedelta(seconds=ranks.timeout))
        return self._side_group

    def drop_side_group(self) -> None:
        side_group, self._side_group = self._side_group, None
        if side_group is not None and dist.is_initialized():
            with contextlib.suppress(ValueError):  # It went with an earlier default group.
                dist.destroy_process_group(side_group)

    def has_failed(self) -> bool:
        """Whether `wait` would raise at once."""
        return (pending := self._pending) is not None and pending.has_failed()

    def ranks(self, call: str, timeout: Timeout = DEFAULT_TIMEOUT) -> Call:
        """Start a call. Calls are matched across ranks by their order, so only the training thread starts them."""
        if self._pending is not None and self._pending.thread is threading.current_thread():
            raise CheckpointError(f"A {call} cannot start from inside a background save. Make it in the training loop.")
        self._calls += 1
        return Call(self, str(self._calls), call, timeout)

    def in_background(self, ranks: Ranks, work: Callable[[], object]) -> PendingSave:
        self._pending = PendingSave(ranks.call, ranks.timeout, work)
        return self._pending.start()

    def join(self) -> None:
        """Wait for the pending save, and raise its failure unless the caller has seen it. Any thread may call this."""
        pending = self._pending
        if pending is not None and pending.thread is not threading.current_thread():
            error = pending.outcome()
            if error is not None and not pending.reported:
                raise error

    def wait(self) -> None:
        """`join`, after which the save is done with, and the snapshot free for the next."""
        pending = self._pending
        try:
            self.join()
        finally:
            if pending is not None and pending.done():
                pending.dismiss()
                self._pending = None

    def release(self) -> None:
        try:
            self.wait()
        finally:
            self.plans.clear()
            self.snapshot.free()
            self.drop_side_group()
            if self.mailbox is not None:
                if self.mailbox.start_afresh_if_broken():
                    self._calls = 0
                self.mailbox.close()


class Call(Ranks):
    """The ranks of one call, with their group's context."""

    def __init__(self, context: Context, name: str, call: str, timeout: Timeout) -> None:
        super().__init__(context.mailbox, name, call, seconds(timeout))
        self.context = context


def seconds(timeout: Timeout) -> float:
    value = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CheckpointError(f"timeout must be a positive number of seconds or a timedelta, not {timeout!r}.")
    return min(float(value), threading.TIMEOUT_MAX / 4)


_contexts: weakref.WeakKeyDictionary[object, Context] = weakref.WeakKeyDictionary()
_unreported: set[PendingSave] = set()
_lost: list[BaseException] = []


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
    """Finish the group's pending save, and free its snapshot buffer, cached plans and thread.

    After a call has timed out, the group works again once every rank has called this.
    """
    context_for(group).release()


def _forget_parent() -> None:
    _contexts.clear()
    _unreported.clear()


def _finish_saves() -> None:
    while saves := list(_unreported):  # A save may start an upload as it ends.
        _unreported.difference_update(saves)
        _lost.extend(error for save in saves if (error := save.outcome()) and not save.reported)
        if not all(save.done() for save in saves):  # The interpreter would go on to wait for their stuck threads.
            _report_lost_failures()


def _report_lost_failures() -> None:
    _finish_saves()
    if _lost:
        for error in _lost:
            print("A background save failed, and its checkpoint was not committed:", file=sys.stderr)
            traceback.print_exception(error)
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An exit handler has no other way to set the exit status.


os.register_at_fork(after_in_child=_forget_parent)
before_pools_shut_down(_finish_saves)
atexit.register(_report_lost_failures)
