"""What the installed release of megatron-core expects of a strategy: its base class, its requests and its errors."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ckpt.core.errors import CheckpointError
from ckpt.core.extras import import_extra

_QUEUES = {
    "mcore": "megatron.core.dist_checkpointing.strategies.async_utils",
    "nvrx": "nvidia_resiliency_ext.checkpointing.async_ckpt.core",
}


def megatron(module: str) -> Any:
    return import_extra(f"megatron.core.dist_checkpointing.{module}", "megatron", "A strategy for Megatron")


def accepted(cls: type, default: str, call: str) -> Any:
    """Make an instance of `cls` that is also one of Megatron's `default` strategy.

    From 0.17 on, Megatron's `call` drops any other without a word. The base is added only now, so that a missing
    megatron-core is an error of the call and not of an import.
    """
    base, caller = getattr(megatron("strategies.torch"), default, None), megatron("serialization")
    takes_one = "sharded_strategy" in inspect.signature(getattr(caller, call)).parameters
    if base is None or getattr(caller, default, base) is not base or not takes_one:
        raise CheckpointError(
            f"The {call} of this megatron-core would ignore {cls.__name__}, since it does not take a {default} as its "
            f"sharded_strategy. Call ckpt.{call} with the sharded state dict instead."
        )
    return object.__new__(cls if issubclass(cls, base) else _joined(cls, base))


@contextlib.contextmanager
def raising_as_megatron() -> Iterator[None]:
    """Makes each of ckpt's errors a CheckpointingException too, which is what Megatron's callers catch."""
    try:
        yield
    except CheckpointError as error:
        if not isinstance(error, theirs := megatron("core").CheckpointingException):
            ours: type = type(error)
            error.__class__ = _joined_error(ours, theirs)
        raise


class _Request(NamedTuple):
    """An async request, for newer releases without nvidia-resiliency-ext, which has Megatron's own."""

    async_fn: Callable[..., None]
    async_fn_args: tuple[Any, ...]
    finalize_fns: list[Callable[[], None]]

    def add_finalize_fn(self, function: Callable[[], None]) -> None:
        self.finalize_fns.append(function)

    def execute_sync(self) -> None:
        for function in self.finalize_fns:
            function()


def request_class(async_strategy: str) -> Any:
    """The class of async requests for the queue that Megatron has named, or else for any that is installed."""
    for name in sorted(_QUEUES, key=async_strategy.__ne__):
        with contextlib.suppress(ImportError):
            return importlib.import_module(_QUEUES[name]).AsyncRequest
    return _Request


@functools.cache
def _joined(cls: type, base: type, **members: Any) -> Any:
    return type(base)(cls.__name__, (cls, base), {"__module__": cls.__module__, **members})


@functools.cache
def _joined_error(cls: type, base: type) -> Any:
    """An error class with both bases. It is pickled as `cls`, since it has no name of its own to be found by."""
    return _joined(cls, base, __reduce__=lambda error: (cls, error.args, vars(error)))
