"""Reads one file that `torch.save` wrote, or a Hugging Face folder of such files."""

from __future__ import annotations

import io
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import torch

from ckpt.core.errors import CheckpointError, CorruptCheckpointError
from ckpt.core.hints import Hints
from ckpt.core.manifest import Manifest, TensorEntry, ValueEntry
from ckpt.core.memory import DTYPE_NAME
from ckpt.strategies.foreign import Found, PlainFile, parsing
from ckpt.strategies.huggingface import FOLDER, HINTS
from ckpt.strategies.huggingface.load import PICKLED, companions_in, joined, weight_files
from ckpt.strategies.torch_save import STEP_NAMES
from ckpt.strategies.torch_save.legacy import MAGIC, open_legacy
from ckpt.strategies.torch_save.pickled_shards import Assembled, AssembledCheckpoint, Wrapper, assemble, stand_ins
from ckpt.strategies.torch_save.pickles import (
    LEAVE_OUT,
    VIEWS,
    Record,
    materialize,
    materialize_allowed,
    not_allowed,
    open_archive,
    parts_in,
    refused_in,
    tensors_in,
    unpickling,
)
from ckpt.strategies.torch_save.rebuilt import Rebuilt, StandIn
from ckpt.strategies.torch_save.saved_state import SavedState
from ckpt.strategies.torch_save.stored_tensor import StoredTensor


class TorchSaveCheckpoint(AssembledCheckpoint):
    """The reader of such files. Opening it reads the pickles alone. An entry that is refused spoils no other."""

    def __init__(self, found: Found) -> None:
        self._found = found
        self._names, listed = (list(found.files), {}) if found.one_file else weight_files(found, PICKLED)
        named = found.storage.child(self._names[0]) if found.one_file else found.storage  # For messages to name.
        with ThreadPoolExecutor(found.storage.read_threads) as pool:
            trees = dict(zip(self._names, pool.map(partial(open_tree, found), self._names), strict=True))
        self._tensors: dict[str, Assembled] = {}
        self._values_read: set[str] = set()
        self._bytes_in_values = 0
        tensors: dict[str, TensorEntry] = {}
        values: dict[str, ValueEntry] = {}
        first_names: dict[object, str] = {}
        with parsing(named.url):
            self._state = SavedState(joined(found.storage, trees, listed) if listed else trees[self._names[0]])
            for key, (path, item) in self._state.leaves.items():
                if (tensor := _whole_tensor(item)) is None:
                    values[key] = ValueEntry(path, ranks=((0, 1),))
                    continue
                dtype, shape, pieces = self._tensors[key] = tensor
                first = first_names.setdefault(tuple(pieces.items()), key) if pieces else key
                tensors[key] = TensorEntry(path, DTYPE_NAME[dtype], shape, 0, None if first == key else first)
        steps = (_count(self._state.leaves[name][1]) for name in STEP_NAMES if name in self._state.leaves)
        # Any other file may lie among things that have nothing to do with it.
        is_pretrained = PICKLED.names.fullmatch(self._names[0]) is not None
        companions = companions_in(found.storage, found.storage.files()) if is_pretrained else []
        manifest = Manifest(
            backend="huggingface" if is_pretrained else "torch_save",
            step=next((step for step in steps if step is not None and 0 <= step < 2**63), None),
            tensors=tensors,
            values=values,
            tuples=tuple(self._state.tuples),
            attachments=tuple(f"{FOLDER}/{name}" for name in companions),
            hints=HINTS if is_pretrained else Hints(),
        )
        super().__init__(named, manifest)

    @property
    def expansion(self) -> int:
        return VIEWS

    def value(self, key: str, rank: int = 0) -> Any:
        (_, item), what = self._state.leaves[key], f"{key!r} in {self.storage.url}"
        if any(isinstance(part, Wrapper) for part in parts_in(item)):
            raise CheckpointError(
                f"{what} is one rank's part of a sharded tensor, or a tensor subclass. If each rank saved a file, pass "
                f"their folder, or else load the file with torch and save the state with ckpt.save. {LEAVE_OUT}"
            )
        if (refused := refused_in(item)) is not None:
            raise CheckpointError(f"{not_allowed(what, refused)} {LEAVE_OUT}")
        if any(isinstance(part, Record | StandIn) and not isinstance(part, Rebuilt) for part in parts_in(item)):
            raise CheckpointError(f"{what} holds a bare storage or an object of torch.distributed. {LEAVE_OUT}")
        if key not in self._values_read:  # Any number of values may each make a copy of one storage.
            with parsing(what):
                nbytes = self._bytes_in_values + sum(tensor.nbytes for tensor in tensors_in(item))
            self.check_stored(nbytes, "the tensors inside its values")
            self._values_read.add(key)
            self._bytes_in_values = nbytes
        return materialize(item, what)

    def attachment(self, name: str) -> bytes:
        return self._found.storage.get(name.removeprefix(f"{FOLDER}/"))

    @cached_property
    def _stored_bytes(self) -> int:
        """The size of its own files alone, since a listing could walk a whole home folder."""
        return sum(self._found.files[name].size for name in self._names)


def read_value(found: Found, name: str) -> Any:
    """All that one file holds."""
    return materialize_allowed(open_tree(found, name), found.storage.describe(name))


def open_tree(found: Found, name: str) -> Any:
    """What a file holds, with its tensors unread."""
    try:
        return _open_lazily(found, name)
    except CorruptCheckpointError:
        if not found.allow_pickle:
            raise
    with unpickling(found.storage.describe(name)):  # An object may need real tensors while it is being unpickled.
        return torch.load(io.BytesIO(found.storage.get(name)), "cpu", weights_only=False)


def _open_lazily(found: Found, name: str) -> Any:
    file, size, is_trusted = PlainFile(found.storage, name), found.files[name].size, found.allow_pickle
    start, allowed = bytearray(min(size, 32)), stand_ins(file.url, is_trusted, defer_refusals=True)
    if start:
        file.read_into(0, [memoryview(start)])
    if start.startswith(b"PK"):
        tree = open_archive(file, 0, size, allowed, is_trusted, defer_refusals=True)
    elif MAGIC in start:
        tree = open_legacy(file, size, allowed, is_trusted)
    else:
        raise CorruptCheckpointError(
            f"{file.url} was not written by torch.save: it begins with {bytes(start)!r}. Check the path, and that the "
            "download is complete."
        )
    if not isinstance(tree, dict | list | tuple) and (refused := refused_in(tree)):
        raise not_allowed(file.url, refused)
    return tree


def _count(item: Any) -> int | None:
    number = item.load().item() if isinstance(item, StoredTensor) and not item.shape else item
    return int(number) if isinstance(number, Integral) and not isinstance(number, bool) else None


def _whole_tensor(item: Any) -> Assembled | None:
    """The item as a tensor. It is None for a value, and for a part of a tensor, which `value` then refuses."""
    if isinstance(item, StoredTensor):
        return Assembled.whole(item)
    try:
        return assemble({0: item}, "a tensor") if isinstance(item, Wrapper) else None
    except CheckpointError:
        return None
