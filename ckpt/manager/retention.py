"""What to keep. It is worked out from what is committed in storage, so it holds across restarts."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ckpt.core.errors import CheckpointError
from ckpt.manager.run import Run, Step
from ckpt.strategies import folder

log = logging.getLogger("ckpt")


@dataclass(slots=True)
class Retention:
    """A step stays if any rule keeps it, and so does the newest. With no rule, all stay."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"
    _settled: dict[tuple[str, int], Step] = field(default_factory=dict, init=False)

    @property
    def keeps_all(self) -> bool:
        return self.keep_last is None and self.keep_every is None and self.keep_best is None

    def lasting(self, metrics_of: Mapping[int, Mapping[str, float]]) -> set[int]:
        """The steps that are kept for another reason than being recent."""
        kept = {step for step in metrics_of if self.keep_every and step % self.keep_every == 0}
        if self.keep_best and self.best_metric is not None:
            sign = 1 if self.best_mode == "min" else -1
            scores = {step: sign * metrics.get(self.best_metric, math.nan) for step, metrics in metrics_of.items()}
            ranked = sorted((score, -step) for step, score in scores.items() if not math.isnan(score))
            kept.update(-negated for _, negated in ranked[: self.keep_best])
        return kept

    def surplus(self, metrics_of: Mapping[int, Mapping[str, float]], newest: int) -> list[int]:
        """The committed steps that can go now that `newest` is. Those after it have no successor, and stay."""
        steps = [] if self.keeps_all else sorted(step for step in metrics_of if step <= newest)
        kept = self.lasting({step: metrics_of[step] for step in steps})
        return [step for step in steps[: -(self.keep_last or 1)] if step not in kept]

    def apply(self, run: Run, newest: int, spare: Collection[int] = (), *, saving: bool = False) -> None:
        """Delete surplus steps and what dead attempts left. The save has succeeded, so a failure here only warns.

        `saving` says that this job may itself be committing a step after `newest` meanwhile.
        """
        try:
            run.forget(newest)
            steps = self._survey(run, newest)
            committed = {s.number: s.manifest for s in steps if s.state == "committed" and s.manifest is not None}
            if newest not in committed:
                return
            if max(committed) > newest and not saving:
                log.warning(
                    "%s holds step %d, which is after the step %d just saved, and is what resume() will pick. "
                    "Give each run a root of its own.",
                    *(run.storage.url, max(committed), newest),
                )
            # A step that is a link belongs to another run, or to whoever put it elsewhere.
            for number in self.surplus({number: m.metrics for number, m in committed.items()}, newest):
                if number not in spare and not run.folder(number).is_link():
                    folder.retire(run.folder(number), folder.read_manifest(run.folder(number)))
                    run.forget(number)
            for step in steps:
                if not step.tidy and step.number not in spare and not run.folder(step.number).is_link():
                    folder.sweep(run.folder(step.number))
        except (OSError, CheckpointError) as error:
            log.warning("Could not delete old checkpoints in %s, and will try again: %s", run.storage.url, error)

    def _survey(self, run: Run, newest: int) -> list[Step]:
        """An old step that stays whatever happens is looked at once: a long run has thousands of them."""
        numbers = run.numbers()
        recent = {newest, *[number for number in numbers if number <= newest][-2 - (self.keep_last or 0) :]}
        steps = []
        for number in numbers:
            key = run.storage.url, number
            stays = self.keeps_all or (self.keep_every and number % self.keep_every == 0)
            steps.append(
                step := self._settled[key] if key in self._settled and number not in recent else run.inspect(number)
            )
            self._settled.pop(key, None)
            if stays and step.tidy:
                self._settled[key] = step
        return steps
