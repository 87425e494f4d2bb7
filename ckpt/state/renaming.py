"""`rename=`: a checkpoint as it would be if it had been saved under other names."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

from ckpt.core.errors import CheckpointError
from ckpt.core.hints import Hints
from ckpt.core.manifest import Manifest, Path
from ckpt.core.shard import ShardedTensor
from ckpt.state.tree import key_of_path
from ckpt.strategies.checkpoint import Checkpoint

Rename = Mapping[Any, str] | Callable[[str], str] | None
_BY_PARAMETER = ("state", "local_state", "own")


def renamer(rename: Rename) -> Callable[[str], str]:
    """The function from a saved key to its new one. Of a mapping, the first pattern that matches applies."""
    if isinstance(rename, Mapping) and all(
        isinstance(old, str | re.Pattern) and isinstance(new, str) for old, new in rename.items()
    ):
        rules = [(old, new) if isinstance(old, re.Pattern) else _rule(old, new) for old, new in rename.items()]
        return lambda key: next((old.sub(new, key) for old, new in rules if old.search(key)), key)
    if not callable(rename):
        raise CheckpointError(
            f"rename must be a dict such as {{'model.old': 'model.new'}}, or a function, not {rename!r}."
        )

    def checked(key: str) -> str:
        if not isinstance(new := rename(key), str) or not new:
            raise CheckpointError(f"rename gave {new!r} for {key!r}. Return the key itself to leave it as it is.")
        return new

    return checked


def idle_patterns(rename: Rename, keys: Collection[str]) -> list[Any]:
    """The patterns of a mapping that match none of these keys."""
    patterns = {
        old: old if isinstance(old, re.Pattern) else _rule(old, "")[0]
        for old in (rename if isinstance(rename, Mapping) else ())
    }
    return [old for old, pattern in patterns.items() if not any(map(pattern.search, keys))]


def _rule(old: str, new: str) -> tuple[re.Pattern[str], str]:
    """The regular expression and the replacement for one entry of a mapping.

    A name stands for everything under it, and each `*` in the new one for what the next in the old one matched.
    """
    if new.count("*") > old.count("*"):
        raise CheckpointError(f"rename has more * in {new!r} than in {old!r}. Each repeats what one has matched.")
    head, *tails = (part.replace("\\", r"\\") for part in new.split("*"))
    pattern = "(.*?)".join(map(re.escape, old.split("*"))) + ("" if old.endswith(".") else r"(?=\.|\Z)")
    return re.compile(rf"\A{pattern}", re.DOTALL), head + "".join(rf"\g<{n}>{t}" for n, t in enumerate(tails, 1))


class RenamedCheckpoint(Checkpoint):
    """A view of a checkpoint in which its keys have the names that `rename` gives them.

    An optimizer's state for a parameter takes the new name of that parameter's key in the model.
    """

    def __init__(self, source: Checkpoint, rename: Callable[[str], str]) -> None:
        self._source, self._rename, saved = source, cache(rename), source.manifest
        entries = saved.tensors | saved.values
        self._optimizers = {
            entry.path[:-1]
            for key, entry in saved.values.items()
            if entry.path[-1:] == ("param_groups",) and _lists_names(source.value(key))
        }
        self._keys = entries.keys()
        paths = {key: self._new_path(entry.path, key) for key, entry in entries.items()}
        new = {key: key if path == entries[key].path else key_of_path(path) for key, path in paths.items()}
        self._old: dict[str, str] = {}
        for key in entries:
            if (other := self._old.setdefault(new[key], key)) != key:
                raise CheckpointError(
                    f"rename gives {other!r} and {key!r} the same name, {new[key]!r}. Keep them apart."
                )

        def rekeyed(table: Mapping[str, Any]) -> dict[str, Any]:
            return {new.get(key) or self._rename(key): item for key, item in table.items()}

        hints = {field.name: rekeyed(getattr(saved.hints, field.name)) for field in fields(Hints)}
        hints["like"] = {key: self._new_name(name, ()) for key, name in hints["like"].items()}
        changes: dict[str, Any] = {
            "tensors": {
                new[key]: replace(entry, path=paths[key], tied_to=entry.tied_to and new[entry.tied_to])
                for key, entry in saved.tensors.items()
            },
            "values": {new[key]: replace(entry, path=paths[key]) for key, entry in saved.values.items()},
            "tuples": tuple(self._new_path(path, key_of_path(path)) for path in saved.tuples),
            "hints": Hints(**hints),
        }
        kept = {name: getattr(saved, name) for name in Manifest.model_fields if name != "files"}
        super().__init__(source.storage, Manifest.model_construct(**kept | changes))
        self.has_checksums = source.has_checksums

    def as_saved(self, shards: Sequence[ShardedTensor]) -> list[ShardedTensor]:
        for shard in shards:
            shard.init_data()
        return [replace(shard, key=self._old[shard.key]) for shard in shards]

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        self._source.read(self.as_saved(shards))

    def attachment(self, name: str) -> bytes:
        return self._source.attachment(name)

    def value(self, key: str, rank: int = 0) -> Any:
        value = self._source.value(old := self._old[key], rank)
        *root, last = self._source.manifest.values[old].path
        if last != "param_groups" or tuple(root) not in self._optimizers:
            return value
        return [group | {"params": [self._new_name(name, tuple(root)) for name in group["params"]]} for group in value]

    def _new_path(self, path: Path, key: str) -> Path:
        root = next((root for root in self._optimizers if path[: len(root)] == root), None)
        if root is None:
            return _moved(path, key, self._rename(key))
        rest = path[len(root) :]
        if len(rest) > 1 and rest[0] in _BY_PARAMETER:
            rest = (rest[0], self._new_name(str(rest[1]), root), *rest[2:])
        return (*self._new_root(root), *rest)

    def _new_root(self, root: Path) -> Path:
        """An optimizer's new path. `rename` gets a key inside it, since it may look for the dot after the name."""
        key = key_of_path(inside := (*root, "param_groups"))
        return _moved(inside, key, self._rename(key))[:-1]

    def _new_name(self, name: str, root: Path) -> str:
        """A parameter's new name in the optimizer at `root`.

        A parameter of "model" goes by its name in that module, and any other by its whole key.
        """
        before, after = (key_of_path((*path[:-1], "model", "")) for path in (root, self._new_root(root)))
        key = name if name in self._keys and before + name not in self._keys else before + name
        return self._rename(key).removeprefix(after)


def _lists_names(groups: object) -> bool:
    """Whether these are the groups that the optimizers' handler stores."""
    if not isinstance(groups, list) or not all(isinstance(group, dict) and "params" in group for group in groups):
        return False
    return all(isinstance(name, str) for group in groups for name in group["params"])


def _moved(path: Path, old: str, new: str) -> Path:
    """A path for the new key, with those of the old one's first and last steps that still fit, and no more steps."""
    if new == old:
        return path
    head = max(n for n in range(len(path)) if not n or new.startswith(f"{key_of_path(path[:n])}."))
    rest = new[len(key_of_path(path[:head])) + 1 :] if head else new
    tail = next((n for n in range(head + 1, len(path)) if rest.endswith(f".{key_of_path(path[n:])}")), len(path))
    middle = rest[: -len(key_of_path(path[tail:])) - 1] if path[tail:] else rest
    return (*path[:head], middle, *path[tail:])
