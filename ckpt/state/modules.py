"""Modules, under the names of the bare model, whatever wraps it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ckpt.core.box import Shape
from ckpt.core.compat.fsdp1 import FullyShardedDataParallel
from ckpt.core.compat.tensors import WRAPPER_ATTRIBUTES
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.state.adapters import Adapter, Restore
from ckpt.state.fsdp1 import FlatModule
from ckpt.state.parameters import FlatRange
from ckpt.state.tree import Branch

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel, FullyShardedDataParallel)


class ModuleAdapter(Adapter):
    """One module, or the pipeline stages of one model that a rank holds."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules: list[tuple[nn.Module | FlatModule, Callable[[str], str]]] = []
        for module in modules:
            wrappers = _wrappers_in(module)
            is_flat = any(isinstance(wrapper, FullyShardedDataParallel) for wrapper in wrappers.values())
            self._modules.append((FlatModule(module) if is_flat else module, bare_namer(module, wrappers)))

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor, Shape, FlatRange | None]]:
        """Each name, the tensor that an optimizer steps for it, its true shape, and where it lies in that tensor."""
        for module, bare in self._modules:
            if isinstance(module, FlatModule):
                yield from ((bare(name), *rest) for name, *rest in module.named_parameters())  # type: ignore[misc]
            else:
                for name, parameter in module.named_parameters(remove_duplicate=False):
                    yield bare(name), parameter, tuple(parameter.shape), None

    def names_are_distinct(self) -> bool:
        if len(self._modules) == 1:
            return True
        seen: dict[str, object] = {}
        items = ((bare(name), item) for module, bare in self._modules for name, item in _state(module).items())
        return all(seen.setdefault(name, item) is item for name, item in items)

    def export(self, path: Path) -> Branch:
        return Branch((bare(name), item) for module, bare in self._modules for name, item in _state(module).items())

    def prepare(self, target: Target, place: Place) -> Restore:
        for module, _ in self._modules:
            if isinstance(module, FlatModule):
                module.reshard()
        states = [_state(module) for module, _ in self._modules]
        restorers = [
            target.visit(Branch((bare(name), item) for name, item in state.items()), place.inside("module"))
            for state, (_, bare) in zip(states, self._modules, strict=True)
        ]

        def restore() -> None:
            # The tensors are already filled. This is for hooks, extra state, and entries that are computed copies.
            for state, (module, bare), restorer in zip(states, self._modules, restorers, strict=True):
                loaded = restorer()
                state.update({name: loaded[bare(name)] for name in state})
                module.load_state_dict(state)

        return restore


def without_wrappers(name: str) -> str:
    """The name without the attributes in which torch's wrappers, but for the data-parallel ones, keep a module."""
    if "_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES)


def bare_namer(module: nn.Module, wrappers: dict[str, nn.Module] | None = None) -> Callable[[str], str]:
    """A function that drops the wrappers' attributes from a dotted name."""
    # "module" is a name that models use too, so it is dropped only below a real data-parallel wrapper.
    parents = {
        without_wrappers(f"{name}." if name else "")
        for name, child in (_wrappers_in(module) if wrappers is None else wrappers).items()
        if not isinstance(child, FullyShardedDataParallel)
    }
    innermost_first = sorted(parents, key=len, reverse=True)

    def bare(name: str) -> str:
        name = without_wrappers(name)
        for parent in innermost_first:
            if name.startswith(f"{parent}module."):
                name = parent + name[len(parent) + len("module.") :]
        return name

    return bare


def _wrappers_in(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_modules(remove_duplicate=False) if isinstance(child, _WRAPPERS)}


def _state(module: nn.Module | FlatModule) -> dict[str, Any]:
    if isinstance(module, FlatModule):
        return module.state_dict()
    # Detaching a DTensor goes through its dispatcher, and costs more than saving a small one.
    keeps_vars = "keep_vars" in inspect.signature(module.state_dict).parameters
    state = module.state_dict(keep_vars=True) if keeps_vars else module.state_dict()
    if not isinstance(state, dict):
        raise CheckpointError(f"{type(module).__name__}.state_dict() must return a dict, not {type(state).__name__}.")
    return state
