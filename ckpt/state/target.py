"""Matches a live state against a checkpoint: what to read, what is amiss, and how to put it all in place.

Building a `Target` changes nothing in the state, so a load that is refused leaves it as it was.
"""

from __future__ import annotations

import copy as shallow
from collections import deque
from itertools import count, takewhile
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Path, TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import MAX_DEPTH
from ckpt.state.adapters import Restore, accessors
from ckpt.state.flatten import checked_shard
from ckpt.state.megatron.classes import is_leaf
from ckpt.state.objects import Objects
from ckpt.state.saved import SavedTree
from ckpt.state.tensors import LocalTensor, TensorDescriber, is_tensor
from ckpt.state.tree import PerRank, Selection, index_of, is_container, is_plain, is_stateful, items_of, step_into
from ckpt.state.wanted import WantedTensors
from ckpt.strategies.checkpoint import Checkpoint

_NOTHING: Any = object()
_CONTAINER_TRAITS = ("default_factory", "maxlen", "shape", "dtype")


class Place(NamedTuple):
    """A position in the live tree."""

    path: Path
    key: str
    chosen: bool
    """Whether the selection covers all of it."""
    owner: Literal["caller", "module", "object"] = "caller"
    """The caller's containers are updated in place. Those from a `state_dict()` are copied and handed back."""
    given: Any = _NOTHING
    """What was saved here, if that is part of a plain value saved further up."""

    def inside(self, owner: Literal["module", "object"]) -> Place:
        return self._replace(owner=owner)


class Target:
    def __init__(self, state: object, checkpoint: Checkpoint, selection: Selection, rank: int, size: int) -> None:
        self.checkpoint, self.selection, self.rank, self.size = checkpoint, selection, rank, size
        self.saved = SavedTree(checkpoint.manifest)
        self.same_ranks = size == checkpoint.manifest.world_size
        self.tensors = WantedTensors(checkpoint.manifest)
        self.claimed: set[str] = set()
        self.missing: list[str] = []
        self.selected: set[str] = set()
        """The names of the selection that the state has."""
        self.warnings: list[str] = []
        self.group_origins: dict[int, list[tuple[int, int, int]]] = {}
        """By the id of an optimizer, for each group: the rank that saved it, at which position, among how many."""
        self._borrowed: list[str] = []
        self._path_of: dict[str, Path] = {}
        self._additions: dict[Path, dict[Any, Any]] = {}
        self._filled: set[int] = set()
        self._objects, self._describer = Objects(state), TensorDescriber()
        self._restore = self.visit(state, Place((), "", selection.names is None))
        self.missing += self.tensors.missing()
        self.tensors.separate_overlaps()

    def adoptable(self) -> list[str]:
        """Saved values that this state lacks, but has a dict or list to put in."""
        values = self.saved.manifest.values
        return [key for key, entry in values.items() if key not in self.claimed and entry.path[:-1] in self._additions]

    def adopt(self, key: str) -> None:
        entry = self.saved.manifest.values[key]
        value = self.read_value(key)
        self._additions[entry.path[:-1]][index_of(entry.path[-1])] = PerRank(value) if entry.per_rank else value

    def finish(self) -> None:
        """Put values in place and hand objects their state, once the tensors have been read."""
        self.tensors.finish()
        samples = self.tensors.samples()
        self._restore()
        self.tensors.check_unchanged(samples)
        del self._restore  # It refers back to this object, which would keep every tensor in it alive.
        if self._borrowed:
            self.warnings.append(
                f"{enumerate_some(self._borrowed)} differed between the {self.saved.manifest.world_size} ranks that "
                f"saved the checkpoint. Rank {self.rank} of {self.size} got the first rank's value, normally rank 0's."
            )

    def child(self, place: Place, index: Any, container: object = {}) -> Place:
        path, key = step_into(container, index, place.path, place.key)
        chosen = place.chosen
        if not chosen and (names := self.selection.matching(key)):
            self.selected.update(names)
            chosen = True
        return Place(path, key, chosen, place.owner)

    def has_value(self, place: Place) -> bool:
        return place.given is not _NOTHING or self._key(place) in self.saved.manifest.values

    def found_anything_under(self, place: Place) -> bool:
        return self.has_value(place) or any(key in self.claimed for key in self.saved.keys_under(place.path))

    def claim_all_under(self, place: Place) -> None:
        self.claimed.update(self.saved.keys_under(place.path))

    def read_value(self, key: str) -> Any:
        entry = self.saved.manifest.values[key]
        if entry.per_rank and (not self.same_ranks or entry.holder_for(self.rank) != self.rank):
            self._borrowed.append(key)
        self.claimed.add(key)
        return self.checkpoint.value(key, self.rank if self.same_ranks else 0)

    def savers_of(self, place: Place) -> list[int]:
        """The ranks that saved a value of their own, or else one that stands for all. The most like this one first."""
        entry = self.saved.manifest.values[self._key(place)] if place.given is _NOTHING else None
        holders = entry.holders if entry else [0]
        nearest = self.rank * self.saved.manifest.world_size // self.size
        return sorted(holders, key=lambda rank: abs(rank - nearest))

    def value_of(self, place: Place, rank: int | None = None) -> Any:
        """A value as one rank saved it, for an adapter that itself deals with ranks having differed."""
        if place.given is not _NOTHING:
            return place.given
        self.claimed.add(key := self._key(place))
        return self.checkpoint.value(key, self.savers_of(place)[0] if rank is None else rank)

    def read_scalar(self, key: str, into: torch.Tensor) -> torch.Tensor:
        """A stored scalar, now, for when what to allocate depends on it."""
        self.checkpoint.read(self._describer.describe(into, key).shards(key))
        return into

    def want(self, tensor: Any, key: str) -> None:
        self.claimed.add(key)
        self.tensors.add(key, self._describer.describe(tensor, key))

    def visit(self, value: Any, place: Place) -> Restore:
        if isinstance(value, ShardedTensor):
            return self._visit_shard(value, place)
        if place.path and not place.chosen and not self.selection.reaches_into(place.key) and not is_leaf(value):
            return lambda: value
        if is_tensor(value):
            return self._visit_tensor(value, place) if place.chosen else lambda: value
        if len(place.path) > MAX_DEPTH:
            raise CheckpointError(f"Cannot load into {place.key[:80]!r}: it contains itself or is nested too deeply.")
        if adapter := self._objects.adapter(value, place.path):
            restore = adapter.prepare(self, place)
            return lambda: (restore(), value)[1]
        if isinstance(value, PerRank):
            return self._visit_per_rank(value, place) if place.chosen else lambda: value
        if place.path and is_plain(value) and place.chosen:
            if self.has_value(place):
                loaded = self._value(place)
            elif place.owner == "object" or (place.owner == "caller" and _is_placeholder(value, place)):
                loaded = self._allocate(place)
            else:
                loaded = _NOTHING
            if loaded is not _NOTHING:
                return lambda: self._refill(value, loaded) if place.owner == "caller" else loaded
            if not (is_container(value) and self.saved.has(place.path)):
                self.missing.append(place.key)
                return lambda: value
        return self._visit_container(value, place) if is_container(value) else lambda: value

    def _visit_container(self, container: Any, place: Place) -> Restore:
        whole = self._value(place) if place.path and self.has_value(place) else None
        given = dict(items_of(whole)) if is_container(whole) else {}
        is_simple = place.chosen and place.owner != "object" and not given and isinstance(container, dict)
        restorers = {}
        for index, item in items_of(container):
            if type(item) is DTensor and is_simple and type(index) is str and self._want_stored(item, place, index):
                continue
            child = self.child(place, index, container)
            restorers[index] = self.visit(item, child._replace(given=given.pop(index)) if index in given else child)
        additions: dict[Any, Any] = {}
        if place.owner != "module" and (place.path or not isinstance(container, tuple)):
            additions = {index: item for index, item in given.items() if self.child(place, index, whole).chosen}
            # An item cannot follow one that stays out of the list.
            if isinstance(container, dict) or self._only_values_follow(place, len(container)):
                self._additions[place.path] = additions
        elif not place.path and isinstance(container, tuple) and any(is_plain(item) for item in container):
            raise CheckpointError("A tuple cannot be filled in place with plain values. Pass a dict or a list.")

        def restore() -> Any:
            items = {index: restorer() for index, restorer in restorers.items()}
            if isinstance(container, dict):
                result = (
                    container if place.owner == "caller" and self._first_fill(container) else shallow.copy(container)
                )
                for index, item in (items | additions).items():
                    result[index] = item
                return result
            listed = [*items.values(), *(additions[index] for index in sorted(additions))]
            if isinstance(container, list):
                return self._refill(container, listed) if place.owner == "caller" else listed
            if len(listed) == len(container) and all(new is old for new, old in zip(listed, container, strict=True)):
                return container
            return container._make(listed) if hasattr(container, "_make") else tuple(listed)

        return restore

    def _want_stored(self, tensor: DTensor, parent: Place, name: str) -> bool:
        """What `_visit_tensor` comes to for most of a large state, at a third of the cost. False if it must decide."""
        key = self.saved.key_at.get(path := (*parent.path, name))
        if key is None or key not in self.saved.manifest.tensors or self._path_of.setdefault(key, path) != path:
            return False
        self.want(tensor, key)
        return True

    def _visit_tensor(self, tensor: Any, place: Place) -> Restore:
        key = self._key(place)
        local = self._describer.describe(tensor, place.key)
        if place.owner == "object" and not local.sharded and 0 in local.shape:
            if (grown := self._allocate(place)) is not _NOTHING:
                return lambda: grown.to(tensor.device)
        elif place.owner == "object" and not local.is_small:
            self.tensors.watch(key, local)
        elif place.owner == "object":
            # Such a tensor is often shared with something else, as a scheduler's rates are with its optimizer's.
            tensor = tensor.detach().clone()
            local = self._describer.describe(tensor, place.key)
        if self.has_value(place):
            loaded = self._value(place)
            if not is_tensor(loaded):
                if place.owner == "module" or local.sharded:
                    raise CheckpointError(f"{key!r} is a tensor here, but a {type(loaded).__name__} in the checkpoint.")
                return lambda: loaded
            self.tensors.add_loaded(key, local, loaded)
        else:
            self.claimed.add(key)
            self.tensors.add(key, local)
        return lambda: tensor

    def _visit_shard(self, shard: ShardedTensor, place: Place) -> Restore:
        if place.chosen or self.selection.covers(shard.key):
            self.selected.update(self.selection.matching(shard.key))
            shard.init_data()
            pieces = [] if 0 in shard.box.shape else [(shard.box, checked_shard(shard).view())]
            self.want(LocalTensor(shard.dtype, tuple(shard.global_shape), pieces), shard.key)
        return lambda: shard

    def _visit_per_rank(self, marker: PerRank[Any], place: Place) -> Restore:
        old = marker.value
        if not self.has_value(place):
            # It may have been saved without the marker.
            restore = self.visit(old, place)
            return lambda: (setattr(marker, "value", restore()), marker)[1]  # type: ignore[func-returns-value]
        loaded = self._value(place)
        if isinstance(old, torch.nn.Module) and isinstance(loaded, dict):
            for name, tensor in old.state_dict().items():
                if name not in loaded:
                    self.missing.append(f"{place.key}.{name}")
                elif isinstance(tensor, torch.Tensor) and tensor.shape != loaded[name].shape:
                    self.tensors.wrong_shapes[f"{place.key}.{name}"] = tuple(loaded[name].shape), tuple(tensor.shape)

        def put_back() -> PerRank[Any]:
            if is_stateful(old):
                accessors(old)[1](loaded)
            elif isinstance(old, torch.Tensor) and isinstance(loaded, torch.Tensor):
                if (old.shape, old.dtype, old.layout) == (loaded.shape, loaded.dtype, torch.strided):
                    old.detach().copy_(loaded)
                else:
                    marker.value = loaded.to(old.device)
            else:
                marker.value = self._refill(old, loaded)
            return marker

        return put_back

    def _allocate(self, place: Place) -> Any:
        """Tensors that the program has not made yet, and for which it holds a placeholder such as None or []."""
        tensors = self.saved.manifest.tensors
        keys = list(self.saved.keys_under(place.path))
        if not keys or any(tensors[key].sharded for key in keys if key in tensors):
            return _NOTHING

        def tensor(key: str, entry: TensorEntry) -> torch.Tensor:
            data = torch.empty(entry.shape, dtype=TORCH_DTYPE[entry.dtype], device="cpu")
            self.want(data, key)
            return data

        return self.saved.build(place.path, tensor, self.read_value)

    def _value(self, place: Place) -> Any:
        return place.given if place.given is not _NOTHING else self.read_value(self._key(place))

    def _key(self, place: Place) -> str:
        """The saved key for a place: by its path, or else by its dotted name, so that nesting need not match."""
        key = self.saved.key_at.get(place.path, place.key)
        if self._path_of.setdefault(key, place.path) != place.path and (
            key in self.saved.manifest.tensors or key in self.saved.manifest.values
        ):
            raise CheckpointError(f"Two places in the state are both called {key!r}, and one was saved. Rename one.")
        return key

    def _only_values_follow(self, place: Place, length: int) -> bool:
        paths = takewhile(self.saved.has, ((*place.path, index) for index in count(length)))
        return all(self.saved.key_at.get(path) in self.saved.manifest.values for path in paths)

    def _first_fill(self, container: object) -> bool:
        """A container that stands at two places is filled for the first, and replaced at the second."""
        first = id(container) not in self._filled
        self._filled.add(id(container))
        return first

    def _refill(self, old: Any, new: Any) -> Any:
        """`new`, in `old`'s own container if it can be, so that other references to it see the change."""
        if type(old) is not type(new) or old is new or not self._first_fill(old):
            return new
        if any(getattr(old, name, None) != getattr(new, name, None) for name in _CONTAINER_TRAITS):
            return new
        if isinstance(old, dict | set):
            old.clear()
            old.update(new)
        elif isinstance(old, list | deque):
            old.clear()
            old.extend(new)
        elif isinstance(old, np.ndarray) and old.flags.writeable and old.flags.owndata:
            old[...] = new
        else:
            return new
        return old


def _is_placeholder(value: Any, place: Place) -> bool:
    """An empty "state" is not one: it is a new optimizer's raw state, and filling that would reach nothing."""
    return not is_container(value) or (not value and place.path[-1] != "state")
