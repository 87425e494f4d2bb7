"""`verify`: reads every byte, and names each file and tensor that is bad."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, NoCheckpointError, StorageError
from ckpt.core.shard import ShardedTensor
from ckpt.manager.steps import RunFolder, Step
from ckpt.pipeline.progress import progress_bar
from ckpt.pipeline.slabs import batches, unread
from ckpt.state.tensors import is_tensor
from ckpt.state.tree import is_container, items_of
from ckpt.storage.whole_files import missing_is_corrupt
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.registry import open_checkpoint
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint
from ckpt.tools.numbers import count_nonfinite
from ckpt.tools.terminal import Report, inert, line


def verify_run(run: RunFolder, finite: bool, allow_pickle: bool) -> Report:
    def verify_step(step: Step) -> Report:
        storage = run.open(step)
        if step.state == "abandoned":  # No resume takes it, and a superseded job may have left it incomplete.
            return _unchecked(storage.url, "abandoned", "")
        try:
            # What looks unfinished may be another tool's checkpoint.
            report = verify_checkpoint(storage.url, lambda: open_checkpoint(storage, None, allow_pickle), finite)
        except NoCheckpointError:
            return _unchecked(storage.url, "unfinished", "")
        except StorageError:
            raise
        except CheckpointError as error:
            return _unchecked(storage.url, "unreadable", str(error))
        is_renamed = step.manifest is not None and step.manifest.step not in (None, step.number)
        return _unchecked(storage.url, "damaged", step.problem) if report.good and is_renamed else report

    reports = [verify_step(step) for step in run.steps()]
    good = all(report.good for report in reports)
    data = {"path": run.storage.url, "good": good, "steps": [report.data for report in reports]}
    return Report(data, [part for report in reports for part in report.view], good)


def _unchecked(url: str, state: str, problem: str) -> Report:
    data = {"path": url, "state": state, "problems": [{"key": None, "problem": problem}] if problem else []}
    return Report(data, [line(f"{url}: {state}"), *([line(f"  {problem}")] if problem else [])], good=not problem)


def verify_checkpoint(url: str, open_it: Callable[[], Checkpoint], finite: bool) -> Report:
    findings, has_checksums = _Problems(), None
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


class _Problems:
    """What is wrong with one checkpoint: its damage by key, and the NaNs and infinities of each tensor."""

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

    def count(self, key: str, tensor: torch.Tensor) -> None:
        if any(counts := count_nonfinite(tensor)):
            nans, infs = self.nonfinite.get(key, (0, 0))
            self.nonfinite[key] = nans + counts[0], infs + counts[1]


def _scan(checkpoint: Checkpoint, findings: _Problems, finite: bool) -> None:
    manifest = checkpoint.manifest
    if type(checkpoint) is not Checkpoint:  # Of a backend that is not registered, only the files can be checked.
        _scan_tensors(checkpoint, findings, finite)
    elif finite:
        raise CheckpointError(f"--finite cannot read the tensors of the backend {manifest.backend!r}. Leave it out.")
    for key, entry in manifest.values.items():
        for rank in entry.holders:
            with findings.noting(key):
                value = _read_value(checkpoint, key, rank)
                for tensor in _tensors_in(value) if finite else ():
                    findings.count(key, tensor)
    for name in manifest.attachments:
        with findings.noting(name):
            content = checkpoint.attachment(name)
            if checkpoint.has_checksums:  # Other tools read the copy.
                with missing_is_corrupt(checkpoint.storage, name):
                    if checkpoint.storage.get(name) != content:
                        raise CorruptCheckpointError(f"{checkpoint.storage.describe(name)} is not what was committed.")
    # In our own files and in formats without checksums, that was everything. Other backends have more.
    only_data = type(checkpoint) is SafetensorsCheckpoint and all(f.role != "other" for f in manifest.files)
    if checkpoint.has_checksums and not only_data and not findings.problems:
        checkpoint.verify()


def _read_value(checkpoint: Checkpoint, key: str, rank: int) -> object:
    try:
        return checkpoint.value(key, rank)
    except CheckpointError:
        if not checkpoint.has_checksums:
            raise
        return checkpoint.encoded(key, rank)  # Intact, but for a codec that is not registered here.


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and is_tensor(value):
        yield value
    elif is_container(value):
        for _, item in items_of(value):
            yield from _tensors_in(item)


def _scan_tensors(checkpoint: Checkpoint, findings: _Problems, finite: bool) -> None:
    stored = {key: entry for key, entry in checkpoint.manifest.tensors.items() if not entry.tied_to}

    def blocks() -> Iterator[ShardedTensor]:
        """The blocks as they are stored, so that each is read once, and a bad one hides no other."""
        for key in stored:
            with findings.noting(key):
                whole = unread(checkpoint, key)
                yield from [unread(checkpoint, key, box) for box in checkpoint.blocks(key) or ()] or [whole]

    with progress_bar(checkpoint, inert(checkpoint.storage.url), sum(entry.nbytes for entry in stored.values())):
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
            for shard in intact if finite else ():
                findings.count(shard.key, shard.view())
