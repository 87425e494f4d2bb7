"""Keeps fp32 master weights in step with loaded ones. Otherwise the optimizer's next step would undo the load."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ckpt.core.errors import CheckpointError
from ckpt.interop.megatron.state.classes import chunks_in, is_a, wrappers_of
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext

_RELOAD = (
    "The weights have fp32 masters in a DistributedOptimizer, which a sharded state dict does not lead to. "
    "Call optimizer.reload_model_params() now, or its next step undoes the load."
)
_HIDDEN = (
    "The optimizer keeps its master weights to itself, as a precision-aware or offloading one does. Unless you load "
    "its state too, call optimizer.reload_model_params() or build it anew, or its next step undoes the load."
)


class Masters:
    """The masters of some chunks. Megatron hangs one on its parameter as `main_param`: all, or this rank's range."""

    def __init__(self, chunks: Callable[[], Iterable[nn.Module]]) -> None:
        self._chunks = chunks
        self._loaded: set[int] = set()
        self._hidden: dict[int, LoadContext] = {}
        self._has_warned = False

    @classmethod
    def of_state(cls, context: StateContext) -> Masters:
        def chunks() -> Iterator[nn.Module]:
            for _, _, value in context.leaves():
                yield from getattr(value, "model_chunks", ()) if is_a(value, "MegatronOptimizer") else chunks_in(value)

        return cls(chunks)

    def note_loaded(self, tensor: object) -> None:
        """Note a tensor that the checkpoint itself fills. If it is a master, it then does not follow its weight."""
        self._loaded.add(id(tensor))

    def is_loaded(self, tensor: object) -> bool:
        return id(tensor) in self._loaded

    def check(self, name: str, parameter: object, context: LoadContext) -> None:
        if self._is_hidden(parameter):
            self._hidden[id(parameter)] = context
        if self._start(parameter) is None:
            raise CheckpointError(
                f"{name!r} has an fp32 master in a DistributedOptimizer, and only Megatron's DDP wrapper knows which "
                "part. Pass the wrapped chunks, so that the master can follow the loaded weight."
            )

    @torch.no_grad()
    def follow(self, parameter: Any) -> None:
        if id(parameter) in self._hidden and not self.is_loaded(parameter):
            self._hidden[id(parameter)].warn(_HIDDEN)
        master = getattr(parameter, "main_param", None)
        if master is not None and not self.is_loaded(master) and (start := self._start(parameter)) is not None:
            master.view(-1).copy_(parameter.view(-1)[start : start + master.numel()])

    def follow_or_warn(self, parameter: object, context: LoadContext) -> None:
        if self._start(parameter) is not None:
            self.follow(parameter)
        elif not self._has_warned:
            self._has_warned = True
            if not any("optimizer." in key and context.is_loaded(key) for key in context.saved.key_at.values()):
                context.warn(_RELOAD)

    def _is_hidden(self, parameter: Any) -> bool:
        """Whether `main_param` is empty on a rank that has a range of it, as a precision-aware optimizer leaves it."""
        buffer = self._buffers.get(parameter)
        is_empty = getattr(parameter, "main_param_sharded", False) and parameter.main_param is None
        return bool(is_empty) and buffer is not None and len(_own_range(buffer, parameter)) > 0

    def _start(self, parameter: Any) -> int | None:
        """Where the master begins in the flattened parameter, or None if that cannot be told."""
        master = getattr(parameter, "main_param", None)
        if master is None or master.numel() == parameter.numel():
            return 0
        if (buffer := self._buffers.get(parameter)) is None:
            return None
        own = _own_range(buffer, parameter)
        return own.start if len(own) == master.numel() else None

    @cached_property
    def _buffers(self) -> dict[torch.Tensor, Any]:
        wrappers = [w for chunk in self._chunks() for w in wrappers_of(chunk) if is_a(w, "DistributedDataParallel")]
        buffers = [buffer for ddp in wrappers for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers)]
        return {parameter: buffer for buffer in buffers for parameter in buffer.param_to_bucket}


def _own_range(buffer: Any, parameter: Any) -> range:
    """This rank's elements of a parameter. Each rank of the group has an equal share of the parameter's bucket."""
    bucket, group = buffer.param_to_bucket[parameter].param_data, buffer.data_parallel_group
    share = bucket.numel() // group.size()
    first = share * group.rank() - (parameter.storage_offset() - bucket.storage_offset())
    return range(max(first, 0), min(first + share, parameter.numel()))
