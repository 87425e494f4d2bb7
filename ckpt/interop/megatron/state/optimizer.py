"""The optimizer of a Megatron model. Its state is laid out like the weights, so it loads into any layout and kind."""

from __future__ import annotations

from typing import Any

import torch

from ckpt.interop.megatron.state.classes import is_a, listed
from ckpt.interop.megatron.state.model import MegatronModels
from ckpt.interop.megatron.state.optimizer_load import OptimizerLoad
from ckpt.interop.megatron.state.optimizer_save import OptimizerSave
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import Placed


class MegatronOptimizerHandler:
    """Stores `state.<field>.<key>` as Megatron does, with the masters as the field "param"."""

    def matches(self, obj: Any, context: StateContext) -> bool:
        optimizers = listed(obj)
        return bool(optimizers) and all(is_a(o, "MegatronOptimizer") or _steps_a_model(o, context) for o in optimizers)

    def export(self, obj: Any, context: StateContext) -> Placed:
        return OptimizerSave(obj, context).export(context)

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        return OptimizerLoad(obj, context).prepare(context)


def _steps_a_model(optimizer: object, context: StateContext) -> bool:
    """Whether it is a plain torch optimizer of a Megatron model in the state."""
    if not isinstance(optimizer, torch.optim.Optimizer) or not (models := context.shared(MegatronModels).by_path):
        return False
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return any(id(p) in own for model in models.values() for chunk in model.chunks for p in chunk.parameters())
