"""The words in which `families` describes a model: its config, its rules, and the family that has them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from ckpt.core.errors import CheckpointError

EXPERT = "{expert}"


@dataclass(frozen=True)
class Config:
    """A transformers config, or the dict in its config.json."""

    given: Any
    defaults: Mapping[str, Any]
    _known: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        if name not in self._known:  # A config of transformers takes long over each attribute.
            get = self.given.get if isinstance(self.given, Mapping) else partial(getattr, self.given)
            self._known[name] = get(name, self.defaults.get(name))
        return self._known[name]

    def size(self, *names: str, default: int | None = None) -> int:
        """The first of these settings that it has."""
        value = next(filter(None, map(self.__getitem__, names)), default)
        if type(value) is not int or value < 1:
            raise CheckpointError(
                f"The config's {names[0]} is {value!r}. Pass the model's Hugging Face config as `config`, as an "
                "object or a dict."
            )
        return value


class Rule(NamedTuple):
    """One of Megatron's weights. If the names of its parts have "{expert}", each expert has one."""

    parts: Mapping[str, tuple[str, ...]]
    """The Hugging Face weights, in the order in which they are fused, each with the names of its dimensions."""
    split: Literal["not", "rows", "rows or not", "columns", "vocabulary", "heads"]
    """How tensor parallelism splits it. "rows or not" depends on the class of the layer."""
    core: tuple[str, ...]
    """Its names in GPTModels and their checkpoints. One without "{expert}" stacks the experts on its first axis."""
    fused: str | None = None
    """Its name in the models of older verl releases, which keep Hugging Face's for a weight of one part."""
    only_if: Callable[[Config], object] = lambda config: True
    in_memory: str | None = None
    """Its name in a model of transformers 5, which fuses the parts and stacks the experts, if that is another."""

    @property
    def verl(self) -> str:
        return self.fused or next(iter(self.parts))

    @property
    def is_per_expert(self) -> bool:
        return EXPERT in next(iter(self.parts))

    def of_expert(self, expert: int | None) -> Rule:
        return self._replace(parts={name.format(expert=expert): dims for name, dims in self.parts.items()})

    def bias(self, setting: str) -> Rule:
        def renamed(name: str) -> str:
            return name.removesuffix("weight") + "bias"

        parts = {renamed(name): dims[:1] for name, dims in self.parts.items()}
        split = "not" if self.split == "columns" else self.split
        fused = self.fused and renamed(self.fused)
        return Rule(parts, split, tuple(map(renamed, self.core)), fused, lambda config: config[setting])


class Family(NamedTuple):
    """The weights of one layer."""

    attention: tuple[Rule, ...]
    dense: tuple[Rule, ...]
    sparse: tuple[Rule, ...] = ()
    """What a layer with experts has in place of `dense`."""
    is_sparse: Callable[[Config, int], bool] = lambda config, layer: True
    fusions: tuple[Rule, ...] = ()
    """Further ways in which a live model may hold the same parts."""
    defaults: Mapping[str, Any] = {}
    """What transformers assumes if a config.json leaves it out."""
    meaning: Mapping[str, Callable[[Config], object]] = {}
    """The settings of a Megatron model under which the same weights would mean something else."""
    constants: Mapping[str, Callable[[Config], object]] = {}
    """The settings of a Megatron model that change only what it computes with the weights."""
    fixed: Mapping[str, object] = {}
    """The settings of the config for which Megatron's layers know only this value."""
