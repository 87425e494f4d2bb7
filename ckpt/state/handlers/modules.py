"""Modules, under the names of the bare model, whatever wraps it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ckpt.core.box import Shape
from ckpt.core.compat.fsdp1 import FullyShardedDataParallel
from ckpt.core.compat.tensors import parameters_by_name, resizes_on_load, unsaved_buffers, without_wrappers
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.state.handler import Handled, Restore
from ckpt.state.handlers.fsdp1 import FlatModule
from ckpt.state.handlers.parameters import PARTITIONERS, FlatRange, ParamInfo, Partitioned
from ckpt.state.handlers.stateful import stages_of
from ckpt.state.handlers.unsaved import Unsaved, check_ties, digests_of, restore_buffers
from ckpt.state.libraries import fresh_buffers, frozen_exceptions
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.trainable import UNCOMPARED, Trainable, fingerprints, left_out, rebase
from ckpt.state.tree import Branch, OwnSize

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel, FullyShardedDataParallel)
_TRAINERS_NAMES = re.compile(r"(model_)?state_dict|model_\d+")
"""What trainers call a model in checkpoints whose optimizers know its parameters by their own names."""
_LAZY = frozenset({nn.UninitializedParameter, nn.UninitializedBuffer})


class Stages:
    """One module, or the pipeline stages of one model that a rank holds."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules: list[tuple[nn.Module | Partitioned, Callable[[str], str]]] = []
        self.has_engine, partitioners = False, PARTITIONERS.parts()
        self._children = [list(module.named_modules(remove_duplicate=False)) for module in modules]
        for module, children in zip(modules, self._children, strict=True):
            wrappers = {name: child for name, child in children if isinstance(child, _WRAPPERS)}
            is_flat = any(isinstance(wrapper, FullyShardedDataParallel) for wrapper in wrappers.values())
            view: Partitioned | None = FlatModule(module) if is_flat else None
            for partitioner in partitioners:
                engines = {name: child for name, child in children if partitioner.is_engine(child)}
                self.has_engine, wrappers = self.has_engine or bool(engines), wrappers | engines
                view = view or partitioner.view(module)
            self._modules.append((view or module, bare_namer(module, wrappers)))
        trainables = [
            (bare(f"{name}." if name else ""), child)
            for (_, bare), children in zip(self._modules, self._children, strict=True)
            for name, child in children
            if isinstance(child, Trainable)
        ]
        self._trainable = trainables[0][1] if trainables else None
        self._under_trainable = tuple(prefix for prefix, _ in trainables)

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor, Shape, FlatRange | None]]:
        """Each name, the tensor that an optimizer steps for it, its true shape, and where it lies in that tensor."""
        for (module, bare), children in zip(self._modules, self._children, strict=True):
            if not isinstance(module, nn.Module):
                yield from ((bare(name), *rest) for name, *rest in module.named_parameters())  # type: ignore[misc]
            elif getattr(module.named_parameters, "__func__", None) is nn.Module.named_parameters:
                for prefix, child in children:  # The same names, without another walk.
                    for name, parameter in parameters_by_name(child).items():
                        if parameter is not None:
                            yield bare(f"{prefix}.{name}" if prefix else name), parameter, _shape(parameter), None
            else:
                for name, parameter in module.named_parameters(remove_duplicate=False):
                    yield bare(name), parameter, _shape(parameter), None

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Each module, outer ones first, with the prefix of its tensors' names."""
        for (_, bare), children in zip(self._modules, self._children, strict=True):
            yield from ((bare(f"{name}." if name else ""), child) for name, child in children)

    def names_are_distinct(self) -> bool:
        if len(self._modules) == 1:
            return True
        seen: dict[str, object] = {}
        items = ((bare(name), item) for module, bare in self._modules for name, item in _state(module).items())
        return all(seen.setdefault(name, item) is item for name, item in items)

    def state_dict(self) -> Branch:
        return Branch({bare(name): item for module, bare in self._modules for name, item in _state(module).items()})

    def export(self, context: StateContext) -> Branch:
        """The state dict to save, less what a `Trainable` leaves out. A lazy tensor that has no shape yet is None."""
        context.hints.buffers.update(digests_of((context.prefix + b.name, b.tensor) for b in self._unsaved_buffers()))
        state = self.state_dict()
        state.update({name: None for name, item in state.items() if type(item) in _LAZY})
        if self._trainable is not None:
            unused, stored = frozen_exceptions(self)
            frozen = {name: state[name] for name in self._frozen(state) if name not in stored}
            base = left_out(self._trainable, frozen, context) | dict.fromkeys(unused.intersection(frozen), UNCOMPARED)
            context.hints.frozen.update({context.prefix + name: base[name] for name in base if context.rank == 0})
            state = Branch({name: item for name, item in state.items() if name not in base})
        return state

    def prepare(self, context: LoadContext) -> Restore:
        for module, _ in self._modules:
            if not isinstance(module, nn.Module):
                module.reshard()
        states = [_state(module) for module, _ in self._modules]
        restorers, base = [], self._check_base(states, context) if self._trainable is not None else {}
        for state, (_, bare), children in zip(states, self._modules, self._children, strict=True):
            resizing = {name for name, child in children if resizes_on_load(child)}
            template = Branch(
                {bare(name): _marked(name, item, resizing) for name, item in state.items() if bare(name) not in base}
            )
            check_ties(template, context)
            restorers.append(context.load(template, is_fixed=True))

        def restore() -> None:
            # The tensors are already filled. This is for hooks, extra state, and entries that are computed copies.
            for state, (module, bare), restorer in zip(states, self._modules, restorers, strict=True):
                loaded = restorer()
                state.update({name: loaded[bare(name)] for name in state if bare(name) not in base})
                if base:  # A quantized layer may not take back the items that it gives.
                    module.load_state_dict({name: state[name] for name in state if bare(name) not in base}, False)
                elif _may_leave_out(module):
                    _load_in_part(module, state, context)
                else:
                    module.load_state_dict(state)
            if self._trainable is not None:
                rebase(self._trainable, base, self._filled(context))
            if context.is_selected:
                restore_buffers(list(self._unsaved_buffers()), partial(fresh_buffers, self), context)

        return restore

    def _frozen(self, state: Mapping[str, Any]) -> list[str]:
        """The frozen parameters in a state, and the items below them, such as a quantized weight's scales."""
        frozen = {name for name, tensor, _, _ in self.named_parameters() if not tensor.requires_grad}
        below = re.compile(r"\.(?:[^.]+|quant_state\.[^.]+)$")
        return [
            name
            for name, item in state.items()
            if item is not None
            and name.startswith(self._under_trainable)
            and not frozen.isdisjoint((name, below.sub("", name)))
        ]

    def _check_base(self, states: Sequence[Mapping[str, Any]], context: LoadContext) -> dict[str, str]:
        """The fingerprints of what the save left out. Raises unless that has the values here that it had then."""
        prefix, saved = context.prefix, context.saved.manifest.hints.frozen
        base = {key.removeprefix(prefix): own for key, own in saved.items() if key.startswith(prefix)}
        items = (
            (bare(name), item)
            for own, (_, bare) in zip(states, self._modules, strict=True)
            for name, item in own.items()
        )
        here = fingerprints({name: item for name, item in items if name in base}, context)
        if differing := [prefix + name for name in base if base[name] not in (here.get(name), UNCOMPARED)]:
            raise CheckpointError(
                f"The checkpoint holds only what trained, and its frozen base is not this one: "
                f"{enumerate_some(differing)} had other values. Load the same base first. To use another all the same, "
                "pass the model itself in place of ckpt.Trainable, with strict=False."
            )
        return base

    def _filled(self, context: LoadContext) -> set[str]:
        """The names that a load has filled, unless from a pretrained model, which the program loads at each start."""
        if context.saved.manifest.hints.layouts and not context.is_resume:
            return set()
        prefix, missing = context.prefix, context.missing()
        return {name for name in self.state_dict() if context.selects(prefix + name) and prefix + name not in missing}

    def _unsaved_buffers(self) -> Iterator[Unsaved]:
        for (_, bare), children in zip(self._modules, self._children, strict=True):
            for prefix, child in children:
                for name, buffer in unsaved_buffers(child):
                    yield Unsaved(bare(f"{prefix}.{name}" if prefix else name), buffer, child)


class ModuleHandler:
    """Stores a module, or the list of a rank's stages under "model", as one state dict with the bare model's names."""

    def matches(self, obj: Any, context: StateContext) -> bool:
        if not stages_of(obj, context, "model", nn.Module):
            return False
        return isinstance(obj, nn.Module) or context.shared(Models).of(obj).names_are_distinct()

    def export(self, obj: Any, context: StateContext) -> Branch:
        return context.shared(Models).of(obj).export(context)

    def prepare(self, obj: Any, context: LoadContext) -> Restore:
        return context.shared(Models).of(obj).prepare(context)


class Models:
    """The modules of one state, and the names that they give to the tensors which its optimizers step."""

    def __init__(self, context: StateContext) -> None:
        self._context = context
        self._stages: dict[int, tuple[object, Stages]] = {}

    def of(self, obj: Any) -> Stages:
        obj = obj.obj if isinstance(obj, Handled) else obj
        if id(obj) not in self._stages:  # Making one walks the whole model.
            self._stages[id(obj)] = obj, Stages([obj] if isinstance(obj, nn.Module) else obj)
        return self._stages[id(obj)][1]

    def in_state(self) -> Iterator[tuple[str, Stages]]:
        """Each model, with the prefix of its keys."""
        for path, key, value in self._context.leaves(stop=self._context.handler_for):
            if not isinstance(value, torch.Tensor) and isinstance(
                self._context.handler_for(value, path), ModuleHandler
            ):
                yield f"{key}." if path else "", self.of(value)

    def params_in(self, tensor: torch.Tensor) -> list[ParamInfo]:
        return self._params.get(id(tensor), [])

    def by_name(self) -> dict[str, torch.Tensor]:
        return {name: tensor for tensor, param in self._named_parameters() for name in param.keys}

    @cached_property
    def _params(self) -> dict[int, list[ParamInfo]]:
        params: dict[int, list[ParamInfo]] = {}
        for tensor, param in self._named_parameters():
            known = params.setdefault(id(tensor), [])
            if known and (param.range is None or known[-1].range is param.range):  # Another name for the same.
                known[-1].keys.update(param.keys)
            else:
                known.append(param)
        return params

    def _named_parameters(self) -> Iterator[tuple[torch.Tensor, ParamInfo]]:
        """Each tensor that an optimizer may step, with its names.

        The parameters of "model" go by their names in that module, and any others by their whole keys.
        """
        for path, key, value in self._context.leaves(stop=self._context.handler_for):
            if isinstance(value, torch.Tensor):
                yield value, ParamInfo({key: key}, tuple(value.shape))
            elif isinstance(value, nn.Module) or isinstance(self._context.handler_for(value, path), ModuleHandler):
                prefix, is_model = f"{key}." if path else "", path[-1:] == ("model",)
                is_a_trainers = bool(path) and _TRAINERS_NAMES.fullmatch(str(path[-1]))
                for name, tensor, shape, flat_range in self.of(value).named_parameters():
                    whole = prefix + name
                    keys = (
                        {name: whole} if is_model else {whole: whole, name: whole} if is_a_trainers else {whole: whole}
                    )
                    yield tensor, ParamInfo(keys, shape, flat_range)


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

    return bare if parents else without_wrappers


def _may_leave_out(module: nn.Module | Partitioned) -> bool:
    """Whether a module has a `state_dict` of its own, which may omit frozen weights, and can load without them."""
    return (
        isinstance(module, nn.Module)
        and any(type(child).state_dict is not nn.Module.state_dict for child in module.modules())
        and "strict" in inspect.signature(module.load_state_dict).parameters
    )


def _load_in_part(module: Any, state: dict[str, Any], context: LoadContext) -> None:
    result = module.load_state_dict(state, strict=False)
    if unexpected := getattr(result, "unexpected_keys", None):
        raise ValueError(f"load_state_dict() does not take {enumerate_some(unexpected)}, which state_dict() gives")
    if missing := getattr(result, "missing_keys", None):
        context.warn(f"The module's own state_dict() leaves out {enumerate_some(missing)}, so they keep their values.")


def _marked(name: str, item: Any, resizing: set[str]) -> Any:
    """An item of a state dict, marked if its module decides its size."""
    if type(item) in _LAZY or name.endswith("_extra_state"):
        return OwnSize(item)
    return OwnSize(item) if resizing and type(item) is torch.Tensor and name.rpartition(".")[0] in resizing else item


def _shape(parameter: torch.Tensor) -> Shape:
    return () if type(parameter) in _LAZY else tuple(parameter.shape)


def _wrappers_in(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_modules(remove_duplicate=False) if isinstance(child, _WRAPPERS)}


def _state(module: nn.Module | Partitioned) -> dict[str, Any]:
    if not isinstance(module, nn.Module):
        return module.state_dict()
    # Detaching a DTensor goes through its dispatcher, and costs more than saving a small one.
    keeps_vars = "keep_vars" in inspect.signature(module.state_dict).parameters
    state = module.state_dict(keep_vars=True) if keeps_vars else module.state_dict()
    if not isinstance(state, dict):
        raise CheckpointError(f"{type(module).__name__}.state_dict() must return a dict, not {type(state).__name__}.")
    return state
