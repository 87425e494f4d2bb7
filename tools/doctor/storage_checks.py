"""Tries, through the `Storage` interface and from all ranks, what a commit and a run's history rely on."""

from __future__ import annotations

import errno
import itertools
import os
import threading
import time
from collections.abc import Callable

from ckpt.core.compat.threads import ThreadPool
from ckpt.core.errors import StorageError, name_ranks
from ckpt.storage import Storage
from ckpt.tools.doctor.findings import Verdict
from ckpt.tools.doctor.team import Team

PATIENCE = 5.0
"""How long a change may take to show on another host."""

_MOST_RANKS = 16  # For the checks in which ranks crowd around one file.
_VERSIONS, _VERSION_BYTES = 6, 64 << 10
_RACES, _RACERS = 4, 4
_NOTABLE_SKEW = 30.0

ELSEWHERE = "Use another file system. For a mounted bucket, pass its own URL, such as s3://bucket/run."
_UNCACHED = "On NFS, mount with lookupcache=positive,actimeo=1. Elsewhere, turn off the mount's or the proxy's cache."


def shared(team: Team, folder: Storage) -> Verdict:
    name, data = "shared", folder.url.encode()
    team.first("shared storage", lambda: folder.put(name, data))
    blind = _ranks_where_not(team, "shared storage", lambda: _soon(lambda: _holds(folder, name, data)))
    if blind:
        return Verdict(
            "failed",
            f"{name_ranks(blind)} did not see a file of rank 0's within {PATIENCE:g} s",
            "Give all ranks one path on a shared file system, or a bucket's URL. A disk on each node can be a "
            f"manager's local_dir, in front of such a root. If the path is shared, a cache hides it. {_UNCACHED}",
        )
    if team.size == 1:
        return Verdict("ok", "only this process was tried; run under torchrun to try several ranks and hosts")
    return Verdict("ok", "every rank reads what rank 0 wrote")


def listing(team: Team, folder: Storage) -> Verdict:
    """Checks that listings are fresh. A commit looks for its marker in one, and a job for another host's history."""
    name = "listed"

    def is_listed() -> bool:
        return (info := folder.files().get(name)) is not None and info.size == len(name)

    team.own("listings", folder.files)  # This fills whatever cache there is.
    late: set[int] = set()
    changes: list[tuple[Callable[[], None], Callable[[], bool]]] = [
        (lambda: folder.put(name, name.encode()), is_listed),
        (lambda: folder.delete([name]), lambda: name not in folder.files()),
    ]
    for change, shows in changes:
        team.first("listings", change)
        late.update(_ranks_where_not(team, "listings", shows))
    if 0 in late:
        advice = f"A commit needs a store that is strongly consistent. {_UNCACHED}"
        return Verdict("failed", "a listing did not show the change that the same rank had just made", advice)
    if late:
        advice = f"A job that restarts at once on another host, or follows the run, may see it late. {_UNCACHED}"
        return Verdict("warning", f"the listings of {name_ranks(sorted(late))} lag behind rank 0's writes", advice)
    return Verdict("ok", "a new file is listed at once, and a deleted one is not")


def atomic_replace(team: Team, folder: Storage) -> Verdict:
    """Rank 0 replaces a file as a commit replaces a manifest, while the ranks read it."""
    name, versions = "replaced", [bytes([number]) * (_VERSION_BYTES + number) for number in range(_VERSIONS)]
    written = threading.Event()

    def write() -> None:
        try:
            for data in versions[1:]:
                folder.publish(name, data)
        finally:
            written.set()

    def reads_whole_versions() -> bool:
        data, deadline = b"", time.monotonic() + PATIENCE
        while data != versions[-1] and (not written.is_set() if team.rank == 0 else time.monotonic() < deadline):
            try:
                if (data := folder.get(name)) not in versions:
                    return False
            except FileNotFoundError:
                return False
            except OSError as error:
                if error.errno != errno.ESTALE:  # NFS says that of a file which was replaced during the read.
                    raise
        return True

    def watch() -> bool:
        if team.rank:
            return not _takes_part(team) or reads_whole_versions()
        with ThreadPool(1) as pool:
            writing = pool.submit(write)
            is_whole = reads_whole_versions()
            writing.result()
        return is_whole

    team.first("atomic replace", lambda: folder.publish(name, versions[0]))
    team.own("atomic replace", lambda: _soon(lambda: _holds(folder, name, versions[0])))
    if torn := _ranks_where_not(team, "atomic replace", watch):
        detail = f"{name_ranks(torn)} found a file missing or half written while it was replaced"
        return Verdict("failed", detail, f"A crash during a commit could lose a checkpoint. {ELSEWHERE}")
    if stale := _ranks_where_not(team, "atomic replace", lambda: _soon(lambda: _holds(folder, name, versions[-1]))):
        detail = f"{name_ranks(stale)} still read the old contents of a replaced file after {PATIENCE:g} s"
        return Verdict("failed", detail, f"A load could take an old manifest for the newest. {_UNCACHED}")
    return Verdict("ok", "readers get the old file or the new one, never a part")


def exclusive_create(team: Team, folder: Storage) -> Verdict:
    """Threads of several ranks race to create one file, as two jobs do for a record of a run's history."""

    def wins(name: str, racer: str) -> bool:
        try:
            folder.put(name, racer.encode(), exclusive=True)
        except FileExistsError:
            return False
        return True

    def race(name: str) -> list[str]:
        racers = [f"{team.rank}.{thread}" for thread in range(_RACERS)] if _takes_part(team) else []
        with ThreadPool(_RACERS) as pool:
            return list(itertools.compress(racers, pool.map(wins, itertools.repeat(name), racers)))

    def is_exclusive(name: str) -> bool:
        winners: list[str] = team.agree(
            "exclusive create", lambda: race(name), lambda each: list(itertools.chain(*each))
        )
        return len(winners) == 1 and team.first(
            "exclusive create", lambda: not wins(name, "late") and folder.get(name) == winners[0].encode()
        )

    if folder.is_local and not team.first("exclusive create", lambda: _has_hard_links(folder)):
        detail = "without hard links, two writers of one new file at one instant can both win"
        return Verdict("warning", detail, f"Never start two jobs on one run at the same time. Or else: {ELSEWHERE}")
    if all(is_exclusive(f"raced{number}") for number in range(_RACES)):
        return Verdict("ok", "of several writers of one new file, exactly one wins")
    return Verdict(
        "failed",
        "of several writers of one new file, not exactly one won",
        "Two jobs could both own a run. Use another store, or a version of this server that honours If-None-Match.",
    )


def links(team: Team, folder: Storage) -> Verdict:
    """Links or copies a file, as `reuse_unchanged` does with one that has not changed."""
    data = b"linked"

    def link() -> Verdict:
        source, target = folder.child("original"), folder.child("clone")
        source.put("file", data)
        try:
            target.clone("file", source, "file", len(data), None, lambda: None)
        except (OSError, StorageError) as error:
            advice = "reuse_unchanged=True saves nothing here, so leave it off."
            return Verdict("warning", f"a file cannot be linked or copied in place: {error}", advice)
        source.delete(["file"])
        if not _holds(target, "file", data):
            return Verdict("failed", "a linked file did not outlive its original", "Leave reuse_unchanged off.")
        return Verdict("ok", "hard links work" if folder.is_local else "the store copies a file by itself")

    return team.first("links", link)


def clocks(team: Team, folder: Storage) -> Verdict:
    """Compares each rank's clock with the store's. A clean-up tells a dead save by the age of its marker."""

    def skew() -> float:
        own = folder.child(f"clock{team.rank}")
        before = time.time()
        own.put("now", b"now")
        after = time.time()
        if not _soon(lambda: "now" in own.files()):
            raise StorageError(f"{own.describe('now')} was written, but is not listed.")
        stamp = own.files()["now"].modified
        return min(max(stamp, before), after) - stamp

    rank, seconds = team.agree("clocks", skew, lambda each: max(enumerate(each), key=lambda pair: abs(pair[1])))
    if abs(seconds) < _NOTABLE_SKEW:
        return Verdict("ok", f"all clocks are within {abs(seconds):.1f} s of the store's")
    return Verdict(
        "warning",
        f"the clock of rank {rank} is {abs(seconds):.0f} s {'ahead of' if seconds > 0 else 'behind'} the store's",
        "Synchronize the hosts and the storage server with NTP. A clean-up that goes by a host's clock can take a "
        "running save for a dead one.",
    )


def _has_hard_links(folder: Storage) -> bool:
    folder.put("source", b"")
    try:
        os.link(folder.describe("source"), folder.describe("link"))
    except OSError as error:
        return error.errno == errno.EEXIST  # NFS says so when it has lost its first reply.
    return True


def _takes_part(team: Team) -> bool:
    """True on a few ranks, which are spread over the hosts."""
    return team.rank % -(-team.size // _MOST_RANKS) == 0


def _ranks_where_not(team: Team, phase: str, holds: Callable[[], bool]) -> list[int]:
    return team.agree(phase, holds, lambda each: [rank for rank, held in enumerate(each) if not held])


def _holds(folder: Storage, name: str, data: bytes) -> bool:
    try:
        return folder.get(name) == data
    except FileNotFoundError:
        return False


def _soon(holds: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not (held := holds()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return held
