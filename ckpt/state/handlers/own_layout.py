"""Optimizers whose `state_dict` has a layout of its own, such as wrappers and containers. It is stored as it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.state.handler import Restore
from ckpt.state.handlers.modules import Models
from ckpt.state.handlers.parameters import ParamInfo, have_names
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.subclasses import build
from ckpt.state.tensors import plain_like
from ckpt.state.tree import Branch, Whole, leaves_of

Parameters = Callable[[], Mapping[str, torch.Tensor]]
"""Gives the state's parameters, under each of their names."""


def has_own_layout(optimizer: Optimizer, native: object) -> bool:
    """Whether `native`, its state dict, does not list this optimizer's parameters in torch's way."""
    if not (isinstance(native, dict) and isinstance(native.get("state"), dict)):
        return True
    packed = native.get("param_groups")
    if not isinstance(packed, list) or not all(isinstance(group, dict) for group in packed):
        return True
    return [len(group.get("params", ())) for group in packed] != [len(g["params"]) for g in optimizer.param_groups]


def note_sharding(tree: object, context: StateContext, parameters: Parameters) -> None:
    """Note for each DTensor in the tree a parameter that is sharded alike, after which a load can allocate it."""
    if not (sharded := [(key, t) for _, key, t in leaves_of(tree, None, context.path, context.key) if _form(t)]):
        return
    names = {_form(parameter): name for name, parameter in parameters().items()}
    for key, tensor in sharded:
        if _form(tensor) in names:
            context.hints.like[key] = names[_form(tensor)]


def allocate(context: LoadContext, parameters: Parameters, template: object) -> Any:
    """All that was saved here, in new tensors that the load will fill."""
    saved = context.saved
    own = {key: leaf for _, key, leaf in leaves_of(template, None, context.path, context.key) if _form(leaf)}
    by_name = parameters() if saved.manifest.hints.like else {}

    def tensor(key: str, entry: TensorEntry) -> torch.Tensor:
        like = own.get(key, by_name.get(saved.manifest.hints.like.get(key, "")))
        if like is not None:
            data = plain_like(like, TORCH_DTYPE[entry.dtype])
        elif entry.sharded and key in saved.manifest.hints.like:
            raise CheckpointError(
                f"{key!r} cannot be resharded: it is laid out like {saved.manifest.hints.like[key]!r}, which this "
                f"rank lacks. Load it with the set-up that saved it, or leave {context.key!r} out with select=."
            )
        else:
            data = saved.empty(key, torch.device("cpu"))
        context.want(data, key)
        return data

    return build(context, tensor, context.read_value, torch.empty(0, device="cpu"))


def export(optimizers: Sequence[Optimizer], natives: Sequence[object], context: StateContext) -> Branch:
    """The tree to save. Each state dict goes under its first parameter's name, which keeps pipeline stages apart."""
    models = context.shared(Models)
    names = [[param.name for param in _params(optimizer, models)] for optimizer in optimizers]
    own = Branch({_label(listed, n): native for n, (listed, native) in enumerate(zip(names, natives, strict=True))})
    note_sharding(own, context.below("own"), models.by_name)
    return Branch(own=own, param_groups=Whole([{"params": listed} for listed in names]))


def prepare(optimizers: Sequence[Optimizer], natives: Sequence[object], context: LoadContext) -> Restore | None:
    if not context.is_selected:
        raise CheckpointError(
            f"select= names a part of {context.key!r}, which can only be loaded whole. Select it all."
        )
    if not (context.saved.has((*context.path, "own")) and (groups_at := context.child("param_groups")).has_value()):
        context.report_missing()
        return None
    context.ignore(context.saved.keys_under(context.path))
    models, trees = context.shared(Models), []
    for number, (optimizer, native) in enumerate(zip(optimizers, natives, strict=True)):
        params = _params(optimizer, models)
        saved = (group["params"] for rank in groups_at.savers() for group in groups_at.value_of(rank))
        alike = (own for own in saved if have_names(params, own))
        if (names := next(alike, None)) is None or any(_has_changed(param, context) for param in params):
            raise CheckpointError(
                f"{context.key!r} cannot be resharded: a {type(optimizer).__name__} keeps its state by position, and "
                "its parameters have other names, shapes or places than at the save. Build it as it was, or leave it "
                "out with select=."
            )
        trees.append(allocate(context.child("own").child(_label(names, number)), models.by_name, native))
    return lambda: [optimizer.load_state_dict(tree) for optimizer, tree in zip(optimizers, trees, strict=True)]


def _params(optimizer: Optimizer, models: Models) -> list[ParamInfo]:
    groups = getattr(optimizer, "param_groups", ())
    return [param for group in groups for tensor in group["params"] for param in models.params_in(tensor)]


def _label(names: Sequence[str], number: int) -> str:
    return names[0] if names else f"#{number}"


def _has_changed(param: ParamInfo, context: LoadContext) -> bool:
    entry = context.saved.manifest.tensors.get(param.keys[param.name])
    return entry is not None and bool(param.shape) and entry.shape != param.shape


def _form(tensor: object) -> object:
    return (tensor.device_mesh, tensor.placements, tensor.shape) if isinstance(tensor, DTensor) else None
