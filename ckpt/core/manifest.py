"""`manifest.json`: what a checkpoint holds and where. Writing it is the commit."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from ckpt.core import limits
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import LOAD_AN_EARLIER, CheckpointError, CorruptCheckpointError
from ckpt.core.hints import Hints
from ckpt.core.placement import Placement

MANIFEST = "manifest.json"
FORMAT_VERSION = 2
"""The newest version. It differs from version 1 only in that a file of tensors may hold values too."""
BLOCK_BYTES = 4 << 20

Name = str | int | tuple[str]
"""A step into a container: a string key, a sequence index, or any other key as typed JSON."""
Path = tuple[Name, ...]


def _inside_folder(name: str) -> str:
    if any(part in ("", ".", "..") for part in name.split("/")) or "\\" in name or "\0" in name:
        raise ValueError(f"{name!r} is not a name inside the checkpoint's folder")
    if name == MANIFEST:
        raise ValueError(f"{name!r} is the manifest's own name")
    if len(encoded := os.fsencode(name)) > limits.NAME_BYTES or max(map(len, encoded.split(b"/"))) > 255:
        raise ValueError(f"a name is over the limit of {limits.NAME_BYTES} bytes, or of 255 between slashes")
    return name


def _known_dtype(name: str) -> str:
    try:
        ITEMSIZE[name]
    except KeyError:
        raise ValueError(f"{name!r} is not a dtype") from None
    return name


FileName = Annotated[str, AfterValidator(_inside_folder)]
Size = Annotated[int, Field(ge=0, lt=2**63)]


@dataclass(frozen=True, slots=True)
class StoredFile:
    """The manifest's entry for one file of a checkpoint. A backend returns one for each file that it writes.

    A backend of your own passes `role="other"`, the file's size as `head`, and 0 as `tail`, so that the checksum covers
    the whole file. In ckpt's own data files, the head and the tail are an index that has the checksums of the rest.

    Attributes:
        name: The file's path inside the checkpoint's folder.
        role: What the file holds: `"tensors"`, `"values"` or `"placements"` for ckpt's own, and otherwise `"other"`.
        rank: The rank that wrote it.
        size: Its size in bytes.
        head: How many bytes from the start the checksum covers.
        tail: How many bytes before the end the checksum covers.
        checksum: The 64-bit XXH3 hash of the head followed by the tail, in hexadecimal.
        value_bytes: In a file of tensors, how many bytes just before the tail are its rank's values and attachments.
    """

    name: FileName
    role: Literal["tensors", "values", "placements", "other"]
    rank: Size
    size: Size
    head: Size
    tail: Size
    checksum: str
    value_bytes: Size = 0

    @property
    def has_values(self) -> bool:
        return self.role == "values" or (self.role == "tensors" and self.value_bytes > 0)


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """The manifest's entry for one tensor: its place in the state, its form, and where its data is stored."""

    path: Path
    dtype: Annotated[str, AfterValidator(_known_dtype)]
    shape: tuple[Size, ...]
    placement: Size = 0
    """A position in the list of placements."""
    tied_to: str | None = None
    """The key under which this tensor's data is stored, if it is another."""
    sharded: bool = False
    """Whether the program held it in parts, rather than as a plain tensor."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


@dataclass(frozen=True, slots=True)
class ValueEntry:
    """The manifest's entry for one plain value, which is stored either here or in the files of some ranks."""

    path: Path
    tree: Any = None
    """The typed JSON of a small value that all its holders agree on."""
    ranks: tuple[tuple[Size, Size], ...] = ()
    """Otherwise, the ranges of ranks that have stored it in a file."""
    per_rank: bool = False

    @property
    def holders(self) -> list[int]:
        """The ranks to read it as, to see each stored copy once."""
        return [rank for start, stop in self.ranks for rank in range(start, stop)] or [0]

    def holder_for(self, rank: int) -> int:
        """`rank` if it saved a value of its own, and otherwise the first rank that did."""
        return rank if any(start <= rank < stop for start, stop in self.ranks) else self.ranks[0][0]


@dataclass(frozen=True, slots=True)
class Lineage:
    """A checkpoint's place in the history of a run."""

    run: Annotated[str, Field(max_length=256)]
    generation: Size
    base: tuple[int, int]
    """The generation and the number of the step from which its generation started."""
    step: int
    parent: int | None = None
    """The step that it descends from."""
    serial: Size = 0
    """Counts the saves of its generation."""
    first_attempt: Annotated[str, Field(max_length=256)] = ""
    """In a copy that was uploaded under new names, the attempt that wrote the original."""


class Manifest(BaseModel):
    """The contents of `manifest.json`. Another tool's checkpoint gets one too, which is built in memory."""

    model_config = ConfigDict(frozen=True)

    format: Literal["ckpt"] = "ckpt"
    version: int = FORMAT_VERSION
    backend: str
    backend_version: int = 1
    attempt: Annotated[str, Field(pattern=r"^[0-9a-f]{0,64}$")] = ""
    created: float = 0.0
    world_size: Annotated[int, Field(ge=1)] = 1
    step: int | None = None
    metrics: dict[str, float] = {}
    lineage: Lineage | None = None
    metadata: Any = None
    """The run's configuration as JSON, for people to read."""
    block_bytes: Annotated[int, Field(ge=16, le=limits.BLOCK_BYTES)] = BLOCK_BYTES
    tensors: dict[str, TensorEntry] = {}
    values: dict[str, ValueEntry] = {}
    tuples: tuple[Path, ...] = ()
    """The sequences in the tree that are tuples and not lists."""
    hints: Hints = Hints()
    placements: tuple[Placement, ...] = ()
    """Continued in the file whose role is "placements", if there is one."""
    files: tuple[StoredFile, ...] = ()
    folders: tuple[FileName, ...] = ()
    """Folders that the backend wrote, whose files are too many to list here."""
    attachments: tuple[FileName, ...] = ()
    """Files that are kept with rank 0's values, and copied out under these names for other tools."""

    @property
    def save_id(self) -> str:
        """A name for the save that wrote this checkpoint. It is the same in all copies, such as an uploaded one."""
        return (self.lineage and self.lineage.first_attempt) or self.attempt

    @property
    def nbytes(self) -> int:
        """The size of the files. Tensors that are not in listed files count as they are in memory."""
        listed = self.listed_bytes
        unlisted = self.tensors.values() if self.folders or not listed else ()
        return listed + sum(entry.nbytes for entry in unlisted if entry.tied_to is None)

    @property
    def listed_bytes(self) -> int:
        return sum(file.size for file in self.files)

    def files_by_rank(self, ranks: Iterable[int]) -> dict[int, list[StoredFile]]:
        """The files that these ranks wrote, and those of any other ranks that are known at no further cost."""
        return group_by_rank(self.files, ranks)

    def check_limits(self, where: str) -> None:
        """Raise if this asks too much of a reader. A save checks it too, so that it commits nothing unreadable."""
        tensors, values = self.tensors.values(), self.values.values()
        limits.check(self.world_size, limits.RANKS, where, "ranks")
        limits.check(max(len(tensors), len(values), len(self.files)), limits.KEYS, where, "tensors, values or files")
        depths = [len(entry.path) for entry in tensors] + [len(entry.path) for entry in values]
        limits.check(max(depths, default=0), limits.DEPTH, where, "levels of nesting")
        for ranges in {entry.ranks for entry in values}:
            limits.check(sum(abs(stop - start) for start, stop in ranges), limits.RANKS, where, "ranks for one value")
        try:
            for shape in {entry.shape for entry in tensors}:
                limits.checked_shape(shape)
        except ValueError as error:
            raise CorruptCheckpointError(f"In {where}, {error}.") from None
        for entry in [entry for entry in tensors if entry.tied_to is not None]:
            stored = self.tensors.get(str(entry.tied_to))
            if stored is None or (stored.dtype, stored.shape) != (entry.dtype, entry.shape):
                raise CorruptCheckpointError(f"{where} ties a tensor to {entry.tied_to!r}, which is not like it.")

    def to_bytes(self) -> bytes:
        self.check_limits("The state to save")
        # JSON has no NaN, and a metric may be one.
        metrics = {name: x if math.isfinite(x) else repr(x) for name, x in self.metrics.items()}
        first = json.dumps({"format": self.format, "version": self.version, "metrics": metrics}, separators=(",", ":"))
        others: Any = {"exclude_defaults": True, "exclude": {"format", "version", "metrics"}}
        try:
            rest = self.model_dump_json(**others)
            if "\ufffd" in rest:  # In a key, pydantic replaces such text without a word.
                raise ValueError
        except ValueError:  # Text that is not Unicode, which only the slower writer escapes.
            rest = json.dumps(self.model_dump(**others), separators=(",", ":"), allow_nan=False)
        covered = f"{first[1:-1]},{rest[1:]}\n".encode()
        data = seal(covered) + covered
        limits.check(len(data), limits.FILE_BYTES, "The manifest of the state to save", "bytes")
        return data

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> Manifest:
        def damaged(reason: str) -> CorruptCheckpointError:
            return CorruptCheckpointError(f"{where} {reason}.").advising(LOAD_AN_EARLIER)

        try:
            fields = json.loads(data)
        except (ValueError, RecursionError):
            raise damaged("is not valid JSON") from None
        if not isinstance(fields, dict) or not {"xxh3", "attempt"} & fields.keys():
            raise CheckpointError(f"{where} was not written by ckpt. Use another folder, or move that file away.")
        version = fields.get("version")
        newer = f"has format version {version}, and this ckpt reads up to {FORMAT_VERSION}: upgrade ckpt to read it"
        is_newer = isinstance(version, int) and version > FORMAT_VERSION
        if not is_sealed(data):
            raise damaged(f"fails its checksum, or else it {newer}" if is_newer else "fails its checksum")
        if is_newer:
            raise CheckpointError(f"{where} {newer}.")
        try:
            manifest = cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise damaged(f"is malformed at {'.'.join(map(str, first['loc']))!r} ({first['msg']})") from None
        manifest.check_limits(where)
        return manifest


def group_by_rank(files: Iterable[StoredFile], ranks: Iterable[int] = ()) -> dict[int, list[StoredFile]]:
    """Each writer's files. `ranks` get an entry even if they have none."""
    grouped: dict[int, list[StoredFile]] = {rank: [] for rank in ranks}
    for file in files:
        grouped.setdefault(file.rank, []).append(file)
    return grouped


def rank_ranges(ranks: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Ascending ranks as `[start, stop)` ranges."""
    ranges: list[tuple[int, int]] = []
    for rank in ranks:
        ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == rank else rank, rank + 1))
    return tuple(ranges)


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def is_sealed(data: bytes) -> bool:
    return data[: len(seal(b""))] == seal(data[len(seal(b"")) :])


def seal(covered: bytes) -> bytes:
    """How the file starts, in every format version: with the checksum of all the rest."""
    return b'{"xxh3":"%s",' % checksum(covered).encode()
