"""What a suite is given and what it returns. A new suite is a module with a `SUITE`, listed in `__main__`."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Options:
    workloads: Sequence[str]
    contenders: Sequence[str]
    repeats: int
    scratch: Path


@dataclass(frozen=True)
class Timing:
    """One contender's figures for one measure, a value for each round: seconds, unless the measure names a unit."""

    workload: str
    contender: str
    measure: str
    seconds: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass(frozen=True)
class Target:
    """A bound on ckpt's median: "within" `factor` times the fastest peer's, `factor` times "faster" than it, or
    "under" `factor` itself, with no peers."""

    workload: str
    measure: str
    kind: Literal["within", "faster", "under"]
    factor: float
    peers: tuple[str, ...]
    subject: str = "ckpt"

    @property
    def label(self) -> str:
        return f"{self.workload}: {self.measure}" + ("" if self.subject == "ckpt" else f" ({self.subject})")

    def ratio(self, timings: Sequence[Timing]) -> float | None:
        """None unless ckpt and all the peers ran, since a missing peer might have been the fastest.

        None too if a peer's figure is a difference of two times that the noise has made zero or less.
        """
        medians = {t.contender: t.median for t in timings if (t.workload, t.measure) == (self.workload, self.measure)}
        if not medians.keys() >= {self.subject, *self.peers}:
            return None
        if self.kind == "under":
            return medians[self.subject] / self.factor
        fastest = min(medians[peer] for peer in self.peers)
        if fastest <= 0:
            return None
        return medians[self.subject] / fastest if self.kind == "within" else fastest / medians[self.subject]

    def verdict(self, timings: Sequence[Timing]) -> Literal["met", "missed", "not run"]:
        if (ratio := self.ratio(timings)) is None:
            return "not run"
        met = {"within": ratio <= self.factor, "faster": ratio >= self.factor, "under": ratio < 1}[self.kind]
        return "met" if met else "missed"


@dataclass(frozen=True)
class Results:
    timings: Sequence[Timing]
    targets: Sequence[Target]


@dataclass(frozen=True)
class Suite:
    run: Callable[[Options], Results]
    contenders: Sequence[str]
