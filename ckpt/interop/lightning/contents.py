"""Lightning's checkpoint, which is a dict that its hooks may have changed, as a state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.values import encode_value
from ckpt.manager.metrics import checked_metadata
from ckpt.state.handler import Handled, Restore
from ckpt.state.handlers.modules import ModuleHandler
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tensors import SMALL_BYTES, is_tensor
from ckpt.state.tree import Branch, Whole, leaves_of

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_NOT_STORED = ("state_dict", "optimizer_states", "hparams_type", "datamodule_hparams_type")
WITHHELD = (
    "ckpt loads the optimizers in place, so on_load_checkpoint cannot see or edit their states. Change the optimizers "
    "themselves, in on_train_start."
)


class Withheld:
    """Stands for an optimizer's state in a loaded checkpoint, and tells a hook that looks into it what to do."""

    def __getitem__(self, *_: object) -> NoReturn:
        raise CheckpointError(WITHHELD)

    __setitem__ = __delitem__ = __getitem__


class Tree:
    """Handles a tree for which there is no template. After a load, `loaded` has it, with new tensors."""

    def __init__(self) -> None:
        self.loaded: Any = None

    def export(self, tree: Mapping[str, Any], context: StateContext) -> Branch:
        return Branch({name: _stored(item) for name, item in tree.items()})

    def prepare(self, _: object, context: LoadContext) -> Restore:
        loaded = context.load(None)
        return lambda: setattr(self, "loaded", loaded())


class _Edited(ModuleHandler):
    """Stores what a hook has made of a module's state dict. The module still names its optimizers' parameters."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = weights

    def export(self, obj: Any, context: StateContext) -> Branch:
        return Branch(self._weights)


def model_in(checkpoint: Mapping[str, Any], model: Any, given: Mapping[str, Any]) -> object:
    """What to store as the model: itself, unless a hook has edited its state dict, which was `given` before."""
    weights = checkpoint.get("state_dict", {})
    is_same = weights.keys() == given.keys() and all(weights[name] is item for name, item in given.items())
    return model if is_same else Handled(model, _Edited(weights))


def rest_of(checkpoint: Mapping[str, Any]) -> Handled:
    """All but the weights, the optimizers and the loaders' states, which are stored apart."""
    rest = {name: item for name, item in checkpoint.items() if name not in _NOT_STORED}
    for name in filter(rest.__contains__, _HYPERPARAMETERS):
        rest[name] = {key: _as_value(item) for key, item in rest[name].items()}
    return Handled(rest, Tree())


def _stored(item: Any) -> Any:
    """An item as one value, unless it holds large tensors. Ranks may differ in a value's keys, such as best paths."""
    if not any(is_tensor(leaf) and _is_large(leaf) for _, _, leaf in leaves_of(item)):
        return Whole(item)
    return Branch({name: _stored(inner) for name, inner in item.items()}) if type(item) is dict else item


def _is_large(tensor: Any) -> bool:
    return type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.nbytes > SMALL_BYTES


def _as_value(hyperparameter: object) -> object:
    """A hyperparameter as it is stored: its fields or its text, if only a pickle could hold it. No resume needs it."""
    try:
        encode_value(hyperparameter, "")
    except CheckpointError:
        return checked_metadata(hyperparameter)
    return hyperparameter
