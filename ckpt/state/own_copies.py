"""Each rank's own shards of a tensor whose holders disagree, which only a job's last save stores.

The tensor is stored as usual, from one holder of each box. Beside it is a value for each rank, `<key>.#own`, with the
offset and the data of each of that rank's boxes.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpt.core.box import Box
from ckpt.core.manifest import Manifest
from ckpt.core.values import encode_value
from ckpt.state.flatten import FlatState
from ckpt.state.tensors import LocalTensor

if TYPE_CHECKING:
    from ckpt.state.load_walk import LoadWalk

_SUFFIX = ".#own"


def with_own_copies(flat: FlatState, keys: Collection[str]) -> FlatState:
    paths, values = dict(flat.paths), dict(flat.own_values)
    for key in (key for key in flat.paths if key in keys):
        # It stays in its part of the state, and out of the containers that a handler builds from the checkpoint.
        paths[key + _SUFFIX] = (*flat.paths[key][:-1][:1], key + _SUFFIX)
        values[key + _SUFFIX] = encode_value([(box.offset, data) for box, data in flat.pieces(key)], key)
    return replace(flat, paths=paths, own_values=values)


def is_own_copy(key: str, manifest: Manifest) -> bool:
    return key.endswith(_SUFFIX) and key in manifest.values and key.removesuffix(_SUFFIX) in manifest.tensors


def prefer_own_copies(walk: LoadWalk) -> None:
    """Have the load put this rank's own shards over the common ones, or warn if it is laid out otherwise."""
    manifest = walk.saved.manifest
    for name in (name for name in manifest.values if is_own_copy(name, manifest)):
        key = name.removesuffix(_SUFFIX)
        walk.claimed.add(name)
        if not (wanted := [shard for shard in walk.items.shards if shard.key == key]):
            continue
        rank = walk.live.ranks.rank
        is_own = walk.live.ranks.size == manifest.world_size and manifest.values[name].holder_for(rank) == rank
        own = {Box(offset, tuple(data.shape)): data for offset, data in (walk.read_value(name) if is_own else ())}
        if all(shard.box in own for shard in wanted):
            for shard in wanted:
                target = LocalTensor(shard.dtype, shard.box.shape, [(Box.whole(shard.box.shape), shard.view())])
                walk.items.add_loaded(key, target, own[shard.box])
        else:
            message = f"{key!r} differed between the ranks that saved it. In this layout all get the first one's copy."
            walk.warnings[message] = None
