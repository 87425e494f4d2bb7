"""The random generators of Python, NumPy, torch and the accelerator."""

from __future__ import annotations

import logging
import random
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash

from ckpt.core.compat.runtime import accelerator
from ckpt.core.manifest import Path
from ckpt.core.values import encode_value
from ckpt.state.adapters import Adapter, Restore
from ckpt.state.megatron import streams
from ckpt.state.tree import PerRank

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

log = logging.getLogger("ckpt")


def get_rng_state() -> dict[str, Any]:
    """This rank's generators, under "cpu", "numpy", "random" and the accelerator's name, such as "cuda".

    A Megatron job also has its tracker's streams under "megatron", and the rank's place under "layout".
    """
    state = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    if device := accelerator():
        state[device] = torch.get_device_module(device).get_rng_state()
    if (tracker := streams.global_tracker()) is not None:
        state["megatron"] = streams.get_streams(tracker)
    if (layout := streams.layout()) is not None:
        state["layout"] = layout
    return state


def set_rng_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"])
    np.random.set_state(state["numpy"])
    random.setstate(state["random"])
    if (device := accelerator()) and device in state:
        torch.get_device_module(device).set_rng_state(state[device])
    if "megatron" in state and "megatron.core" in sys.modules:
        tracker = sys.modules["megatron.core.tensor_parallel.random"].get_cuda_rng_tracker()
        streams.set_streams(tracker, state["megatron"])


class RandomState(Adapter):
    """Each rank gets its own streams back. On another rank count it gets new ones, derived from saved ones."""

    def export(self, path: Path) -> PerRank[dict[str, Any]]:
        return PerRank(get_rng_state())

    def prepare(self, target: Target, place: Place) -> Restore:
        if not target.has_value(place):
            target.warnings.append("The checkpoint holds no random state, so the generators were left as they are.")
            return lambda: None
        state = target.value_of(place)
        if streams.layout() is not None and not _same_layout(state, target):
            return lambda: None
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


class TrackerState(Adapter):
    """One of Megatron's trackers of random streams."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker

    def export(self, path: Path) -> PerRank[dict[str, Any]]:
        return PerRank({"megatron": streams.get_streams(self._tracker), "layout": streams.layout()})

    def prepare(self, target: Target, place: Place) -> Restore:
        if not target.has_value(place):
            target.missing.append(place.key)
        elif _same_layout(state := target.value_of(place), target):
            return lambda: streams.set_streams(self._tracker, state["megatron"])
        return lambda: None


def _same_layout(state: dict[str, Any], target: Target) -> bool:
    """Megatron needs some streams equal within a group and others distinct, which only its own seeding ensures."""
    same = target.same_ranks and state.get("layout") == streams.layout()
    if not same:
        target.warnings.append(
            "The checkpoint was saved in another parallel layout, so the random streams cannot go on. "
            "They stay as this job seeded them."
        )
    return same
