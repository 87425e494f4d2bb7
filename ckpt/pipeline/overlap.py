"""Lets the staging copy parameters and optimizer state during the next forward and backward pass."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ckpt.core.compat.runtime import before_step_hooks
from ckpt.core.compat.tensors import own_tensors, versions
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import first_bytes, storage_address
from ckpt.core.plugins import Registry
from ckpt.distributed.stager import StagedCopies
from ckpt.state.tree import parts_of

log = logging.getLogger("ckpt")

OPTIMIZER_WRAPPERS = Registry[Callable[[Any], Sequence[Any] | None]]("optimizer wrappers")
"""Functions that give the optimizers inside a framework's wrapper, and None for any other object."""


class Overlap:
    """The guard of one overlapped save. It holds the optimizers' next step back until the save's copies are made."""

    def __init__(self, model: Any, optimizer: Any, timeout: float) -> None:
        self._timeout = timeout
        self._optimizers = torch_optimizers(optimizer)
        modules = [module for chunk in parts_of(model) if isinstance(chunk, nn.Module) for module in chunk.modules()]
        weights = [tensor for module in modules for tensor in own_tensors(module)[0]]
        # Nothing holds back whoever updates a weight outside the optimizer. But a wrapper may step copies of the
        # weights, and write the weights itself after that.
        is_wrapped = not all(isinstance(part, torch.optim.Optimizer) for part in parts_of(optimizer))
        stepped = list(weights) if is_wrapped else []
        for inner in self._optimizers:
            stepped += [parameter for group in inner.param_groups for parameter in group["params"]]
            fields = (item for state in inner.state.values() for item in state.values())
            stepped += [item for item in fields if isinstance(item, torch.Tensor) and item.ndim]
        if _is_capturable(self._optimizers):  # A load or torch.compile has made it so since `check_overlap`.
            log.warning("The optimizer has capturable=True, so this save is copied at once, in spite of overlap=True.")
            stepped = []
        changing = {storage_address(tensor) for module in modules for tensor in _changed_by_forward(module)}
        owners = {id(tensor): tensor for tensor in (*weights, *stepped)}
        memory = {number: storage_address(tensor) for number, tensor in owners.items()}
        self._memory = {memory[id(tensor)] for tensor in stepped} - changing - {0}
        self._owners = [tensor for number, tensor in owners.items() if memory[number] in self._memory]
        self._copied = threading.Event()
        self._hooks: list[RemovableHandle] = []

    def can_wait(self, tensor: torch.Tensor) -> bool:
        return storage_address(tensor) in self._memory

    def watch(self, copies: StagedCopies) -> None:
        """Hold the optimizers back until these copies are made, and note what their sources are like now."""
        self._copies = copies
        self._addresses = self._current_addresses()
        self._marks = self._current_marks()
        self._hooks = before_step_hooks(self._optimizers, self._wait)

    def finish(self, call: str) -> None:
        """Make the copies, on the save's thread. Raises if a source has changed since `watch`."""
        try:
            # Offloading frees a tensor's memory under it, after which reading it would crash the process.
            is_in_place = self._current_addresses() == self._addresses
            if not is_in_place:
                self._copies.drop()
            self._copies.finish()
            is_in_place = is_in_place and self._current_addresses() == self._addresses
            if not is_in_place or self._current_marks() != self._marks or self._copies.were_overtaken():
                raise CheckpointError(
                    "A parameter or the optimizer's state changed while overlap=True was still copying it for the "
                    f"{call}, so nothing was committed. "
                    "Change them only in optimizer.step(), or call manager.wait() first. If a CUDA graph replays the "
                    "step, drop overlap=True."
                )
        finally:
            self._copies.drop()
            self._owners = []
            self._copied.set()

    def close(self) -> None:
        """Remove the hooks. Call it on the training thread, which may otherwise be going through them."""
        for hook in self._hooks:
            hook.remove()

    def _current_addresses(self) -> list[int]:
        return [source.untyped_storage().data_ptr() for source in self._copies.sources]

    def _current_marks(self) -> tuple[list[int], list[bytes]]:
        """What shows a change of the sources: their version counters, and the first bytes of those on the CPU.

        The counters alone miss a write through `.data`, and count any other only once it is done.
        """
        watched = (*self._owners, *self._copies.sources)
        return versions(watched), [first_bytes(source) for source in self._copies.sources if source.is_cpu]

    def _wait(self) -> None:
        if not self._copied.wait(self._timeout):
            raise CheckpointError(f"The staged state has not been copied after {self._timeout:g} s. Check the device.")


def check_overlap(optimizer: Any) -> None:
    """Refuse an optimizer whose step cannot be held back."""
    if _is_capturable(torch_optimizers(optimizer)):
        raise CheckpointError(
            "overlap=True cannot hold back an optimizer with capturable=True, since the replay of a CUDA graph runs no "
            "step hook. Drop overlap=True, or capturable=True if the step is not in a graph."
        )


def _is_capturable(optimizers: Sequence[torch.optim.Optimizer]) -> bool:
    return any(group.get("capturable") for optimizer in optimizers for group in optimizer.param_groups)


def inner_optimizers(optimizer: Any) -> Iterator[Any]:
    """What is inside whatever a framework has put around its optimizers."""
    for part in parts_of(optimizer):
        unwrapped = (unwrap(part) for unwrap in OPTIMIZER_WRAPPERS.parts())
        for link in next((links for links in unwrapped if links is not None), [part]):
            yield getattr(link, "optimizer", link)


def torch_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    """The optimizers whose step changes the weights."""
    for inner in (found := list(inner_optimizers(optimizer))):
        if not isinstance(inner, torch.optim.Optimizer):
            raise CheckpointError(
                f"overlap=True needs a torch optimizer, whose step can wait for the copy, not {inner!r:.80}."
            )
    return found


def _changed_by_forward(module: nn.Module) -> Iterator[torch.Tensor]:
    """What a forward pass may write to. That includes frozen parameters, in which some models keep statistics."""
    parameters, buffers = own_tensors(module)
    yield from buffers
    yield from (parameter for parameter in parameters if not parameter.requires_grad)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        yield module.weight
