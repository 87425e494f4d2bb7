"""Process groups, optimizers and accelerators."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from ckpt.core.compat import private


@private("A call on several ranks")
def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


@private("overlap=True")
def before_step_hooks(optimizers: Sequence[torch.optim.Optimizer], hook: Callable[[], None]) -> list[RemovableHandle]:
    """Have `hook` run at each step of these optimizers, ahead of all other hooks. Torch can only append one."""
    module, handles = importlib.import_module("torch.optim.optimizer"), []
    for optimizer in optimizers:
        handles.append(optimizer.register_step_pre_hook(lambda *_: hook()))
        optimizer._optimizer_step_pre_hooks.move_to_end(handles[-1].id, last=False)  # type: ignore[attr-defined]
    if module._global_optimizer_pre_hooks:  # These run before an optimizer's own.
        handles.append(module.register_optimizer_step_pre_hook(lambda one, *_: hook() if one in optimizers else None))
        module._global_optimizer_pre_hooks.move_to_end(handles[-1].id, last=False)
    return handles


def local_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer of this rank's parameters inside a ZeroRedundancyOptimizer, and any other one itself."""
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    inner = getattr(optimizer, "optim", None) if isinstance(optimizer, zero) else None
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def accelerator() -> str | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None else device.type


def empty_device_cache() -> None:
    if device := accelerator():
        torch.get_device_module(device).empty_cache()  # torch 2.8 lacks this function in `torch.accelerator`.


def free_device_bytes() -> int:
    device = accelerator()
    return int(torch.get_device_module(device).mem_get_info()[0]) if device else 0


def devices_in_use() -> list[torch.device]:
    """The accelerators on which this process has a context. Asking makes none."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", bool)():
        return []
    if has_context := getattr(torch._C, f"_{kind.type}_hasPrimaryContext", None):
        return [torch.device(kind.type, n) for n in range(torch.accelerator.device_count()) if has_context(n)]
    return [torch.device(kind.type, torch.accelerator.current_device_index())]
