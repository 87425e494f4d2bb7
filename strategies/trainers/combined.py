"""One checkpoint that is made of several, such as a folder of weights and the optimizer's file beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckpt.core.box import Box
from ckpt.core.manifest import Manifest, Path, TensorEntry, ValueEntry
from ckpt.core.shard import ShardedTensor
from ckpt.storage import Storage
from ckpt.strategies.block_reads import BlockRead
from ckpt.strategies.foreign import ForeignCheckpoint


class Part(NamedTuple):
    """What `source` has under the path `old`, which stands under `new`. A later part replaces an earlier one's keys."""

    source: ForeignCheckpoint
    old: Path
    new: Path
    rename: Callable[[str], str] = str
    """For the names directly under it. It gives "" to leave one out."""


class Value(NamedTuple):
    """A plain value that is read when it is wanted."""

    read: Callable[[int], Any]
    """From the rank that saved it."""
    is_per_rank: bool = False


class CombinedCheckpoint(ForeignCheckpoint):
    """A checkpoint of several parts, and of plain values that are read when they are wanted.

    The first part is the model. It gives the attachments and the hints, and may be loaded without the other parts.
    """

    def __init__(self, storage: Storage, facts: Manifest, parts: Sequence[Part], plain: Mapping[Path, Value]) -> None:
        """`facts` has the backend, the step and the number of ranks."""
        self._model = parts[0].source
        self._origins: dict[str, tuple[ForeignCheckpoint, str]] = {}
        self._plain = {".".join(map(str, path)): value for path, value in plain.items()}
        tensors: dict[str, TensorEntry] = {}
        values: dict[str, ValueEntry] = {}
        for part in parts:
            saved = part.source.manifest
            moved = {
                key: to
                for key, entry in (saved.tensors | saved.values).items()
                if (to := _moved(key, entry.path, part))
            }
            for old, (key, path) in moved.items():
                self._origins[key] = part.source, old
                if (entry := saved.tensors.get(old)) is not None:
                    tied_to = moved[entry.tied_to][0] if entry.tied_to in moved else None
                    tensors[key] = replace(entry, path=path, tied_to=tied_to)
                else:
                    values[key] = replace(saved.values[old], path=path)
        for key, (path, value) in zip(self._plain, plain.items(), strict=True):
            holders = facts.world_size if value.is_per_rank else 1
            values[key] = ValueEntry(path, ranks=((0, holders),), per_rank=value.is_per_rank)
        files = {"attachments": self._model.manifest.attachments, "hints": self._model.manifest.hints}
        super().__init__(storage, facts.model_copy(update={"tensors": tensors, "values": values, **files}))
        self.spare_parts = frozenset(str(entry.path[0]) for entry in (tensors | values).values()) - {"model"}

    def pieces(self, key: str) -> tuple[Box, ...]:
        source, old = self._origins[key]
        return source.pieces(old)

    def piece_reads(self, key: str, piece: int, shard: ShardedTensor) -> Iterable[BlockRead]:
        source, old = self._origins[key]
        return source.piece_reads(old, piece, shard)

    def value(self, key: str, rank: int = 0) -> Any:
        if key in self._plain:
            return self._plain[key].read(self.manifest.values[key].holder_for(rank))
        source, old = self._origins[key]
        return source.value(old, rank)

    def attachment(self, name: str) -> bytes:
        return self._model.attachment(name)


def _moved(key: str, path: Path, part: Part) -> tuple[str, Path] | None:
    """The new key and path of what belongs to the part."""
    if path[: len(part.old)] != part.old:
        return None
    rest, inner = path[len(part.old) :], key[len(".".join(map(str, part.old))) :].removeprefix(".")
    if len(rest) == 1 and isinstance(rest[0], str):
        if not (inner := part.rename(rest[0])):
            return None
        rest = (inner,)
    return ".".join([*map(str, part.new), *filter(None, [inner])]), (*part.new, *rest)
