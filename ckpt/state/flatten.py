"""A state as flat keys: this rank's tensors, on their own memory, and its values, encoded."""

from __future__ import annotations

import contextlib
import copy
import itertools
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError, CheckpointWarning
from ckpt.core.hints import Hints
from ckpt.core.manifest import Path
from ckpt.core.memory import as_integers, dim_order
from ckpt.core.plugins import is_built_in
from ckpt.core.shard import ShardedTensor, is_main_replica
from ckpt.core.values import MAX_DEPTH, Encoded, encode_value, has_codec
from ckpt.planning import save as kinds
from ckpt.planning.metadata import RankMetadata, TensorMetadata
from ckpt.state.live import LiveState, StateContext
from ckpt.state.refill import own_attributes
from ckpt.state.tensors import (
    PLAIN_TENSORS,
    LocalTensor,
    TensorDescriber,
    find_ties,
    has_inner_tensors,
    is_tensor,
    memory,
)
from ckpt.state.tree import (
    Branch,
    PerRank,
    Placed,
    Whole,
    accessors,
    is_container,
    is_module_state,
    is_stateful,
    items_of,
    step_into,
)
from ckpt.strategies.base import describe_shards


@dataclass(slots=True)
class FlatState:
    """One rank's state, by key."""

    paths: dict[str, Path] = field(default_factory=dict)
    tuples: list[Path] = field(default_factory=list)
    tensors: dict[str, LocalTensor] = field(default_factory=dict)
    shards: dict[str, list[ShardedTensor]] = field(default_factory=dict)
    """The caller's own shards, which say for themselves which replica is the main one."""
    values: dict[str, Encoded] = field(default_factory=dict)
    own_values: dict[str, Encoded] = field(default_factory=dict)
    containers: set[str] = field(default_factory=set)
    """The values that are dicts or sequences, and could be stored item by item."""
    hints: Hints = field(default_factory=Hints)

    def pieces(self, key: str) -> Sequence[tuple[Box, torch.Tensor]]:
        """The boxes that this rank holds of a tensor, with their memory, in the order of its description."""
        if (local := self.tensors.get(key)) is not None:
            return local.pieces
        return [(shard.box, shard.view()) for shard in self.shards[key] if 0 not in shard.box.shape]

    def memory(self) -> list[torch.Tensor]:
        return [data for key in (*self.tensors, *self.shards) for _, data in self.pieces(key)]

    def is_main(self, key: str, piece: int) -> bool:
        """Whether one of `pieces` belongs to the main replica."""
        if (local := self.tensors.get(key)) is not None:
            return local.describe().pieces[piece][1]
        return is_main_replica([shard for shard in self.shards[key] if 0 not in shard.box.shape][piece].replica_id)

    def is_in_parts(self, key: str) -> bool:
        return key in self.shards or (key in self.tensors and self.tensors[key].sharded)

    def describe(self, drifted: Collection[str] = ()) -> kinds.StateDescription:
        """This rank's input to the save's plan. `drifted` are the tensors of which only the main replica is written."""
        scalar = ((Box((), ()), True),)
        by_key = dict.fromkeys(self.paths, TensorMetadata("", (), scalar, kinds.VALUE))
        by_key |= dict.fromkeys(self.own_values, TensorMetadata("", (), scalar, kinds.OWN))
        by_key |= {key: local.metadata or local.describe() for key, local in self.tensors.items()}
        by_key |= {key: by_key[key]._replace(tied_to=other) for key, other in find_ties(self.tensors).items()}
        given = describe_shards((shard for shards in self.shards.values() for shard in shards), kinds.EXPLICIT)
        by_key |= {key: given.layouts[number] for key, number in zip(given.keys, given.layout_of, strict=True)}
        for key in by_key.keys() & drifted:
            kind = kinds.DRIFTED_SHARDED if self.is_in_parts(key) else kinds.DRIFTED_PLAIN
            by_key[key] = by_key[key]._replace(kind=kind)
        return kinds.StateDescription(
            RankMetadata.of(by_key), tuple(self.paths.values()), tuple(self.tuples), tuple(sorted(self.containers))
        )


def flatten(live: LiveState, itemized: Collection[Path] = ()) -> FlatState:
    """Walk a state, and return its tensors and values by key.

    `itemized` are containers to store item by item, although on this rank they hold no tensor.
    """
    flat, describer = FlatState(hints=live.hints), TensorDescriber(live.modules)
    leaves: list[tuple[str, Path, Any]] = []
    placed: dict[Path, Any] = {}

    def visit(value: Any, path: Path, key: str) -> None:
        if isinstance(value, ShardedTensor):
            _add_shard(flat, value, path)
        elif isinstance(value, Placed):
            for at, item in value.items:
                placed[at] = _joined(at, placed[at], item) if at in placed else item
        elif len(path) > MAX_DEPTH:
            raise CheckpointError(f"Cannot save {key[:80]!r}: it contains itself or is nested too deeply.")
        elif handled := live.handled(value, path, key):
            tree = handled.handler.export(handled.obj, StateContext(live, path, key))
            visit(tree if is_built_in(handled.handler) else _itemized(tree), path, key)
        elif is_container(value) and (not path or path in itemized or not live.is_plain(value, path, key)):
            if isinstance(value, tuple):
                flat.tuples.append(path)
            if not isinstance(value, dict) and live.ranks.size > 1:
                flat.hints.lengths[key] = (len(value),)
            if type(value) not in (dict, list, tuple, Branch) and not is_module_state(value):
                flat.hints.kinds.update(_kind_of(value, key))
                _warn_of_attributes(value, key)
            visit_items(value, path, key)
        else:
            if not path:
                raise CheckpointError(
                    f"The state of a {type(live.root).__name__} is not a dict. Pass {{'name': object}}."
                )
            leaves.append((key, path, value))

    def visit_items(container: Any, path: Path, key: str) -> None:
        prefix = f"{key}." if path else ""
        for index, item in items_of(container):
            # Most of a large state is tensors, and the branches of an optimizer that hold them.
            kind = type(item)
            if type(index) is str and kind in PLAIN_TENSORS and not (kind is DTensor and has_inner_tensors(item)):
                leaves.append((prefix + index, (*path, index), item))
            elif type(index) is str and kind is Branch and len(path) < MAX_DEPTH:
                visit_items(item, (*path, index), prefix + index)
            else:
                visit(item, *step_into(container, index, path, key))

    visit(live.root, (), "")
    visit = visit_items = None  # type: ignore[assignment]  # noqa: F811  # Their cycle would keep the leaves alive.
    leaves += [(".".join(map(str, path)), path, value) for path, value in placed.items()]
    marked = {id(value.value) for _, _, value in leaves if type(value) is PerRank}
    for key, path, value in _with_unique_keys(leaves):
        if key in flat.shards:
            raise CheckpointError(f"{key!r} is both the key of a ShardedTensor and a place in the state. Rename one.")
        flat.paths[key] = path
        if marked and id(value) in marked and is_tensor(value):  # A module cannot hold a PerRank itself.
            flat.own_values[key] = encode_value(value, key)
        elif is_tensor(value):
            flat.tensors[key] = local = describer.describe(value, key)
            if not local.sharded and local.pieces and not (data := local.pieces[0][1]).is_contiguous():
                flat.hints.orders[key] = dim_order(data)
        elif isinstance(value, PerRank):
            if not is_stateful(value.value) and live.handled(value.value, path, key):
                raise CheckpointError(f"{key!r} has a handler. Put the ckpt.PerRank around what its export returns.")
            own = accessors(value.value)[0]() if is_stateful(value.value) else value.value
            flat.own_values[key] = encode_value(own, key)
        else:
            if is_container(value):
                flat.containers.add(key)
            flat.values[key] = encode_value(value.value if isinstance(value, Whole) else value, key)
    return flat


def checked_shard(shard: ShardedTensor) -> ShardedTensor:
    """A copy of a caller's shard, on the same memory, once it is known to describe that memory."""
    data = memory(shard.view(), shard.key)
    if (data.shape, data.dtype) != (shard.box.shape, shard.dtype):
        raise CheckpointError(
            f"The shard of {shard.key!r} says {shard.dtype} {shard.box.shape}, but its data is {data.dtype} "
            f"{tuple(data.shape)}. Build it with ShardedTensor.from_rank_offsets."
        )
    return shard.with_data(data, shard.replica_id)


def _itemized(tree: object) -> object:
    """The tree with its dicts stored item by item, so that its keys do not depend on whether it holds a tensor."""
    return Branch({name: _itemized(item) for name, item in tree.items()}) if type(tree) is dict and tree else tree


def _kind_of(container: Any, key: str) -> dict[str, Any]:
    """The container's entry in `Hints.kinds`. One that cannot be made again comes back as its built-in base."""
    with contextlib.suppress(CheckpointError, TypeError):
        if isinstance(container, dict):
            blank = copy.copy(container) if has_codec(type(container)) else dict.__new__(type(container))
            dict.update(blank, dict.fromkeys(container))
        else:
            blank = tuple.__new__(type(container), [None] * len(container))
        if not (encoded := encode_value(blank, key)).raw:
            return {key: encoded.tree}
    return {}


def _warn_of_attributes(container: Any, key: str) -> None:
    """A container that is stored item by item has no place for the attributes that its class adds."""
    items = container if isinstance(container, dict) else ()
    own = own_attributes(container)
    if left := [name for name in own if own[name] is not None and not name.startswith("_") and name not in items]:
        warnings.warn(
            f"The items of {repr(key) if key else 'the state'} are saved, but not the attributes of this "
            f"{type(container).__name__}: {', '.join(left)}. To keep them, make them items, or give the class "
            "state_dict and load_state_dict.",
            CheckpointWarning,
            stacklevel=2,
        )


def _add_shard(flat: FlatState, shard: ShardedTensor, path: Path) -> None:
    """Add a shard under its own key. It keeps its place in the tree only if that key says the same."""
    parent = "".join(f"{name}." for name in path[:-1])
    in_place = all(type(name) is str for name in path[:-1]) and shard.key.startswith(parent)
    flat.paths.setdefault(shard.key, (*path[:-1], shard.key[len(parent) :]) if in_place else (shard.key,))
    flat.shards.setdefault(shard.key, []).append(checked_shard(shard))


def _joined(path: Path, first: object, second: object) -> LocalTensor:
    if not (
        isinstance(first, LocalTensor)
        and isinstance(second, LocalTensor)
        and (first.dtype, first.shape) == (second.dtype, second.shape)
    ):
        raise CheckpointError(f"Two different things in the state have the key {path[-1]!r}. Give each its own.")
    held = dict(first.pieces)
    for box, data in second.pieces:
        if box not in held:
            first.pieces.append((box, data))
        elif not torch.equal(as_integers(held[box]), as_integers(data)):
            raise CheckpointError(
                f"The state holds {box} of {path[-1]!r} twice, with different values. If these belong to two "
                "models, pass each model itself under a name of its own."
            )
    return first


def _with_unique_keys(leaves: list[tuple[str, Path, Any]]) -> list[tuple[str, Path, Any]]:
    """The leaves, with a suffix on each key that is taken, as in `{"a.b": x, "a": {"b": y}}`. Paths stay unique."""
    taken = {key for key, _, _ in leaves}
    if len(taken) == len(leaves):
        return leaves
    keys: dict[Path, str] = {}
    seen = set()
    for key, path, _ in sorted(leaves, key=lambda leaf: repr(leaf[1])):
        keys[path] = next(k for n in itertools.count(2) if (k := f"{key}.#{n}") not in taken) if key in seen else key
        taken.add(keys[path])
        seen.add(key)
    return [(keys[path], path, value) for _, path, value in leaves]
