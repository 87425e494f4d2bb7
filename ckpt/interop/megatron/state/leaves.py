"""The leaves of a sharded state dict. Each is stored under its own key, wherever it lies in the state."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from typing import Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.core.shard import is_main_replica
from ckpt.interop.megatron.state.classes import is_a, is_leaf
from ckpt.interop.megatron.state.masters import Masters
from ckpt.interop.megatron.state.meaning import MEANING
from ckpt.interop.megatron.state.pieces import Piece, is_view_of, leaves_in
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import Placed, Whole

CHUNK_NAME = re.compile(r"model\d*")
_MODEL_PARTS = ("embedding", "decoder", "output_layer", "mtp")


class LeafHandler:
    """Handles one leaf. Under "model", or "model0" and so on as Megatron calls its chunks, its key gets that prefix."""

    has_own_keys = True

    def matches(self, obj: Any, context: StateContext) -> bool:
        return is_leaf(obj)

    def export(self, obj: Any, context: StateContext) -> Placed:
        return Placed(export_leaf(obj, _parent(context.path)))

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        if (restore := prepare_leaf(obj, context, _parent(context.path))) is None:
            return None
        context.ignore([f"model.{MEANING}"])  # A sharded state dict has nothing to compare it with.
        data, masters = getattr(obj, "data", None), context.shared(Masters.of_state)
        masters.note_loaded(data)

        def restore_with_masters() -> None:
            restore()
            masters.follow_or_warn(data, context)

        return restore_with_masters


def plain_state_dict(sharded_state_dict: Any) -> Any:
    """Turn a sharded state dict that a load has filled into what Megatron's `load_state_dict` methods take.

    Args:
        sharded_state_dict: Dicts and lists of Megatron's sharded tensors, factories and objects.

    Returns:
        The same nesting, with the data of each leaf in its place. Nothing is copied.
    """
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


def prepare_leaf(leaf: Any, context: LoadContext, parent: Path) -> Callable[[], object] | None:
    """Tell the context what to read, and return what completes the leaf. None if it is not being loaded."""
    if is_a(leaf, "LocalNonpersistentObject"):
        return None
    if is_a(leaf, "ShardedTensorFactory"):
        return _prepare_factory(leaf, context, parent)
    is_object = is_a(leaf, "ShardedObject")
    name = leaf.unique_key if is_object else leaf.key
    own = _key(parent, name)
    if not (context.selects(own) or context.is_selected):
        return None
    key = saved_key(context, parent, name)
    if not is_object:
        leaf.init_data("cpu")
        Piece.of(leaf).want(context, key)
        return lambda: None
    if key not in context.saved.manifest.values:
        if not is_blank_extra_state(leaf):
            context.report_missing(key)
        return None
    loaded = context.read_value(key)
    if isinstance(leaf.data, io.BytesIO) and isinstance(loaded, bytes):
        loaded = io.BytesIO(loaded)
    return lambda: setattr(leaf, "data", loaded)


def saved_key(context: LoadContext, parent: Path, name: str) -> str:
    """A leaf's key in the checkpoint. It has no prefix in Megatron's own, or if its dict was the whole state."""
    manifest, own = context.saved.manifest, _key(parent, name)
    others: dict[Path, list[str]] = {(): [f"model.{name}"], ("model",): [name]}  # A critic is not the model.
    keys = (own, *others.get(parent, ()))
    key = next((k for k in keys if k in manifest.tensors or k in manifest.values), own)
    if key == name and parent and context.selects(".".join(map(str, parent))):
        context.select_also(_MODEL_PARTS)
    return key


def is_blank_extra_state(leaf: Any) -> bool:
    """Whether it is an empty extra state. Those are left out, since layer specs differ in which modules have one."""
    if not (is_a(leaf, "ShardedObject") and leaf.key.endswith("_extra_state")):
        return False
    return leaf.data is None or (isinstance(leaf.data, torch.Tensor) and not leaf.data.numel())


def _prepare_factory(factory: Any, context: LoadContext, parent: Path) -> Callable[[], object] | None:
    if factory.data is None:
        raise CheckpointError(f"The ShardedTensorFactory {factory.key!r} has no data to load into. Give it a tensor.")
    built = factory.build()
    leaves = [leaf for leaf in leaves_in(built) if is_leaf(leaf)]
    restorers = [restore for leaf in leaves if (restore := prepare_leaf(leaf, context, parent))]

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
