"""The random generators of Python, NumPy, torch and the accelerator."""

from __future__ import annotations

import logging
import random
from typing import Any, Protocol

import numpy as np
import torch
import xxhash

from ckpt.core.compat.runtime import accelerator
from ckpt.core.plugins import Registry
from ckpt.core.values import encode_value
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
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
    state = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    if device := accelerator():
        state[device] = torch.get_device_module(device).get_rng_state()
    for streams in RANDOM_STREAMS.parts():
        state |= streams.get()
    return state


def set_rng_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"])
    np.random.set_state(state["numpy"])
    random.setstate(state["random"])
    if (device := accelerator()) and device in state:
        torch.get_device_module(device).set_rng_state(state[device])
    for streams in RANDOM_STREAMS.parts():
        streams.set(state)


class RngHandler:
    """Gives each rank its own streams back. On another rank count it gets new ones, derived from saved ones."""

    def export(self, obj: None, context: StateContext) -> PerRank[dict[str, Any]]:
        return PerRank(get_rng_state())

    def prepare(self, obj: None, context: LoadContext) -> Restore | None:
        if not context.has_value():
            context.warn("The checkpoint holds no random state, so the generators were left as they are.")
            return None
        state = context.value_of()
        if any(streams.objects_to(state, context) for streams in RANDOM_STREAMS.parts()):
            return None
        if context.same_ranks:
            return lambda: set_rng_state(state)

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
