"""Unties what a folder holds apart, as `from_pretrained` does. T5 always ties its head, but Flan-T5's is its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import as_integers
from ckpt.pipeline.slabs import read_box
from ckpt.state.libraries import Adaptation, Model
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.mapped import MappedCheckpoint

_SAMPLE = 4096


def untied(found: Adaptation, model: Model, checkpoint: Checkpoint, has_optimizer: bool) -> Adaptation:
    """The adaptation, with a change that unties each weight that differs from its twin in the folder.

    Only their beginnings are compared here. The load compares the others whole, and raises if they differ.
    """
    owners, firsts = dict(model.named_modules()), dict[int, str]()
    weights, notes, changes = dict(found.weights), list(found.notes), dict[str, Callable[[], None]]()
    for name, parameter in model.state_dict().items():
        if not isinstance(parameter, nn.Parameter) or name not in weights or not parameter.numel():
            continue
        first = firsts.setdefault(id(parameter), name)
        if weights[name] is weights[first] or weights[name][:2] != weights[first][:2]:
            continue
        pair, whole = (
            MappedCheckpoint(checkpoint, {"a": weights[first], "b": weights[name]}, prefix=""),
            weights[name].shape,
        )
        start = Box.whole(whole).blocks(max(_SAMPLE, parameter.numel() >> 10))[0]
        if torch.equal(*(as_integers(read_box(pair, key, start)) for key in "ab")):
            continue
        is_wrapped = any(isinstance(m, nn.parallel.DistributedDataParallel) for _, m in model.named_modules())
        if has_optimizer or is_wrapped or type(parameter) is not nn.Parameter:
            raise CheckpointError(
                f"{name!r} and {first!r} are tied here, but differ in {checkpoint.storage.url}. Nothing was loaded. "
                f"Untie them before you shard the model or build its optimizer: model.{name} = "
                f"torch.nn.Parameter(model.{name}.detach().clone())"
            )
        prefix, dot, attribute = name.rpartition(".")
        changes[name] = partial(
            _give_own, owners[prefix + dot], attribute, partial(read_box, pair, "b", Box.whole(whole))
        )
        weights[name] = weights[first]
        notes.append(
            f"{name!r} differs from {first!r} in the folder, so it was untied. Build the optimizer after this load."
        )
    return found._replace(weights=weights, notes=notes, changes=changes)


def _give_own(module: nn.Module, attribute: str, read: Callable[[], torch.Tensor]) -> None:
    tied = getattr(module, attribute)
    setattr(module, attribute, nn.Parameter(read().to(tied), tied.requires_grad))
