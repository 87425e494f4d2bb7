"""The insides of FSDP1: its flat parameters, and which range of each a rank holds."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ckpt.core.compat import optional_class, private

FullyShardedDataParallel = optional_class("torch.distributed.fsdp:FullyShardedDataParallel")
FLAT_PARAMETER = "_flat_param"
_private = private("FSDP1")


class FlatSlice(NamedTuple):
    """One original parameter inside an FSDP1 flat parameter, and the range of its elements that this rank holds."""

    owners: list[tuple[torch.nn.Module, str]]
    shape: tuple[int, ...]
    is_plain: bool
    flat: torch.Tensor
    original: torch.Tensor | None
    """With `use_orig_params`, the parameter that an optimizer steps."""
    shard: torch.Tensor
    scope: int
    """The lowest rank of the group in which FSDP1 keeps this range the same."""
    position: int
    start: int
    size: int


def _flat_handle(module: torch.nn.Module) -> Any:
    return module._handle if isinstance(module, FullyShardedDataParallel) else None


@_private
def flat_slices(module: torch.nn.Module) -> list[FlatSlice]:
    """The parameters that this very module shards, if it is an FSDP1 wrapper."""
    if (handle := _flat_handle(module)) is None:
        return []
    flat = handle.flat_param
    shard = getattr(flat, "_local_shard", flat.data)  # After a forward pass, `data` may be the gathered whole.
    tied: dict[tuple[torch.nn.Module, str], list[tuple[torch.nn.Module, str]]] = {}
    for shared in flat._shared_param_infos:
        tied.setdefault((shared.prim_module, shared.prim_param_name), []).append((shared.module, shared.param_name))
    replicas = getattr(module, "_inter_node_pg", None) or handle.process_group
    slices, scope = [], min(dist.get_process_group_ranks(replicas))
    for i, (info, held) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        owner = info.module, info.param_name
        where = (held.offset_in_shard, held.intra_param_start_idx, held.numel_in_shard) if held.in_shard else (0, 0, 0)
        is_plain = flat._contiguities[i] and flat._param_extensions[i] is None
        original = flat._params[i] if flat._params is not None else None
        owners = [owner, *tied.get(owner, [])]
        slices.append(FlatSlice(owners, tuple(flat._shapes[i]), is_plain, flat, original, shard, scope, *where))
    return slices


@_private
def drop_gathered_parameters(module: torch.nn.Module) -> None:
    """FSDP1 keeps some parameters gathered after a forward pass, and would go on using those."""
    handle = _flat_handle(module)
    if handle is not None and hasattr(handle.flat_param, "_local_shard") and not handle.needs_unshard():
        handle.reshard(handle.uses_sharded_strategy)
        handle.post_reshard()
        handle._prefetched = False


@_private
def own_state(module: torch.nn.Module) -> dict[str, Any]:
    """A module's parameters, persistent buffers and extra state, without its children's and without running hooks."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)
    return state
