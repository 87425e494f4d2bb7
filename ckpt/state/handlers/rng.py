"""The random generators of Python, NumPy, torch and the accelerator."""

from __future__ import annotations

import logging
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import xxhash

from ckpt.core.compat.runtime import accelerator, devices_in_use
from ckpt.core.devices import devices_of
from ckpt.core.plugins import Registry
from ckpt.core.values import encode_value
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tensors import PLAIN_TENSORS
from ckpt.state.tree import PerRank

log = logging.getLogger("ckpt")


class RandomStreams(Protocol):
    """A framework's own generators, which are saved and restored with torch's."""

    def get(self) -> dict[str, Any]:
        """The entries to add to this rank's random state."""

    def set(self, state: dict[str, Any]) -> None: ...

    def objects_to(self, state: dict[str, Any], context: LoadContext) -> bool:
        """Whether all generators must stay as the framework has seeded them, since this state does not fit the job."""


RANDOM_STREAMS = Registry[RandomStreams]("random streams")


def get_rng_state() -> dict[str, Any]:
    """This rank's generators, under "cpu", "numpy", "random" and the accelerator's name, and any framework's own."""
    return _get(_devices(None))


def set_rng_state(state: dict[str, Any]) -> None:
    _set(state, _devices(None))


def _devices(context: StateContext | None) -> list[torch.device]:
    """The accelerators that this rank draws on: those of the state's tensors, and then its current one.

    A script that never sets its device has no context on its current one, so those on which it has one count instead.
    """
    if (kind := accelerator()) is None:
        return []
    current, in_use = torch.device(kind, torch.accelerator.current_device_index()), devices_in_use()
    own = [] if context is None else devices_of(_tensors(context))
    return list(dict.fromkeys([*own, *([current] if current in in_use or not in_use else in_use)]))


def _tensors(context: StateContext) -> Iterator[torch.Tensor]:
    for _, _, value in context.leaves():
        if isinstance(value, torch.nn.Module):
            yield from value.parameters()
        elif type(value) in PLAIN_TENSORS:
            yield value


def _get(devices: Sequence[torch.device]) -> dict[str, Any]:
    state = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    for name, device in _named(devices):
        state[name] = torch.get_device_module(device).get_rng_state(device)
    for streams in RANDOM_STREAMS.parts():
        state |= streams.get()
    return state


def _set(state: dict[str, Any], devices: Sequence[torch.device]) -> None:
    torch.set_rng_state(state["cpu"])
    np.random.set_state(state["numpy"])
    random.setstate(state["random"])
    for name, device in _named(devices):
        if name in state:
            torch.get_device_module(device).set_rng_state(state[name], device)
    for streams in RANDOM_STREAMS.parts():
        streams.set(state)


def _named(devices: Sequence[torch.device]) -> list[tuple[str, torch.device]]:
    """Name the devices by position, as "cuda", "cuda+1" and so on, since their numbers may differ in the next job."""
    return [
        (f"{device.type}+{position}" if position else device.type, device) for position, device in enumerate(devices)
    ]


class RngHandler:
    """Gives each rank its own streams back. On another rank count it gets new ones, derived from saved ones."""

    def export(self, obj: None, context: StateContext) -> PerRank[dict[str, Any]]:
        return PerRank(_get(_devices(context)))

    def prepare(self, obj: None, context: LoadContext) -> Restore | None:
        if not context.has_value():
            context.warn("The checkpoint holds no random state, so the generators were left as they are.")
            return None
        state = context.value_of()
        if any(streams.objects_to(state, context) for streams in RANDOM_STREAMS.parts()):
            return None
        if context.same_ranks:
            return partial(_set, state, _devices(context))

        def reseed() -> None:
            seed = xxhash.xxh3_64_intdigest(encode_value([state, context.size, context.rank], context.key).to_bytes())
            torch.manual_seed(seed)
            np.random.seed(divmod(seed, 2**32))
            random.seed(f"{seed}")
            if context.rank == 0:
                log.warning(
                    "The checkpoint was saved on %d ranks and is loaded on %d, so the random streams cannot go on. "
                    "Each rank gets a distinct, reproducible new one.",
                    context.saved.manifest.world_size,
                    context.size,
                )

        return reseed
