"""The objects that a manager looks after, as a state."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import xxhash
from torch import nn

from ckpt.core.errors import CheckpointError, CheckpointWarning, enumerate_some
from ckpt.core.manifest import Manifest
from ckpt.core.memory import bytes_of, local_of, sample, storage_address
from ckpt.pipeline.matching import LoadReport
from ckpt.state.handler import Handled
from ckpt.state.handlers.dataloader import position_of
from ckpt.state.handlers.parameters import PARTITIONERS
from ckpt.state.handlers.rng import RngHandler
from ckpt.state.renaming import Rename, renamer
from ckpt.state.saved import SavedTree
from ckpt.state.tree import is_stateful, parts_of
from ckpt.strategies.megatron.load import is_of_megatron
from ckpt.strategies.torch_save import STEP_NAMES

log = logging.getLogger("ckpt")


def training_state(model: Any, optimizer: Any, lr_scheduler: Any, extra: Any, dataloader: Any) -> dict[str, Any]:
    """The state that a manager saves and loads: each object that it was given, under its fixed name."""
    for own in filter(None, (partitioner.optimizer_and_scheduler(model) for partitioner in PARTITIONERS.parts())):
        optimizer, lr_scheduler = own[0] if optimizer is None else optimizer, lr_scheduler or own[1]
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


def parts_left_out(manifest: Manifest, state: dict[str, Any], rename: Rename, log_them: bool) -> list[str]:
    """The parts that a checkpoint has, and the manager was not given. Of one that is partly renamed, the other keys."""
    others = {key: str(path[0]) for path, key in SavedTree(manifest).key_at.items() if path[0] not in state}
    new_name = renamer(rename or {})
    taken = {key: part for key, part in others.items() if new_name(key).partition(".")[0] in state}
    partly = set(taken.values())
    left_out = sorted({key if part in partly else part for key, part in others.items() if key not in taken})
    unused = [name for name in left_out if name not in STEP_NAMES or manifest.step is None]
    if unused and log_them and not is_of_megatron(manifest):  # Its keys are not by parts.
        log.warning("Not restored, since this manager was not given it: %s.", enumerate_some(unused))
    return left_out


def warn_of_no_step(url: str) -> None:
    warnings.warn(
        f"{url} does not say which step it is, so the count starts at 0. To go on from another number, pass that to "
        "save() if resume() has returned 0, and begin the loop there.",
        CheckpointWarning,
        stacklevel=4,
    )


def warn_of_casts(report: LoadReport) -> None:
    if report.casts:
        key, (saved, here) = next(iter(report.casts.items()))
        message = f"{len(report.casts)} tensors were cast on loading, such as {key!r} from {saved} to {here}."
        warnings.warn(message, CheckpointWarning, stacklevel=4)


def warn_of_resizing(report: LoadReport) -> None:
    """Warn of the tensors that `resize=` has loaded in part, since a resume returns no report that would show them."""
    if report.resized:
        changes = (f"{key} from {saved} to {here}" for key, (saved, here) in report.resized.items())
        warnings.warn(f"Only the overlap was loaded of {enumerate_some(changes)}.", CheckpointWarning, stacklevel=4)


def sample_of_weights(model: Any) -> bytes:
    """A digest of some elements of each of this rank's parameters, which a training step changes."""
    digest = xxhash.xxh3_64()
    for parameter in (p for part in parts_of(model) if isinstance(part, nn.Module) for p in part.parameters()):
        local = local_of(parameter)
        if local.numel() and storage_address(local):
            digest.update(bytes_of(sample(local.detach())))
    return digest.digest()
