"""The state that an optimizer keeps for one of its tensors, stored under the names of that tensor's members."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.state.parameters import Member
from ckpt.state.tensors import TensorDescriber, is_tensor
from ckpt.state.tree import Branch, PerRank, is_container, items_of

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

Fields = dict[str, Any]


def export_state(parameter: torch.Tensor, members: Sequence[Member], fields: Fields, tree: Branch) -> None:
    """Add to `tree["state"]`, or to `tree["local_state"]` what is shaped after this rank's shard."""
    if not parameter.numel() and members[0].range is not None:
        return
    if any(_is_bound_to_shard(item, parameter, members) for item in fields.values()):
        local = {"layout": _layout(parameter, members), "fields": fields}
        tree.setdefault("local_state", Branch())[members[0].name] = PerRank(local)
        return
    for member in members:
        tree["state"][member.name] = Branch(
            (field, member.range.view(item, member.shape) if member.range and is_tensor(item) and item.ndim else item)
            for field, item in fields.items()
        )


def _is_bound_to_shard(item: Any, parameter: torch.Tensor, members: Sequence[Member], nested: bool = False) -> bool:
    if is_container(item):
        return any(_is_bound_to_shard(inner, parameter, members, True) for _, inner in items_of(item))
    if not isinstance(item, torch.Tensor) or isinstance(item, DTensor) or not item.ndim:
        return False
    if members[0].range is not None:
        return nested or item.shape != parameter.shape
    return isinstance(parameter, DTensor)


def _layout(parameter: torch.Tensor, members: Sequence[Member]) -> str:
    if members[0].range is not None:
        return repr([(member.name, member.shape, tuple(member.range or ())) for member in members])
    local = TensorDescriber().describe(parameter, members[0].name)
    return repr((local.shape, [(box.offset, box.shape) for box, _ in local.pieces]))


class StateLoader:
    """Allocates the saved state of one optimizer's tensors, and tells the target to fill it."""

    def __init__(self, target: Target, place: Place) -> None:
        self._target, self._key = target, place.key
        self._state_at, self._local_at = target.child(place, "state"), target.child(place, "local_state")
        self._saved = target.saved

    def allocate(self, parameter: torch.Tensor, members: Sequence[Member], existing: Fields) -> Fields | None:
        """None if the selection leaves this tensor's state out."""
        places = [self._place(self._state_at, member) for member in members]
        if not all(place.chosen for place in places):
            return None
        saved = [self._saved_parameter(member) for member in members]
        if any(entry and entry.shape != member.shape for member, entry in zip(members, saved, strict=True)):
            return {}
        for member in members:
            if self._saved.has((local := self._place(self._local_at, member)).path):
                return self._local(parameter, members, local)
        if members[0].range is None:
            return self._whole(parameter, places[0], saved[0], existing)
        return self._flat(parameter, members, places, saved[0]) if parameter.numel() else {}

    def _place(self, parent: Place, member: Member) -> Place:
        places = [self._target.child(parent, name) for name in member.keys]
        return next((place for place in places if self._saved.has(place.path)), places[0])

    def _saved_parameter(self, member: Member) -> TensorEntry | None:
        key = member.keys[member.name]
        entry = self._saved.manifest.tensors.get(key)
        if entry is not None and entry.shape != member.shape:
            self._target.tensors.wrong_shapes[key] = entry.shape, member.shape
        return entry

    def _whole(self, parameter: torch.Tensor, at: Place, saved: TensorEntry | None, existing: Fields) -> Fields:
        def tensor(key: str, entry: TensorEntry) -> torch.Tensor:
            dtype, field = _dtype(entry, saved, parameter), entry.path[-1]
            if not entry.shape and (field == "step" or parameter.ndim or not isinstance(parameter, DTensor)):
                result = _scalar(entry, parameter)
            elif entry.shape == parameter.shape:
                old: Any = existing.get(str(field)) if len(entry.path) == len(at.path) + 1 else None
                reusable = isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (entry.shape, dtype)
                result = old if reusable else torch.empty_like(parameter, dtype=dtype, requires_grad=False)
            else:
                result = parameter.new_empty(entry.shape, dtype=dtype)
            self._target.want(result, key)
            return result

        fields: Fields = self._saved.build(at.path, tensor, self._value) if self._saved.has(at.path) else {}
        return fields

    def _flat(
        self, parameter: torch.Tensor, members: Sequence[Member], places: Sequence[Place], saved: TensorEntry | None
    ) -> Fields:
        """One state for many parameters: their elementwise tensors side by side, and the scalars that all share."""
        flats: dict[object, torch.Tensor] = {}
        states = []
        for member, at in zip(members, places, strict=True):

            def tensor(key: str, entry: TensorEntry, member: Member = member, at: Place = at) -> object:
                if not entry.shape and (member.shape or entry.path[-1] == "step"):
                    return self._target.read_scalar(key, _scalar(entry, parameter))
                if entry.shape != member.shape or len(entry.path) != len(at.path) + 1 or member.range is None:
                    raise self._refusal(key, "does not have one element for each of its parameter's, as FSDP1 needs")
                if (field := entry.path[-1]) not in flats:
                    dtype = _dtype(entry, saved, parameter)
                    flats[field] = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
                self._target.want(member.range.view(flats[field], member.shape), key)
                return flats[field]

            states.append(self._saved.build(at.path, tensor, self._value) if self._saved.has(at.path) else {})
        for at, fields in zip(places, states, strict=True):
            if fields.keys() != states[0].keys() or any(
                item is not states[0][field] and not _equal(item, states[0][field]) for field, item in fields.items()
            ):
                raise self._refusal(at.key, f"is not like {places[0].key!r}, with which it shares a flat parameter")
        first: Fields = states[0]
        return first

    def _local(self, parameter: torch.Tensor, members: Sequence[Member], at: Place) -> Fields:
        local = self._target.value_of(at)
        if not self._target.same_ranks or local["layout"] != _layout(parameter, members):
            raise self._refusal(at.key, "is shaped after the shards of the ranks that saved it")
        fields: Fields = local["fields"]
        return fields

    def _value(self, key: str) -> object:
        if self._saved.manifest.values[key].per_rank and not self._target.same_ranks:
            raise self._refusal(key, f"differed between the {self._saved.manifest.world_size} ranks that saved it")
        return self._target.read_value(key)

    def _refusal(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{key!r} cannot be resharded: it {reason}. Load it with the set-up and the rank count that saved it, "
            f"or leave {self._key!r} out with select=."
        )


def _dtype(entry: TensorEntry, saved_parameter: TensorEntry | None, parameter: torch.Tensor) -> torch.dtype:
    """State that had its parameter's dtype follows the parameter through a cast."""
    follows = saved_parameter is not None and entry.dtype == saved_parameter.dtype
    return parameter.dtype if follows else TORCH_DTYPE[entry.dtype]


def _scalar(entry: TensorEntry, parameter: torch.Tensor) -> torch.Tensor:
    return torch.empty(
        (), dtype=TORCH_DTYPE[entry.dtype], device="cpu" if entry.path[-1] == "step" else parameter.device
    )


def _equal(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) else bool(a == b)
