"""Registers the handlers through which an engine's model and optimizer are stored as they would be under FSDP."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ckpt.core.box import Shape
from ckpt.core.errors import CheckpointError
from ckpt.interop.deepspeed.engine import Engine, is_deepspeeds, is_engine, is_partitioned, partition_of, shape_of
from ckpt.state.handler import Restore, register_handler
from ckpt.state.handlers.optimizers import OptimizerHandler, OptimizerRestore
from ckpt.state.handlers.parameters import PARTITIONERS, FlatRange
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tensors import LocalTensor
from ckpt.state.tree import Branch, Whole


class ZeroModule:
    """A module whose weights are its masters. What the engine computes with is always those, rounded."""

    def __init__(self, module: nn.Module, engine: Engine | None) -> None:
        self._module, self._engine = module, engine
        self._masters = engine.masters() if engine else {}
        self._places = {p: partition_of(p) for p in module.parameters() if is_partitioned(p)} | self._masters

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor, Shape, FlatRange | None]]:
        names: dict[torch.Tensor, list[str]] = {}
        for name, parameter in self._module.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        for tensor, own in names.items():
            stepped, where = self._masters.get(tensor, (tensor, None))
            yield from ((name, stepped, shape_of(tensor), where) for name in own)

    def state_dict(self) -> dict[str, Any]:
        views = {id(p): where.view(tensor, shape_of(p)) for p, (tensor, where) in self._places.items()}
        return {name: views.get(id(item), item) for name, item in self._module.state_dict(keep_vars=True).items()}

    def reshard(self) -> None:
        if self._engine:
            self._engine.drop_gathered()

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        rest = {name: item for name, item in state.items() if not isinstance(item, LocalTensor)}
        self._module.load_state_dict(rest, strict=False)
        if self._engine:
            self._engine.follow_masters()


class DeepSpeed:
    """Finds the modules that DeepSpeed trains or has partitioned, and an engine's optimizer and scheduler."""

    is_engine = staticmethod(is_engine)

    def view(self, module: nn.Module) -> ZeroModule | None:
        engine = Engine.of(module)
        return ZeroModule(module, engine) if engine or any(map(is_partitioned, module.parameters())) else None

    def optimizer_and_scheduler(self, model: object) -> tuple[Any, Any] | None:
        inside = filter(is_engine, model.modules() if isinstance(model, nn.Module) else ())
        return next((Engine(engine).optimizer_and_scheduler() for engine in inside), None)


class ZeroOptimizerHandler:
    """Stores an engine's optimizer like any other, with the engine's counters and loss scale under "deepspeed"."""

    def matches(self, obj: Any, context: StateContext) -> bool:
        if not hasattr(type(obj), "step") or isinstance(obj, nn.Module) or not hasattr(obj, "param_groups"):
            return False
        return is_deepspeeds(obj) or any(engine.has(obj) for engine in context.shared(_engines))

    def export(self, obj: Any, context: StateContext) -> object:
        with (engine := _engine_of(obj, context)).inner_optimizer() as inner:
            tree: Any = OptimizerHandler().export(inner, context)
        return Branch(tree, deepspeed=Whole(engine.progress()))

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        with (engine := _engine_of(obj, context)).inner_optimizer() as inner:
            if (restore := OptimizerHandler().prepare(inner, context)) is None:
                return None
        at = context.child("deepspeed")
        progress = at.value_of() if at.has_value() else {"global_steps": context.saved.manifest.step or 0}

        def restore_all() -> None:
            with engine.inner_optimizer():
                restore()
            engine.set_progress(progress if at.is_selected else {})

        origins = getattr(restore, "origins", {})
        return OptimizerRestore(restore_all, origins | {obj: origins.get(inner, ())})


def _engines(context: StateContext) -> list[Engine]:
    return list(filter(None, map(Engine.of, context.modules())))


def _engine_of(optimizer: object, context: StateContext) -> Engine:
    for engine in context.shared(_engines):
        if engine.has(optimizer):
            return engine
    raise CheckpointError(
        f"{context.key!r} is DeepSpeed's, and has no names without its engine. Put that in the state."
    )


PARTITIONERS.add(DeepSpeed())
register_handler(ZeroOptimizerHandler())
