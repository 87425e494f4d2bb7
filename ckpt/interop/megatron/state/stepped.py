"""The tensors that Megatron's optimizers step, and the state that they keep for each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ckpt.core.errors import CheckpointError
from ckpt.interop.megatron.state.classes import is_a
from ckpt.state.handlers.parameters import FlatRange


class Stepped(NamedTuple):
    """A tensor that a torch optimizer steps: a parameter, its fp32 master, or this rank's range of either."""

    part: Any
    group: dict[str, Any]
    tensor: torch.Tensor
    parameter: torch.Tensor
    held: FlatRange | None

    @property
    def optimizer(self) -> Any:
        return _inner(self.part)

    @property
    def is_master(self) -> bool:
        return self.tensor.dtype != self.parameter.dtype


def links_of(optimizer: Any) -> list[Any]:
    if is_a(optimizer, "ChainedOptimizer"):
        return [part for link in optimizer.chained_optimizers for part in links_of(link)]
    return [optimizer]


def unchained(optimizer: Any) -> list[Any]:
    return [link for link in links_of(optimizer) if not getattr(link, "is_stub_optimizer", False)]


def keeps_own_state(part: Any) -> bool:
    """Whether it is offloading or precision-aware. Its state is then reached only through its own methods."""
    config = part.config if is_a(part, "MegatronOptimizer") else None
    return is_a(_inner(part), "HybridDeviceOptimizer") or bool(getattr(config, "use_precision_aware_optimizer", False))


def stepped_by(part: Any) -> Iterator[Stepped]:
    sources: dict[torch.Tensor, tuple[torch.Tensor, FlatRange | None]] = {}
    if is_a(part, "DistributedOptimizer"):
        for parameter, (group, position) in part.model_param_group_index_map.items():
            held = part._get_model_param_range_map(parameter)["param"]
            shard = part.optimizer.param_groups[group]["params"][position]
            sources[shard] = parameter, FlatRange(0, held.start, held.size)
    elif keeps_own_state(part):
        raise CheckpointError(
            "An offloading optimizer gives its state away only as a DistributedOptimizer. Build it with "
            "use_distributed_optimizer=True."
        )
    elif is_a(part, "Float16OptimizerWithFloat16Params"):
        for parameters, masters in zip(part.float16_groups, part.fp32_from_float16_groups, strict=True):
            sources |= {master: (parameter, None) for parameter, master in zip(parameters, masters, strict=True)}
    for group in _inner(part).param_groups:
        for tensor in group["params"]:
            yield Stepped(part, group, tensor, *sources.get(tensor, (tensor, None)))


def fields_of(stepped: Stepped) -> dict[str, Any]:
    """Its state, with the count of its steps and, as "param", its master."""
    fields = dict(stepped.optimizer.state.get(stepped.tensor, {}))
    if fields:
        fields.setdefault("step", stepped.group.get("step"))
    return fields | ({"param": stepped.tensor} if stepped.is_master else {})


def set_state(stepped: Stepped, fields: dict[str, torch.Tensor], step: int | None) -> None:
    optimizer, group = stepped.optimizer, stepped.group
    if type(optimizer).__name__ == "FusedAdam":  # Apex's and Transformer Engine's count for a whole group.
        if isinstance(group.get("step"), torch.Tensor):
            group["step"].fill_(step or 0)
        else:
            group["step"] = step or 0
    elif fields and step is not None:
        on_device = group.get("capturable") or group.get("fused")
        fields = {"step": torch.tensor(float(step), device=stepped.tensor.device if on_device else "cpu"), **fields}
    if fields:
        optimizer.state[stepped.tensor] = fields
    else:
        optimizer.state.pop(stepped.tensor, None)


def _inner(part: Any) -> Any:
    return part.optimizer if is_a(part, "MegatronOptimizer") else part
