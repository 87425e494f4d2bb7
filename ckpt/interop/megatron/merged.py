"""A merged state dict as a checkpoint. Ranks that were not given it get their slices from one that was."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ckpt.core.box import Box
from ckpt.core.devices import device_of
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Manifest, TensorEntry
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE
from ckpt.core.shard import ShardedTensor, deliver
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.transport.messages import Transfer
from ckpt.distributed.transport.network import open_network, sending_device
from ckpt.interop.megatron.families import EMBEDDING, HEAD
from ckpt.state.tensors import memory
from ckpt.storage import open_storage
from ckpt.strategies.checkpoint import Checkpoint


class MergedStateDict(Checkpoint):
    """A state dict that some ranks hold whole. All ranks build it, and then call `read` once, together."""

    def __init__(self, state_dict: Mapping[str, Any], ranks: Coordinator) -> None:
        self._ranks = ranks
        self._tensors = {f"model.{name}": _whole(name, tensor) for name, tensor in state_dict.items()}
        own = {key: _entry(key, tensor, self._tensors) for key, tensor in self._tensors.items()}
        self._holder, self._needy, entries = ranks.decide("comparing state dicts", own, _compare)
        super().__init__(open_storage("memory://state_dict"), Manifest(backend="safetensors", tensors=entries))

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        for shard in shards if self._tensors else ():
            deliver(Box.whole(shard.global_shape), self._tensors[shard.key], [shard])
        if not self._needy:
            return
        lacking = [] if self._tensors else shards
        _, requests = self._ranks.scatter(
            "asking for slices",
            [(shard.key, shard.box) for shard in lacking],
            lambda asked: (None, [asked if rank == self._holder else [] for rank in range(len(asked))]),
        )
        outgoing = {rank: [self._transfer(*wish) for wish in wishes] for rank, wishes in enumerate(requests) if wishes}
        incoming = [Transfer(s.box, TORCH_DTYPE[self.manifest.tensors[s.key].dtype], [s]) for s in lacking]
        accelerator = device_of(shard.data for shard in shards if shard.data is not None)
        is_on_it = self._ranks.decide("choosing the way", accelerator is not None, all)
        with open_network(self._ranks, sending_device(self._ranks, accelerator, is_on_it)) as network:
            network.swap(outgoing, {self._holder: incoming} if incoming else {})
            self._ranks.barrier("sending slices")

    def _transfer(self, key: str, box: Box) -> Transfer:
        tensor = self._tensors[key]
        whole = ShardedTensor(key, tensor, tensor.dtype, tuple(tensor.shape), Box.whole(tensor.shape))
        return Transfer(box, tensor.dtype, [whole])


def _whole(name: str, tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, DTensor):
        raise CheckpointError(
            f"{name!r} in the state dict is a {type(tensor).__name__}, not a whole tensor. Merge the state dict, or "
            "save it with ckpt and pass the path."
        )
    return memory(tensor, name)


def _entry(key: str, tensor: torch.Tensor, tensors: Mapping[str, torch.Tensor]) -> TensorEntry:
    embedding = tensors.get(f"model.{EMBEDDING}") if key == f"model.{HEAD}" else None
    tied = embedding is not None and embedding.dtype == tensor.dtype and torch.equal(embedding, tensor)
    path = ("model", key.removeprefix("model."))
    return TensorEntry(path, DTYPE_NAME[tensor.dtype], tuple(tensor.shape), 0, f"model.{EMBEDDING}" if tied else None)


def _compare(each: list[dict[str, TensorEntry]]) -> tuple[int, bool, dict[str, TensorEntry]]:
    holders = [rank for rank, entries in enumerate(each) if entries]
    if not holders:
        raise CheckpointError("The state dict is empty on every rank. Pass it on at least one, or pass a path.")
    first = each[holders[0]]
    for rank in holders:
        if differing := [key for key in first | each[rank] if first.get(key) != each[rank].get(key)]:
            raise CheckpointError(
                f"The state dicts of rank {holders[0]} and rank {rank} differ in {enumerate_some(differing, 4)}. "
                "Pass the same one, or None where a rank has none."
            )
    return holders[0], len(holders) < len(each), first
