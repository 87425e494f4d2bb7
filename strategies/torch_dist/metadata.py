"""What a `.metadata` file says, read without importing DCP or running anything from the pickle."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt.core import limits
from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import DTYPE_NAME
from ckpt.strategies.foreign import parsing
from ckpt.strategies.torch_save.pickles import restricted_loads
from ckpt.strategies.torch_save.rebuilt import StandIn, stand_in

DcpPath = tuple[str | int, ...]

_DCP = "torch.distributed.checkpoint"
_CLASSES = {
    f"{_DCP}.metadata": "Metadata MetadataIndex StorageMeta BytesStorageMetadata TensorStorageMetadata "
    "ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    f"{_DCP}.filesystem": "_StorageInfo _StoragePrefix",
    "torch.distributed._shard.sharded_tensor.metadata": "TensorProperties MEM_FORMAT_ENCODING",
    f"{_DCP}.planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",  # Some writers keep these.
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
}


class ArchiveRange(NamedTuple):
    """Where a `torch.save` archive lies."""

    file: str
    offset: int
    length: int


class Item(NamedTuple):
    """A tensor, or, without a dtype, a pickled value in one place."""

    path: DcpPath
    places: list[ArchiveRange]
    dtype: str | None = None
    shape: Shape = ()
    boxes: tuple[Box, ...] = ()


def read_items(data: bytes, url: str, allow_pickle: bool, more_classes: Mapping[str, str]) -> dict[str, Item]:
    """The items of a `.metadata` file by key. `more_classes` are, by module, those that it may name besides DCP's."""
    allowed = {
        (at, name): stand_in(name) for at, names in {**_CLASSES, **more_classes}.items() for name in names.split()
    }
    root = restricted_loads(data, url, allowed, allow_pickle)
    with parsing(url):
        metadata = _fields(root)
        places: dict[tuple[str, Shape], ArchiveRange] = {}
        for index, info in metadata["storage_data"].items():
            index = _fields(index)
            places[index["fqn"], tuple(index.get("offset") or ())] = _place(_fields(info), url)
        paths = metadata.get("planner_data")
        items = {}
        for key, entry in metadata["state_dict_metadata"].items():
            path = tuple(paths.get(key, (key,))) if isinstance(paths, dict) else (key,)
            if type(key) is not str or not path or any(type(name) not in (str, int) for name in path):
                raise ValueError(f"{key!r} has no place in a state dict")
            limits.check(len(path), limits.DEPTH, url, "levels of nesting")  # Before any work that is quadratic in it.
            if "chunks" not in (fields := _fields(entry)):
                items[key] = Item(path, [places[key, ()]])
                continue
            shape = limits.checked_shape(fields["size"])
            chunks = (Box(_counts(c["offsets"]), _counts(c["sizes"])) for c in map(_fields, fields["chunks"]))
            boxes = tuple(dict.fromkeys(box for box in chunks if box.numel))
            if not all(box.fits(shape) for box in boxes):
                raise ValueError(f"a chunk of {key!r} lies outside its shape")
            dtype = fields["properties"].state[0]
            items[key] = Item(path, [places[key, box.offset] for box in boxes], DTYPE_NAME[dtype], shape, boxes)
    return items


def _fields(unpickled: object) -> dict[str, Any]:
    """The attributes of a stand-in or, with `allow_pickle`, of a real instance of somebody's subclass."""
    return unpickled.fields if isinstance(unpickled, StandIn) else vars(unpickled)


def _counts(numbers: Any) -> Shape:
    if any(type(n) is not int or not 0 <= n < 2**63 for n in numbers):
        raise ValueError(f"{numbers!r} are not counts")
    return tuple(numbers)


def _place(info: dict[str, Any], url: str) -> ArchiveRange:
    if transforms := info.get("transform_descriptors"):
        raise CheckpointError(
            f"{url} was saved with the DCP extensions {transforms!r}, which ckpt cannot undo. "
            "Load it with torch, and save it again without them."
        )
    offset, length = _counts((info["offset"], info["length"]))
    return ArchiveRange(str(info["relative_path"]), offset, length)
