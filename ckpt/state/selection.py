"""The keys that `select=` or `resize=` names."""

from __future__ import annotations

import copy
import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence

from ckpt.core.errors import CheckpointError


class Selection:
    """Names and globs, each of which stands for everything under it. None stands for all."""

    def __init__(self, select: str | Sequence[str] | None, argument: str = "select") -> None:
        names = [select] if isinstance(select, str) else select
        if names is not None and not (
            isinstance(names, list | tuple | set | frozenset) and names and all(isinstance(n, str) and n for n in names)
        ):
            raise CheckpointError(f"{argument} must be a name such as 'model', or a list of names, not {select!r}.")
        self.names = None if names is None else tuple(sorted(names))
        self._prefixes = tuple(f"{name}." for name in self.names or ())
        self._globs = {
            name: re.compile(fnmatch.translate(f"{name}.*")) for name in self.names or () if set(name) & set("*?[")
        }
        self._above_matches: set[str] = set()

    def among(self, keys: Iterable[str]) -> Selection:
        """A copy that knows the checkpoint's keys, and so which places a glob reaches into."""
        result = copy.copy(self)
        result._above_matches = {above for key in keys if self._globs and self.covers(key) for above in _parents(key)}
        return result

    def widened(self, aliases: Sequence[str]) -> Selection:
        """A copy that also covers these names, under which the checkpoint has what was selected."""
        result = copy.copy(self)
        result._prefixes += tuple(f"{name}." for name in aliases)
        return result

    def covers(self, key: str) -> bool:
        if self.names is None or f"{key}.".startswith(self._prefixes):
            return True
        return bool(self._globs) and any(glob.match(f"{key}.") for glob in self._globs.values())

    def reaches_into(self, key: str) -> bool:
        """Whether something that it names lies strictly below this key."""
        return key in self._above_matches or any(name.startswith(f"{key}.") for name in self.names or ())

    def matching(self, key: str) -> list[str]:
        globs = [name for name, glob in self._globs.items() if glob.match(f"{key}.")]
        return globs + [name for name in self.names or () if f"{key}.".startswith(f"{name}.")]


def _parents(key: str) -> Iterator[str]:
    while key := key.rpartition(".")[0]:
        yield key
