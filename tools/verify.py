"""`verify`: reads every byte, and names each file and tensor that is bad."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.shard import ShardedTensor
from ckpt.interop.slabs import batches, unread
from ckpt.storage.run import Run
from ckpt.strategies.backends import open_checkpoint
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint
from ckpt.tools.numbers import count_nonfinite
from ckpt.tools.terminal import Report, line, progress


def verify_run(run: Run, finite: bool) -> Report:
    reports = []
    for step in run.steps():
        storage = run.folder(step.number)
        if step.state == "unfinished":
            reports.append(Report({"path": storage.url, "state": step.state}, [line(f"{storage.url}: unfinished")]))
        else:
            reports.append(verify_checkpoint(storage.url, lambda: open_checkpoint(storage), finite))  # noqa: B023
    good = all(report.good for report in reports)
    data = {"path": run.storage.url, "good": good, "steps": [report.data for report in reports]}
    return Report(data, [part for report in reports for part in report.view], good)


def verify_checkpoint(url: str, open_it: Callable[[], Checkpoint], finite: bool) -> Report:
    findings, has_checksums = _Findings(), None
    with findings.noting(None):
        checkpoint = open_it()
        has_checksums = checkpoint.has_checksums
        _scan(checkpoint, findings, finite)
    good = not findings.problems and not findings.nonfinite
    state = "damaged" if findings.problems else "good" if good else "not finite"
    view = [line(f"{url}: {state}", "green" if good else "red")]
    view += [
        line(f"  {problem}" + (f" Affected: {', '.join(keys)}" if keys else "")) for problem, keys in findings.grouped()
    ]
    view += [line(f"  {key} has {nans} NaN and {infs} Inf.") for key, (nans, infs) in findings.nonfinite.items()]
    if has_checksums is False:
        view.append(line("  This format has no checksums: bytes that changed but can still be read would not show."))
    data: dict[str, Any] = {
        "path": url,
        "state": state,
        "good": good,
        "checksums": has_checksums,
        "problems": [{"key": key, "problem": problem} for key, problem in findings.problems],
        "nonfinite": {key: {"nan": nans, "inf": infs} for key, (nans, infs) in findings.nonfinite.items()},
    }
    return Report(data, view, good)


class _Findings:
    def __init__(self) -> None:
        self.problems: dict[tuple[str | None, str], None] = {}
        self.nonfinite: dict[str, tuple[int, int]] = {}

    @contextlib.contextmanager
    def noting(self, key: str | None) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError as error:
            if key is not None or all(problem != str(error) for _, problem in self.problems):
                self.problems[key, str(error)] = None

    def grouped(self) -> list[tuple[str, list[str]]]:
        """Each problem, with the keys that it affects but does not name."""
        keys: dict[str, list[str]] = {}
        for key, problem in self.problems:
            keys.setdefault(problem, []).extend([key] if key is not None and repr(key) not in problem else [])
        return list(keys.items())

    def count(self, shards: Sequence[ShardedTensor]) -> None:
        for shard in shards:
            if any(counts := count_nonfinite(shard.view())):
                nans, infs = self.nonfinite.get(shard.key, (0, 0))
                self.nonfinite[shard.key] = nans + counts[0], infs + counts[1]


def _scan(checkpoint: Checkpoint, findings: _Findings, finite: bool) -> None:
    manifest = checkpoint.manifest
    if type(checkpoint) is not Checkpoint:  # Of a backend that is not registered, only the files can be checked.
        _scan_tensors(checkpoint, findings, finite)
    for key, entry in manifest.values.items():
        for rank in [rank for start, stop in entry.ranks for rank in range(start, stop)] or [0]:
            with findings.noting(key):
                checkpoint.encoded(key, rank)
    for name in manifest.attachments:
        with findings.noting(name):
            checkpoint.attachment(name)
    # In our own files and in formats without checksums, that was everything. Other backends have more.
    only_data = isinstance(checkpoint, SafetensorsCheckpoint) and all(f.role != "other" for f in manifest.files)
    if checkpoint.has_checksums and not only_data and not findings.problems:
        checkpoint.verify()


def _scan_tensors(checkpoint: Checkpoint, findings: _Findings, finite: bool) -> None:
    stored = {key: entry for key, entry in checkpoint.manifest.tensors.items() if not entry.tied_to}

    def blocks() -> Iterator[ShardedTensor]:
        """As stored, so that each is read once, and a bad one hides no other."""
        for key in stored:
            with findings.noting(key):
                yield from [unread(checkpoint, key, box) for box in checkpoint.blocks(key) or ()] or [
                    unread(checkpoint, key)
                ]

    with progress(checkpoint.storage.url, sum(entry.nbytes for entry in stored.values())) as checkpoint.on_progress:
        for batch in batches(blocks()):
            intact = batch
            try:
                checkpoint.read(batch)
            except CorruptCheckpointError:
                intact = []
                for shard in batch:
                    with findings.noting(shard.key):
                        checkpoint.read([shard])
                        intact.append(shard)
            if finite:
                findings.count(intact)
