"""Plain values as typed JSON, so that they come back equal in value and type, and no pickle is needed.

JSON's own types stand for themselves. Any other value is `{tag: payload}`, where the payload is again a value.
Raw bytes lie beside the JSON, which refers to them by position.
"""

from __future__ import annotations

import argparse
import datetime
import decimal
import json
import math
import pathlib
import types
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from ckpt.core import limits
from ckpt.core.compat.tensors import quantized
from ckpt.core.devices import wait_for_transfers
from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError
from ckpt.core.instances import put_together, take_apart
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE, bytes_of, is_freed

T = TypeVar("T")

MAX_DEPTH = 200
_EXACT_IN_JSON = 2**53
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set, tuple, Counter, deque)}


@dataclass(frozen=True, slots=True)
class Encoded:
    """A value, detached from the object that it was made from."""

    tree: Any
    raw: bytes = b""

    def to_bytes(self) -> bytes:
        return json.dumps(self.tree, separators=(",", ":")).encode() + b"\n" + self.raw

    @classmethod
    def from_bytes(cls, data: bytes) -> Encoded:
        text, _, raw = data.partition(b"\n")
        return cls(json.loads(text), raw)


@dataclass(frozen=True, slots=True)
class _Codec:
    tag: str
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]


_BY_TYPE: dict[type, _Codec] = {}
_BY_TAG: dict[str, _Codec] = {}


def register_codec(
    cls: type[T], encode: Callable[[T], object], decode: Callable[[Any], T], name: str | None = None
) -> None:
    """Let instances of `cls` be saved as plain values, without pickle.

    Call it on every rank, both in the program that saves and in the one that loads. A load replaces such a value with
    a new instance, so keep no other reference to it. For an object that holds large tensors, use `register_handler`.

    Args:
        cls: The class. The codec does not apply to its subclasses.
        encode: Turns an instance into a value that can be saved, such as a tuple of numbers.
        decode: Turns that value back into an instance.
        name: The name that the checkpoint records for the codec, by default the class's module and name. Give one if
            the class may move or be renamed.

    Raises:
        CheckpointError: If `cls` is a type that is stored as it is, such as `int`, `list` or `dict`.
    """
    if cls in (type(None), bool, int, float, str, list, dict, memoryview):
        raise CheckpointError(f"{cls.__name__} is stored as it is, and cannot have a codec. Wrap it in your own type.")
    _register(cls, f"codec:{name or f'{cls.__module__}.{cls.__qualname__}'}", encode, decode)


def _register(cls: type, tag: str, encode: Callable[[Any], object], decode: Callable[[Any], object]) -> None:
    _BY_TYPE[cls] = _BY_TAG[tag] = _Codec(tag, encode, decode)


def has_codec(cls: type) -> bool:
    return cls in _BY_TYPE


def encode_value(value: object, key: str) -> Encoded:
    """A plain value as typed JSON and raw bytes. `key` names it in the error if it cannot be saved."""
    raw: list[memoryview] = []
    position, culprit = 0, value

    def visit(value: Any, depth: int) -> object:
        nonlocal position, culprit
        kind = type(value)
        if value is None or kind is bool or kind is str:
            return value
        if kind is int:
            return value if abs(value) <= _EXACT_IN_JSON else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if depth > MAX_DEPTH:
            raise TypeError(f"it contains itself or is nested more than {MAX_DEPTH} deep")
        if kind is list:
            return [visit(item, depth + 1) for item in value]
        if kind is dict:
            if all(type(name) is str for name in value):
                return {"dict": {name: visit(item, depth + 1) for name, item in value.items()}}
            return {"pairs": visit(_pairs(value), depth + 1)}
        if kind is memoryview:
            raw.append(value)
            position += value.nbytes
            return {"raw": [position - value.nbytes, value.nbytes]}
        codec = _BY_TYPE.get(kind)
        if codec is None and (parts := take_apart(value)) is not None:
            return {"instance": visit(parts, depth + 1)}
        if codec is None:
            culprit = value
            raise TypeError(f"it holds a {kind.__module__}.{kind.__qualname__}, which is not a plain value")
        return {codec.tag: visit(codec.encode(value), depth + 1)}

    try:
        return Encoded(visit(value, 0), b"".join(raw))
    except TypeError as error:
        raise CheckpointError(
            f"Cannot save {key!r}: {error}{_place_of(culprit, value, key)}. Store plain values or tensors instead, "
            "give the object state_dict() and load_state_dict(), or call ckpt.register_codec(cls, encode, decode)."
        ) from None


def _place_of(culprit: object, value: object, key: str) -> str:
    """Where in nested dicts and lists an object is, as the end of a sentence."""
    places, seen = [(key, value)], {id(value)}
    for at, item in places:
        if item is culprit:
            return "" if at is key else f", at {at[:200]!r}"
        items = item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list | tuple) else ()
        fresh = {id(inner): (f"{at}.{index}", inner) for index, inner in items if id(inner) not in seen}
        places += fresh.values()
        seen |= fresh.keys()
    return ""


def decode_value(encoded: Encoded, key: str) -> Any:
    """The inverse of `encode_value`. It trusts nothing in `encoded`, which comes from a file."""
    raw = memoryview(encoded.raw)
    unused, classes = len(raw), dict[object, Any]()

    def visit(node: Any) -> object:
        nonlocal unused
        if type(node) is list:
            return [visit(item) for item in node]
        if type(node) is not dict:
            return node
        ((tag, payload),) = node.items()
        match tag:
            case "int":
                return int(payload, 16)
            case "float":
                return float(payload)
            case "dict":
                return {name: visit(item) for name, item in payload.items()}
            case "pairs":
                return {visit(name): visit(item) for name, item in payload}
            case "instance":
                kind, name, plain, attributes = _only(list, visit(payload))
                return put_together(kind, name, plain, attributes, classes)
            case "raw":
                part = raw[payload[0] : payload[0] + payload[1]]
                if (unused := unused - len(part)) < 0:
                    raise ValueError("it uses its bytes more than once")
                return part
        if tag not in _BY_TAG:
            raise CheckpointError(
                f"{key!r} was saved with the codec {tag.removeprefix('codec:')!r}, which is not registered here. "
                "Call ckpt.register_codec() for it before loading, or leave the key out with select=."
            )
        argument = visit(payload)
        try:
            return _BY_TAG[tag].decode(argument)
        except Exception as error:
            if tag.startswith("codec:"):
                raise CheckpointError(f"The {tag} cannot decode {key!r}: {error!r}. Correct the codec.") from error
            raise

    try:
        return visit(encoded.tree)
    except (CheckpointError, CheckpointWarning, MemoryError):
        raise
    except Exception as error:  # NumPy and torch refuse bad arguments with all kinds of errors.
        raise CorruptCheckpointError(f"The value {key!r} is malformed ({error}). Load another checkpoint.") from error


def _only(kind: type[T], payload: object) -> T:
    """The payload, if it is of this type. Without the check, a stored range of a few bytes could fill a huge list."""
    if not isinstance(payload, kind):
        raise ValueError(f"a {type(payload).__name__} stands in the place of a {kind.__name__}")
    return payload


def _from_text(kind: type, text: object) -> object:
    return kind(_only(str, text))


def _attributes(names: list[str], value: object) -> dict[str, object]:
    return {name: getattr(value, name) for name in names}


def _from_attributes(kind: type, attributes: object) -> object:
    return kind(**_only(dict, attributes))


def _pairs(mapping: dict[object, object]) -> list[list[object]]:
    return [[name, item] for name, item in mapping.items()]


def _members(members: set[object]) -> list[object]:
    # Sorted, because string hashes differ between ranks, and equal sets must encode equally.
    return sorted(members, key=lambda member: encode_value(member, "a set").to_bytes())


def _encode_defaultdict(value: defaultdict[object, object]) -> list[object]:
    name = getattr(value.default_factory, "__name__", None)
    if value.default_factory is not _FACTORIES.get(name or ""):
        raise TypeError("it holds a defaultdict whose factory is not a built-in type")
    return [name, dict(value)]


def _encode_array(value: Any) -> list[object]:
    if value.dtype.hasobject:
        raise TypeError("it holds a numpy array of Python objects")
    return [np.lib.format.dtype_to_descr(value.dtype), list(value.shape), memoryview(np.asarray(value).tobytes())]


def _decode_array(parts: list[Any]) -> Any:
    dtype, shape, data = np.lib.format.descr_to_dtype(parts[0]), limits.checked_shape(parts[1]), parts[2]
    if dtype.hasobject or math.prod(shape) * dtype.itemsize != len(_only(memoryview, data)):
        raise ValueError("an array does not match its bytes")
    return np.ndarray(shape, dtype, bytearray(data))


def _encode_tensor(value: torch.Tensor) -> list[object]:
    value = value.detach()
    if value.dtype in (torch.quint4x2, torch.quint2x4):
        # Torch cannot rebuild these from their packed codes, but quantizing their values again gives the same codes.
        if value.qscheme() == torch.per_tensor_affine:
            return ["packed_per_tensor", value.dequantize(), value.q_scale(), value.q_zero_point(), value.dtype]
        scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
        return ["packed_per_channel", value.dequantize(), scales, zeros, value.q_per_channel_axis(), value.dtype]
    if value.is_quantized and value.qscheme() == torch.per_tensor_affine:
        return ["per_tensor", value.int_repr(), value.q_scale(), value.q_zero_point()]
    if value.is_quantized:
        zeros = value.q_per_channel_zero_points()
        return ["per_channel", value.int_repr(), value.q_per_channel_scales(), zeros, value.q_per_channel_axis()]
    if value.is_sparse:
        value = value.coalesce()
        return ["sparse_coo", value.indices(), value.values(), list(value.shape)]
    if value.layout != torch.strided or value.is_meta or value.is_nested or value.dtype not in DTYPE_NAME:
        raise TypeError(f"it holds a {value.layout} tensor of {value.dtype} on {value.device}, which has no encoding")
    if is_freed(value):
        raise TypeError("it holds a tensor whose storage has been freed")
    wait_for_transfers([value])
    return ["dense", DTYPE_NAME[value.dtype], list(value.shape), bytes_of(value)]


def _decode_tensor(parts: list[Any]) -> torch.Tensor:
    match _only(list, parts):
        case ["per_tensor" | "per_channel" as scheme, *arguments]:
            return quantized(scheme, *arguments)
        case ["packed_per_tensor", values, scale, zero_point, dtype]:
            return torch.quantize_per_tensor(_only(torch.Tensor, values), float(scale), int(zero_point), dtype)
        case ["packed_per_channel", *arguments]:
            return torch.quantize_per_channel(*arguments)
        case ["sparse_coo", indices, values, shape]:
            indices, values, shape = (
                _only(torch.Tensor, indices),
                _only(torch.Tensor, values),
                limits.checked_shape(shape),
            )
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
        case ["dense", dtype, shape, memoryview() as data]:
            if math.prod(limits.checked_shape(shape)) * TORCH_DTYPE[dtype].itemsize == len(data):
                tensor = torch.empty(shape, dtype=TORCH_DTYPE[dtype], device="cpu")
                bytes_of(tensor)[:] = data
                return tensor
    raise ValueError("a tensor does not match its bytes")


def _decode_dtype(text: str) -> torch.dtype:
    found = vars(torch).get(name := text.removeprefix("torch."))
    return found if isinstance(found, torch.dtype) else TORCH_DTYPE[name]


_register(tuple, "tuple", list, lambda items: tuple(_only(list, items)))
_register(set, "set", _members, lambda items: set(_only(list, items)))
_register(frozenset, "frozenset", _members, lambda items: frozenset(_only(list, items)))
_register(bytes, "bytes", memoryview, memoryview.tobytes)
_register(bytearray, "bytearray", memoryview, lambda data: bytearray(data.tobytes()))
_register(complex, "complex", lambda z: [z.real, z.imag], lambda parts: complex(*_only(list, parts)))
_register(range, "range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*_only(list, parts)))
_register(deque, "deque", lambda d: [list(d), d.maxlen], lambda parts: deque(_only(list, parts[0]), parts[1]))
_register(OrderedDict, "OrderedDict", _pairs, lambda pairs: OrderedDict((name, item) for name, item in pairs))
_register(Counter, "Counter", dict, lambda counts: Counter(_only(dict, counts)))
_register(
    defaultdict, "defaultdict", _encode_defaultdict, lambda p: defaultdict(p[0] and _FACTORIES[p[0]], _only(dict, p[1]))
)
_register(slice, "slice", lambda s: [s.start, s.stop, s.step], lambda parts: slice(*_only(list, parts)))
for _text in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath, decimal.Decimal, uuid.UUID):
    _register(_text, _text.__name__, str, partial(_from_text, _text))
for _space in (argparse.Namespace, types.SimpleNamespace):
    _register(_space, _space.__name__, lambda space: dict(vars(space)), partial(_from_attributes, _space))
for _time, _names in (
    (datetime.timedelta, "days seconds microseconds"),
    (datetime.date, "year month day"),
    (datetime.time, "hour minute second microsecond tzinfo fold"),
    (datetime.datetime, "year month day hour minute second microsecond tzinfo fold"),
    (zoneinfo.ZoneInfo, "key"),
):
    _register(_time, _time.__name__, partial(_attributes, _names.split()), partial(_from_attributes, _time))
_register(datetime.timezone, "timezone", lambda zone: zone.utcoffset(None), datetime.timezone)
_register(np.ndarray, "ndarray", _encode_array, _decode_array)
for _scalar in set(np.sctypeDict.values()) - {np.object_}:
    _register(_scalar, "numpy_scalar", _encode_array, lambda parts: _decode_array(parts)[()])
_register(torch.nn.Parameter, "tensor", _encode_tensor, _decode_tensor)
_register(torch.Tensor, "tensor", _encode_tensor, _decode_tensor)
_register(torch.Size, "torch.Size", list, lambda sizes: torch.Size(_only(list, sizes)))
_register(torch.device, "torch.device", str, torch.device)
_register(torch.dtype, "torch.dtype", str, _decode_dtype)
