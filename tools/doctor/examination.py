"""The doctor's steps, on every rank: take a device, try the storage, save and load, clean up."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, MissingRankError, StorageError
from ckpt.storage import Storage, open_storage
from ckpt.tools.doctor import disk_checks, host_checks, sizing, storage_checks
from ckpt.tools.doctor.advice import judge_speed
from ckpt.tools.doctor.findings import RAW_WRITE, Findings, Setup, Verdict
from ckpt.tools.doctor.scratch import PREFIX, Scratch, absent_folders, new_name
from ckpt.tools.doctor.supervisor import Supervisor
from ckpt.tools.doctor.team import Team, count_hosts, take_device
from ckpt.tools.doctor.trials import Trials
from ckpt.tools.terminal import complain

_DISK_CHECKS = {"file system": disk_checks.file_system, "fsync": disk_checks.fsync, "direct I/O": disk_checks.direct_io}
_STORAGE_CHECKS = {
    "listing": storage_checks.listing,
    "atomic replace": storage_checks.atomic_replace,
    "exclusive create": storage_checks.exclusive_create,
    "links": storage_checks.links,
    "clocks": storage_checks.clocks,
}
_ADVICE: dict[type[CheckpointError], str] = {
    MissingRankError: "See that rank's log. If it is only slow, pass a larger --timeout.",
    CorruptCheckpointError: "The storage gave back other bytes than it was given. Keep no checkpoints on it.",
    StorageError: "Check the storage's permissions, quota and health, or use another. For a mounted bucket, pass its "
    "own URL, such as s3://bucket/run.",
    CheckpointError: "If memory ran out, pass a smaller --size. If the hosts have several network interfaces, name the "
    "right one in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. NCCL_DEBUG=INFO shows what NCCL tried.",
}


class _Ended(Exception):
    """A check has failed in a way that leaves no sense in the later ones."""


def examine(team: Team, supervisor: Supervisor, path: str, size: int | None) -> Findings:
    """Run all checks. All ranks raise a CheckpointError if the call is wrong or nothing can be written at `path`."""
    device = team.own("the devices", take_device)
    root = team.own("the path", lambda: open_storage(path, None, team.timeout))
    hosts, ranks_on_host = count_hosts(team)
    findings = Findings(Setup(root.url, team.size, hosts, device.type, team.backend, str(torch.__version__)))
    scratch = Scratch(root, *team.first("the path", lambda: (new_name(), absent_folders(root))))
    folder, check = scratch.storage, partial(_check, findings)
    # Until the storage is known to be shared, another rank's folders of these names may not be ours.
    supervisor.guard(scratch if team.rank == 0 else None)
    try:
        team.first("the first write", lambda: _write_first(root, folder))
        check("shared storage", lambda: storage_checks.shared(team, folder), is_vital=True)
        supervisor.guard(scratch)
        for name, run in ((_DISK_CHECKS if root.is_local else {}) | _STORAGE_CHECKS).items():
            check(name, partial(run, team, folder))
        if team.backend:
            check("open files", lambda: team.first("open files", lambda: host_checks.open_files(team.size)))
            check("network", lambda: host_checks.network(team, device), is_vital=True)

        check("raw storage", lambda: sizing.measure_storage(team, folder, device, ranks_on_host, size))
        trials = Trials(team, folder, device, findings.speeds[RAW_WRITE].bytes // team.size)
        check("save", trials.save)
        check("load", trials.load)
        check("resharded load", trials.resharded_load)
        check("replicated load", trials.replicated_load)
        check("background save", trials.background_save)
        check("manager", trials.manager)
        check("speed", lambda: judge_speed(findings.speeds, team.size, hosts, root.is_local))
        check("earlier runs", lambda: team.first("earlier runs", lambda: _leftovers(root, folder)))
    except _Ended:
        pass
    finally:
        if "listing" in findings.with_status("failed"):  # The clean-up finds the files by listing them.
            time.sleep(storage_checks.PATIENCE)
        findings.checks["clean-up"] = cleaned = _clean_up(team, supervisor, scratch)
        if cleaned.status == "failed" and sys.exception() is not None and team.rank == 0:
            complain(cleaned.advice)  # No report follows a signal or an error.
    return findings


def _check(findings: Findings, name: str, run: Callable[[], Verdict], is_vital: bool = False) -> None:
    """Run one check. An error ends the examination, since the later checks would wait for the same rank or store."""
    try:
        verdict = run()
    except CheckpointError as error:
        advice = next(text for kind, text in _ADVICE.items() if isinstance(error, kind))
        verdict, is_vital = Verdict("failed", " ".join(error.problem.split("\n")), advice), True
    findings.checks[name] = verdict
    if is_vital and verdict.status == "failed":
        raise _Ended


def _write_first(root: Storage, folder: Storage) -> None:
    try:
        folder.put("first", b"first")
    except OSError as error:
        raise StorageError(
            f"Nothing can be written in {root.url}: {error}. Pass a folder that you may write to, on a file system "
            "that can rename and sync files, or a bucket's URL."
        ) from error


def _leftovers(root: Storage, own: Storage) -> Verdict:
    with contextlib.suppress(PermissionError):
        urls = {root.child(name).url for name in root.folders() if name.startswith(PREFIX)} - {own.url}
        if urls:
            detail = f"a doctor that was killed, or is still running, has files in {', '.join(sorted(urls))}"
            return Verdict("warning", detail, "Unless another doctor is running, delete those folders.")
    return Verdict("ok", "no other doctor has left files here")


def _clean_up(team: Team, supervisor: Supervisor, scratch: Scratch) -> Verdict:
    try:
        try:
            team.first("the clean-up", scratch.remove)
        except MissingRankError as error:  # Rank 0 may be the one that is gone, and a late rank may have written since.
            if team.rank:
                complain(" ".join(error.problem.split("\n")))
            supervisor.remove_guarded()
    except (CheckpointError, OSError) as error:
        if scratch.storage.is_local and not os.path.lexists(scratch.storage.url):
            return Verdict("ok", "nothing is left behind")
        advice = f"Delete {scratch.storage.url} yourself. Retention needs the permission to delete, too."
        return Verdict("failed", str(error), advice)
    return Verdict("ok", "nothing is left behind")
