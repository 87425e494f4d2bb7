"""What a checkpoint's folder holds, judged by its manifest and markers, and how it is cleaned up.

Only two kinds of file are ever deleted: those of a manifest that is being replaced or retired, and those of an
attempt whose marker has expired. Retiring starts by writing a marker, so a crash leaves the second kind.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Mapping

from pydantic import BaseModel, ValidationError

from ckpt.core.errors import LOAD_AN_EARLIER, CheckpointError, CorruptCheckpointError, NoCheckpointError, StorageError
from ckpt.core.manifest import MANIFEST, FileName, Manifest
from ckpt.storage.base import TEMPORARY_SUFFIX, FileInfo, Storage

MARKER_LIFETIME = 600.0

STEP = re.compile(r"step_(\d{8}|[1-9]\d{8,})")
_DATA = re.compile(r"(?:rank\d+|placements|damaged)-([0-9a-f]{12})\.[a-z.]+")
_MARKER = re.compile(r"attempt-([0-9a-f]{12})(\.claim)?\.json")


class Marker(BaseModel):
    """Says that an attempt's files may be deleted once the marker has expired, unless they were committed."""

    created: float = 0.0
    owns: tuple[FileName, ...] = ()
    """The attempt's files and folders whose names do not carry its id."""

    @classmethod
    def read(cls, storage: Storage, name: str) -> Marker:
        try:
            return cls.model_validate(json.loads(storage.get(name)))
        except StorageError:
            raise
        except (FileNotFoundError, ValueError, ValidationError, RecursionError, CheckpointError):
            return cls()

    def write(self, storage: Storage, name: str) -> None:
        storage.put(name, self.model_dump_json().encode())


def marker_name(attempt: str, claim: bool = False) -> str:
    return f"attempt-{attempt}{'.claim' if claim else ''}.json"


def markers_in(files: Iterable[str]) -> dict[str, str]:
    """Each marker's name, and the attempt that it is for."""
    return {name: match[1] for name in files if (match := _MARKER.fullmatch(name))}


def data_in(files: Iterable[str]) -> dict[str, str]:
    """Each data file's name, and the attempt that wrote it."""
    return {name: match[1] for name in files if (match := _DATA.fullmatch(name))}


def manifest_bytes(storage: Storage) -> bytes:
    try:
        return storage.get(MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        pass
    try:
        files = storage.files()
    except NotADirectoryError:
        raise NoCheckpointError(f"{storage.url} is a file. Pass the checkpoint's folder.") from None
    if MANIFEST in files:  # Committed just now.
        return storage.get(MANIFEST)
    marked = set(markers_in(files).values())
    if set(data_in(files).values()) - marked:
        raise CorruptCheckpointError(
            f"{storage.describe(MANIFEST)} is missing, though its data files are there."
        ).advising(LOAD_AN_EARLIER)
    if marked:
        raise NoCheckpointError(f"The save to {storage.url} has not finished. Load a checkpoint that was committed.")
    steps = [name for name in storage.folders() if name.startswith("step_")]
    hint = f"Pass one of the steps inside it, such as {storage.describe(max(steps))}." if steps else "Check the path."
    raise NoCheckpointError(f"There is no checkpoint at {storage.url}. {hint}")


def read_manifest(storage: Storage) -> Manifest:
    return Manifest.from_bytes(manifest_bytes(storage), storage.describe(MANIFEST))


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
        f"{storage.url} holds step {manifest.step}: it is a renamed copy. Rename it to step_{manifest.step:08d}, "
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


def files_of(storage: Storage, attempt: str, owns: Iterable[str], files: Mapping[str, FileInfo]) -> list[str]:
    """All that an attempt wrote, but for its marker. `files` is the folder's listing."""
    names = [name for name, writer in data_in(files).items() if writer == attempt]
    folders = set(storage.folders()) if owns else set()
    for name in owns:
        if name in folders and not (child := storage.child(name)).is_link():
            names += [f"{name}/{inner}" for inner in child.walk()]
        elif not _DATA.fullmatch(name):  # Such a name says itself whose it is.
            names.append(name)
    return names


def discard(storage: Storage, attempt: str, owns: Iterable[str], marker: str) -> None:
    """The marker goes last: data without one would count as damaged, and stay for ever."""
    owns = list(owns)
    _abort_uploads(storage, {attempt: owns})
    storage.delete(files_of(storage, attempt, owns, storage.files()))
    storage.delete([marker])


def _abort_uploads(storage: Storage, attempts: Mapping[str, list[str]]) -> None:
    """Those of the attempts, each given with the fixed names that it owns."""
    owned = tuple(f"{name}/" for owns in attempts.values() for name in owns)
    if attempts:
        storage.abort_uploads(lambda name: data_in([name]).get(name) in attempts or f"{name}/".startswith(owned))


def retire(storage: Storage, manifest: Manifest) -> None:
    """Delete a committed checkpoint, and nothing else in its folder."""
    # After a crash, a save that needs the same folders knows to clear a claim away.
    marker, owns = marker_name(manifest.attempt, claim=bool(manifest.folders)), fixed_names(manifest)
    Marker(created=time.time(), owns=owns).write(storage, marker)
    storage.delete([MANIFEST])
    discard(storage, manifest.attempt, owns, marker)
    storage.prune()


def leftovers(storage: Storage) -> list[str]:
    """The files of dead attempts, in the order in which they can be deleted."""
    return _dead(storage)[0]


def _dead(storage: Storage) -> tuple[list[str], dict[str, list[str]]]:
    """The leftovers, and the dead attempts with the fixed names that are theirs alone."""
    files = storage.files()
    expired = [name for name, info in files.items() if time.time() - info.modified > MARKER_LIFETIME]
    temporary = [name for name in expired if name.endswith(TEMPORARY_SUFFIX)]
    dead = markers_in(expired)
    if not dead:
        return temporary, {}
    # Read after the listing, so that an attempt which committed in between is seen to have.
    try:
        current = Manifest.from_bytes(storage.get(MANIFEST), MANIFEST)
    except FileNotFoundError:
        current = None
    except CheckpointError:
        return [], {}  # A manifest that cannot be read may need any of these files.
    in_use = set(fixed_names(current)) if current else set()
    for name in markers_in(files).keys() - dead.keys():
        in_use.update(Marker.read(storage, name).owns)
    names, attempts = [], {}
    for marker, attempt in dead.items():
        if current is None or attempt != current.attempt:
            claimed = Marker.read(storage, marker).owns
            owns = attempts[attempt] = [name for name in claimed if in_use.isdisjoint((name, name.partition("/")[0]))]
            names += [name for name in files_of(storage, attempt, owns, files) if name not in in_use]
    return [*names, *temporary, *dead], attempts


def sweep(storage: Storage) -> list[str]:
    """Delete the files of dead attempts, and return their names."""
    names, attempts = _dead(storage)
    if names:
        _abort_uploads(storage, attempts)
        markers = markers_in(names)
        storage.delete(name for name in names if name not in markers)
        storage.delete(markers)
        storage.prune()
    return names


# Pydantic finishes setting itself up on first use, under a lock. If that happened on a background save's thread, a
# child forked at that moment would inherit the lock held, and hang in its own first save.
Marker(created=0.0).model_dump_json()
Manifest.from_bytes(Manifest(backend="").to_bytes(), MANIFEST)
