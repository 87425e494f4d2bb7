"""Reads pickles and `torch.save` archives through an allow-list, so that no code named in a file ever runs."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
import struct
import sys
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np
import torch

from ckpt.core import limits
from ckpt.core.errors import CheckpointError, CorruptCheckpointError
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE
from ckpt.strategies.foreign import PlainFile, parsing
from ckpt.strategies.torch_save.pickle_scan import scan
from ckpt.strategies.torch_save.rebuilt import (
    Array,
    Dtype,
    QuantizedTensor,
    Range,
    Rebuilt,
    SparseTensor,
    StandIn,
    stand_in,
)
from ckpt.strategies.torch_save.stored_tensor import StoredTensor

Allowed = Mapping[tuple[str, str], object]
"""What to hand a pickle that asks for a module's name."""

LEAVE_OUT = (
    "To do without that whole entry, name the others with select=, or copy them with `ckpt-inspect convert --match`."
)

VIEWS = 64
"""How many times over the tensors that are read whole may cover their storages."""

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # A zip record's signature, and the lengths of its name and its padding.


class _Refused(StandIn):
    """Takes the place of a name outside the allow-list, and swallows whatever a pickle does with it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> _Refused:
        return object.__new__(cls)

    def __call__(self, *args: Any) -> _Refused:
        return self

    __setitem__ = append = extend = add = __call__


def refusal(name: str) -> type[StandIn]:
    """What a pickle gets for a name outside the allow-list, if its refusal is deferred."""
    return type(name, (_Refused,), {})


def parts_in(tree: Any) -> Iterator[Any]:
    """An unpickled tree, and all that its containers hold."""
    pending, seen = [tree], set()
    while pending:
        yield (item := pending.pop())
        if isinstance(item, dict | list | tuple | set | frozenset | deque) and id(item) not in seen:
            seen.add(id(item))
            pending += item
            if isinstance(item, dict):
                pending += [*item.values(), getattr(item, "default_factory", None)]


def tensors_in(tree: Any) -> list[StoredTensor]:
    """What `materialize` reads for an unpickled tree."""
    parts = {id(part): part for part in parts_in(tree) if isinstance(part, StoredTensor | Rebuilt)}.values()
    return [tensor for part in parts for tensor in (part.tensors() if isinstance(part, Rebuilt) else [part])]


def refused_in(tree: Any) -> str | None:
    """A name outside the allow-list that this part of an archive needs, if it was opened with `defer_refusals`."""
    kinds = (item if isinstance(item, type) else type(item) for item in parts_in(tree))
    return next((kind.__name__ for kind in kinds if issubclass(kind, _Refused)), None)


def restricted_loads(data: bytes, where: str, allowed: Allowed | None = None, allow_pickle: bool = False) -> Any:
    """Unpickle plain values, and the names in `allowed`. Any other name is refused, or imported if `allow_pickle`."""
    with unpickling(where):
        return Unpickler(data, where, allowed or {}, allow_pickle).load()


def open_archive(
    file: PlainFile,
    offset: int,
    size: int,
    allowed: Allowed | None = None,
    allow_pickle: bool = False,
    *,
    defer_refusals: bool = False,
) -> Any:
    """What `torch.save` wrote to this range of a file, with a `StoredTensor` for each tensor. None of them is read.

    With `defer_refusals`, a name outside the allow-list spoils only the parts that hold it: see `refused_in`.
    """
    window = _Window(file, offset, size)

    def persistent_load(pid: Any) -> tuple[Record, torch.dtype]:
        _, dtype, key, _, _ = pid
        return records[f"data/{key}"], dtype

    with unpickling(file.url):
        with zipfile.ZipFile(window) as archive:
            records = {info.filename.partition("/")[2]: _ZipRecord(window, info) for info in archive.infolist()}
        if "constants.pkl" in records:
            raise CheckpointError(
                f"{file.url} is a TorchScript program. Pass torch.jit.load(path).state_dict() to torch.save, and load "
                "that file."
            )
        # The byte order is only ever "little" or "big", so its length tells which, and saves a request.
        if "byteorder" in records and records["byteorder"].nbytes != len(sys.byteorder):
            raise CheckpointError(f"{file.url} has another byte order than this machine. Save it again with torch.")
        limits.check(records["data.pkl"].nbytes, limits.FILE_BYTES, file.url, "bytes in its pickle")
        start = records["data.pkl"].offset  # Finding it shows that the file holds so many bytes.
        data = bytearray(records["data.pkl"].nbytes)
        file.read_into(start, [memoryview(data)])
        return Unpickler(data, file.url, allowed or {}, allow_pickle, persistent_load, defer_refusals).load()


def materialize(tree: Any, what: str = "A pickled value") -> Any:
    """An unpickled tree as the value that was saved: its tensors read, and its NumPy arrays made plain ones."""
    made: dict[int, Any] = {}

    def make(item: Any) -> Any:
        if id(item) not in made:  # A few lists that each hold the next one twice would otherwise take for ever.
            made[id(item)] = item, _made(item, make)
        return made[id(item)][1]

    with parsing(what):
        tensors = tensors_in(tree)
        stored = sum(storage.nbytes for storage in {tensor.storage for tensor in tensors})
        limits.check(sum(t.nbytes for t in tensors), max(limits.UNBACKED_BYTES, VIEWS * stored), what, "bytes of views")
        return make(tree)


def materialize_allowed(tree: Any, what: str) -> Any:
    """`materialize` for a tree that was opened with `defer_refusals`. It raises the refusal, if there is one."""
    if (refused := refused_in(tree)) is not None:
        raise not_allowed(what, refused)
    return materialize(tree, what)


def _made(tree: Any, make: Callable[[Any], Any]) -> Any:
    if isinstance(tree, StoredTensor):
        return tree.load()
    if isinstance(tree, Rebuilt):
        try:
            return tree.resolve()
        except (RuntimeError, SyntaxError) as error:  # This is how torch and NumPy refuse some bad arguments.
            raise ValueError(error) from error
    if isinstance(tree, dict):
        (result := tree.copy()).clear()
        for name, item in tree.items():
            result[make(name)] = make(item)
        return result
    if type(tree) is deque:
        return deque(map(make, tree), tree.maxlen)
    if isinstance(tree, list | tuple | set | frozenset) and not isinstance(tree, torch.Size):
        return getattr(type(tree), "_make", type(tree))(map(make, tree))
    if not callable(tree) and not isinstance(tree, StandIn | Enum | torch.Tensor) and hasattr(tree, "__dict__"):
        tree = copy.copy(tree)  # An object that `allow_pickle` let in.
        vars(tree).update(make(vars(tree)))
    return tree


def not_allowed(where: str, name: str) -> CheckpointError:
    return CheckpointError(
        f"{where} holds a pickled {name!r}, which is not on the allow-list: loading it could run code from the file. "
        "Pass allow_pickle=True (--allow-pickle) only if you trust where the file came from."
    )


@contextlib.contextmanager
def unpickling(where: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except ImportError as error:
        raise CheckpointError(f"{where} needs code that is not installed ({error}). Install it.") from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise CorruptCheckpointError(f"{where} is malformed or cut short ({type(error).__name__}: {error}).") from error


class Unpickler(pickle.Unpickler):
    """Scans its pickle first, and hands it only the names on the allow-list."""

    def __init__(
        self,
        data: bytes | bytearray,
        where: str,
        allowed: Allowed,
        allow_pickle: bool,
        storage_of: Callable[[Any], object] | None = None,
        defer_refusals: bool = False,
    ) -> None:
        scan(data, where, is_trusted=allow_pickle)
        super().__init__(io.BytesIO(data), encoding="utf-8")  # For the strings of Python 2, as in torch.load.
        self._defer_refusals = defer_refusals
        self._where, self._allow_pickle, self._storage_of = where, allow_pickle, storage_of
        real_ranges = {("builtins", "range"): range, ("builtins", "xrange"): range} if allow_pickle else {}
        self._allowed = {**_COMMON, **real_ranges, **allowed}

    def find_class(self, module: str, name: str) -> Any:
        known = "builtins" if module == "__builtin__" else module, name
        if known in self._allowed:
            found = self._allowed[known]
            # A pickle can set attributes on whatever it is handed, so it gets a wrapper that nothing else uses.
            return (lambda *args: found(*args)) if isinstance(found, FunctionType) else found
        if self._allow_pickle:
            return super().find_class(module, name)
        if self._defer_refusals:
            return refusal(".".join(known))
        raise not_allowed(self._where, ".".join(known))

    def persistent_load(self, pid: Any) -> object:
        if self._storage_of is None:
            raise ValueError("it refers to a storage, and has none")
        return self._storage_of(pid)


class Record:
    """The bytes of a storage, as a pickle is handed them. It cannot change them."""

    def __setstate__(self, state: object) -> None:
        raise ValueError("a storage has no state")


class _Window(io.RawIOBase):
    """A range of a file, for zipfile to seek in."""

    def __init__(self, file: PlainFile, offset: int, size: int) -> None:
        self.file, self.offset, self.size, self._position = file, offset, size, 0

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        position += (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("the file is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self.size - self._position, 0)]
        if view:
            self.file.read_into(self.offset + self._position, [view])
        self._position += len(view)
        return len(view)


@dataclass(frozen=True, eq=False)
class _ZipRecord(Record):
    """One member of an archive."""

    window: _Window
    info: zipfile.ZipInfo

    @property
    def file(self) -> PlainFile:
        return self.window.file

    @property
    def nbytes(self) -> int:
        return self.info.file_size

    @property
    def crc32(self) -> int:
        return self.info.CRC

    @property
    def offset(self) -> int:
        if "_offset" not in vars(self):  # Not cached_property, whose lock would make all readers take turns.
            vars(self)["_offset"] = self._find()
        return int(vars(self)["_offset"])

    def _find(self) -> int:
        if self.info.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{self.file.url} was compressed after torch wrote it. Save it again with torch.")
        header, start = bytearray(_LOCAL_HEADER.size), self.info.header_offset
        if 0 <= start <= self.window.size - len(header):
            self.file.read_into(self.window.offset + start, [memoryview(header)])
        signature, name, padding = _LOCAL_HEADER.unpack(header)
        start += len(header) + name + padding
        if signature != b"PK\3\4" or start + self.nbytes > self.window.size:
            raise CorruptCheckpointError(f"{self.file.url} is damaged at its record {self.info.filename!r}.")
        return int(self.window.offset + start)


def _bytes(data: Any = b"", encoding: Any = None) -> bytes:
    """`bytes` for a pickle. Python's own also takes a length, with which a few bytes could fill the memory."""
    return bytes(memoryview(data)) if encoding is None else str.encode(data, "latin1")


def _tensor(
    storage: Any, start: int, shape: Any, strides: Any, _grad: bool = False, _hooks: Any = None, flags: Any = None
) -> Any:
    record: Any = storage[0] if isinstance(storage[0], Record) else None
    if record is None or (dtype := storage[1]) not in DTYPE_NAME:
        raise ValueError("a tensor has no storage")
    if flags and any(flags.values()):
        raise CheckpointError(f"{record.file.url} holds a conjugate or negative view. Resolve it, and save again.")
    return StoredTensor(record, dtype, tuple(shape), tuple(strides), start)


def _tensor_with_dtype(storage: Any, *args: Any) -> Any:
    return _tensor((storage[0], args[5]), *args[:5], *args[6:])


def _parameter(tensor: Any, *_: Any) -> Any:
    """A parameter as its tensor. A container is refused, since the pickle could fill it unseen by the scan."""
    if not isinstance(tensor, StoredTensor | StandIn | torch.Tensor):
        raise ValueError("a parameter holds no tensor")
    return tensor


def _subclass(rebuild: Callable[..., Any], _kind: object, args: Any, state: Any) -> Any:
    """Rebuild a tensor subclass. A wrapper such as DTensor keeps its state; a real tensor's attributes are dropped."""
    tensor = rebuild(*args)
    if isinstance(tensor, StandIn):
        tensor.state = state
    return tensor


_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_QUANTIZATION = (
    "qint8",
    "quint8",
    "qint32",
    "per_tensor_affine",
    "per_channel_affine",
    "per_channel_affine_float_qparams",
)
_NUMPY = {
    ("multiarray", "_reconstruct"): Array,
    ("multiarray", "scalar"): lambda dtype, data: np.frombuffer(data, Dtype.resolve(dtype))[0],
}
_COMMON: Allowed = {
    **{("builtins", kind.__name__): kind for kind in (bool, int, float, complex, list, tuple, dict, set, frozenset)},
    ("builtins", "slice"): slice,
    ("builtins", "bytes"): _bytes,
    ("builtins", "bytearray"): lambda *args: bytearray(_bytes(*args)),
    ("builtins", "range"): Range,
    ("builtins", "long"): int,  # Protocol 2 writes Python 2's names.
    ("builtins", "xrange"): Range,
    ("_codecs", "encode"): lambda text, _encoding: str.encode(text, "latin1"),
    **{("collections", kind.__name__): kind for kind in (OrderedDict, defaultdict, deque)},
    ("collections", "Counter"): lambda counts: Counter(counts),
    ("numpy", "dtype"): Dtype,
    ("numpy", "ndarray"): stand_in("ndarray"),
    **{(f"numpy.{core}.{module}", name): f for core in ("core", "_core") for (module, name), f in _NUMPY.items()},
    **{("torch", name): dtype for name, dtype in TORCH_DTYPE.items()},
    **{("torch", f"{kind}Storage"): TORCH_DTYPE[name] for kind, name in _STORAGES.items()},
    **{("torch", f"{kind}Storage"): getattr(torch, kind.lower()) for kind in ("QInt8", "QUInt8", "QInt32")},
    **{("torch", name): getattr(torch, name) for name in _QUANTIZATION},
    ("torch.storage", "UntypedStorage"): torch.uint8,
    ("torch", "Size"): torch.Size,
    ("torch", "device"): torch.device,
    ("torch", "Tensor"): stand_in("Tensor"),
    ("torch.serialization", "_get_layout"): lambda name: str(name),
    ("torch._utils", "_rebuild_qtensor"): QuantizedTensor,
    ("torch._utils", "_rebuild_sparse_tensor"): SparseTensor,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_tensor_v3"): _tensor_with_dtype,
    ("torch._utils", "_rebuild_parameter"): _parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): _parameter,
    ("torch._tensor", "_rebuild_from_type_v2"): _subclass,
}
