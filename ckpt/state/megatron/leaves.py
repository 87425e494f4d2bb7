"""The leaves of a sharded state dict. Each is stored under its own key, wherever it lies in the state."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.core.shard import is_main_replica
from ckpt.state.adapters import Adapter, Restore
from ckpt.state.megatron.classes import is_a, is_leaf
from ckpt.state.megatron.masters import Masters
from ckpt.state.megatron.meaning import MEANING
from ckpt.state.megatron.pieces import Piece, is_view_of, leaves_in
from ckpt.state.tree import Placed, Whole

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

CHUNK_NAME = re.compile(r"model\d*")
_MODEL_PARTS = ("embedding", "decoder", "output_layer", "mtp")


class LeafAdapter(Adapter):
    """Under "model", or "model0" and so on as Megatron's loop calls its chunks, a key gets the prefix "model"."""

    def __init__(self, leaf: Any, masters: Masters) -> None:
        self._leaf, self._masters = leaf, masters

    def export(self, path: Path) -> Placed:
        return Placed(export_leaf(self._leaf, _parent(path)))

    def prepare(self, target: Target, place: Place) -> Restore:
        restore = prepare_leaf(self._leaf, target, _parent(place.path), place.chosen)
        if restore is None:
            return lambda: None
        target.claimed.add(f"model.{MEANING}")  # A sharded state dict has nothing to compare it with.
        data = getattr(self._leaf, "data", None)
        self._masters.loaded.add(id(data))

        def complete() -> None:
            restore()
            self._masters.follow_or_warn(data, target)

        return complete


def plain_state_dict(sharded_state_dict: Any) -> Any:
    """The same nesting with the data of each leaf, as Megatron's `load_state_dict` methods take it."""
    tree = sharded_state_dict
    if isinstance(tree, dict):
        return {name: plain_state_dict(item) for name, item in tree.items()}
    if isinstance(tree, list):
        return [plain_state_dict(item) for item in tree]
    if is_a(tree, "LocalNonpersistentObject"):
        return tree.unwrap()
    return tree.data if is_leaf(tree) else tree


def export_leaf(leaf: Any, parent: Path) -> list[tuple[Path, object]]:
    if is_a(leaf, "ShardedTensorFactory"):
        return [item for built in leaves_in(leaf.build()) for item in export_leaf(built, parent)]
    if is_a(leaf, "ShardedTensor"):
        return [((*parent, leaf.key), Piece.of(leaf).local())]
    if is_a(leaf, "ShardedObject") and is_main_replica(leaf.replica_id):
        data = leaf.data.getvalue() if isinstance(leaf.data, io.BytesIO) else leaf.data
        return [((*parent, leaf.unique_key), Whole(data))]
    return []


def prepare_leaf(leaf: Any, target: Target, parent: Path, chosen: bool) -> Callable[[], object] | None:
    """Tell the target what to read, and return what completes the leaf. None if it is not being loaded."""
    if is_a(leaf, "LocalNonpersistentObject"):
        return None
    if is_a(leaf, "ShardedTensorFactory"):
        return _prepare_factory(leaf, target, parent, chosen)
    is_object = is_a(leaf, "ShardedObject")
    name = leaf.unique_key if is_object else leaf.key
    own = _key(parent, name)
    if not (chosen or target.selection.covers(own)):
        return None
    target.selected.update(target.selection.matching(own))
    key = saved_key(target, parent, name)
    if not is_object:
        leaf.init_data("cpu")
        Piece.of(leaf).want(target, key)
        return lambda: None
    if key not in target.saved.manifest.values:
        if not is_blank_extra_state(leaf):
            target.missing.append(key)
        return None
    loaded = target.read_value(key)
    if isinstance(leaf.data, io.BytesIO) and isinstance(loaded, bytes):
        loaded = io.BytesIO(loaded)
    return lambda: setattr(leaf, "data", loaded)


def saved_key(target: Target, parent: Path, name: str) -> str:
    """Megatron's own checkpoints have no prefix, and neither has a sharded state dict that was the whole state."""
    manifest, own = target.saved.manifest, _key(parent, name)
    others: dict[Path, list[str]] = {(): [f"model.{name}"], ("model",): [name]}  # A critic is not the model.
    keys = (own, *others.get(parent, ()))
    key = next((k for k in keys if k in manifest.tensors or k in manifest.values), own)
    if key == name and parent and target.selection.covers(".".join(map(str, parent))):
        target.selection.widen(_MODEL_PARTS)  # So that the weights which this model lacks are still unexpected.
    return key


def is_blank_extra_state(leaf: Any) -> bool:
    """Which modules have an extra state differs between layer specs, and mostly there is nothing in it."""
    if not (is_a(leaf, "ShardedObject") and leaf.key.endswith("_extra_state")):
        return False
    return leaf.data is None or (isinstance(leaf.data, torch.Tensor) and not leaf.data.numel())


def _prepare_factory(factory: Any, target: Target, parent: Path, chosen: bool) -> Callable[[], object] | None:
    if factory.data is None:
        raise CheckpointError(f"The ShardedTensorFactory {factory.key!r} has no data to load into. Give it a tensor.")
    built = factory.build()
    leaves = [leaf for leaf in leaves_in(built) if is_leaf(leaf)]
    restorers = [restore for leaf in leaves if (restore := prepare_leaf(leaf, target, parent, chosen))]

    @torch.no_grad()
    def merge() -> None:
        for restore in restorers:
            restore()
        if not all(isinstance(leaf.data, torch.Tensor) and is_view_of(leaf.data, factory.data) for leaf in leaves):
            factory.data.copy_(factory.merge_fn(plain_state_dict(built)))

    return merge if restorers else None


def _parent(path: Path) -> Path:
    return ("model",) if len(path) > 1 and isinstance(path[0], str) and CHUNK_NAME.fullmatch(path[0]) else ()


def _key(parent: Path, name: str) -> str:
    return ".".join(map(str, (*parent, name)))
