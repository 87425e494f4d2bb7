"""How rank 0 gives a manifest to many ranks without the parts that grow with their number.

Each rank gets a summary. The list of files lies in pages on a board, from which a rank fetches those of the writers
that it reads from. The first page comes with the summary, since rank 0's files hold what belongs to no one rank.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

from ckpt.core.errors import NoCheckpointError
from ckpt.core.manifest import MANIFEST, Manifest, StoredFile, group_by_rank
from ckpt.distributed.board import Board
from ckpt.storage import Storage
from ckpt.strategies.folder import read_manifest

RANKS_PER_PAGE = 8

_Ranges = tuple[tuple[int, int], ...]
_Runs = tuple[tuple[tuple[int, int], int], ...]
_Page = list[tuple[int, StoredFile]]
"""Files, each with its position in the manifest's list."""


class Summary(NamedTuple):
    """The part of a manifest that every rank is sent."""

    manifest: bytes
    """Without its files, and without the ranks of its values."""
    holders: dict[str, _Runs]
    listed_bytes: int
    page_count: int
    first_page: _Page


def split(manifest: Manifest) -> tuple[Summary, dict[str, bytes]]:
    """The summary, and the other pages by their names on the board."""
    last = manifest.world_size // RANKS_PER_PAGE  # No rank that a sound manifest names lies beyond this page.
    pages: dict[int, _Page] = {}
    for position, file in enumerate(manifest.files):
        pages.setdefault(min(file.rank // RANKS_PER_PAGE, last), []).append((position, file))
    count = max(pages, default=0) + 1
    runs = {ranges: _as_runs(ranges) for ranges in {entry.ranks for entry in manifest.values.values()}}
    holders = {key: runs[entry.ranks] for key, entry in manifest.values.items() if entry.ranks}
    values = manifest.values | {key: replace(manifest.values[key], ranks=()) for key in holders}
    rest = manifest.model_copy(update={"files": (), "values": values}).to_bytes()
    summary = Summary(rest, holders, manifest.listed_bytes, count, pages.get(0, []))
    return summary, {str(number): pickle.dumps(pages.get(number, [])) for number in range(1, count)}


class PagedManifest(Manifest):
    """A manifest whose `files` are fetched when they are first asked for. `files_by_rank` fetches only a part."""

    _pages: _Pages

    @classmethod
    def of(cls, summary: Summary, board: Board, storage: Storage) -> PagedManifest:
        fields = dict(Manifest.from_bytes(summary.manifest, storage.describe(MANIFEST)))
        ranges = {runs: _as_ranges(runs) for runs in set(summary.holders.values())}
        values = fields["values"]
        values |= {key: replace(values[key], ranks=ranges[runs]) for key, runs in summary.holders.items()}
        manifest = cls.model_construct(**fields)
        del vars(manifest)["files"]
        manifest._pages = _Pages(summary, board, lambda: _files_in(storage, fields["attempt"]))
        return manifest

    def __getattr__(self, name: str) -> Any:
        if name != "files":
            return super().__getattr__(name)  # type: ignore[misc]
        return vars(self).setdefault(name, self._pages.all_files())

    def __reduce__(self) -> tuple[Any, ...]:
        return Manifest.from_bytes, (self.to_bytes(), MANIFEST)

    @property
    def listed_bytes(self) -> int:
        return super().listed_bytes if "files" in vars(self) else self._pages.listed_bytes

    def files_by_rank(self, ranks: Iterable[int]) -> dict[int, list[StoredFile]]:
        return super().files_by_rank(ranks) if "files" in vars(self) else self._pages.files_by_rank(list(ranks))

    def to_bytes(self) -> bytes:
        fields: dict[str, Any] = {name: getattr(self, name) for name in Manifest.model_fields}
        return Manifest.model_construct(**fields).to_bytes()


class _Pages:
    """The list of files. `read_all` gives it once the call has ended, and the board has gone with it."""

    def __init__(self, summary: Summary, board: Board, read_all: Callable[[], Sequence[StoredFile]]) -> None:
        self.listed_bytes, self._count = summary.listed_bytes, summary.page_count
        self._board, self._read_all, self._known = board, read_all, {0: summary.first_page}

    def all_files(self) -> tuple[StoredFile, ...]:
        return tuple(self._on(range(self._count)))

    def files_by_rank(self, ranks: Sequence[int]) -> dict[int, list[StoredFile]]:
        numbers = {min(max(rank // RANKS_PER_PAGE, 0), self._count - 1) for rank in ranks}
        return group_by_rank(self._on(sorted(numbers)), ranks)

    def _on(self, numbers: Sequence[int]) -> Sequence[StoredFile]:
        """The files on these pages, or else all files."""
        if lacking := [number for number in numbers if number not in self._known]:
            if (fetched := self._board.get(list(map(str, lacking)))) is None:
                return self._read_all()
            self._known.update(zip(lacking, map(pickle.loads, fetched), strict=True))
        return [file for _, file in sorted(listed for number in numbers for listed in self._known[number])]


def _files_in(storage: Storage, attempt: str) -> Sequence[StoredFile]:
    if (stored := read_manifest(storage)).attempt != attempt:
        raise NoCheckpointError(f"{storage.url} has been replaced since it was opened. Load it again.")
    return stored.files


def _as_runs(ranges: _Ranges) -> _Runs:
    """Ranges as `(gap, length)`, each with how often it repeats. Every eighth rank is then two runs at any count."""
    steps = ((start - before, stop - start) for (_, before), (start, stop) in pairwise([(0, 0), *ranges]))
    return tuple((step, len(list(same))) for step, same in groupby(steps))


def _as_ranges(runs: _Runs) -> _Ranges:
    edges = list(accumulate(size for step, count in runs for size in step * count))
    return tuple(zip(edges[::2], edges[1::2], strict=True))
