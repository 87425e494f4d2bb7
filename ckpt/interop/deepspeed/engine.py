"""The insides of a DeepSpeed engine: where its masters lie, and how the weights that it computes with follow them."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from ckpt.core.errors import CheckpointError
from ckpt.core.memory import storage_address
from ckpt.interop.trainers.host import Host
from ckpt.state.handlers.parameters import FlatRange
from ckpt.strategies.trainers.zero import COUNTERS, LOSS_SCALE

HOST = Host("deepspeed", "0.20")

_STAGE_3, _PER_PARAMETER, _NO_OPTIMIZER = (
    "DeepSpeedZeroOptimizer_Stage3",
    "FP16_UnfusedOptimizer",
    "DeepSpeedZeRoOffload",
)
_IN_A_ROW = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
}
"""For stages 1 and 2, the attributes with each group's parameters, their flat buffer, and this rank's masters."""
_NEEDED = {
    **{kind: (*names, "real_dp_process_group", "update_lp_params") for kind, names in _IN_A_ROW.items()},
    _STAGE_3: (
        *("fp16_groups", "fp32_partitioned_groups_flat", "sub_group_to_group_id"),
        *("checkpoint_event_prologue", "checkpoint_event_epilogue"),
    ),
    _PER_PARAMETER: ("fp16_groups", "fp32_groups"),
    _NO_OPTIMIZER: ("partition_all_parameters",),
}


class Place(NamedTuple):
    """The tensor that has the true values of this rank's part of a parameter, and where in it they lie."""

    tensor: torch.Tensor
    range: FlatRange


class Engine:
    """A view of one DeepSpeed engine. Building it raises if the engine runs in a mode that ckpt cannot save."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._outer = engine, engine.optimizer
        self._kind = type(self._outer).__name__ if is_deepspeeds(self._outer) else ""
        if mode := self._unsupported_mode():
            raise CheckpointError(
                f"ckpt cannot save or load a DeepSpeed engine with {mode}. Turn that off, or use the engine's own "
                "save_checkpoint and load_checkpoint."
            )
        HOST.require_attributes(self._outer, _NEEDED.get(self._kind, ()))

    @staticmethod
    def of(module: nn.Module) -> Engine | None:
        """The engine in a module, or the one that trains it: a load into the bare model must reach the masters too."""
        if (inside := next(filter(is_engine, module.modules()), None)) is not None:
            return Engine(inside)
        marked = next((p for p in module.parameters() if vars(p).keys() & {"_hp_mapping", "_z3_optimizer"}), None)
        engines = (
            [one for one in gc.get_objects() if issubclass(type(one), DeepSpeedEngine)] if marked is not None else []
        )
        return next((Engine(engine) for engine in engines if _trains(engine, marked)), None)

    def has(self, optimizer: object) -> bool:
        """Whether this is the engine's optimizer, what is inside that, or Accelerate's wrapper around it."""
        candidates = (optimizer, getattr(optimizer, "optimizer", optimizer))
        return any(one is own for one in candidates for own in (self._outer, self._inner))

    def optimizer_and_scheduler(self) -> tuple[Any, Any]:
        return None if self._kind == _NO_OPTIMIZER else self._outer, self._engine.lr_scheduler

    def masters(self) -> dict[torch.Tensor, Place]:
        """Where the master copy lies, for each parameter that trains through one."""
        return dict(self._masters())

    def drop_gathered(self) -> None:
        if self._kind == _STAGE_3:
            self._outer.checkpoint_event_prologue()
        elif self._kind == _NO_OPTIMIZER:
            self._outer.partition_all_parameters()

    @torch.no_grad()
    def follow_masters(self) -> None:
        """Copy the masters into the weights, as the end of an optimizer's step does. All ranks call it together."""
        if self._kind in _IN_A_ROW:
            self._outer.update_lp_params()
            return
        for parameter, (master, where) in self._masters():
            weights = getattr(parameter, "ds_tensor", parameter)
            weights.copy_(master.view(-1).narrow(0, where.position, weights.numel()).view_as(weights))
        if self._kind == _STAGE_3:
            self._outer.checkpoint_event_epilogue()

    @contextlib.contextmanager
    def inner_optimizer(self) -> Iterator[Any]:
        """The optimizer that steps the masters. Stage 3 lists them in its groups only while it needs to."""
        groups = self._inner.param_groups if self._kind == _STAGE_3 else []
        for flat, master in enumerate(self._outer.fp32_partitioned_groups_flat if groups else ()):
            groups[self._outer.sub_group_to_group_id[flat]]["params"].append(master)
        try:
            yield self._inner
        finally:
            for group in self._inner.param_groups if groups else ():
                group["params"] = []

    def progress(self) -> dict[str, Any]:
        return {name: getattr(owner, name) for name, owner in self._counters().items()}

    def set_progress(self, saved: dict[str, Any]) -> None:
        for name, owner in self._counters().items():
            setattr(owner, name, saved.get(name, getattr(owner, name)))

    @property
    def _inner(self) -> Any:
        return getattr(self._outer, "optimizer", None) if self._kind else self._outer

    def _counters(self) -> dict[str, object]:
        scaler = getattr(self._outer, "loss_scaler", None) or getattr(self._outer, "loss_scale_config", None)
        is_dynamic = getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False)
        scale = [name for name in LOSS_SCALE if is_dynamic and hasattr(scaler, name)]
        return dict.fromkeys(COUNTERS, self._engine) | dict.fromkeys(scale, scaler)

    def _masters(self) -> Iterator[tuple[torch.Tensor, Place]]:
        outer = self._outer
        if self._kind in _IN_A_ROW:
            groups = zip(
                *(getattr(outer, name) for name in (*_IN_A_ROW[self._kind], "real_dp_process_group")), strict=False
            )
            for parameters, flat, master, group in groups:
                low = dist.get_rank(group) * master.numel()
                for parameter in parameters:
                    if storage_address(parameter) != storage_address(flat):
                        raise CheckpointError("DeepSpeed has offloaded the model. Call engine.reload_states() first.")
                    begin = parameter.storage_offset() - flat.storage_offset()
                    start, stop = max(begin, low), min(begin + parameter.numel(), low + master.numel())
                    yield parameter, Place(master, FlatRange(start - low, start - begin, max(stop - start, 0)))
        elif self._kind == _STAGE_3:
            for parameters, master in zip(outer.fp16_groups, outer.fp32_partitioned_groups_flat, strict=True):
                position = 0
                for parameter in parameters:
                    yield parameter, Place(master, partition_of(parameter).range._replace(position=position))
                    position += parameter.ds_tensor.numel()
        elif self._kind == _PER_PARAMETER:
            for parameters, masters in zip(outer.fp16_groups, outer.fp32_groups, strict=True):
                for parameter, master in zip(parameters, masters, strict=True):
                    yield parameter, Place(master, FlatRange(0, 0, master.numel()))

    def _unsupported_mode(self) -> str | None:
        engine, outer = self._engine, self._outer
        zero = engine.config.get("zero_optimization") if isinstance(engine.config, dict) else None
        zero = zero if isinstance(zero, dict) else {}
        offloads = [zero.get(name) or {} for name in ("offload_optimizer", "offload_param")]
        modes = {
            "pipeline parallelism": engine.pipeline_parallelism,
            "tensor parallelism": engine.mp_world_size > 1,
            "DeepSpeed's own MoE layers": engine.has_moe_layers,
            "offloading to NVMe": any(offload.get("device") == "nvme" for offload in offloads),
            "an optimizer that is offloaded in part": offloads[0].get("ratio", 1) != 1,
            "quantized partitions": zero.get("zero_quantized_nontrainable_weights"),
            "ZenFlow": zero.get("zenflow"),
            "Muon": any(group.get("use_muon") for group in getattr(outer, "param_groups", ())),
            f"a {self._kind}": self._kind and self._kind not in _NEEDED,
        }
        return next((mode for mode, is_on in modes.items() if is_on), None)


def is_engine(module: object) -> bool:
    return isinstance(module, DeepSpeedEngine)


def is_deepspeeds(optimizer: object) -> bool:
    """Whether this is one of the wrappers that an engine puts around its optimizer."""
    return type(optimizer).__module__.startswith("deepspeed.runtime.")


def is_partitioned(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def partition_of(parameter: Any) -> Place:
    """This rank's part of a parameter that stage 3 has partitioned."""
    share = parameter.ds_tensor.numel()
    start = dist.get_rank(parameter.ds_process_group) * share
    return Place(parameter.ds_tensor, FlatRange(0, start, max(min(share, parameter.ds_numel - start), 0)))


def shape_of(parameter: torch.Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def _trains(engine: Any, parameter: Any) -> bool:
    """Whether this engine trains the parameter. One that has been replaced may live on, and still hold the model."""
    optimizer = vars(engine).get("optimizer")
    if "_z3_optimizer" in vars(parameter):
        return parameter._z3_optimizer is optimizer
    flats = getattr(optimizer, _IN_A_ROW[kind][1]) if (kind := type(optimizer).__name__) in _IN_A_ROW else ()
    return storage_address(parameter) in map(storage_address, flats)
