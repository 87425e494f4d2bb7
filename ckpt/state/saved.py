"""A checkpoint's keys as the tree that they came from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch

from ckpt.core.manifest import Manifest, Name, Path, TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.values import Encoded, decode_value
from ckpt.state.tree import index_of, key_of_path


class SavedTree:
    """An index of a manifest by path, which can also build a saved subtree again."""

    def __init__(self, manifest: Manifest, rank: int | None = None) -> None:
        """With a `rank`, each list has only the items that it had on that rank."""
        self.manifest = manifest
        self.key_at: dict[Path, str] = {entry.path: key for key, entry in manifest.tensors.items()}
        self.key_at |= {entry.path: key for key, entry in manifest.values.items()}
        self.emptied: set[Path] = set()
        """The lists that had items only on other ranks."""
        lengths = {key: each[rank] for key, each in manifest.hints.lengths.items() if rank is not None and each[rank:]}
        for path in list(self.key_at) if lengths else ():
            for depth, name in enumerate(path):
                if isinstance(name, int) and name >= (length := lengths.get(key_of_path(path[:depth]), name + 1)):
                    del self.key_at[path]
                    self.emptied |= set() if length else {path[:depth]}
                    break

    @cached_property
    def ties(self) -> dict[str, str]:
        return {key: entry.tied_to for key, entry in self.manifest.tensors.items() if entry.tied_to}

    @cached_property
    def _children(self) -> dict[Path, dict[Name, None]]:
        children: dict[Path, dict[Name, None]] = {}
        for path in (*self.key_at, *self.emptied):
            while path:
                parent_known = path[:-1] in children
                children.setdefault(path[:-1], {})[path[-1]] = None
                path = () if parent_known else path[:-1]
        return children

    def has(self, path: Path) -> bool:
        return path in self.key_at or path in self._children or path in self.emptied

    def key_by_name(self, path: Path, key: str) -> str:
        """The saved key for a path that was not itself saved, which is normally `key`.

        The reader of a `torch.save` file drops a leading "module." as DDP's, although it may be the model's own.
        """
        name = path[-1] if path and self.manifest.backend == "torch_save" else None
        return self.key_at.get((*path[:-1], name.removeprefix("module.")), key) if isinstance(name, str) else key

    def names_in(self, path: Path) -> list[Name]:
        return list(self._children.get(path, ()))

    def empty(self, key: str, device: torch.device) -> torch.Tensor:
        """Memory for a whole saved tensor, with its dimensions in the order that they had."""
        entry = self.manifest.tensors[key]
        return torch.empty_permuted(
            entry.shape, self.order(key, len(entry.shape)), dtype=TORCH_DTYPE[entry.dtype], device=device
        )

    def order(self, key: str, ndim: int) -> tuple[int, ...]:
        order = self.manifest.hints.orders.get(key, ())
        return order if sorted(order) == list(range(ndim)) else tuple(range(ndim))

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
        whole: Callable[[Path], object] | None = None,
    ) -> Any:
        """The subtree at `path`, with leaves made by the two functions.

        `keep` chooses leaves by key, and `whole` may give something other than None in place of a subtree.
        """
        if (key := self.key_at.get(path)) is not None and path not in self._children:
            return tensor(key, self.manifest.tensors[key]) if key in self.manifest.tensors else value(key)
        if whole is not None and (made := whole(path)) is not None:
            return made
        names = [n for n in self._children.get(path, ()) if keep is None or any(map(keep, self.keys_under((*path, n))))]
        items = {name: self.build((*path, name), tensor, value, keep, whole) for name in names}
        if (names or path in self.emptied) and set(names) == set(range(len(names))):
            listed, blank = [items[i] for i in range(len(names))], self.blank(path)
            if isinstance(blank, tuple) and len(blank) == len(listed):
                return tuple.__new__(type(blank), listed)
            return tuple(listed) if path in self.manifest.tuples else listed
        found = {index_of(name): item for name, item in items.items()}
        if not isinstance(blank := self.blank(path), dict):
            return found
        ordered = {index: found[index] for index in blank if index in found} | found
        blank.clear()
        for index, item in ordered.items():
            blank[index] = item
        return blank

    def blank(self, path: Path) -> Any:
        """A container of the special type that was saved here, with None for each item. Otherwise None."""
        kinds = self.manifest.hints.kinds
        return decode_value(Encoded(kinds[key]), key) if kinds and (key := key_of_path(path)) in kinds else None
