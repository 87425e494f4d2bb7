"""The states of the random generators that a sampler or a loader's worker may draw from.

These states are taken for every batch and sent between processes, so they hold bytes rather than tensors or long lists.
"""

from __future__ import annotations

import contextlib
import random
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

GLOBAL_GENERATORS = (torch.default_generator, np.random, random)


def is_generator(obj: object) -> bool:
    kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
    return isinstance(obj, kinds) and not isinstance(obj, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, spare = generator.getstate()
    return version, array("I", words).tobytes(), spare


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        version, words, spare = state
        generator.setstate((version, tuple(array("I", words)), spare))


def states_of(generators: Sequence[Any]) -> list[Any]:
    return [state_of(generator) for generator in generators]


def set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        set_state(generator, state)


@contextlib.contextmanager
def undoing_global_draws() -> Iterator[None]:
    states = states_of(GLOBAL_GENERATORS)
    try:
        yield
    finally:
        set_states(GLOBAL_GENERATORS, states)
