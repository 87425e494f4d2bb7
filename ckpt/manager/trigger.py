"""Decides, alike on all ranks, whether a finished step is to be saved and whether it is the last."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from typing import Any

from ckpt.core.errors import CheckpointError, name_ranks
from ckpt.distributed.context import Context
from ckpt.distributed.votes import Decision, Votes
from ckpt.manager.schedule import Schedule
from ckpt.manager.signals import SignalWatch
from ckpt.pipeline.event import Event

log = logging.getLogger("ckpt")


class SaveTrigger:
    """Combines the schedule, the signals and the other ranks' votes into one decision for each step."""

    def __init__(self, schedule: Schedule, handle_signals: bool, loader: Any, timeout: float) -> None:
        self.schedule, self._timeout = schedule, timeout
        self._signals = SignalWatch(loader) if handle_signals else None
        self._votes: Votes | None = None
        self._alone = self._armed = self.stepping = False

    def shield_workers(self) -> None:
        if self._signals:
            self._signals.shield_loader()

    def arm(self) -> None:
        self._armed = True
        if self._signals:
            self._signals.install()
            self._signals.shield_loader()

    def begin(self, context: Context, step: int, check: Callable[[], object]) -> None:
        """Compare the ranks' managers before the first step. What `check` raises on one rank is raised on all."""
        self.arm()
        votes = self._signals is not None or self.schedule.uses_clock

        def agree(plans: list[str]) -> None:
            if others := [rank for rank, plan in enumerate(plans) if plan != plans[0]]:
                raise CheckpointError(
                    f"The managers differ. Rank 0 has {plans[0]}, and {name_ranks(others)} {plans[others[0]]}. "
                    "Build them alike, and call resume() on all ranks."
                )

        with context.ranks("first manager.step()", self._timeout) as ranks:
            check()
            ranks.finish("comparing", f"step={step}, every={self.schedule.every!r}, votes={votes}", agree)
        self._alone = context.client is None
        if votes and context.client is not None:
            self._votes = Votes(context, context.client.apart(ranks.unique_name()), self._timeout)
            weakref.finalize(self, self._votes.leave).atexit = False
        self.stepping = True

    def decide(self, step: int, failed: bool) -> Decision:
        self.schedule.note_step()
        wish = (
            self._votes.decide(self._wish(failed)) if self._votes else self._wish(failed) if self._alone else Decision()
        )
        return Decision(wish.save or self.schedule.due_at(step), wish.stop)

    def must_stop_now(self, context: Context) -> bool:
        """Whether any rank is to stop, in a loop that saves by hand and so holds no votes."""
        if self.stepping or not ((self._armed and self._signals) or self.schedule.has_time_limit):
            return False
        self.schedule.note_step()
        with context.ranks("check for preemption", self._timeout) as ranks:
            return ranks.finish("voting", self._wish(False).stop, any)

    def wants_to_stop(self) -> bool:
        """Whether this rank has a reason to stop, of which the others may not know yet."""
        return self._wish(False).stop

    def close(self, stop: BaseException | None) -> None:
        if self._votes:
            self._votes.close()
        self._votes, self._armed, self.stepping = None, False, False
        if self._signals:
            if self._signals.received and stop is None:
                log.warning("A signal to stop came as the training ended, so the program is left to finish.")
            self._signals.uninstall(stop)

    def _wish(self, failed: bool) -> Decision:
        # Saving is also how a failure in the background gets raised, on all ranks at one step.
        signalled = self._signals is not None and self._signals.received
        return Decision(failed or self.schedule.period_is_over(), signalled or self.schedule.time_is_running_out())


def announce(schedule: Schedule, on_event: Callable[[Event], object] | None, event: Event) -> None:
    """Tell the schedule how long something took, and tell the user."""
    schedule.note_duration(event.kind, event.seconds)
    if on_event is not None:
        try:
            on_event(event)
        except Exception:
            log.exception("on_event failed for a %s.", event.kind)
