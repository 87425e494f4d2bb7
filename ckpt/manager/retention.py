"""What to keep. It is worked out from what is committed in storage, so it holds across restarts."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from ckpt.core.compat.threads import start_thread
from ckpt.core.errors import CheckpointError, Superseded
from ckpt.manager.history import History
from ckpt.manager.metrics import is_finite
from ckpt.manager.owner import Owner
from ckpt.manager.steps import RunFolder, Step

log = logging.getLogger("ckpt")

MetricsByStep = Mapping[int, Mapping[str, float]]


@dataclass(frozen=True, slots=True)
class Retention:
    """The `keep_` rules. A step stays if any rule keeps it, and so does the newest. With no rule, all stay."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"

    @property
    def keeps_all(self) -> bool:
        return self.keep_last is None and self.keep_every is None and self.keep_best is None

    def lasting(self, metrics_of: MetricsByStep) -> set[int]:
        """The steps that are kept for another reason than being recent."""
        kept = {step for step in metrics_of if self._is_multiple(step)}
        if self.keep_best and self.best_metric is not None:
            sign = 1 if self.best_mode == "min" else -1
            scores = {step: sign * metrics.get(self.best_metric, math.nan) for step, metrics in metrics_of.items()}
            ranked = sorted((score, -step) for step, score in scores.items() if not math.isnan(score))
            kept.update(-negated for _, negated in ranked[: self.keep_best])
        return kept | _around_divergence(metrics_of)

    def surplus(self, metrics_of: MetricsByStep, newest: int) -> list[int]:
        """The committed steps that can go, now that `newest` is committed. Steps with higher numbers stay."""
        steps = [] if self.keeps_all else sorted(step for step in metrics_of if step <= newest)
        kept = self.lasting({step: metrics_of[step] for step in steps})
        return [step for step in steps[: -(self.keep_last or 1)] if step not in kept]

    def needed_by(self, kept: Collection[int], metrics_of: MetricsByStep) -> set[int]:
        """These steps, and those without which they cannot be loaded."""
        return set(kept)

    def apply(self, owner: Owner, newest: int, spare: Collection[int] = ()) -> None:
        """Delete the surplus steps, unless pinned or held. The save has succeeded, so a failure here only warns."""
        run = owner.run

        def choose(history: History) -> list[Step]:
            metrics = {number: history.metrics_of(number, s.manifest) for number, s in steps.items() if s.manifest}
            surplus = self.surplus(history.known_metrics | metrics, newest) if newest in steps else []
            kept = {*spare, *run.journal.held(), *(n for n, s in steps.items() if history.pins.get(n) == s.version[1])}
            kept = self.needed_by(kept | (metrics.keys() - surplus), metrics)
            # A step that is a link belongs to another run, or to whoever put it elsewhere.
            return [steps[n] for n in surplus if n in steps and n not in kept and not run.folder(n).is_link()]

        def remember(history: History) -> History:
            known = {n: history.metrics_of(n, s.manifest) for n, s in steps.items() if s.manifest and n < newest}
            return history.changed(known_metrics=history.known_metrics | {n: known[n] for n in multiples if n in known})

        try:
            run.prune_retired(owner.history)
            steps = {} if self.keeps_all else self._survey(run, owner.history, newest, spare)
            if self.keep_best and (multiples := list(filter(self._is_multiple, steps))):
                owner.update(remember)
            if steps or owner.history.retiring:
                owner.retire(choose)
        except Superseded:
            pass  # The next save says so.
        except (OSError, CheckpointError) as error:
            log.warning("Could not delete old checkpoints in %s, and will try again: %s", run.storage.url, error)

    def _survey(self, run: RunFolder, history: History, newest: int, spare: Collection[int]) -> dict[int, Step]:
        """The committed steps that the rules have to see. A long run has thousands that stay whatever they hold."""
        steps: dict[int, Step] = {}
        has_diverged = has_finite = False
        for number in reversed([number for number in run.numbers() if number <= newest]):
            is_needed = len(steps) < (self.keep_last or 1) or (has_diverged and not has_finite)
            if is_needed or not self._is_multiple(number) or (self.keep_best and number not in history.known_metrics):
                if (step := run.glance(number, history)).state == "committed" and step.manifest:
                    steps[number], metrics = step, history.metrics_of(number, step.manifest)
                    has_diverged |= not is_finite(metrics)
                    has_finite |= bool(metrics) and is_finite(metrics)
                elif step.state == "unfinished" and number not in spare and not run.folder(number).is_link():
                    run.leftovers(number, history).delete()
        return steps

    def _is_multiple(self, step: int) -> bool:
        return bool(self.keep_every and step % self.keep_every == 0)


def _around_divergence(metrics_of: MetricsByStep) -> set[int]:
    """The steps to keep while the newest metrics are not finite.

    These are the last step with finite metrics, and the newest with any, which tells later passes of the divergence.
    """
    measured = sorted(step for step, metrics in metrics_of.items() if metrics)
    if not measured or is_finite(metrics_of[measured[-1]]):
        return set()
    finite = [step for step in measured if is_finite(metrics_of[step])]
    return {*finite[-1:], measured[-1]} if finite else set()


class Housekeeper:
    """Runs retention on a thread, so that no rank's deadline waits for it. A later pass stands for those not begun."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._next: Callable[[], object] | None = None
        self._is_busy = False

    def start(self, work: Callable[[], object]) -> None:
        with self._changed:
            self._next = work
            if not self._is_busy:
                start_thread("ckpt-retention", self._drain)
                self._is_busy = True

    def wait(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_busy, seconds)

    def _drain(self) -> None:
        while True:
            with self._changed:
                work, self._next = self._next, None
                if work is None:
                    self._is_busy = False
                    self._changed.notify_all()
                    return
            try:
                work()
            except Exception:
                log.exception("Retention failed.")
