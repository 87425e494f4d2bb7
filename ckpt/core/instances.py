"""Enums, dataclasses, named tuples and subclasses of str, int, float and dict, as a class's name and plain values.

A name is only ever looked up among the classes that the program has defined. Nothing is imported, and no constructor
of the class runs.
"""

from __future__ import annotations

import dataclasses
import enum
import sys
import types
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from ckpt.core.errors import CheckpointWarning

_BASES: dict[str, type] = {"enum": enum.Enum, "tuple": tuple, "dict": dict, "str": str, "int": int, "float": float}
_MOST_UNKNOWN = 32
_EXACT: dict[str, Callable[[Any], object]] = {"str": str.__str__, "int": int.__int__, "float": float.__float__}


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str, base: type, fits: Callable[[type], bool] = lambda cls: True) -> Any:
    """The subclass of `base` that has this name, or else the only one that has it in another module, or None."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # A module's own `__getattr__` might import.
    if isinstance(found, type) and issubclass(found, base) and fits(found):
        return found
    classes, seen = [base], {id(base)}
    for cls in classes:
        children: list[type] = type.__subclasses__(cls)
        fresh = [child for child in children if id(child) not in seen]
        seen.update(map(id, fresh))
        classes += fresh
    alike = [cls for cls in classes[1:] if cls.__qualname__ == qualified and fits(cls)]
    same = [cls for cls in alike if cls.__module__ == module]
    return same[-1] if same else alike[0] if len(alike) == 1 else None


def attributes_of(instance: Any) -> dict[str, Any]:
    """An instance's attributes: those in its `__dict__`, and a dataclass's fields even if they are slots."""
    fields = dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ()
    slots = {field.name: getattr(instance, field.name) for field in fields if hasattr(instance, field.name)}
    return slots | getattr(instance, "__dict__", {})


def take_apart(value: Any) -> list[Any] | None:
    """A value as a list of its kind, class name, built-in value and attributes. None if it is of no such kind."""
    cls = type(value)
    if isinstance(value, enum.Enum):
        return ["enum", name_of(cls), value.value if isinstance(value, enum.Flag) else value.name, {}]
    if _is_named_tuple(cls):
        return ["tuple", name_of(cls), tuple(value), attributes_of(value)]
    if isinstance(value, dict) and not isinstance(value, OrderedDict | defaultdict):
        own = vars(value) if cls.__dictoffset__ else {}
        return ["dict", name_of(cls), dict.copy(value), None if own is value else dict(own)]
    for kind, exact in _EXACT.items():
        if isinstance(value, _BASES[kind]):
            return [kind, name_of(cls), exact(value), attributes_of(value)]
    return ["dataclass", name_of(cls), None, attributes_of(value)] if _is_inert_dataclass(cls) else None


def put_together(kind: str, name: str, plain: Any, attributes: Any, known: dict[object, Any]) -> Any:
    """The inverse of `take_apart`. `known` remembers the classes from one call to the next."""
    if (kind, name) not in known:
        if sum(cls is None for cls in known.values()) >= _MOST_UNKNOWN:  # The search for each takes a while.
            raise ValueError(f"it names more than {_MOST_UNKNOWN} classes that this program lacks")
        fits = {"tuple": _is_named_tuple, "dataclass": _is_inert_dataclass}.get(kind, _is_inert)
        known[kind, name] = find_class(name, object if kind == "dataclass" else _BASES[kind], fits)
    if (cls := known[kind, name]) is not None and kind == "enum":
        if issubclass(cls, enum.Flag) and type(plain) is int:
            return cls(plain)
        if plain in cls.__members__:
            return cls.__members__[plain]
    elif cls is not None and (kind != "tuple" or len(cls._fields) == len(plain)):
        base: Any = _BASES.get(kind)
        if base is not None and type(plain) is not base:
            raise ValueError(f"a {type(plain).__name__} stands in the place of a {kind}")
        instance: Any = object.__new__(cls) if base is None else base.__new__(cls, plain)
        if kind == "dict":
            dict.update(instance, plain)
        if attributes is None:  # Its items are its attributes.
            object.__setattr__(instance, "__dict__", instance)
        for attribute, item in (attributes or {}).items():
            set_attribute(instance, attribute, item)
        return instance
    result = attributes if kind == "dataclass" else plain
    message = (
        f"A saved {name.replace(':', '.')} comes back as a plain {type(result).__name__}, since this program has no "
        "such class, or it has changed. Define or import the class before loading."
    )
    warnings.warn(message, CheckpointWarning, stacklevel=2)
    return result


def set_attribute(instance: Any, name: str, value: object) -> None:
    """Set an attribute without running a property or `__setattr__`, which works on a frozen dataclass too."""
    if isinstance(slot := getattr(type(instance), name, None), types.MemberDescriptorType):
        slot.__set__(instance, value)
    else:
        vars(instance)[name] = value


def _is_inert(cls: type) -> bool:
    """Whether an instance that is made from a file's values can be dropped without running code."""
    return not hasattr(cls, "__del__")


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and _is_inert(cls)


def _is_inert_dataclass(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and _is_inert(cls) and cls.__new__ is object.__new__
