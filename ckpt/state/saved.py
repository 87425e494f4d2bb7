"""A checkpoint's keys as the tree that they came from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from ckpt.core.manifest import Manifest, Name, Path, TensorEntry
from ckpt.state.tree import index_of


class SavedTree:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.key_at: dict[Path, str] = {entry.path: key for key, entry in manifest.tensors.items()}
        self.key_at |= {entry.path: key for key, entry in manifest.values.items()}

    @cached_property
    def _children(self) -> dict[Path, dict[Name, None]]:
        children: dict[Path, dict[Name, None]] = {}
        for path in self.key_at:
            while path:
                parent_known = path[:-1] in children
                children.setdefault(path[:-1], {})[path[-1]] = None
                path = () if parent_known else path[:-1]
        return children

    def has(self, path: Path) -> bool:
        return path in self.key_at or path in self._children

    def keys_under(self, path: Path) -> Iterator[str]:
        if path in self.key_at:
            yield self.key_at[path]
        for name in self._children.get(path, ()):
            yield from self.keys_under((*path, name))

    def build(
        self,
        path: Path,
        tensor: Callable[[str, TensorEntry], object],
        value: Callable[[str], object],
        keep: Callable[[str], bool] | None = None,
    ) -> Any:
        """The subtree at `path`, with leaves made by the two functions. `keep` chooses leaves by key."""
        if (key := self.key_at.get(path)) is not None and path not in self._children:
            return tensor(key, self.manifest.tensors[key]) if key in self.manifest.tensors else value(key)
        names = [n for n in self._children.get(path, ()) if keep is None or any(map(keep, self.keys_under((*path, n))))]
        items = {name: self.build((*path, name), tensor, value, keep) for name in names}
        if names and set(names) == set(range(len(names))):
            return (tuple if path in self.manifest.tuples else list)(items[i] for i in range(len(names)))
        return {index_of(name): item for name, item in items.items()}
