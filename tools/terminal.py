"""Printing. Text from a checkpoint is untrusted, so it is never taken for markup or sent as control codes."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

GOOD, DAMAGED_OR_DIFFERENT, WRONG_CALL = 0, 1, 2


class QuietExit(BaseException):
    """Ends a command with this status and no output."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


@dataclass(frozen=True, slots=True)
class Report:
    """A command's result, for programs and for people."""

    data: dict[str, Any]
    view: Sequence[RenderableType]
    good: bool = True

    def print(self, as_json: bool) -> None:
        if as_json:
            print(json.dumps(_jsonable(self.data), indent=2))
            return
        # A pipe has no width, and a key that is cut or folded cannot be searched for.
        console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000)
        for part in self.view:
            console.print(part, soft_wrap=isinstance(part, Text))


def inert(value: object) -> str:
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def complain(message: str) -> None:
    print(f"ckpt-inspect: {inert(message)}", file=sys.stderr, flush=True)


def line(value: object, style: str = "") -> Text:
    return Text(inert(value), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(line, row))
    return result


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
