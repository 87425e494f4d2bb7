"""The only module that touches private names of torch and torchdata, so that an upgrade is checked in one place."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor as TorchShardedTensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["StridedShard", "TorchShardedTensor"]

FLAT_PARAMETER = "_flat_param"
WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""Where torch.compile, activation checkpointing and FSDP1 keep the module that they wrap."""


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def device_types_of(group: dist.ProcessGroup) -> list[str]:
    """The kinds of device whose tensors the group can send."""
    return [device.type for device in group._device_types]


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """`to_local()` without its autograd function, which costs more than copying a small tensor."""
    return tensor._local_tensor


def layout_signature(tensor: DTensor) -> tuple[int, object, object]:
    """Equal for DTensors that are laid out alike. The public properties cost twice as much."""
    spec = tensor._spec
    return id(spec.mesh), spec.placements, tensor.shape


def foreach_copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], non_blocking: bool) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources), non_blocking)


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """How often each has been changed in place."""
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def own_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    """`parameters(recurse=False)`, at a tenth of the cost."""
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def own_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    return [buffer for buffer in module._buffers.values() if buffer is not None]


def has_own_storage_format(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that intercepts operations, so that its memory need not be its values."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def quantized_per_tensor(codes: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
    return torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)


def quantized_per_channel(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, axis: int) -> torch.Tensor:
    return torch._make_per_channel_quantized_tensor(codes, scales, zeros, axis)


class FlatSlice(NamedTuple):
    """One original parameter inside an FSDP1 flat parameter, and the range of its elements that this rank holds."""

    owners: list[tuple[torch.nn.Module, str]]
    shape: tuple[int, ...]
    is_plain: bool
    flat: torch.Tensor
    original: torch.Tensor | None
    """With `use_orig_params`, the parameter that an optimizer steps."""
    shard: torch.Tensor
    position: int
    start: int
    size: int


def _flat_handle(module: torch.nn.Module) -> Any:
    return module._handle if isinstance(module, FullyShardedDataParallel) else None


def flat_slices(module: torch.nn.Module) -> list[FlatSlice]:
    """The parameters that this very module shards, if it is an FSDP1 wrapper."""
    if (handle := _flat_handle(module)) is None:
        return []
    flat = handle.flat_param
    shard = getattr(flat, "_local_shard", flat.data)  # After a forward pass, `data` may be the gathered whole.
    tied: dict[tuple[torch.nn.Module, str], list[tuple[torch.nn.Module, str]]] = {}
    for shared in flat._shared_param_infos:
        tied.setdefault((shared.prim_module, shared.prim_param_name), []).append((shared.module, shared.param_name))
    slices = []
    for i, (info, held) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        owner = info.module, info.param_name
        where = (held.offset_in_shard, held.intra_param_start_idx, held.numel_in_shard) if held.in_shard else (0, 0, 0)
        is_plain = flat._contiguities[i] and flat._param_extensions[i] is None
        original = flat._params[i] if flat._params is not None else None
        slices.append(
            FlatSlice([owner, *tied.get(owner, [])], tuple(flat._shapes[i]), is_plain, flat, original, shard, *where)
        )
    return slices


def drop_gathered_parameters(module: torch.nn.Module) -> None:
    """FSDP1 keeps some parameters gathered after a forward pass, and would go on using those."""
    handle = _flat_handle(module)
    if handle is not None and hasattr(handle.flat_param, "_local_shard") and not handle.needs_unshard():
        handle.reshard(handle.uses_sharded_strategy)
        handle.post_reshard()
        handle._prefetched = False


def own_state(module: torch.nn.Module) -> dict[str, Any]:
    """A module's parameters, persistent buffers and extra state, without its children's and without running hooks."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)
    return state


def is_loader_worker(process: object) -> bool:
    """Whether a multiprocessing process is a worker of torch's or torchdata's data loader."""
    return getattr(getattr(process, "_target", None), "__name__", None) == "_worker_loop"


def loader_has_begun(loader: Any) -> bool:
    """Whether a StatefulDataLoader has an iterator. If not, asking for its state makes one."""
    return loader._iterator is not None


def loader_batches_taken(loader: Any) -> int:
    """How many batches a StatefulDataLoader's iterator has given."""
    return int(loader._iterator._num_yielded)


def loader_has_finished(state: dict[str, Any]) -> bool:
    """Whether a StatefulDataLoader's state is from after the end of a pass."""
    return bool(state["_iterator_finished"])


def loader_batches_to_replay(state: dict[str, Any]) -> int:
    """How many batches a StatefulDataLoader's state is ahead of its sampler's."""
    return int(state.get("_steps_since_snapshot", 0))


def skip_restored_pass(loader: Any) -> None:
    """Have a StatefulDataLoader's next `iter` begin a pass, rather than go on with the one that was restored."""
    loader._initial_iter_for_state_dict = False


def tensor_reduction(storage: object, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
    """What `torch.save` pickles for a tensor that starts at the first byte of an untyped storage."""
    return torch._utils._rebuild_tensor_v3, (storage, 0, shape, strides, False, OrderedDict(), dtype)


def dcp_storage_info(file: str, offset: int, length: int) -> object:
    """Where an item lies, as DCP's `.metadata` says it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # Slow to import, and only one backend needs it.

    return _StorageInfo(file, offset, length)
