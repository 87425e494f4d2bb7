"""The entry point: runs a command, prints its report, and turns any failure into one line and an exit status."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.filesize import decimal

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, NoCheckpointError
from ckpt.core.manifest import MANIFEST
from ckpt.manager.foreign import kind_of
from ckpt.manager.steps import RunFolder
from ckpt.storage import open_storage
from ckpt.strategies.folder import STEP, read_manifest
from ckpt.strategies.source import Source, open_source
from ckpt.tools.arguments import parse
from ckpt.tools.contents import describe_contents
from ckpt.tools.folders import Wanted, is_run, local_dir_note, newest_of, refusal
from ckpt.tools.keys import optimizer_keys
from ckpt.tools.runs import collect_garbage, list_steps, roll_back, set_pin
from ckpt.tools.terminal import DAMAGED_OR_DIFFERENT, GOOD, WRONG_CALL, QuietExit, Report, complain, line

if TYPE_CHECKING:
    from ckpt.strategies.checkpoint import Checkpoint

_RETRY_SECONDS = 60.0  # Somebody is watching, unlike in a training job.


def main(argv: Sequence[str] | None = None) -> int:
    """Run `ckpt-inspect` with these arguments, or with those of the process, and return its exit status."""
    words = sys.argv[1:] if argv is None else [str(word) for word in argv]
    try:
        arguments = parse(words)
        report = _COMMANDS[arguments.command](arguments)
        try:
            report.print(arguments.json)
            sys.stdout.flush()
        except BrokenPipeError:  # The reader, such as `head`, has seen enough. The verdict stands.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except QuietExit as end:
        return end.status
    except (CheckpointError, OSError) as error:
        message = " ".join(str(error).split("\n"))
        complain(message)
        if "--json" in words:
            print(json.dumps({"error": message}))
        return DAMAGED_OR_DIFFERENT if isinstance(error, CorruptCheckpointError) else WRONG_CALL
    return GOOD if report.good else DAMAGED_OR_DIFFERENT


def _source(path: str) -> Source:
    return open_source(path, None, _RETRY_SECONDS)


def _open(path: str, arguments: argparse.Namespace, wanted: Wanted = "checkpoint") -> Checkpoint:
    from ckpt.strategies.registry import open_checkpoint

    source = _source(path)
    try:
        return open_checkpoint(source, None, arguments.allow_pickle)
    except NoCheckpointError as error:
        raise refusal(source.storage, wanted, error) from None


def _run_at(source: Source) -> RunFolder | None:
    """The run at that place, if it has any steps."""
    run = RunFolder(source.storage)
    try:
        return run if MANIFEST not in source.storage.files() and run.numbers() else None
    except NotADirectoryError:
        return None


def _list(arguments: argparse.Namespace) -> Report:
    source = _source(arguments.path)
    storage = source.storage
    try:
        files = storage.files()
        others = [] if MANIFEST in files or is_run(storage) else RunFolder(storage).foreign_steps([])
    except NotADirectoryError:
        files, others = {}, []
    if is_run(storage) or (others and not kind_of(files)):
        if arguments.match is not None:
            raise CheckpointError(f"--match is for a checkpoint, and {storage.url} is a run. Pass one of its steps.")
        return list_steps(storage)
    try:
        return describe_contents(read_manifest(storage), storage, arguments.match)
    except NoCheckpointError as error:
        if not files and source.parent is None:  # No format could claim it, which spares the import of torch.
            raise refusal(storage, "checkpoint or run", error) from None
    checkpoint = _open(arguments.path, arguments, "checkpoint or run")  # Another tool's format.

    def fetch(key: str) -> tuple[object, bytes]:
        encoded = checkpoint.encoded(key)
        return encoded.tree, encoded.raw

    numbered = [step for step in others if step.number is not None]
    notes = [f"The folder also holds steps, such as {newest_of(storage, numbered)}"] if numbered else []
    return describe_contents(checkpoint.manifest, storage, arguments.match, fetch, notes)


def _show(arguments: argparse.Namespace) -> Report:
    from ckpt.tools.show import show

    return show(_open(arguments.path, arguments), arguments.key, arguments.slice, arguments.rank)


def _verify(arguments: argparse.Namespace) -> Report:
    from ckpt.tools.verify import verify_checkpoint, verify_run

    source = _source(arguments.path)
    if run := _run_at(source):
        report = verify_run(run, arguments.finite, arguments.allow_pickle)
        note = None if report.good else local_dir_note(run.storage)
        return replace(report, view=[*report.view, line(note, "yellow")]) if note else report
    url = source.storage.url
    return verify_checkpoint(url, lambda: _open(arguments.path, arguments, "checkpoint or run"), arguments.finite)


def _diff(arguments: argparse.Namespace) -> Report:
    from ckpt.tools.diff import diff

    return diff(_open(arguments.path, arguments), _open(arguments.other, arguments), arguments.match)


def _export(arguments: argparse.Namespace) -> Report:
    from ckpt.tools.export import export

    def newest(path: str) -> Checkpoint:
        if run := _run_at(_source(path)):
            if not (steps := [step.number for step in run.steps() if step.state == "committed"]):
                raise NoCheckpointError(f"{run.storage.url} is a run with no committed step.")
            path = run.folder(steps[-1]).url
        return _open(path, arguments, "checkpoint or run")

    return export(newest(arguments.path), open_storage(arguments.output, None, _RETRY_SECONDS), arguments, newest)


def _convert(arguments: argparse.Namespace) -> Report:
    from ckpt.tools.subset import Subset, matching

    source = _open(arguments.path, arguments)
    return _write(Subset(source, matching(source, arguments.match)) if arguments.match else source, arguments)


def _strip(arguments: argparse.Namespace) -> Report:
    from ckpt.tools.strip import stripped

    source = _open(arguments.path, arguments)
    url = source.storage.url
    above, _, name = (os.path.realpath(url) if source.storage.is_local else url).rpartition("/")
    run = open_storage(above or "/", None, _RETRY_SECONDS) if STEP.fullmatch(name) else None
    notes = [] if optimizer_keys(source.manifest) else [f"{source.storage.url} holds no optimizer."]
    return _write(stripped(source, arguments.match, run), arguments, lambda: notes)


def _average(arguments: argparse.Namespace) -> Report:
    from ckpt.tools.average import Average

    mean = Average([_open(path, arguments) for path in arguments.paths], arguments.factors, arguments.match)
    return _write(mean, arguments, lambda: mean.notes)


def _write(source: Checkpoint, arguments: argparse.Namespace, notes: Callable[[], list[str]] = list) -> Report:
    from ckpt.pipeline.convert import convert
    from ckpt.pipeline.progress import progress_bar

    output = open_storage(arguments.output, None, _RETRY_SECONDS)
    total = sum(entry.nbytes for entry in source.manifest.tensors.values() if not entry.tied_to)
    with progress_bar(source, "Writing", total):
        nbytes = convert(source, output, arguments.backend)
    data = {"path": output.url, "backend": arguments.backend, "bytes": nbytes, "notes": notes()}
    summary = f"Wrote {decimal(nbytes)} to {output.url} with the {arguments.backend} backend."
    return Report(data, [line(summary), *(line(note, "yellow") for note in notes())])


def _gc(arguments: argparse.Namespace) -> Report:
    return collect_garbage(_source(arguments.path).storage, arguments.delete)


def _doctor(arguments: argparse.Namespace) -> Report:
    from ckpt.tools.doctor.command import doctor

    return doctor(arguments.path, arguments.size, arguments.timeout)


_COMMANDS: dict[str, Callable[[argparse.Namespace], Report]] = {
    "list": _list,
    "show": _show,
    "verify": _verify,
    "diff": _diff,
    "export": _export,
    "convert": _convert,
    "strip": _strip,
    "average": _average,
    "gc": _gc,
    "doctor": _doctor,
    "rollback": lambda arguments: roll_back(_source(arguments.path).storage, arguments.step),
    "pin": lambda arguments: set_pin(_source(arguments.path).storage, arguments.step, True),
    "unpin": lambda arguments: set_pin(_source(arguments.path).storage, arguments.step, False),
}
