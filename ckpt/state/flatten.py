"""A state as flat keys: this rank's tensors, on their own memory, and its values, encoded."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.core.memory import as_integers
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import MAX_DEPTH, Encoded, encode_value
from ckpt.state.adapters import accessors
from ckpt.state.objects import Objects
from ckpt.state.tensors import LocalTensor, TensorDescriber, is_tensor, memory
from ckpt.state.tree import PerRank, Placed, Whole, is_container, is_plain, is_stateful, items_of, step_into


@dataclass(slots=True)
class FlatState:
    paths: dict[str, Path] = field(default_factory=dict)
    tuples: list[Path] = field(default_factory=list)
    tensors: dict[str, LocalTensor] = field(default_factory=dict)
    shards: dict[str, list[ShardedTensor]] = field(default_factory=dict)
    """The caller's own shards, which say for themselves which replica is the main one."""
    values: dict[str, Encoded] = field(default_factory=dict)
    own_values: dict[str, Encoded] = field(default_factory=dict)
    containers: set[str] = field(default_factory=set)
    """The values that are dicts or sequences, and could be stored item by item."""


def flatten(state: object, itemized: Collection[Path] = ()) -> FlatState:
    """`itemized` are containers to store item by item, although on this rank they may hold no tensor."""
    flat, objects, describer = FlatState(), Objects(state), TensorDescriber()
    leaves: list[tuple[str, Path, Any]] = []
    placed: dict[Path, Any] = {}

    def visit(value: Any, path: Path, key: str) -> None:
        if isinstance(value, ShardedTensor):
            _add_shard(flat, value, path)
        elif is_tensor(value):
            leaves.append((key, path, value))
        elif isinstance(value, Placed):
            for at, item in value.items:
                placed[at] = _joined(at, placed[at], item) if at in placed else item
        elif len(path) > MAX_DEPTH:
            raise CheckpointError(f"Cannot save {key[:80]!r}: it contains itself or is nested too deeply.")
        elif adapter := objects.adapter(value, path):
            visit(adapter.export(path), path, key)
        elif is_container(value) and (not path or path in itemized or not is_plain(value)):
            if isinstance(value, tuple):
                flat.tuples.append(path)
            prefix = f"{key}." if path else ""
            for index, item in items_of(value):
                if type(index) is str and isinstance(item, torch.Tensor) and is_tensor(item):  # Most of a large state.
                    leaves.append((prefix + index, (*path, index), item))
                    continue
                visit(item, *step_into(value, index, path, key))
        else:
            if not path:
                raise CheckpointError(f"The state of a {type(state).__name__} is not a dict. Pass {{'name': object}}.")
            leaves.append((key, path, value))

    visit(state, (), "")
    visit = None  # type: ignore[assignment]  # It refers to itself, which would keep the leaves alive.
    leaves += [(".".join(map(str, path)), path, value) for path, value in placed.items()]
    for key, path, value in _with_unique_keys(leaves):
        if key in flat.shards:
            raise CheckpointError(f"{key!r} is both the key of a ShardedTensor and a place in the state. Rename one.")
        flat.paths[key] = path
        if is_tensor(value):
            flat.tensors[key] = describer.describe(value, key)
        elif isinstance(value, PerRank):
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


def _add_shard(flat: FlatState, shard: ShardedTensor, path: Path) -> None:
    """A shard is stored under its own key. It keeps its place in the tree only if that key says the same."""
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
    """`{"a.b": x}` and `{"a": {"b": y}}` have one key. The second gets a suffix, and is found again by its path."""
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
