"""What the doctor has found, and how that is printed."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Literal

from rich.console import RenderableType
from rich.filesize import decimal

from ckpt.tools.terminal import Report, line, table

Status = Literal["ok", "warning", "failed"]

RAW_WRITE, RAW_READ, COPY = "raw write", "raw read", "plain copy"
SAVE, STALL = "save", "stall of a later background save"


@dataclass(frozen=True, slots=True)
class Speed:
    """How long the slowest rank took, for the bytes of all ranks."""

    bytes: int
    seconds: float
    beside: str | None = None
    """The measurement that shows the hardware's limit for this one."""

    @property
    def rate(self) -> float:
        return self.bytes / max(self.seconds, 1e-9)


@dataclass(frozen=True, slots=True)
class Verdict:
    """The outcome of one check. With a warning ckpt works, but is slower or less safe than it could be."""

    status: Status
    detail: str
    advice: str = ""
    speeds: dict[str, Speed] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Setup:
    path: str
    ranks: int
    hosts: int
    device: str
    backend: str | None
    torch: str

    def __str__(self) -> str:
        ranks = "1 process" if self.ranks == 1 else f"{self.ranks} ranks"
        hosts = "1 host" if self.hosts == 1 else f"{self.hosts} hosts"
        over = f" with {self.backend}" if self.backend else ""
        return f"{self.path}: {ranks} on {hosts}, on {self.device}{over}, torch {self.torch}"


@dataclass(frozen=True, slots=True)
class Findings:
    """The checks by name, in the order in which they were made."""

    setup: Setup
    checks: dict[str, Verdict] = field(default_factory=dict)

    @property
    def speeds(self) -> dict[str, Speed]:
        return {name: speed for verdict in self.checks.values() for name, speed in verdict.speeds.items()}

    def with_status(self, status: Status) -> list[str]:
        return [name for name, verdict in self.checks.items() if verdict.status == status]

    def report(self) -> Report:
        failed, warned = self.with_status("failed"), self.with_status("warning")
        rows = [(name, verdict.status, verdict.detail) for name, verdict in self.checks.items()]
        view: list[RenderableType] = [line(self.setup, "bold"), line(""), table(["check", "result", ""], rows)]
        if self.speeds:
            headings = "speed", "size", "time", "throughput", ""
            view += [line(""), table(headings, map(self._row, self.speeds), spare=["size"])]
        if advice := [line(f"- {name}: {self.checks[name].advice}") for name in (*failed, *warned)]:
            view += [line(""), line("What to change", "bold"), *advice]
        if failed:
            summary = line(f"Failed: {', '.join(failed)}.", "red")
        else:
            summary = line("ckpt works here" + (", with warnings." if warned else ". Nothing needs changing."), "green")
        data = {
            **asdict(self.setup),
            "good": not failed,
            "checks": {n: {"status": v.status, "detail": v.detail, "advice": v.advice} for n, v in self.checks.items()},
            "speeds": {name: asdict(speed) for name, speed in self.speeds.items()},
        }
        return Report(data, [*view, line(""), summary], good=not failed)

    def _row(self, name: str) -> tuple[str, ...]:
        speed, comparison = self.speeds[name], ""
        if speed.beside in self.speeds:
            comparison = f"{self.speeds[speed.beside].rate / speed.rate:.1f}x the time of the {speed.beside}"
        return name, decimal(speed.bytes), f"{speed.seconds:.3f} s", f"{decimal(int(speed.rate))}/s", comparison
