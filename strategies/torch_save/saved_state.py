"""The object in a `torch.save` file as the keys that ckpt would have saved the same state under."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ckpt.core import limits
from ckpt.core.compat.tensors import without_wrappers
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Name, Path
from ckpt.core.values import encode_value
from ckpt.strategies.torch_save import MODEL_NAMES
from ckpt.strategies.torch_save.pickled_shards import Wrapper
from ckpt.strategies.torch_save.rebuilt import QuantizedTensor, SparseTensor
from ckpt.strategies.torch_save.stored_tensor import StoredTensor

_TENSORS = (torch.Tensor, StoredTensor, Wrapper, SparseTensor, QuantizedTensor)
_GROUPS = "param_groups"


class SavedState:
    """The leaves of an unpickled tree. As in a save, a container that holds no tensor is one leaf."""

    def __init__(self, tree: Any) -> None:
        self.leaves: dict[str, tuple[Path, Any]] = {}
        self.tuples: list[Path] = []
        self._taken_apart: dict[int, tuple[object, bool]] = {}
        if _is_state_dict(tree) or isinstance(tree, nn.Module):
            tree = {"model": tree}
        elif not items_of(tree) and not isinstance(tree, dict):
            tree = {"value": tree}
        self._models = {
            name: _bare(item)
            for name, item in items_of(tree)
            if isinstance(name, str) and (isinstance(item, nn.Module) or _is_state_dict(item))
        }
        self._add_items(tree, (), "")

    def _add_items(self, container: Any, path: Path, prefix: str) -> None:
        if isinstance(container, tuple):
            self.tuples.append(path)
        is_optimizer = _is_optimizer(container)
        if is_optimizer:
            container = self._named(container)
        for index, item in items_of(container):
            at, key = (*path, name_in(container, index)), f"{prefix}{index}"
            is_whole = (is_optimizer and index == _GROUPS) or len(key) > limits.NAME_BYTES
            if is_whole or not self._is_taken_apart(item):
                while key in self.leaves:
                    key += f".#{len(self.leaves)}"
                self.leaves[key] = at, item
            else:
                self._add_items(
                    _bare(item) if isinstance(item, nn.Module) or _is_state_dict(item) else item, at, f"{key}."
                )

    def _is_taken_apart(self, value: Any) -> bool:
        if not isinstance(value, dict | list | tuple):
            return isinstance(value, nn.Module)
        if id(value) not in self._taken_apart:
            self._taken_apart[id(value)] = value, False  # The answer for a container that is met inside itself.
            has_tensors = any(isinstance(item, _TENSORS) or self._is_taken_apart(item) for _, item in items_of(value))
            answer = _is_optimizer(value) or (has_tensors and not _is_scheduler(value) and _has_plain_keys(value))
            self._taken_apart[id(value)] = value, answer
        return self._taken_apart[id(value)][1]

    def _named(self, optimizer: dict[str, Any]) -> dict[str, Any]:
        """The optimizer with names in the place of positions, if it was given them. It then fits any layout."""
        groups = optimizer[_GROUPS]
        positions = [position for group in groups for position in group["params"]]
        is_numbered = all(type(position) is int for position in positions) and optimizer["state"].keys() <= {*positions}
        if not (is_numbered and all("param_names" in group for group in groups)):
            return optimizer
        listed = _bare_names([name for group in groups for name in group["param_names"]])
        holders = [name for name, weights in self._models.items() if weights.keys() >= {*listed}]
        models = [name for name in MODEL_NAMES if name in holders][:1] or holders
        if len(models) != 1 or len({*listed}) != len(listed):
            return optimizer
        (model,), names = models, dict(zip(positions, listed, strict=True))
        prefix = "" if model == "model" else f"{model}."  # The parameters of any other module go by their whole keys.
        return {
            **optimizer,
            "state": {prefix + names[position]: fields for position, fields in optimizer["state"].items()},
            _GROUPS: [{**group, "params": [prefix + names[p] for p in group["params"]]} for group in groups],
        }


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and items of a dict, or the positions and items of a list or tuple. Anything else has none."""
    return value.items() if isinstance(value, dict) else [*enumerate(value)] if isinstance(value, list | tuple) else ()


def name_in(container: object, index: Any) -> Name:
    """The step of a path that leads to this key or position of a container."""
    if not isinstance(container, dict) or type(index) is str:
        return index  # type: ignore[no-any-return]
    encoded = encode_value(index, "a key")
    return (json.dumps([encoded.tree, encoded.raw.hex()]),)


def _has_plain_keys(container: Any) -> bool:
    try:
        encode_value(list(container) if isinstance(container, dict) else None, "a key")
    except CheckpointError:
        return False
    return True


def _is_state_dict(value: Any) -> bool:
    """Whether this is a module's. Besides tensors, that holds only extra state and a quantized module's settings."""
    if not isinstance(value, dict) or not all(type(name) is str for name in value):
        return False
    others = [name for name, item in value.items() if not isinstance(item, _TENSORS)]
    is_whole_model = all("_extra_state" in name or "_packed_params" in name for name in others)
    return len(others) < len(value) and (is_whole_model or hasattr(value, "_metadata"))


def _is_optimizer(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(state := value.get("state"), dict)
        and isinstance(groups := value.get(_GROUPS), list)
        and all(isinstance(fields, dict) for fields in state.values())
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    )


def _is_scheduler(value: Any) -> bool:
    """Whether this is a scheduler's state, which is loaded from one value even if its rates are tensors."""
    return isinstance(value, dict) and "last_epoch" in value and ("_last_lr" in value or "base_lrs" in value)


def _bare(model: Any) -> dict[str, Any]:
    """A module's state, under the names of the bare model. A module itself is what `allow_pickle` lets in."""
    weights = model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else model
    bare = dict(zip(_bare_names(list(weights)), weights.values(), strict=True))
    return bare if len(bare) == len(weights) else dict(weights)


def _bare_names(names: list[str]) -> list[str]:
    names = [without_wrappers(name) for name in names]
    is_data_parallel = all(name.startswith("module.") for name in names)
    return [name.removeprefix("module.") for name in names] if is_data_parallel else names
