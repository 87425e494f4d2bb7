"""Looks at the state in a job's first steps: to refuse what cannot be saved, and to set the pinned snapshot up."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch

from ckpt.core.compat.runtime import devices_in_use
from ckpt.core.errors import CheckpointError, NoMemoryError
from ckpt.distributed.context import Context
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.stager import Stager
from ckpt.pipeline.gc_pause import gc_paused
from ckpt.pipeline.overlap import inner_optimizers
from ckpt.pipeline.save import reserve_snapshot
from ckpt.state.flatten import flatten
from ckpt.state.live import LiveState

log = logging.getLogger("ckpt")


class Reservation:
    """Tries the state out at the first step, and pins the staging buffer during the steps before the first save.

    All ranks make the same calls. A job without an accelerator pays one round for it, at its first step.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._steps, self._next_look = 0, 1
        self._state_sizes: list[int] | None = None
        self._stager: Stager | None = None

    def note_step(self, context: Context, state: Callable[[], dict[str, Any]]) -> None:
        """Note a step with no save. While an optimizer has no state, this looks again after 2, 4, 8, ... steps."""
        self._steps += 1
        if self._steps == self._next_look:
            with context.turn():
                self._look(context, state())
        if self._stager is not None:
            with context.turn():
                self._stager = None if self._stager.pin_reserved() else self._stager

    def end(self) -> None:
        """Stop looking and pinning, because a save has come, which sets up whatever is lacking."""
        self._next_look, self._stager = 0, None

    def _look(self, context: Context, state: dict[str, Any]) -> None:
        optimizers = inner_optimizers(state.get("optimizer"))
        sizes = [len(optimizer.state) for optimizer in optimizers if isinstance(optimizer, torch.optim.Optimizer)]
        report = bool(devices_in_use()), sizes != self._state_sizes, 0 in sizes
        state.pop("dataloader", None)  # Asking for its state may start its workers.
        with context.ranks("look at the state", self._timeout) as ranks:
            if self._steps == 1:
                _try_out(state, ranks)
            has_device, is_new, may_grow = ranks.finish("comparing", report, _any_of_each)
        self._state_sizes, self._next_look = sizes, 2 * self._steps if has_device and may_grow else 0
        if not (has_device and is_new):
            return
        try:
            self._stager = reserve_snapshot(state, context, self._timeout)
        except CheckpointError as error:
            if type(error) not in (CheckpointError, NoMemoryError):  # The trouble is with the ranks.
                raise
            if context.rank == 0:
                log.warning("The state cannot be saved as it is at this step: %s", error)


def _try_out(state: dict[str, Any], ranks: Coordinator) -> None:
    """Refuse now, and not hours later, what can never be saved. A program may make the rest ready for each save."""
    try:
        with gc_paused(), LiveState(state, ranks, is_trial=True) as live:
            flatten(live)
    except Exception as error:
        if isinstance(error, CheckpointError) and not isinstance(error, NoMemoryError):
            raise
        log.warning("The state cannot be saved as it is at this step: %r", error)


def _any_of_each(reports: list[tuple[bool, bool, bool]]) -> list[bool]:
    return [any(column) for column in zip(*reports, strict=True)]
