"""Reads Hugging Face safetensors folders and single files. Their tensors appear under "model"."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from ckpt.core import limits
from ckpt.core.box import Box, Shape
from ckpt.core.dtypes import ITEMSIZE, SAFETENSORS_CODE
from ckpt.core.errors import CheckpointError, CorruptCheckpointError, enumerate_some
from ckpt.core.manifest import Manifest, TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.storage import Storage
from ckpt.strategies.block_reads import BlockRead
from ckpt.strategies.foreign import ForeignCheckpoint, Found, PlainFile, parsing, row_major_reads
from ckpt.strategies.huggingface import FOLDER, HINTS, PICKLED_WEIGHTS

T = TypeVar("T")

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
DTYPE_OF_CODE = {code: name for name, code in SAFETENSORS_CODE.items()} | {
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}
_COMPANION = re.compile(r".*\.(json|txt|model|model\.v\d+|spm|codes|vocab|jinja|tiktoken|py)")
_TEMPLATES, _INDEX_SUFFIX = "additional_chat_templates", ".index.json"


class WeightFormat(NamedTuple):
    """How a folder names its files of weights."""

    single: str
    """The file of a model that is not sharded. The index of one that is has this name before ".index.json"."""
    adapter: str
    names: re.Pattern[str]


SAFETENSORS = WeightFormat(SINGLE, "adapter_model.safetensors", re.compile(r".*\.safetensors"))
PICKLED = WeightFormat("pytorch_model.bin", "adapter_model.bin", re.compile(PICKLED_WEIGHTS))


def weight_files(found: Found, kind: WeightFormat) -> tuple[list[str], dict[str, str]]:
    """The files, and the file of each tensor if there is an index. The order of choice is transformers'."""
    storage, files, index = found.storage, found.files, kind.single + _INDEX_SUFFIX
    others = [n for n in files if n.endswith(_INDEX_SUFFIX) and kind.names.fullmatch(n.removesuffix(_INDEX_SUFFIX))]
    indexes = [index] if index in files else others
    weights = sorted(filter(kind.names.fullmatch, files))
    if len(weights) > 1 and kind.adapter in weights:
        raise CheckpointError(
            f"{storage.url} holds a LoRA or other adapter beside the weights, and it would be dropped. Call "
            f"merge_and_unload() on the model and save that, or pass one .{kind.single.rpartition('.')[2]} file."
        )
    if kind.single in files:
        return [kind.single], {}
    if len(indexes) == 1:
        with parsing(storage.describe(indexes[0])):
            listed = {str(k): str(v) for k, v in json.loads(storage.get(indexes[0]))["weight_map"].items()}
            if not listed:
                raise ValueError("it lists no tensors")
        for name in set(listed.values()) - files.keys():
            raise CorruptCheckpointError(f"{storage.describe(name)} is missing, though {indexes[0]} lists it.")
        return sorted(set(listed.values())), listed
    if not found.one_file and (len(weights) != 1 or "-of-" in weights[0]):
        raise CheckpointError(
            f"{storage.url} holds {enumerate_some(weights, 3)} but no {index} to say which make up the model. "
            "Restore the index, or pass one file."
        )
    return weights, {}


def joined(storage: Storage, contents: Mapping[str, Mapping[str, T]], listed: Mapping[str, str]) -> dict[str, T]:
    """The tensors of all files by name, each from the file that the index lists for it."""
    tensors: dict[str, T] = {}
    for name, held in contents.items():
        for tensor, item in held.items():
            if listed.get(tensor, name) == name:
                if tensor in tensors:
                    raise CorruptCheckpointError(f"{tensor!r} is in {storage.describe(name)} and in another file too.")
                tensors[tensor] = item
    for tensor, name in listed.items():
        if tensor not in tensors:
            raise CorruptCheckpointError(f"{storage.describe(name)} lacks {tensor!r}, which its index lists.")
    return tensors


def companions_in(storage: Storage, names: Iterable[str]) -> list[str]:
    """Of a model's files, those that go with its weights: the config, the tokenizer, the chat templates."""
    found = [name for name in names if _COMPANION.fullmatch(name) and not name.endswith(_INDEX_SUFFIX)]
    templates = storage.child(_TEMPLATES).files() if _TEMPLATES in storage.folders() else ()
    return sorted([*found, *(f"{_TEMPLATES}/{name}" for name in templates)])


class HuggingFaceCheckpoint(ForeignCheckpoint):
    """The reader of safetensors weights. Opening it reads the files' headers alone."""

    def __init__(self, found: Found) -> None:
        self._found = found
        names, listed = weight_files(found, SAFETENSORS)
        self._places: dict[str, tuple[PlainFile, int]] = {}
        tensors: dict[str, TensorEntry] = {}
        with ThreadPoolExecutor(found.storage.read_threads) as pool:
            headers = dict(zip(names, pool.map(self._header, names), strict=True))
        for tensor, (dtype, shape, file, offset) in joined(found.storage, headers, listed).items():
            tensors[f"model.{tensor}"] = TensorEntry(("model", tensor), dtype, shape)
            self._places[f"model.{tensor}"] = file, offset
        attachments = tuple(f"{FOLDER}/{name}" for name in companions_in(found.storage, found.storage.files()))
        manifest = Manifest(backend="huggingface", tensors=tensors, attachments=attachments, hints=HINTS)
        super().__init__(found.storage, manifest)

    def pieces(self, key: str) -> tuple[Box, ...]:
        return (Box.whole(self.manifest.tensors[key].shape),)

    def piece_reads(self, key: str, piece: int, shard: ShardedTensor) -> Iterable[BlockRead]:
        dtype = TORCH_DTYPE[self.manifest.tensors[key].dtype]
        return row_major_reads(*self._places[key], self.pieces(key)[0], dtype, shard)

    def check_stored(self, nbytes: int, what: str) -> None:
        """Check nothing: each header was checked against its file, and a listing could walk a whole home folder."""

    def attachment(self, name: str) -> bytes:
        return self.storage.get(name.removeprefix(f"{FOLDER}/"))

    def _header(self, name: str) -> dict[str, tuple[str, Shape, PlainFile, int]]:
        file, size = PlainFile(self._found.storage, name), self._found.files[name].size
        prefix = bytearray(8)
        file.read_into(0, [memoryview(prefix)])
        if (length := int.from_bytes(prefix, "little")) > min(size - 8, limits.HEADER_BYTES):
            raise CorruptCheckpointError(f"{file.url} is not a safetensors file, or is cut short.")
        text = bytearray(length)
        file.read_into(8, [memoryview(text)])
        entries, end = {}, 0
        with parsing(file.url):
            header: dict[str, Any] = json.loads(text)
            header.pop("__metadata__", None)
            for tensor, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                if entry["dtype"] not in DTYPE_OF_CODE:
                    raise CheckpointError(
                        f"{tensor!r} in {file.url} has the dtype {entry['dtype']!r}, which ckpt lacks."
                    )
                dtype, shape, (start, stop) = (
                    DTYPE_OF_CODE[entry["dtype"]],
                    limits.checked_shape(entry["shape"]),
                    entry["data_offsets"],
                )
                sound = all(type(n) is int and n >= 0 for n in (start, stop))
                if not sound or start != end or stop - start != math.prod(shape) * ITEMSIZE[dtype]:
                    raise ValueError(f"the place of {tensor!r} does not match its shape")
                entries[tensor], end = (dtype, shape, file, 8 + length + start), stop
        if 8 + length + end > size:
            raise CorruptCheckpointError(f"{file.url} is cut short.")
        return entries
