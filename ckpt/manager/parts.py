"""The objects that a manager looks after, as a state."""

from __future__ import annotations

from typing import Any

from ckpt.core.errors import CheckpointError
from ckpt.state.handler import Handled
from ckpt.state.handlers.dataloader import position_of
from ckpt.state.handlers.rng import RngHandler
from ckpt.state.tree import is_stateful, parts_of


def training_state(model: Any, optimizer: Any, lr_scheduler: Any, extra: Any, dataloader: Any) -> dict[str, Any]:
    state = {"model": model, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
    for name, part in state.items():
        items = parts_of(part)
        if (part is not None or name == "model") and not (items and all(map(is_stateful, items))):
            raise CheckpointError(
                f"{name} must have state_dict and load_state_dict, or be a list of such, not {part!r:.80}."
            )
    if extra is not None and not (isinstance(extra, dict | list) or is_stateful(extra)):
        raise CheckpointError(f"extra must be a dict, so that a load can fill it, not a {type(extra).__name__}.")
    # The generators come last, since restoring any of the others may draw from them.
    state |= {
        "extra": extra,
        "dataloader": None if dataloader is None else position_of(dataloader),
        "rng": Handled(None, RngHandler()),
    }
    return {name: part for name, part in state.items() if part is not None}
