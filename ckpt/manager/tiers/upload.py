"""Copies a step from the nodes' disks to the shared store, and commits it there."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from ckpt.core.errors import CorruptCheckpointError, MissingRankError
from ckpt.core.manifest import Lineage, Manifest, StoredFile, checksum
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.history import Base
from ckpt.manager.tiers.queue import Offer
from ckpt.manager.tiers.shared import SharedTier
from ckpt.pipeline.event import Event
from ckpt.storage import Storage
from ckpt.strategies.attempt import Attempt
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.data_file import DataFile
from ckpt.strategies.folder import read_manifest
from ckpt.strategies.safetensors.baseline import Baseline

_File = tuple[str, StoredFile]
"""A file's name on the disks, and what it becomes in the shared store."""


def upload_step(
    shared: SharedTier, baseline: Baseline | None, upload: Offer, ranks: Coordinator, on_progress: Callable[[], object]
) -> Event:
    """Upload one step, on all ranks. `baseline` is the last upload, if unchanged files are to be taken from it."""
    started = time.perf_counter()
    manifest: Manifest | None = None
    attempt: Attempt | None = None
    checked_in, target = 0.0, shared.run.folder(upload.step).deferring_names()
    attachments: dict[str, bytes] = {}
    untried: dict[str, list[int]] = {}  # For each file, the ranks that have a copy which has not failed yet.

    def assign(files: Iterable[_File]) -> list[list[_File]]:
        shares: list[list[_File]] = [[] for _ in range(ranks.size)]
        for name, file in files:
            shares[untried[name].pop(file.rank % len(untried[name]))].append((name, file))
        return shares

    def reassign(reports: list[dict[_File, str]]) -> tuple[bool, list[list[_File]]]:
        damaged = {file: problem for report in reports for file, problem in report.items()}
        for (name, _), problem in damaged.items():
            if not untried[name]:
                raise CorruptCheckpointError(problem)
        return bool(damaged), assign(damaged)

    def begin() -> tuple[tuple[int, int, bool], list[list[_File]]]:
        nonlocal manifest, attempt
        stored = read_manifest(upload.source)
        # A successor on this node may have saved the step again, and uploads that under its own names.
        claimed = shared.owner.history if shared.owner else None
        is_own = claimed is not None and claimed.generation_of(stored) == claimed.generation
        manifest = stored if upload.is_first and is_own else _renamed(stored, upload.step)
        attachments.update({name: Checkpoint(upload.source, stored).attachment(name) for name in stored.attachments})
        attempt = shared.attempt(upload.step, target, manifest.attempt, False)
        attempt.begin()
        untried.update(
            {f.name: list(upload.source.file_holders.get(f.name) or [f.rank % ranks.size]) for f in stored.files}
        )
        shares = assign(zip(untried, manifest.files, strict=True))
        return (manifest.nbytes, manifest.block_bytes, any(untried.values())), shares

    def commit() -> None:
        assert manifest is not None and attempt is not None
        attempt.commit(manifest, attachments, ranks.timeout)

    @contextlib.contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise shared.owner.explain(error) if shared.owner else error from error.__cause__

    def all_done(done: bool) -> bool:
        nonlocal checked_in
        on_progress()
        result = ranks.decide("copying", done, all)
        checked_in = time.monotonic()
        return result

    def check_in() -> None:
        """Tell the others now and then that this rank is only slow. The deadline is for one that is stuck."""
        if time.monotonic() - checked_in > ranks.timeout / 8:
            all_done(False)

    def copy(files: Sequence[_File]) -> dict[_File, str]:
        """Upload these files. Returns those whose copy here is damaged, if another node may have a sound one."""
        damaged = {}
        for name, file in files:
            with explained():
                try:
                    if baseline is None or not baseline.provide(file, target, check_in):
                        _copy_file(upload.source, name, target, file, block_bytes, check_in)
                    sent.append(file)
                except CorruptCheckpointError as error:
                    if not has_spares:
                        raise
                    damaged[name, file] = error.problem
                    target.delete([file.name])
        while not all_done(True):
            pass
        return damaged

    sent: list[StoredFile] = []
    try:
        with ranks.guard():
            sizes, files = ranks.scatter("starting", None, lambda _: explained()(begin)())
            (nbytes, block_bytes, has_spares), checked_in = sizes, time.monotonic()
            damaged = copy(files)
            while has_spares and (again := ranks.scatter("choosing other copies", damaged, reassign))[0]:
                damaged = copy(again[1])
            ranks.broadcast("committing", explained()(commit))
    except BaseException as error:
        if attempt is not None:
            attempt.abandon(writers_stopped=isinstance(error, Exception) and not isinstance(error, MissingRankError))
        raise
    if baseline is not None:
        baseline.advance(target, sent, ranks.rank)
    return Event("upload", upload.step, target.url, nbytes, 0.0, time.perf_counter() - started)


def _renamed(manifest: Manifest, step: int) -> Manifest:
    """The same checkpoint, as a new attempt's."""
    attempt = secrets.token_hex(6)
    files = tuple(replace(file, name=file.name.replace(manifest.attempt, attempt)) for file in manifest.files)
    lineage = replace(manifest.lineage or Lineage("", 0, Base(), step), first_attempt=manifest.save_id)
    return manifest.model_copy(update={"attempt": attempt, "files": files, "lineage": lineage})


def _copy_file(
    source: Storage, name: str, target: Storage, file: StoredFile, block_bytes: int, check_in: Callable[[], object]
) -> None:
    """Copy a file and verify it on the way, so that damage on a node's disk is never committed to the shared store."""
    if file.role == "placements":
        data = source.get(name)
        if checksum(data) != file.checksum:
            raise CorruptCheckpointError(f"{source.describe(name)} fails its checksum.")
        target.put(file.name, data)
        return
    with target.create(file.name, file.size) as writer:
        for part in DataFile(source, replace(file, name=name), block_bytes).stream():
            writer.write(part)
            check_in()
