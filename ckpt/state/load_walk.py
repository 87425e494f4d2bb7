"""The walk over a live state beside a checkpoint: what to read, what is amiss, and how to put it all in place.

Building a `LoadWalk` changes nothing in the state, so a load that is refused leaves it as it was.
"""

from __future__ import annotations

import copy as shallow
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from itertools import chain, count, takewhile
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ckpt.core.compat.runtime import devices_in_use
from ckpt.core.devices import on_devices_of, wait_for_transfers
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Path
from ckpt.core.memory import local_of, storage_address
from ckpt.core.plugins import is_built_in
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import MAX_DEPTH
from ckpt.state import growth
from ckpt.state.flatten import checked_shard
from ckpt.state.handler import Restore
from ckpt.state.live import LiveState
from ckpt.state.load_context import NOTHING, LoadContext
from ckpt.state.own_copies import prefer_own_copies
from ckpt.state.read_items import ReadItems
from ckpt.state.refill import Refiller
from ckpt.state.saved import SavedTree
from ckpt.state.selection import Selection
from ckpt.state.subclasses import is_subclass_at, load_subclass
from ckpt.state.tensors import LocalTensor, TensorDescriber, is_tensor, memory
from ckpt.state.tree import (
    OwnSize,
    PerRank,
    accessors,
    index_of,
    is_container,
    is_module_state,
    is_stateful,
    items_of,
    parts_of,
)
from ckpt.strategies.checkpoint import Checkpoint


class Extra(NamedTuple):
    """The caller's own part of a manager's state, whose keys and lists may differ from those that were saved."""

    path: Path
    is_fresh: bool
    """Whether no training has changed it yet, so that a key which was not saved is new to the program."""
    is_resume: bool = False
    """Whether the run starts with this load."""


class LoadWalk:
    """One rank's walk over its state, with what it found: the keys to read, and those that are missing.

    `pipeline/matching.py` judges the findings of all ranks. Handlers add to them through a `LoadContext`.
    """

    def __init__(
        self,
        live: LiveState,
        checkpoint: Checkpoint,
        selection: Selection,
        resize: Selection | None,
        extra: Extra | None = None,
    ) -> None:
        rank = live.ranks.rank if live.ranks.size == checkpoint.manifest.world_size else 0
        self.live, self.checkpoint = live, checkpoint
        self.selection = selection.among(chain(checkpoint.manifest.tensors, checkpoint.manifest.values))
        self.saved, self.items = SavedTree(checkpoint.manifest, rank), ReadItems(checkpoint.manifest, resize)
        self.describer = TensorDescriber(live.modules)
        self.claimed: set[str] = set()
        self.missing: list[str] = []
        self.selected: set[str] = set()
        """The names of the selection that the state has."""
        self.warnings: dict[str, None] = {}
        self.restorers: dict[int, Restore | None] = {}
        """What each handler has returned, by the id of its object, and of each of that object's stages."""
        self._borrowed: list[str] = []
        self._path_of: dict[str, Path] = {}
        self._additions: dict[Path, dict[Any, Any]] = {}
        self._gained: dict[str, LoadContext] = {}
        """The saved keys under an item that an object's dict lacks, each with that item's place."""
        self._handled: set[Path] = set()
        self._refiller = Refiller(partial(_storages, self.items))
        self.extra, self._kept = extra, list[str]()
        self._fixed: set[Path] = set()
        """The state dicts of modules inside objects, which keep their form."""
        self._has_devices = bool(devices_in_use())
        self._restore = self.visit(live.root, LoadContext(self, (), "", selection.names is None))
        self.missing += self.items.missing()
        prefer_own_copies(self)
        if live.ranks.size != checkpoint.manifest.world_size and (lengths := checkpoint.manifest.hints.lengths):
            self.claimed |= {*checkpoint.manifest.tensors, *checkpoint.manifest.values} - {*self.saved.key_at.values()}
            self._borrowed += filter(self.selection.covers, lengths)
        wait_for_transfers(shard.view() for shard in self.items.shards)
        self.items.separate_overlaps()

    def adoptable(self) -> list[str]:
        """Saved values that this state lacks, but has a dict or list to put in. An object's dict takes anything."""
        values = self.saved.manifest.values
        lacking = (key for key, entry in values.items() if key not in self.claimed and entry.path not in self._handled)
        return [key for key in lacking if values[key].path[:-1] in self._additions] + list(self._gained)

    def adopt(self, key: str) -> None:
        """Add one of the `adoptable` keys to the state."""
        if (place := self._gained.get(key)) is not None:
            if (index := index_of(place.path[-1])) not in (additions := self._additions[place.path[:-1]]):
                additions[index] = growth.allocate(place)
            return
        entry = self.saved.manifest.values[key]
        value = self.read_value(key)
        self._additions[entry.path[:-1]][index_of(entry.path[-1])] = PerRank(value) if entry.per_rank else value

    def restore(self) -> list[str]:
        """Put values in place and hand objects their state, once the tensors have been read. Returns the warnings."""
        self.items.finish()
        samples = self.items.samples()
        self._restore()
        self.items.check_unchanged(samples)
        # These refer back to this object, which would keep every tensor alive.
        del self._restore, self.restorers, self._gained
        if self._kept:
            self.warnings[growth.kept_as_it_is(self._kept)] = None
        borrowed = (
            f"{enumerate_some(self._borrowed)} differed between the {self.saved.manifest.world_size} ranks that saved "
            f"the checkpoint. Rank {self.live.ranks.rank} of {self.live.ranks.size} got the first rank's value, "
            "normally rank 0's."
        )
        return [*self.warnings, *([borrowed] if self._borrowed else [])]

    def read_value(self, key: str) -> Any:
        entry, rank = self.saved.manifest.values[key], self.live.ranks.rank
        same_ranks = self.live.ranks.size == self.saved.manifest.world_size
        if entry.per_rank and (not same_ranks or entry.holder_for(rank) != rank):
            self._borrowed.append(key)
        self.claimed.add(key)
        return self.checkpoint.value(key, rank if same_ranks else 0)

    def widen_selection(self, aliases: Sequence[str]) -> None:
        if not all(map(self.selection.covers, aliases)):
            self.selection = self.selection.widened(aliases)

    def visit(self, value: Any, place: LoadContext) -> Restore:
        """Note what to read for this value, and return the function that then gives what belongs in its place."""
        if isinstance(value, ShardedTensor):
            return self._visit_shard(value, place)
        if type(value) is OwnSize:
            return self._visit_own_size(value.value, place)
        path, key = place.path, place.key
        is_passed_over = path and not place.is_selected and not self.selection.reaches_into(key)
        if is_passed_over and not self.live.has_own_keys(value, path, key):
            return lambda: value
        if len(path) > MAX_DEPTH:
            raise CheckpointError(f"Cannot load into {key[:80]!r}: it contains itself or is nested too deeply.")
        if handled := self.live.handled(value, path, key):
            if path and not place.is_selected and not is_built_in(handled.handler):
                raise CheckpointError(f"select= names a part of {key!r}, whose handler loads it whole. Select {key!r}.")
            self._handled.add(path)
            restore = handled.handler.prepare(handled.obj, place)
            self.restorers |= dict.fromkeys(map(id, (value, *parts_of(value))), restore)
            return lambda: (restore and restore(), value)[1]
        if is_tensor(value):
            return self._visit_tensor(value, place) if place.is_selected else lambda: value
        if isinstance(value, PerRank):
            return self._visit_per_rank(value, place) if place.is_selected else lambda: value
        if self.extra and path == self.extra.path and isinstance(value, dict) and value:
            return self._visit_container(value, place)
        if path and place.is_selected and (self.live.is_plain(value, path, key) or growth.was_other(value, place)):
            if place.has_value():
                loaded = place.value()
            elif place.owner == "object" or (place.owner == "caller" and growth.is_placeholder(value, place)):
                loaded = growth.allocate(place)
            else:
                loaded = NOTHING
            if loaded is not NOTHING:
                if place.owner == "caller":
                    kept = self._kept if self.extra and self.extra.is_fresh and self._is_extra(place) else None
                    return lambda: self._refiller.fill(value, self._moved(value, loaded), key, kept)
                return lambda: self._moved(value, loaded)
            if not (is_container(value) and self.saved.has(path)):
                self.missing.append(key)
                return lambda: value
        return self._visit_container(value, place) if is_container(value) else lambda: value

    def _visit_container(self, container: Any, place: LoadContext) -> Restore:
        whole = place.value() if place.path and place.has_value() else None
        given = dict(items_of(whole)) if is_container(whole) else {}
        is_simple = place.is_selected and place.owner != "object" and not given and isinstance(container, dict)
        if is_module_state(container):
            self._fixed.add(place.path)
        is_flexible = (place.owner == "object" or self._is_extra(place)) and place.path not in self._fixed
        restorers, items, stale = {}, list(items_of(container)), set[Any]()
        if is_flexible and isinstance(container, dict) and place.owner == "caller":
            items = growth.without_new(container, place, given, self.live)
        elif is_flexible and isinstance(container, dict) and place.is_selected and place.path not in self._handled:
            items = growth.without_stale(container, place)
            stale = container.keys() - dict(items).keys()
        length = growth.saved_length(container, place) if whole is None else None
        items = items[:length] if is_flexible else items  # It may have shrunk.
        for index, item in items:
            if type(item) is DTensor and is_simple and type(index) is str and self._want_stored(item, place, index):
                continue
            restorers[index] = self.visit(item, place.child(index, container, given.pop(index, NOTHING)))
        for index in range(len(items), length or 0):  # It has grown.
            if (grown := growth.allocate(place.child(index, container))) is NOTHING:
                break
            restorers[index] = partial(self._moved, container[-1] if container else None, grown)
        additions: dict[Any, Any] = {}
        if place.owner != "module" and (place.path or not isinstance(container, tuple)):
            additions = {index: item for index, item in given.items() if place.child(index, whole).is_selected}
            # An item cannot follow one that stays out of the list.
            if isinstance(container, dict) or self._only_values_follow(place, len(restorers)):
                self._additions[place.path] = additions
            if isinstance(container, dict) and is_flexible and place.is_selected:
                self._gained |= growth.gained(container, place)
        elif (
            not place.path
            and isinstance(container, tuple)
            and any(self.live.is_plain(item, (), "") for item in container)
        ):
            raise CheckpointError("A tuple cannot be filled in place with plain values. Pass a dict or a list.")

        def restore() -> Any:
            items = {index: restorer() for index, restorer in restorers.items()}
            if isinstance(container, dict):
                return self._filled_dict(container, items | additions, stale, place)
            listed = [*items.values(), *(additions[index] for index in sorted(additions))]
            return self._filled_sequence(container, listed, place)

        return restore

    def _filled_dict(self, old: dict[Any, Any], items: dict[Any, Any], stale: set[Any], place: LoadContext) -> Any:
        result = old if place.owner == "caller" and self._refiller.claim(old) else shallow.copy(old)
        for index, item in items.items():
            result[index] = item
        for index in stale:
            del result[index]
        if isinstance(result, OrderedDict):
            for index in filter(result.__contains__, self.saved.blank(place.path) or ()):
                result.move_to_end(index)
        return result

    def _filled_sequence(self, old: Any, items: list[Any], place: LoadContext) -> Any:
        if isinstance(old, list):
            if place.owner != "caller" or type(old) is not list or not self._refiller.claim(old):
                return items
            old[:] = items
            return old
        if len(items) == len(old) and all(new is item for new, item in zip(items, old, strict=True)):
            return old
        return old._make(items) if hasattr(old, "_make") else tuple(items)

    def _visit_own_size(self, value: Any, place: LoadContext) -> Restore:
        """Visit a module's item that may have been saved in another size. If its shape fits, it is filled in place."""
        if torch.nn.parameter.is_lazy(value) and place.is_selected:
            if (loaded := growth.allocate(place)) is NOTHING:
                place.report_missing()
            return lambda: loaded if isinstance(loaded, torch.Tensor) else value
        entry = self.saved.manifest.tensors.get(self.key_of(place))
        if isinstance(value, torch.Tensor) and entry is not None and entry.shape == value.shape:
            return self.visit(value, place)
        return place.load(value)

    def _want_stored(self, tensor: DTensor, parent: LoadContext, name: str) -> bool:
        """A shortcut for a DTensor that is stored as a tensor, at a third of `visit`'s cost. False for any other."""
        key = self.saved.key_at.get(path := (*parent.path, name))
        if key is None or key not in self.saved.manifest.tensors or self._path_of.setdefault(key, path) != path:
            return False
        parent.want(tensor, key)
        return True

    def _visit_tensor(self, tensor: Any, place: LoadContext) -> Restore:
        key = self.key_of(place)
        if is_subclass_at(place) and hasattr(local_of(tensor), "__tensor_flatten__"):
            fill = load_subclass(tensor, place)
            return lambda: (fill and fill(), tensor)[1]
        local, entry = self.describer.describe(tensor, place.key), self.saved.manifest.tensors.get(key)
        if (
            place.owner == "object"
            and not local.sharded
            and (entry is None or entry.shape != local.shape or not local.pieces)
            and not self.items.may_resize(key)
            and (place.path[:-1] not in self._fixed or not local.pieces or key.endswith("_extra_state"))
        ):
            if (grown := growth.allocate(place)) is not NOTHING:
                return partial(on_devices_of, tensor, grown)
        elif place.owner == "object" and not local.is_small:
            self.items.watch(key, local)
        elif place.owner == "object":
            # Such a tensor is often shared with something else, as a scheduler's rates are with its optimizer's.
            tensor = tensor.detach().clone()
            local = self.describer.describe(tensor, place.key)
        if place.has_value():
            loaded = place.value()
            if not is_tensor(loaded):
                if place.owner == "module" or local.sharded:
                    raise CheckpointError(f"{key!r} is a tensor here, but a {type(loaded).__name__} in the checkpoint.")
                return lambda: loaded
            self.items.add_loaded(key, local, loaded)
        else:
            self.claimed.add(key)
            self.items.add(key, local)
        return lambda: tensor

    def _visit_shard(self, shard: ShardedTensor, place: LoadContext) -> Restore:
        if place.selects(shard.key) or place.is_selected:
            shard.init_data()
            pieces = [] if 0 in shard.box.shape else [(shard.box, checked_shard(shard).view())]
            place.want(LocalTensor(shard.dtype, tuple(shard.global_shape), pieces), shard.key)
        return lambda: shard

    def _visit_per_rank(self, marker: PerRank[Any], place: LoadContext) -> Restore:
        old = marker.value
        if not place.has_value():
            # It may have been saved without the marker.
            restore = self.visit(old, place)
            return lambda: (setattr(marker, "value", restore()), marker)[1]  # type: ignore[func-returns-value]
        loaded = place.value()
        for item in old.state_dict().values() if isinstance(old, torch.nn.Module) else [old]:
            if type(item) in (torch.Tensor, torch.nn.Parameter) and is_tensor(item):
                memory(item, place.key)  # Raises unless it can be filled.
        if isinstance(old, torch.nn.Module) and isinstance(loaded, dict):
            for name, tensor in old.state_dict().items():
                if name not in loaded:
                    self.missing.append(f"{place.key}.{name}")
                elif isinstance(tensor, torch.Tensor) and tensor.shape != loaded[name].shape:
                    place.report_wrong_shape(f"{place.key}.{name}", tuple(loaded[name].shape), tuple(tensor.shape))

        def put_back() -> PerRank[Any]:
            if is_stateful(old):
                accessors(old)[1](loaded)
            elif isinstance(old, torch.Tensor) and isinstance(loaded, torch.Tensor):
                if (old.shape, old.dtype, old.layout) == (loaded.shape, loaded.dtype, torch.strided):
                    old.detach().copy_(loaded)
                else:
                    marker.value = loaded.to(old.device)
            else:
                marker.value = self._refiller.fill(old, self._moved(old, loaded))
            return marker

        return put_back

    def key_of(self, place: LoadContext) -> str:
        """The saved key for a place: by its path, or else by its dotted name, so that nesting need not match."""
        if (key := self.saved.key_at.get(place.path)) is None:
            key = self.saved.key_by_name(place.path, place.key)
        if self._path_of.setdefault(key, place.path) != place.path and (
            key in self.saved.manifest.tensors or key in self.saved.manifest.values
        ):
            raise CheckpointError(f"Two places in the state are both called {key!r}, and one was saved. Rename one.")
        return key

    def _only_values_follow(self, place: LoadContext, length: int) -> bool:
        paths = takewhile(self.saved.has, ((*place.path, index) for index in count(length)))
        return all(self.saved.key_at.get(path) in self.saved.manifest.values for path in paths)

    def _is_extra(self, place: LoadContext) -> bool:
        extra = self.extra
        return extra is not None and place.owner == "caller" and place.path[: len(extra.path)] == extra.path

    def _moved(self, old: Any, new: Any) -> Any:
        return on_devices_of(old, new) if self._has_devices else new


def _storages(items: ReadItems) -> set[int]:
    return {storage_address(shard.view()) for shard in items.shards}
