"""Optional dependencies and slow modules, imported on use."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ckpt.core.errors import CheckpointError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module that needs an optional package, or raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"{purpose} needs {error.name}, which is not installed. In ckpt's folder, run: pip install '.[{extra}]'"
        ) from error


def lazy(name: str) -> Callable[..., Any]:
    """Stands for the function or class called "module:name", and imports it when it is first called."""
    return lambda *args, **kwargs: pkgutil.resolve_name(name)(*args, **kwargs)


def lazy_names(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A package's `__getattr__`. `homes` maps each module to a string of the names that come from it."""

    def find(name: str) -> object:
        for home, names in homes.items():
            if name in names.split():
                setattr(sys.modules[package], name, found := getattr(importlib.import_module(home), name))
                return found
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
