"""The random generators of Python, NumPy, torch and the accelerator."""

from __future__ import annotations

import logging
import random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash

from ckpt.core.manifest import Path
from ckpt.core.values import encode_value
from ckpt.state.adapters import Adapter, Restore
from ckpt.state.tree import PerRank

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

log = logging.getLogger("ckpt")


def get_rng_state() -> dict[str, Any]:
    """This rank's generators, under "cpu", "numpy", "random" and the accelerator's name, such as "cuda"."""
    state = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    if device := _accelerator():
        state[device] = torch.get_device_module(device).get_rng_state()
    return state


def set_rng_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"])
    np.random.set_state(state["numpy"])
    random.setstate(state["random"])
    if (device := _accelerator()) and device in state:
        torch.get_device_module(device).set_rng_state(state[device])


class RandomState(Adapter):
    """Each rank gets its own streams back. On another rank count it gets new ones, derived from saved ones."""

    def export(self, path: Path) -> PerRank[dict[str, Any]]:
        return PerRank(get_rng_state())

    def prepare(self, target: Target, place: Place) -> Restore:
        if not target.has_value(place):
            target.warnings.append("The checkpoint holds no random state, so the generators were left as they are.")
            return lambda: None
        state = target.value_of(place)
        if target.same_ranks:
            return lambda: set_rng_state(state)

        def reseed() -> None:
            seed = xxhash.xxh3_64_intdigest(encode_value([state, target.size, target.rank], place.key).to_bytes())
            torch.manual_seed(seed)
            np.random.seed(divmod(seed, 2**32))
            random.seed(f"{seed}")
            if target.rank == 0:
                log.warning(
                    "The checkpoint was saved on %d ranks and is loaded on %d, so the random streams cannot go on. "
                    "Each rank gets a distinct, reproducible new one.",
                    target.saved.manifest.world_size,
                    target.size,
                )

        return reseed


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None else device.type
