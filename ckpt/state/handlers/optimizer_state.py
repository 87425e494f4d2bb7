"""The state that an optimizer keeps for one of its tensors, stored under the names of the parameters in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ckpt.core.box import Shape
from ckpt.core.devices import on_devices_of
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.state.handlers.parameters import ParamInfo
from ckpt.state.load_context import LoadContext
from ckpt.state.subclasses import build, is_subclass_at
from ckpt.state.tensors import TensorDescriber, has_inner_tensors, is_tensor, plain_like
from ckpt.state.tree import Branch, PerRank, is_container, items_of

Fields = dict[str, Any]


def export_state(parameter: torch.Tensor, params: Sequence[ParamInfo], fields: Fields, tree: Branch) -> None:
    """Add to `tree["state"]`, or to `tree["local_state"]` what is shaped after this rank's shard."""
    if not parameter.numel() and params[0].range is not None:
        return
    if any(_is_bound_to_shard(item, parameter, params) for item in fields.values()):
        local = {"layout": _layout(parameter, params), "fields": fields}
        tree.setdefault("local_state", Branch())[params[0].name] = PerRank(local)
        return
    for param in params:
        tree["state"][param.name] = Branch(
            (field, param.range.view(item, param.shape) if param.range and is_tensor(item) and item.ndim else item)
            for field, item in fields.items()
        )


def _is_bound_to_shard(item: Any, parameter: torch.Tensor, params: Sequence[ParamInfo], nested: bool = False) -> bool:
    if is_container(item):
        return any(_is_bound_to_shard(inner, parameter, params, True) for _, inner in items_of(item))
    if not isinstance(item, torch.Tensor) or isinstance(item, DTensor) or not item.ndim:
        return False
    if params[0].range is not None:
        return nested or item.shape != parameter.shape
    return isinstance(parameter, DTensor)


def _layout(parameter: torch.Tensor, params: Sequence[ParamInfo]) -> str:
    if params[0].range is not None:
        return repr([(param.name, param.shape, tuple(param.range or ())[:3]) for param in params])
    local = TensorDescriber().describe(parameter, params[0].name)
    return repr((local.shape, [(box.offset, box.shape) for box, _ in local.pieces]))


class StateLoader:
    """Allocates the saved state of one optimizer's tensors, and has the load fill it."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._state_at, self._local_at = context.child("state"), context.child("local_state")
        self._saved = context.saved
        self._old_shapes: set[Shape] = set()
        """The saved shapes of the parameters that are resized."""

    def allocate(self, parameter: torch.Tensor, params: Sequence[ParamInfo], existing: Fields) -> Fields | None:
        """The saved state of one tensor, in memory that the load will fill. None if `select` leaves it out."""
        places = [self._place(self._state_at, param) for param in params]
        if not all(place.is_selected for place in places):
            return None
        if torch.nn.parameter.is_lazy(parameter):  # The load gives it the saved shape.
            entry = self._saved.manifest.tensors.get(params[0].keys[params[0].name])
            stand_in = torch.empty(entry.shape if entry else (), dtype=parameter.dtype, device=parameter.device)
            return self._whole(stand_in, places[0], entry, {})
        saved = [self._saved_parameter(param) for param in params]
        if not all(map(self._fits, params, saved)):
            return {}
        for param, entry, place in zip(params, saved, places, strict=True):
            if entry is not None and entry.shape != param.shape:
                self._old_shapes.add(entry.shape)
                if any(map(is_subclass_at, map(place.child, self._saved.names_in(place.path)))):
                    raise self._not_resizable(place.key)
        for param in params:
            if self._saved.has((local := self._place(self._local_at, param)).path):
                return self._local(parameter, params, local)
        if params[0].range is None:
            return self._whole(parameter, places[0], saved[0], existing)
        return self._flat(parameter, params, places, saved[0]) if parameter.numel() else {}

    def check_not_resized(self, at: LoadContext) -> None:
        """Raises if state that is not stored by parameter may belong to one that is resized."""
        for key in self._saved.keys_under(at.path) if self._old_shapes else ():
            if key in self._saved.manifest.tensors and self._saved.manifest.tensors[key].shape in self._old_shapes:
                raise self._not_resizable(key)

    def _not_resizable(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"{key!r} cannot be resized with its parameter, since it is not a plain tensor of that shape under the "
            f"parameter's name. Leave {self._context.key!r} out with select=."
        )

    def _place(self, parent: LoadContext, param: ParamInfo) -> LoadContext:
        places = [parent.child(name) for name in param.keys]
        return next((place for place in places if self._saved.has(place.path)), places[0])

    def _saved_parameter(self, param: ParamInfo) -> TensorEntry | None:
        key = param.keys[param.name]
        entry = self._saved.manifest.tensors.get(key)
        if entry is not None and not self._fits(param, entry):
            self._context.report_wrong_shape(key, entry.shape, param.shape)
        return entry

    def _fits(self, param: ParamInfo, entry: TensorEntry | None) -> bool:
        if entry is None or entry.shape == param.shape:
            return True
        return len(entry.shape) == len(param.shape) and self._context.may_resize(param.keys[param.name])

    def _resized(self, key: str, entry: TensorEntry, saved: TensorEntry, parameter: torch.Tensor) -> torch.Tensor:
        """Zeros for the state of a parameter whose shape has changed. It may have sums along some dimensions."""
        if len(entry.shape) != parameter.ndim or any(
            own not in (1, old) for own, old in zip(entry.shape, saved.shape, strict=True)
        ):
            raise self._not_resizable(key)
        self._context.allow_resizing(key)
        dtype = _dtype(entry, saved, parameter)
        if entry.shape == saved.shape:
            return plain_like(parameter, dtype).zero_()
        sizes = zip(entry.shape, saved.shape, parameter.shape, strict=True)
        return parameter.new_zeros([new if own == old else own for own, old, new in sizes], dtype=dtype)

    def _whole(self, parameter: torch.Tensor, at: LoadContext, saved: TensorEntry | None, existing: Fields) -> Fields:
        def has_own_order(key: str, shape: Shape) -> bool:
            """State that lay in memory like its parameter follows the parameter into another memory format."""
            orders = self._saved.manifest.hints.orders
            return shape != parameter.shape or (
                saved is not None and orders.get(key) != orders.get(self._saved.key_at[saved.path])
            )

        def value(key: str) -> object:
            # Any rank's own state fits a parameter that is whole on each, so that follows the rule for plain values.
            item = self._value(key) if isinstance(parameter, DTensor) else self._context.read_value(key)
            if not isinstance(item, torch.Tensor) or key not in self._saved.manifest.hints.orders:
                return item
            return torch.empty_permuted(item.shape, self._saved.order(key, item.ndim), dtype=item.dtype).copy_(item)

        def tensor(key: str, entry: TensorEntry) -> torch.Tensor:
            dtype, field = _dtype(entry, saved, parameter), entry.path[-1]
            if not entry.shape and (field == "step" or parameter.ndim or not isinstance(parameter, DTensor)):
                result = _scalar(entry, parameter)
            elif saved is not None and saved.shape != parameter.shape:
                result = self._resized(key, entry, saved, parameter)
            elif not isinstance(parameter, DTensor) and has_own_order(key, entry.shape):
                order = self._saved.order(key, len(entry.shape))
                result = torch.empty_permuted(entry.shape, order, dtype=dtype, device=parameter.device)
            elif entry.shape == parameter.shape:
                old: Any = existing.get(str(field)) if len(entry.path) == len(at.path) + 1 else None
                reusable = isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (entry.shape, dtype)
                result = old if reusable and not has_inner_tensors(old) else plain_like(parameter, dtype)
            else:
                result = parameter.new_empty(entry.shape, dtype=dtype)
            self._context.want(result, key)
            return result

        fields: Fields = build(at, tensor, value, parameter) if self._saved.has(at.path) else {}
        return fields

    def _flat(
        self,
        parameter: torch.Tensor,
        params: Sequence[ParamInfo],
        places: Sequence[LoadContext],
        saved: TensorEntry | None,
    ) -> Fields:
        """One state for many parameters: their elementwise tensors side by side, and the scalars that all share."""
        flats: dict[object, torch.Tensor] = {}
        states = []
        for param, at in zip(params, places, strict=True):

            def tensor(key: str, entry: TensorEntry, param: ParamInfo = param, at: LoadContext = at) -> object:
                if not entry.shape and (param.shape or entry.path[-1] == "step"):
                    return self._context.read_scalar(key, _scalar(entry, parameter))
                own = self._saved_parameter(param)
                if own is not None and entry.shape == own.shape != param.shape:
                    self._context.allow_resizing(key)
                if entry.shape != (own or param).shape or len(entry.path) != len(at.path) + 1 or param.range is None:
                    raise self._refusal(key, "does not have one element for each of its parameter's, as FSDP1 needs")
                if (field := entry.path[-1]) not in flats:
                    dtype = _dtype(entry, saved, parameter)
                    flats[field] = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
                self._context.want(param.range.view(flats[field], param.shape), key)
                return flats[field]

            states.append(self._saved.build(at.path, tensor, self._value) if self._saved.has(at.path) else {})
        for at, fields in zip(places, states, strict=True):
            if fields.keys() != states[0].keys() or any(
                item is not states[0][field] and not _equal(item, states[0][field]) for field, item in fields.items()
            ):
                raise self._refusal(at.key, f"is not like {places[0].key!r}, with which it shares a flat parameter")
        first: Fields = states[0]
        return first

    def _local(self, parameter: torch.Tensor, params: Sequence[ParamInfo], at: LoadContext) -> Fields:
        local = at.value_of()
        if not self._context.same_ranks or local["layout"] != _layout(parameter, params):
            raise self._refusal(at.key, "is shaped after the shards of the ranks that saved it")
        fields: Fields = local["fields"]
        return fields

    def _value(self, key: str) -> object:
        if self._saved.manifest.values[key].per_rank and not self._context.same_ranks:
            raise self._refusal(key, f"differed between the {self._saved.manifest.world_size} ranks that saved it")
        return self._context.read_value(key)

    def _refusal(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{key!r} cannot be resharded: it {reason}. Load it with the set-up and the rank count that saved it, "
            f"or leave {self._context.key!r} out with select=."
        )


def settle_fields(fields: Fields, loaded: Fields, before: Fields, refilled: set[int]) -> None:
    """Correct the `fields` that `load_state_dict` has made of `loaded`: its choice of devices stays, but no cast.

    A captured graph holds on to the tensors from `before`, so they are refilled: once, if parameters share them.
    """
    for field in fields.keys() & loaded.keys():
        new = fields[field] if field == "step" else on_devices_of(fields[field], loaded[field])
        old: Any = before.get(field)
        if old is not new and _is_alike(old, new) and id(old) not in refilled:
            refilled.add(id(old))
            old.detach().copy_(new)
            new = old
        fields[field] = new


def _is_alike(old: Any, new: Any) -> bool:
    return (
        type(old) is type(new) is torch.Tensor
        and (old.shape, old.dtype, old.device, old.layout) == (new.shape, new.dtype, new.device, torch.strided)
        and old.is_contiguous()
        and new.is_contiguous()
        and not old.is_inference()
    )


def _dtype(entry: TensorEntry, saved_parameter: TensorEntry | None, parameter: torch.Tensor) -> torch.dtype:
    """The dtype to load into. State that had its parameter's dtype follows the parameter through a cast."""
    follows = saved_parameter is not None and entry.dtype == saved_parameter.dtype
    return parameter.dtype if follows else TORCH_DTYPE[entry.dtype]


def _scalar(entry: TensorEntry, parameter: torch.Tensor) -> torch.Tensor:
    return torch.empty(
        (), dtype=TORCH_DTYPE[entry.dtype], device="cpu" if entry.path[-1] == "step" else parameter.device
    )


def _equal(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) else bool(a == b)
