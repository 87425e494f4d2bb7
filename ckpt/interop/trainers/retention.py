"""Retention by a host's rules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ckpt.manager.retention import MetricsByStep, Retention

BEST_STEP = "best_step"
"""The metric in which a step names the best one so far. So a best step is given up only once a better is committed."""


@dataclass(frozen=True, slots=True)
class HostRetention(Retention):
    """Retention that also keeps the best step, as one of `keep_last`, like transformers' `save_total_limit`."""

    is_exempt: Callable[[int], bool] | None = None

    def lasting(self, metrics_of: MetricsByStep) -> set[int]:
        exempt = set(filter(self.is_exempt, metrics_of)) if self.is_exempt else set()
        return Retention.lasting(self, metrics_of) | exempt | _best(metrics_of)

    def surplus(self, metrics_of: MetricsByStep, newest: int) -> list[int]:
        surplus = Retention.surplus(self, metrics_of, newest)
        known = {step: metrics for step, metrics in metrics_of.items() if step <= newest}
        recent = sorted(known)[-(self.keep_last or 1) :]
        if recent[1:] and _best(known) - set(recent) and recent[0] not in self.lasting(known):
            surplus.append(recent[0])
        return surplus


def _best(metrics_of: MetricsByStep) -> set[int]:
    best = metrics_of[max(metrics_of)].get(BEST_STEP) if metrics_of else None
    return {step for step in metrics_of if step == best}
