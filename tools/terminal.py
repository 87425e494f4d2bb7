"""Printing. Text from a checkpoint is untrusted, so it is never taken for markup or sent as control codes."""

from __future__ import annotations

import json
import math
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

GOOD, DAMAGED_OR_DIFFERENT, WRONG_CALL = 0, 1, 2
_SHORT = 12  # A column that is no wider than this is never wrapped.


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
        console = Console(markup=False, emoji=False, highlight=False, width=terminal_width())
        for part in self.view:
            if isinstance(part, Text):
                console.print(_wrapped(part, console.width), soft_wrap=True)
            else:
                console.print(part)


def _wrapped(text: Text, width: int) -> Text:
    """Broken at spaces only, so that a long path can still be copied."""
    if len(text) <= width:
        return text
    return Text(textwrap.fill(text.plain, width, break_long_words=False, break_on_hyphens=False), text.style)


def terminal_width() -> int:
    """A pipe counts as very wide, since a key that is cut or wrapped cannot be searched for."""
    return Console().width if sys.stdout.isatty() else 10_000


def inert(value: object) -> str:
    """The text of a value, with its control characters as escapes."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def complain(message: str) -> None:
    print(f"ckpt-inspect: {inert(message)}", file=sys.stderr, flush=True)


def line(value: object, style: str = "") -> Text:
    return Text(inert(value), style)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def named_numbers(numbers: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={number:.6g}" for name, number in numbers.items())


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], spare: Sequence[str] = (), styles: Sequence[str] = ()
) -> RenderableType:
    """A table without its empty columns, and without a first line if all headings are empty.

    Args:
        spare: The headings of the columns that a narrow terminal may go without, the least useful first.
        styles: One for each row.
    """
    return _Table(headings, [[inert(cell) for cell in row] for row in rows], spare, styles)


@dataclass(frozen=True, slots=True)
class _Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    spare: Sequence[str]
    styles: Sequence[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = enumerate(zip(self.headings, *self.rows, strict=True))
        widths = {index: max(map(cell_len, cells)) for index, cells in columns if any(cells[1:])}
        dropped = []
        for index in map(self.headings.index, self.spare):
            if index in widths and sum(widths.values()) + 2 * (len(widths) - 1) > options.max_width:
                dropped.append(self.headings[index])
                del widths[index]
        result = Table(box=None, pad_edge=False, show_header=any(self.headings))
        for index, width in widths.items():
            result.add_column(self.headings[index], overflow="fold", no_wrap=width <= _SHORT)
        for number, row in enumerate(self.rows):
            result.add_row(*(_cell(row[index]) for index in widths), style=self.styles[number] if self.styles else None)
        yield result
        if named := ", ".join(filter(None, dropped)):
            yield line(f"(Too narrow to show: {named}.)", "dim")


def _cell(text: str) -> RenderableType:
    """A cell that keeps its indentation when it is wrapped."""
    indent = len(text) - len(text.lstrip(" "))
    return Padding(Text(text[indent:]), (0, 0, 0, indent)) if 0 < indent <= _SHORT else Text(text)


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
