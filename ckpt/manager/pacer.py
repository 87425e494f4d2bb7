"""Decides, alike on all ranks, whether a finished step is to be saved and whether it is the last."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from typing import Any

from ckpt.core.context import Context
from ckpt.core.errors import CheckpointError, name_ranks
from ckpt.manager.preemption import SignalWatch
from ckpt.manager.schedule import Schedule
from ckpt.manager.votes import Votes, Wish

log = logging.getLogger("ckpt")


class Pacer:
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
        """Before the first step. Rank 0 runs `check`."""
        self.arm()
        votes = self._signals is not None or self.schedule.uses_clock

        def agree(plans: list[str]) -> str:
            if others := [rank for rank, plan in enumerate(plans) if plan != plans[0]]:
                raise CheckpointError(
                    f"The managers differ. Rank 0 has {plans[0]}, and {name_ranks(others)} {plans[others[0]]}. "
                    "Build them alike, and call resume() on all ranks."
                )
            check()
            return f"votes/{secrets.token_hex(6)}"

        with context.ranks("first manager.step()", self._timeout) as ranks:
            name = ranks.decide("comparing", f"step={step}, every={self.schedule.every!r}, votes={votes}", agree)
        self._alone = context.mailbox is None
        if votes and context.mailbox is not None:
            self._votes = Votes(context.mailbox, name, self._timeout)
        self.stepping = True

    def verdict(self, step: int, failed: bool) -> Wish:
        self.schedule.note_step()
        wish = self._votes.count() if self._votes else self._wish(failed) if self._alone else Wish()
        return Wish(wish.save or self.schedule.due_at(step), wish.stop)

    def vote(self, failed: bool) -> None:
        if self._votes:
            self._votes.cast(self._wish(failed))

    def must_stop_now(self, context: Context) -> bool:
        """For a loop that saves by hand. It holds no votes, and must not swallow a signal."""
        if self.stepping or not ((self._armed and self._signals) or self.schedule.has_time_limit):
            return False
        self.schedule.note_step()
        with context.ranks("check for preemption", self._timeout) as ranks:
            return ranks.decide("voting", self._wish(False).stop, any)

    def close(self, preempted: bool) -> None:
        if self._votes:
            self._votes.close()
        self._votes, self._armed, self.stepping = None, False, False
        if self._signals:
            if self._signals.received and not preempted:
                log.warning("A signal to stop came as the training ended, so the program is left to finish.")
            self._signals.uninstall()

    def _wish(self, failed: bool) -> Wish:
        # Saving is also how a failure in the background gets raised, on all ranks at one step.
        signalled = self._signals is not None and self._signals.received
        return Wish(failed or self.schedule.period_is_over(), signalled or self.schedule.time_is_running_out())
