"""Turns a function from named tensors to named tensors into a weight map, by running it on the meta device.

Whatever it only slices, transposes, stacks or joins becomes segments. Any other result is left to be computed by the
function itself, from just the inputs that it depends on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE
from ckpt.core.weight_map import MappedWeight, Result, Segment, WeightMap

Tensors = dict[str, torch.Tensor]
Convert = Callable[[Tensors], Mapping[str, torch.Tensor]]

_COPIES = (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone)
_JOINS = (torch.cat, torch.concat, torch.stack)
_ASSIGNMENTS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def traced(convert: Convert, weights: WeightMap) -> dict[str, MappedWeight]:
    """The results of `convert` for these weights. Names that it only changes keep the very same weight."""
    inputs = {name: _meta(weight) for name, weight in weights.items()}
    with _Tracer(inputs, weights) as tracer:
        outputs = convert(dict(inputs))
    same = {id(tensor): weights[name] for name, tensor in inputs.items() if tracer.segments_of(tensor) is not None}
    found: dict[str, MappedWeight] = {}
    for name, tensor in outputs.items():
        if id(tensor) in same:
            found[name] = same[id(tensor)]
        elif (segments := tracer.segments_of(tensor)) is not None:
            found[name] = MappedWeight(DTYPE_NAME[tensor.dtype], tuple(tensor.shape), segments)
    if len(found) < len(outputs):
        needs = {name: tracer.inputs_of([tensor]) for name, tensor in outputs.items()}
        for names, used in _groups(needs, [name for name in outputs if name not in found]):
            found = _computed(convert, {n: weights[n] for n in weights if n in used}, names, outputs) | found
    return {name: found[name] for name in outputs}


def _meta(weight: MappedWeight) -> torch.Tensor:
    return torch.empty(weight.shape, dtype=TORCH_DTYPE[weight.dtype], device="meta")


def _groups(needs: Mapping[str, frozenset[str]], wanted: Iterable[str]) -> Iterator[tuple[list[str], set[str]]]:
    """For each wanted result, all the results that share inputs with it, in their order, and those inputs."""
    done: set[str] = set()
    for name in (name for name in wanted if name not in done):
        used, names = set(needs[name]), [name]
        while (more := [other for other, own in needs.items() if other == name or own & used]) != names:
            names = more
            used.update(*(needs[other] for other in names))
        done.update(names)
        yield names, used


def _computed(
    convert: Convert, inputs: WeightMap, names: list[str], outputs: Mapping[str, torch.Tensor]
) -> dict[str, MappedWeight]:
    """Weights that `convert` computes from `inputs` when they are read.

    Its results are matched to `names` by order, since a renaming may depend on the other names that it is given.
    """
    trial = convert({name: _meta(weight) for name, weight in inputs.items()})
    if [tensor.shape for tensor in trial.values()] != [outputs[name].shape for name in names]:
        raise CheckpointError(
            f"The conversion that gives {enumerate_some(names, 3)} cannot be done one tensor at a time. Use "
            "from_pretrained and save_pretrained for this model."
        )
    function = partial(_renamed_results, convert, names)
    return {
        name: MappedWeight.of(Result(inputs, function, name), DTYPE_NAME[tensor.dtype], tuple(tensor.shape))
        for name, tensor in zip(names, trial.values(), strict=True)
    }


def _renamed_results(convert: Convert, names: list[str], tensors: Tensors) -> Tensors:
    return dict(zip(names, convert(tensors).values(), strict=True))


@dataclass(slots=True)
class _Memory:
    """What is known of one storage."""

    base: torch.Tensor
    """The tensor for which it was made."""
    segments: Sequence[Segment] | None
    """Those of `base`, or None if its values are computed."""
    inputs: frozenset[str]


class _Tracer(TorchFunctionMode):
    """Records where each tensor's values come from.

    It follows storages and not tensors, so that every view is understood by its strides, whatever call made it.
    """

    def __init__(self, inputs: Tensors, weights: WeightMap) -> None:
        super().__init__()
        self._memory = {
            tensor.untyped_storage(): _Memory(tensor, weights[name].segments, frozenset([name]))
            for name, tensor in inputs.items()
        }

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        made = [tensor for tensor in _tensors_in([result]) if tensor.untyped_storage() not in self._memory]
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        changed = list(_tensors_in([args[0] if is_in_place else None, (kwargs or {}).get("out")]))
        if made or changed:
            inputs = self.inputs_of(_tensors_in([*args, *(kwargs or {}).values()]))
            for tensor in (*made, *changed):
                segments = None if changed else self._copied(func, args, kwargs or {}, tensor)
                self._memory[tensor.untyped_storage()] = _Memory(tensor, segments, inputs)
        return result

    def inputs_of(self, tensors: Iterable[torch.Tensor]) -> frozenset[str]:
        known = filter(None, (self._memory.get(tensor.untyped_storage()) for tensor in tensors))
        return frozenset[str]().union(*(memory.inputs for memory in known))

    def segments_of(self, tensor: torch.Tensor) -> Sequence[Segment] | None:
        memory = self._memory.get(tensor.untyped_storage())
        if memory is None or memory.segments is None or tensor is memory.base:
            return None if memory is None else memory.segments
        if (view := _as_box(tensor, memory.base)) is None:
            return None
        return [_through(view, part) for segment in memory.segments if (part := segment.narrow(view.at))]

    def _copied(self, func: Any, args: Sequence[Any], kwargs: Any, made: torch.Tensor) -> Sequence[Segment] | None:
        if func in _COPIES:
            return self.segments_of(args[0])
        if func not in _JOINS:
            return None
        axis, start, joined = (args[1] if args[1:] else kwargs.get("dim", 0)) % made.ndim, 0, []
        for part in args[0]:
            part = part.unsqueeze(axis) if func is torch.stack else part
            if (segments := self.segments_of(part)) is None or part.ndim != made.ndim:
                return None
            for segment in segments:
                offset = tuple(at + start * (own == axis) for own, at in enumerate(segment.box.offset))
                joined.append(segment._replace(box=Box(offset, segment.box.shape)))
            start += part.shape[axis]
        return joined


def _tensors_in(items: Iterable[Any]) -> Iterator[torch.Tensor]:
    for item in items:
        if isinstance(item, torch.Tensor):
            yield item
        elif type(item) in (list, tuple):
            yield from _tensors_in(item)


def _as_box(view: torch.Tensor, base: torch.Tensor) -> Segment | None:
    """Where a view lies in its base, if it is a box of that with its axes in any order."""
    axis_of = {base.stride(axis): axis for axis, size in enumerate(base.shape) if size > 1}
    offset, shape, rest = [0] * base.ndim, [1] * base.ndim, int(view.storage_offset())
    for stride in sorted(axis_of, reverse=True):
        offset[axis_of[stride]], rest = divmod(rest, stride)
    axes: list[int | None] = []
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if size != 1 and stride not in axis_of:
            return None
        axes.append(axis := None if size == 1 else axis_of.pop(stride))
        if axis is not None:
            shape[axis] = size
    at = Box(tuple(offset), tuple(shape))
    is_box = view.dtype == base.dtype and at.fits(tuple(base.shape))
    return Segment(Box.whole(view.shape), "", at, tuple(axes)) if is_box else None


def _through(view: Segment, part: Segment) -> Segment:
    """A segment of the base that lies inside a view, as a segment of that view."""
    inside, axes = part.box.within(view.at), view.source_axes
    offset = tuple(0 if axis is None else inside.offset[axis] for axis in axes)
    shape = tuple(1 if axis is None else inside.shape[axis] for axis in axes)
    source_axes = tuple(None if axis is None else part.source_axes[axis] for axis in axes)
    return Segment(Box(offset, shape), part.source, part.at, source_axes)
