"""What a checkpoint's folder holds, judged by its manifest and markers, and how it is cleaned up.

Only two kinds of file are ever deleted: those of a manifest that is being replaced or retired, and those of an
attempt whose marker has expired. Retiring starts by writing a marker, so a crash leaves the second kind.

An attempt whose marker has expired may only be slow. Its *witness* settles that: an empty file that it makes once,
before the marker. A sweeper deletes the witness and then looks at the marker again. The attempt rewrites the marker and
then looks for the witness. Whatever the order of the four, either the sweeper leaves the files or the attempt gives up.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from ckpt.core.errors import LOAD_AN_EARLIER, CheckpointError, CorruptCheckpointError, NoCheckpointError, StorageError
from ckpt.core.manifest import MANIFEST, FileName, Manifest
from ckpt.storage.base import TEMPORARY_SUFFIX, FileInfo, Storage
from ckpt.storage.parallel import in_parallel

MARKER_LIFETIME = 600.0
_USUAL_SKEW = 60.0

STEP = re.compile(r"step_(\d{8}|[1-9]\d{8,})")
_DATA = re.compile(r"(?:rank\d+|placements|damaged)-([0-9a-f]{12})\.[a-z.]+")
_TEMPORARY = re.compile(rf"(?s:.*){re.escape(TEMPORARY_SUFFIX)}|attempt-[0-9a-f]{{12}}\.witness")
_MARKER = re.compile(r"attempt-([0-9a-f]{12})(\.claim)?\.json")


def step_name(number: int) -> str:
    """The name of a step's folder in its run."""
    return f"step_{number:08d}"


class Marker(BaseModel):
    """Says that an attempt's files may be deleted once the marker has expired, unless they were committed."""

    created: float = 0.0
    owns: tuple[FileName, ...] = ()
    """The attempt's files and folders whose names do not carry its id."""
    is_retired: bool = False
    """Whether they were committed, and are being deleted."""

    @classmethod
    def read(cls, storage: Storage, name: str) -> Marker:
        try:
            return cls.model_validate(json.loads(storage.get(name)))
        except StorageError:
            raise
        except (FileNotFoundError, ValueError, ValidationError, RecursionError, CheckpointError):
            return cls()

    def write(self, storage: Storage, name: str) -> None:
        storage.put(name, self.model_dump_json(exclude_defaults=True).encode())


def marker_name(attempt: str, claim: bool = False) -> str:
    return f"attempt-{attempt}{'.claim' if claim else ''}.json"


def witness_name(attempt: str) -> str:
    """It is not named like a temporary file, which the first release's clean-up would take from a long save."""
    return f"attempt-{attempt}.witness"


def markers_in(files: Iterable[str]) -> dict[str, str]:
    """Each marker's name, and the attempt that it is for."""
    return {name: match[1] for name in files if (match := _MARKER.fullmatch(name))}


def data_in(files: Iterable[str]) -> dict[str, str]:
    """Each data file's name, and the attempt that wrote it."""
    return {name: match[1] for name in files if (match := _DATA.fullmatch(name))}


def manifest_bytes(storage: Storage) -> bytes:
    """The content of the manifest. If there is none, the error says what the folder holds in its place."""
    try:
        return storage.get(MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        pass
    try:
        files = storage.skim()
    except NotADirectoryError:
        raise NoCheckpointError(
            f"{storage.url} is a file. Pass the checkpoint's folder, or if torch.save wrote it, end its name in .pt."
        ) from None
    if MANIFEST in files:  # Committed just now.
        return storage.get(MANIFEST)
    marked = set(markers_in(files).values())
    if set(data_in(files).values()) - marked:
        raise CorruptCheckpointError(
            f"{storage.describe(MANIFEST)} is missing, though its data files are there."
        ).advising(LOAD_AN_EARLIER)
    if marked and all(Marker.read(storage, name).is_retired for name in markers_in(files)):
        raise NoCheckpointError(f"The checkpoint at {storage.url} has been deleted. Load another.")
    if marked:
        raise NoCheckpointError(f"The save to {storage.url} has not finished. Load a checkpoint that was committed.")
    steps = [name for name in storage.folders() if name.startswith("step_")]
    hint = f"Pass one of the steps inside it, such as {storage.describe(max(steps))}." if steps else "Check the path."
    raise NoCheckpointError(f"There is no checkpoint at {storage.url}. {hint}")


def read_manifest(storage: Storage) -> Manifest:
    return Manifest.from_bytes(manifest_bytes(storage), storage.describe(MANIFEST))


@contextlib.contextmanager
def noticing_deletion(storage: Storage, manifest: Manifest) -> Iterator[None]:
    """Turn damage that a read meets into NoCheckpointError if the checkpoint was deleted or replaced meanwhile."""
    try:
        yield
    except CorruptCheckpointError as error:
        if manifest.attempt and not _stands(storage, manifest):
            raise NoCheckpointError(
                f"{storage.url} was deleted or replaced while it was being read, so the target may be partly "
                "overwritten. Load another. ckpt.Run's follow() and pin() keep a step from its run's retention."
            ) from error
        raise


def _stands(storage: Storage, manifest: Manifest) -> bool:
    try:
        return read_manifest(storage).attempt == manifest.attempt
    except (CheckpointError, OSError) as error:
        return not isinstance(error, NoCheckpointError)


def fixed_names(manifest: Manifest) -> tuple[str, ...]:
    """The checkpoint's files and folders whose names do not carry its attempt's id."""
    names = [file.name for file in manifest.files if not _DATA.fullmatch(file.name)]
    return (*names, *manifest.attachments, *manifest.folders)


def misnamed(storage: Storage, manifest: Manifest) -> str | None:
    """What is wrong and what to do, if this folder has the name of another step than the one that it holds."""
    match = STEP.fullmatch(storage.url.rpartition("/")[2])
    if match is None or manifest.step in (None, int(match[1])):
        return None
    return (
        f"{storage.url} holds step {manifest.step}: it is a renamed copy. Rename it to {step_name(manifest.step)}, "
        "or to a name that is not a step's."
    )


def damage_note(manifest: Manifest) -> str:
    """The name of the file which says that a load has found this checkpoint damaged."""
    return f"damaged-{manifest.attempt}.json"


def known_damaged(manifest: Manifest, files: Mapping[str, FileInfo]) -> bool:
    """Whether the folder's listing shows that the checkpoint cannot be loaded, or that a resume has found so."""
    listed = (file for file in manifest.files if "/" not in file.name)
    lost = any(file.name not in files or files[file.name].size < file.size for file in listed)
    return lost or damage_note(manifest) in files


def files_of(storage: Storage, attempt: str, owns: Collection[str], files: Iterable[str]) -> list[str]:
    """All that an attempt wrote, but for its marker and witness. `files` is the folder's listing."""
    names = [name for name, writer in data_in(files).items() if writer == attempt]
    folders = set(storage.folders()).intersection(owns) if owns else set()
    linked = in_parallel(lambda name: name if storage.child(name).is_link() else "", folders)
    folders.difference_update(linked)
    # A name with an attempt's id says itself whose it is.
    names += [name for name in owns if name not in folders and not _DATA.fullmatch(name)]
    return names + storage.names_below(sorted(folders))


def names_in_use(storage: Storage, manifests: Iterable[Manifest | None], markers: Iterable[str]) -> set[str]:
    """The fixed names that these checkpoints hold, and those that the attempts of these markers have declared."""
    committed = {name for manifest in manifests if manifest is not None for name in fixed_names(manifest)}
    return committed.union(*(Marker.read(storage, name).owns for name in markers))


def unused(names: Iterable[str], in_use: set[str]) -> list[str]:
    """The names that are neither in use nor inside a folder that is."""
    return [name for name in names if in_use.isdisjoint((name, name.partition("/")[0]))]


def discard(storage: Storage, attempt: str, owns: Iterable[str], marker: str) -> None:
    """Delete an attempt's files. The marker goes last, since data without one would count as damaged and stay."""
    owns = list(owns)
    _abort_uploads(storage, {attempt: owns})
    storage.delete(files_of(storage, attempt, owns, storage.skim()))
    storage.delete([witness_name(attempt), marker])


def condemn(storage: Storage, expired: Mapping[str, FileInfo]) -> bool:
    """Keep the attempts of these markers, as they were listed, from ever committing. False if one has stirred since."""
    storage.delete(map(witness_name, markers_in(expired).values()))
    return expired.items() <= storage.files().items()


def store_time(storage: Storage) -> float:
    """The time by the clock that dates the store's files, or by this host's if the store is full or read-only."""
    name = f"clock.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}"
    with contextlib.suppress(OSError, StorageError):
        try:
            storage.put_empty(name)
            if info := storage.skim([name]).get(name):
                return info.modified
        finally:
            storage.delete([name])
    return time.time()


def _expired(storage: Storage, files: Mapping[str, FileInfo]) -> list[str]:
    """The files that are older than a marker's lifetime. This host's clock is trusted only to say that none is."""
    if all(-_USUAL_SKEW <= time.time() - info.modified <= MARKER_LIFETIME for info in files.values()):
        return []
    now = store_time(storage)
    return [name for name, info in files.items() if now - info.modified > MARKER_LIFETIME]


def transients_in(files: Iterable[str]) -> list[str]:
    """The markers and temporary files, which a folder holds only during a save or after a crash."""
    return [name for name in files if _TEMPORARY.fullmatch(name) or _MARKER.fullmatch(name)]


def _abort_uploads(storage: Storage, attempts: Mapping[str, list[str]]) -> None:
    """Free the unfinished uploads of these attempts, each of which is given with the fixed names that it owns."""
    owned = tuple(f"{name}/" for owns in attempts.values() for name in owns)
    if attempts:
        storage.abort_uploads(lambda name: data_in([name]).get(name) in attempts or f"{name}/".startswith(owned))


def retire(storage: Storage, manifest: Manifest) -> None:
    """Delete a committed checkpoint, and nothing else in its folder."""
    # After a crash, a save that needs the same folders knows to clear a claim away.
    marker, owns = marker_name(manifest.attempt, claim=bool(manifest.folders)), fixed_names(manifest)
    Marker(created=time.time(), owns=owns, is_retired=True).write(storage, marker)
    storage.delete([MANIFEST])
    discard(storage, manifest.attempt, owns, marker)
    storage.prune()


class Leftovers(NamedTuple):
    """What dead attempts have left in a folder."""

    storage: Storage
    names: list[str]
    """In the order in which they can be deleted."""
    attempts: dict[str, list[str]]
    """Each attempt, with the fixed names that are its alone."""
    expired: Mapping[str, FileInfo] = {}
    """The markers whose age is all that says that their attempts are dead."""

    def delete(self) -> None:
        if self.names and (not self.expired or condemn(self.storage, self.expired)):
            _abort_uploads(self.storage, self.attempts)
            markers = markers_in(self.names)
            self.storage.delete(name for name in self.names if name not in markers)
            self.storage.delete(markers)
            self.storage.prune()


def leftovers(
    storage: Storage,
    *,
    all_are_dead: bool = False,
    needs_no_marker: bool = False,
    guarded: Callable[[], Manifest | None] = lambda: None,
) -> Leftovers:
    """Find what dead attempts have left in a folder. An attempt is dead once its marker has expired.

    Args:
        all_are_dead: Every attempt but the committed one is known to be dead, however fresh its marker is.
        needs_no_marker: Data that has neither a marker nor a manifest is known to be a dead attempt's too.
        guarded: Gives the checkpoint that a run's history has in this folder, whatever manifest.json says.
    """
    if not needs_no_marker and not transients_in(storage.skim()):
        return Leftovers(storage, [], {})
    files = storage.files()
    marked = set(markers_in(files).values())
    orphans = [name for name, writer in data_in(files).items() if writer not in marked] if needs_no_marker else []
    witnesses = set(map(witness_name, marked))  # Each lasts as long as its marker, however old it is.
    suspects = {name: files[name] for name in (*transients_in(files), *orphans) if name not in witnesses}
    expired = list(suspects) if all_are_dead else _expired(storage, suspects)
    dead = markers_in(expired)
    temporary = list(filter(_TEMPORARY.fullmatch, expired))
    temporary += [name for name in map(witness_name, dead.values()) if name in files]
    unmarked = set(data_in(expired).values())
    if not dead and not unmarked:
        return Leftovers(storage, temporary, {})
    # Read after the listing, so that an attempt which committed in between is seen to have.
    try:
        current = Manifest.from_bytes(storage.get(MANIFEST), MANIFEST)
    except FileNotFoundError:
        current = None
    except CheckpointError:
        return Leftovers(storage, [], {})  # A manifest that cannot be read may need any of these files.
    committed = [manifest for manifest in (current, guarded()) if manifest is not None]
    in_use = names_in_use(storage, committed, markers_in(files).keys() - dead.keys())
    claims = {attempt: Marker.read(storage, marker).owns for marker, attempt in dead.items()}
    names, attempts = [], {}
    for attempt, claimed in (dict.fromkeys(unmarked, ()) | claims).items():
        if all(attempt != manifest.attempt for manifest in committed):
            owns = attempts[attempt] = unused(claimed, in_use)
            names += [name for name in files_of(storage, attempt, owns, files) if name not in in_use]
    by_age = {} if all_are_dead else {name: files[name] for name in dead}
    return Leftovers(storage, [*names, *temporary, *dead], attempts, by_age)


# Pydantic finishes setting itself up on first use, under a lock. If that happened on a background save's thread, a
# child forked at that moment would inherit the lock held, and hang in its own first save.
Marker(created=0.0).model_dump_json()
Manifest.from_bytes(Manifest(backend="").to_bytes(), MANIFEST)
