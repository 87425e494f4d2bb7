"""The insides of DistributedDataParallel, and of `replicate`, which applies it without a wrapper."""

from __future__ import annotations

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from ckpt.core.compat import private


@private("Comparing the replicas of a DDP model")
def replicated_parameters(model: nn.Module) -> list[tuple[nn.Parameter, ProcessGroup]]:
    """The parameters that DDP keeps the same, each with the ranks among which it does."""
    from torch.distributed._composable.replicate import DDP, replicate

    found = []
    for module in model.modules():
        ddp = getattr(replicate.state(module), "_ddp", None) if isinstance(module, DDP) else module
        if isinstance(ddp, DistributedDataParallel):
            kept = [p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
            found += [(p, ddp.process_group) for p in (*kept, *ddp._delay_all_reduce_params) if p.requires_grad]
    return found
