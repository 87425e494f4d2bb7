"""Tensor subclasses, also inside DTensors, through torch's `__tensor_flatten__` and `__tensor_unflatten__`.

One is stored as its inner tensors, under their names, and a value with the rest. Of a DTensor's, the inner tensors that
are shaped like the shard are sharded like it. The others go into the value, which then fits only that shard.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ckpt.core.compat.tensors import inner_tensors
from ckpt.core.errors import CheckpointError
from ckpt.core.instances import find_class, name_of
from ckpt.core.manifest import Path, TensorEntry
from ckpt.core.memory import TORCH_DTYPE, local_of
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tensors import TensorDescriber, has_inner_tensors, plain_like, sharded_like
from ckpt.state.tree import Branch, Whole

_REST = "#subclass"


class SubclassHandler:
    def matches(self, obj: Any, context: StateContext) -> bool:
        return has_inner_tensors(obj)

    def export(self, obj: Any, context: StateContext) -> Branch:
        local = local_of(obj)
        inner, traits = inner_tensors(local)
        rest = {"class": name_of(type(local)), "context": traits, "shape": local.shape, "stride": local.stride()}
        if isinstance(obj, DTensor):
            own = {name: tensor for name, tensor in inner.items() if tensor.shape != local.shape}
            inner = {name: sharded_like(obj, tensor) for name, tensor in inner.items() if name not in own}
            rest["inner"] = own
            if any(tensor.ndim for tensor in own.values()):
                rest["boxes"] = _boxes(obj)
            else:
                del rest["shape"], rest["stride"]
        return Branch({**inner, _REST: Whole(rest)})

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        return load_subclass(obj, context)


def is_subclass_at(context: LoadContext) -> bool:
    return (*context.path, _REST) in context.saved.key_at


def build(
    context: LoadContext,
    tensor: Callable[[str, TensorEntry], object],
    value: Callable[[str], object],
    like: torch.Tensor,
) -> Any:
    """The tree that was saved at this place, as `SavedTree.build` makes it, with its subclasses sharded like `like`."""

    def subclass(path: Path) -> torch.Tensor | None:
        return allocate_subclass(context.at(path), like, {}) if context.saved.has((*path, _REST)) else None

    return context.saved.build(context.path, tensor, value, whole=subclass)


def load_subclass(target: torch.Tensor, context: LoadContext) -> Restore | None:
    """Fill `target`'s own inner tensors where they fit. Whatever else differs is left to its `copy_`."""
    local = local_of(target)
    if not context.saved.has(context.path):
        context.report_missing()
        return None
    if is_subclass_at(context):
        loaded = allocate_subclass(context, target, inner_tensors(local)[0])
        if tuple(local_of(loaded).shape) != local.shape:
            context.report_wrong_shape(context.key, tuple(loaded.shape), tuple(target.shape))
    else:
        _check_takes_plain(local, context)
        context.want(loaded := plain_like(target), context.saved.key_at.get(context.path, context.key))

    @torch.no_grad()
    def restore() -> None:
        if type(new := local_of(loaded)) is not type(local):
            local.copy_(new)
            return
        (before, traits), (after, new_traits) = inner_tensors(local), inner_tensors(new)
        for name, tensor in after.items():
            if name not in before or before[name].data_ptr() != tensor.data_ptr():
                setattr(local, name, tensor)
        if repr(traits) != repr(new_traits):
            local.copy_(new)

    return restore


def _check_takes_plain(local: torch.Tensor, context: LoadContext) -> None:
    """Raise unless this subclass can be filled from a plain tensor.

    That is tried on a copy of the first tensor of each class, so that a refusal comes before anything is overwritten.
    """
    if type(local) in (tried := context.shared(_classes_tried)):
        return
    tried.add(type(local))
    try:
        with torch.no_grad():
            local.clone().copy_(plain_like(local).zero_())
    except Exception as error:
        raise CheckpointError(
            f"{context.key!r} was saved as a plain tensor, and is a {type(local).__name__} here, which cannot be "
            "filled from one. Load the weights first, and quantize the model after that."
        ) from error


def _classes_tried(context: StateContext) -> set[type]:
    return set()


def allocate_subclass(context: LoadContext, like: torch.Tensor, existing: dict[str, torch.Tensor]) -> torch.Tensor:
    """The saved subclass, sharded like `like`, on inner tensors that the load fills: `existing` ones if they fit."""
    key = context.saved.key_at[*context.path, _REST]
    rest, local, is_sharded = context.read_value(key), local_of(like), isinstance(like, DTensor)
    is_bound = "boxes" in rest or ("inner" in rest and context.saved.manifest.values[key].per_rank)
    if (is_bound and not (is_sharded and context.same_ranks and rest.get("boxes", _boxes(like)) == _boxes(like))) or (
        is_sharded and "inner" not in rest
    ):
        raise CheckpointError(
            f"{context.key!r} cannot be resharded: it is a {rest['class'].rpartition(':')[2]}, whose scales belong to "
            "the shards that saved it. Load it with the set-up and the rank count that saved it, or leave it out with "
            "select=."
        )
    if (cls := find_class(rest["class"], torch.Tensor, lambda cls: hasattr(cls, "__tensor_unflatten__"))) is None:
        raise CheckpointError(
            f"{context.key!r} is a {rest['class'].replace(':', '.')}, which this program has not imported. Import it "
            "before loading."
        )
    inner = {name: tensor.to(local.device) for name, tensor in rest.get("inner", {}).items()}
    for name in (str(name) for name in context.saved.names_in(context.path) if name != _REST):
        inner[name] = _inner(context.child(name), like, existing.get(name))
    shape = rest.get("shape", local.shape)
    stride = rest.get("stride") or torch.empty(shape, device="meta").stride()
    whole: torch.Tensor = cls.__tensor_unflatten__(inner, rest["context"], shape, stride)
    return sharded_like(like, whole) if is_sharded else whole


def _inner(context: LoadContext, like: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
    if is_subclass_at(context):
        return local_of(allocate_subclass(context, like, inner_tensors(old)[0] if has_inner_tensors(old) else {}))
    key, device = context.saved.key_at[context.path], like.device
    entry: TensorEntry | None = context.saved.manifest.tensors.get(key)
    if entry is None:  # It was small, and differed between the ranks.
        return torch.as_tensor(context.read_value(key)).to(device)
    shape, dtype = local_of(like).shape if isinstance(like, DTensor) else entry.shape, TORCH_DTYPE[entry.dtype]
    if old is None or (old.shape, old.dtype) != (shape, dtype):
        old = torch.empty(shape, dtype=dtype, device=device)
    context.want(sharded_like(like, old), key)
    return old


def _boxes(tensor: torch.Tensor) -> list[object]:
    blank = sharded_like(tensor, torch.empty((), device=tensor.device).expand(local_of(tensor).shape))
    return [(box.offset, box.shape) for box, _ in TensorDescriber().describe(blank, "").pieces]
