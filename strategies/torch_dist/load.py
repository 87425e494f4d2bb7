"""Reads a checkpoint that PyTorch's DCP wrote."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import Any

from ckpt.core.box import Box
from ckpt.core.errors import LOAD_AN_EARLIER, CorruptCheckpointError
from ckpt.core.manifest import Manifest, TensorEntry, ValueEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.block_reads import BlockRead
from ckpt.strategies.foreign import ForeignCheckpoint, Found, PlainFile, parsing
from ckpt.strategies.torch_dist.file import METADATA
from ckpt.strategies.torch_dist.joins import find_wholes, join, nest_flat_optimizers
from ckpt.strategies.torch_dist.metadata import ArchiveRange, read_items
from ckpt.strategies.torch_save.pickles import Allowed, materialize, open_archive
from ckpt.strategies.torch_save.rebuilt import StandIn
from ckpt.strategies.torch_save.stored_tensor import StoredTensor

_RANK = re.compile(r"__(\d+)_\d+\.distcp")


class DcpCheckpoint(ForeignCheckpoint):
    """The reader of a DCP folder. It opens `.metadata` at once, and a chunk's archive when that is first wanted."""

    stand_ins: Allowed = MappingProxyType({})
    """What its values get for further names, unless their code may be imported."""

    def __init__(self, found: Found, more_classes: Mapping[str, str] = {}) -> None:
        storage, self._allow_pickle = found.storage, found.allow_pickle
        self._url = storage.describe(METADATA)
        if METADATA not in found.files:
            raise CorruptCheckpointError(
                f"{self._url} is missing: the save did not finish, or a copy left out this hidden file."
            ).advising(LOAD_AN_EARLIER)
        self._items = nest_flat_optimizers(
            read_items(storage.get(METADATA), self._url, found.allow_pickle, more_classes)
        )
        self._data = _data_files(found, [place for item in self._items.values() for place in item.places])
        self._chunks: dict[ArchiveRange, StoredTensor] = {}

        tensors: dict[str, TensorEntry] = {}
        values: dict[str, ValueEntry] = {}
        self._parts: dict[str, list[str]] = {}
        wholes = find_wholes(self._items)
        for key, item in self._items.items():
            if key in wholes:
                name = ".".join(map(str, wholes[key]))
                values[name] = ValueEntry(wholes[key], ranks=((0, 1),))
                self._parts.setdefault(name, []).append(key)
            elif item.dtype is None:
                values[key] = ValueEntry(item.path, ranks=((0, 1),))
            else:
                tensors[key] = TensorEntry(item.path, item.dtype, item.shape, sharded=len(item.boxes) > 1)
        ranks = [int(match[1]) for name in found.files if (match := _RANK.fullmatch(name))]
        size, created = max(ranks, default=0) + 1, found.files[METADATA].modified
        manifest = Manifest(backend="dcp", created=created, world_size=size, tensors=tensors, values=values)
        super().__init__(storage, manifest)

    @property
    def expansion(self) -> int:
        return 1

    def pieces(self, key: str) -> tuple[Box, ...]:
        return self._items[key].boxes

    def piece_reads(self, key: str, piece: int, shard: ShardedTensor) -> Iterable[BlockRead]:
        return self._chunk(key, piece).reads(self._items[key].boxes[piece], shard)

    def value(self, key: str, rank: int = 0) -> Any:
        if key not in self._parts:
            return self._whole_item(key)
        with ThreadPoolExecutor(self.storage.read_threads) as pool:
            parts = list(pool.map(lambda part: (self._items[part].path, self._whole_item(part)), self._parts[key]))
        with parsing(self._url):
            return join(self.manifest.values[key].path, parts)  # type: ignore[arg-type]

    def _whole_item(self, key: str) -> Any:
        item = self._items[key]
        if item.dtype is None:
            return _without_streams(materialize(self._archive(item.places[0])))
        whole = ShardedTensor(key, None, TORCH_DTYPE[item.dtype], item.shape, Box.whole(item.shape))
        self.check_stored(whole.nbytes, repr(key))
        tensor = whole.init_data()
        for number, box in enumerate(self._layout(key, item.dtype, item.shape)[0].boxes):
            whole.view(box).copy_(self._chunk(key, number).load())
        return tensor

    def _archive(self, place: ArchiveRange) -> Any:
        allowed = {("_io", "BytesIO"): _PickledBytesIO, **({} if self._allow_pickle else self.stand_ins)}
        return open_archive(self._data[place.file], place.offset, place.length, allowed, self._allow_pickle)

    def _chunk(self, key: str, number: int) -> StoredTensor:
        item = self._items[key]
        if (place := item.places[number]) not in self._chunks:
            tensor = self._archive(place)
            if not isinstance(tensor, StoredTensor) or tensor.shape != item.boxes[number].shape:
                raise CorruptCheckpointError(
                    f"{self._data[place.file].url} does not hold {key!r} as {METADATA} describes it."
                )
            self._chunks[place] = tensor
        return self._chunks[place]


class _PickledBytesIO(StandIn):
    """A BytesIO, in which Transformer Engine and others keep a module's extra state."""


def _without_streams(value: Any) -> Any:
    if type(value) is list:
        return [_without_streams(item) for item in value]
    return value.state[0] if isinstance(value, _PickledBytesIO) else value


def _data_files(found: Found, places: Sequence[ArchiveRange]) -> dict[str, PlainFile]:
    """The data files by name. Each must be in the folder's listing, so `.metadata` cannot point outside it."""
    storage = found.storage
    listed = storage.walk() if any("/" in place.file for place in places) else found.files
    for name, offset, length in places:
        if name not in listed or listed[name].size < offset + length:
            raise CorruptCheckpointError(
                f"{storage.describe(name)} is {'cut short' if name in listed else 'missing'}."
            ).advising(LOAD_AN_EARLIER)
    return {name: PlainFile(storage, name) for name in {place.file for place in places}}
