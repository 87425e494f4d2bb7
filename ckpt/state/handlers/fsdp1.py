"""FSDP1 modules, straight from their flat shards. Their own `state_dict` would gather every parameter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ckpt.core.box import Shape
from ckpt.core.compat import fsdp1
from ckpt.core.errors import CheckpointError
from ckpt.state.handlers.parameters import FlatRange

_EXTRA_STATE = "_extra_state"


class FlatModule:
    """A module with FSDP1 in it. Names still include the wrappers' attributes."""

    def __init__(self, module: nn.Module) -> None:
        self._prefixes: dict[nn.Module, list[str]] = {}
        for name, child in module.named_modules(remove_duplicate=False):
            self._prefixes.setdefault(child, []).append(f"{name}." if name else "")
        self._slices = [part for child in self._prefixes for part in fsdp1.flat_slices(child)]
        for part in self._slices:
            if not part.is_plain:
                raise CheckpointError(
                    f"{self._names(part)[0]!r} is tensor-parallel or not contiguous inside FSDP1, so its shard is not "
                    "a range of its elements. Use FSDP2 (fully_shard) for this model."
                )

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor, Shape, FlatRange | None]]:
        """Each name, the tensor that an optimizer steps for it, its true shape, and where it lies in that tensor."""
        for part in self._slices:
            stepped = part.flat if part.original is None else part.original
            where = FlatRange(part.position if part.original is None else 0, part.start, part.size, part.scope)
            yield from ((name, stepped, part.shape, where) for name in self._names(part))
        managed = self._managed()
        for child, prefixes in self._prefixes.items():
            for name, parameter in nn.Module.named_parameters(child, recurse=False, remove_duplicate=False):
                if (child, name) not in managed:
                    yield from ((prefix + name, parameter, tuple(parameter.shape), None) for prefix in prefixes)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for part in self._slices:
            local = FlatRange(part.position, part.start, part.size, part.scope).view(part.shard, part.shape)
            state |= dict.fromkeys(self._names(part), local)
        managed = self._managed()
        for child, prefixes in self._prefixes.items():
            for name, item in fsdp1.own_state(child).items():
                if (child, name) not in managed:
                    state |= {prefix + name: item for prefix in prefixes}
        return state

    def reshard(self) -> None:
        for child in self._prefixes:
            fsdp1.drop_gathered_parameters(child)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Restore the modules' extra state. The tensors have already been filled in place."""
        for child, prefixes in self._prefixes.items():
            if type(child).set_extra_state is not nn.Module.set_extra_state:
                child.set_extra_state(state[prefixes[0] + _EXTRA_STATE])

    def _names(self, part: fsdp1.FlatSlice) -> list[str]:
        return [prefix + attribute for owner, attribute in part.owners for prefix in self._prefixes[owner]]

    def _managed(self) -> set[tuple[nn.Module, str]]:
        flat = {(child, fsdp1.FLAT_PARAMETER) for child in self._prefixes}
        return flat | {owner for part in self._slices for owner in part.owners}
