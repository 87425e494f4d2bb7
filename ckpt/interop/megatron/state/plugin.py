"""Importing this registers all that a save or a load needs to know of Megatron."""

from __future__ import annotations

from typing import Any

from ckpt.interop.megatron.state.classes import is_a
from ckpt.interop.megatron.state.leaves import LeafHandler
from ckpt.interop.megatron.state.model import ModelHandler
from ckpt.interop.megatron.state.optimizer import MegatronOptimizerHandler
from ckpt.interop.megatron.state.run import MegatronRun
from ckpt.interop.megatron.state.stepped import unchained
from ckpt.interop.megatron.state.streams import GlobalStreams, TrackerHandler
from ckpt.pipeline.overlap import OPTIMIZER_WRAPPERS
from ckpt.pipeline.pretrained import RUN_VIEWS
from ckpt.state.handler import register_handler
from ckpt.state.handlers.rng import RANDOM_STREAMS
from ckpt.state.handlers.stateful import StatefulHandler
from ckpt.state.live import StateContext


class ParamSchedulerHandler(StatefulHandler):
    """Handles the learning rate scheduler, whose `load_state_dict` adds the saved steps to those it has taken."""

    def matches(self, obj: Any, context: StateContext) -> bool:
        return is_a(obj, "OptimizerParamScheduler")

    def set_state(self, obj: Any, state: Any) -> None:
        obj.num_steps = 0
        obj.load_state_dict(state)


for _handler in (MegatronOptimizerHandler(), ModelHandler(), TrackerHandler(), ParamSchedulerHandler(), LeafHandler()):
    register_handler(_handler)
RUN_VIEWS.add(MegatronRun.of)
RANDOM_STREAMS.add(GlobalStreams())
OPTIMIZER_WRAPPERS.add(lambda optimizer: unchained(optimizer) if is_a(optimizer, "MegatronOptimizer") else None)
