"""What differs between versions of torch and Python, and every private name of theirs that ckpt uses.

A private name is looked up when it is used, so one that has gone breaks only the feature that needs it.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ckpt.core.errors import CheckpointError

P = ParamSpec("P")
T = TypeVar("T")


def private(feature: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Marks a function that uses private names for `feature`. If one has gone, the error names both."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, KeyError) as error:
                raise gone(feature, error) from error

        return guarded

    return decorate


def gone(feature: str, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{feature} needs a private name that is gone beside torch {sys.modules['torch'].__version__} ({error}). "
        "Upgrade ckpt, or go back to an earlier torch or torchdata."
    )


def optional_class(name: str) -> Any:
    """The class called "module:name", for `isinstance`. If torch has dropped it, a class that has no instances."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return type("Absent", (), {})
