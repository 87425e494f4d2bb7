"""Where the rows and columns of Hugging Face's weights lie in a fused, tensor-parallel one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.weight_map import MappedWeight, Segment, WeightMap
from ckpt.interop.megatron.families import FAMILIES, OUTSIDE_LAYERS, SIZES
from ckpt.interop.megatron.rules import Config, Family, Rule
from ckpt.interop.megatron.state.meaning import SWITCHES


class TensorParallelRank(NamedTuple):
    """The rank whose part of a weight is meant. In a checkpoint, the weights lie as they do on a single rank."""

    rank: int = 0
    ranks: int = 1
    interleaved: bool = True
    """Whether each group's queries, key and value lie together, as in GPTModel, or the rank's queries come first."""


@dataclass(frozen=True, slots=True)
class Geometry:
    """The sizes of one model, and the rules of its family."""

    config: Config
    family: Family

    @classmethod
    def of(cls, given: Any) -> Geometry:
        """From a transformers config, or the dict in its config.json."""
        config = Config(given, {})
        _, heads, groups = (SIZES[name](config) for name in ("hidden", "heads", "groups"))
        if (name := config["model_type"] or "qwen2") not in list(FAMILIES):
            raise CheckpointError(f"The config's model_type is {name!r}, and the known ones are {', '.join(FAMILIES)}.")
        if heads % groups:
            raise CheckpointError(f"The config's {heads} heads do not form {groups} equal groups. Correct it.")
        return cls(Config(given, FAMILIES[name].defaults), FAMILIES[name])

    def size(self, dimension: str) -> int:
        return SIZES[dimension](self.config)

    @property
    def tied(self) -> bool:
        return bool(self.config["tie_word_embeddings"])

    @property
    def meaning(self) -> dict[str, object]:
        """The sizes that give the weights their meaning, as the settings of a Megatron model."""
        return {name: of(self.config) for name, of in self.family.meaning.items()} | dict.fromkeys(SWITCHES, False)

    def other_constants(self, settings: Mapping[str, Any]) -> Iterator[str]:
        """Where a Megatron model with these settings computes otherwise than the config says. Its weights fit."""
        config = self.config
        theta = (config["rope_parameters"] or {}).get("rope_theta") or config["rope_theta"]
        constants = [
            ("rope_theta", theta, settings.get("rotary_base")),
            ("rms_norm_eps", config["rms_norm_eps"], settings.get("layernorm_epsilon", settings.get("norm_epsilon"))),
            *((name, config[name], own) for name, own in self.family.fixed.items()),
        ]
        if config["use_sliding_window"] is not False and settings.get("window_size", 0) is None:
            constants.append(("sliding_window", config["sliding_window"], "none"))
        for name, value, own in constants:
            if None not in (value, own) and value != own:
                yield f"The config has {name}={value}, but the model was built with {own}, so its outputs differ."
        for name, of in self.family.constants.items():
            # Megatron has None for one group of experts, and for a factor of one.
            if name in settings and (value := of(config)) not in (
                None,
                1 if settings[name] is None else settings[name],
            ):
                yield f"The config calls for {name}={value}, but the model has {settings[name]}, so its outputs differ."

    def rules(self, layer: int, further: Sequence[Rule] = ()) -> list[Rule]:
        family = self.family
        feed_forward = family.sparse if family.sparse and family.is_sparse(self.config, layer) else family.dense
        return [rule for rule in (*family.attention, *feed_forward, *further) if rule.only_if(self.config)]

    def all_rules(self) -> Iterator[tuple[int, int | None, Rule]]:
        """Each weight of the layers, with its layer and its expert."""
        for layer in range(self.size("layers")):
            for rule in self.rules(layer):
                for expert in range(self.size("experts")) if rule.is_per_expert else [None]:
                    yield layer, expert, rule.of_expert(expert)

    def names(self) -> set[str]:
        inside = {f"model.layers.{layer}.{part}" for layer, _, rule in self.all_rules() for part in rule.parts}
        return inside.union(*(rule.parts for rule in OUTSIDE_LAYERS))

    def shape_of(self, rule: Rule, part: str) -> Shape:
        return tuple(map(self.size, rule.parts[part]))

    def map(
        self, rule: Rule, share: TensorParallelRank, prefix: str, name: str, dtype: str, shape: Shape, index: Shape = ()
    ) -> WeightMap:
        """The rule's parts, under `prefix`, as boxes of the tensor `name`. The rest of that tensor is padding.

        `shape` must be right. If the tensor stacks layers or experts, it is the shape of the one at `index`.
        """
        if rule.split == "rows or not":
            is_whole = shape[:1] == (sum(self.shape_of(rule, part)[0] for part in rule.parts),)
            rule, share = rule._replace(split="rows"), TensorParallelRank() if is_whole else share
        axis, length = int(rule.split == "columns"), 0
        segments: dict[str, list[Segment]] = {part: [] for part in rule.parts}
        for part, start, size in self._ranges(rule, share, name, shape[0] if shape else 0):
            whole = Box.whole(self.shape_of(rule, part))
            box, at = _slab(whole, axis, start, size), _slab(whole, axis, length, size)
            if size:
                segments[part].append(Segment(box, name, Box((*index, *at.offset), (*[1] * len(index), *at.shape))))
            length += size
        first = next(iter(rule.parts))
        if rule.split == "vocabulary":
            length = max(shape[0] if shape else 0, -(-self.size("vocabulary") // share.ranks))
        if shape != (expected := _slab(Box.whole(self.shape_of(rule, first)), axis, 0, length).shape):
            ranks = f" on each of {share.ranks} tensor-parallel ranks" if share.ranks > 1 else ""
            raise CheckpointError(
                f"{name!r} has the shape {shape}, but by the config {enumerate_some(rule.parts)} take {expected}"
                f"{ranks}. Check that the config is this model's."
            )
        return {prefix + part: MappedWeight(dtype, self.shape_of(rule, part), own) for part, own in segments.items()}

    def _ranges(self, rule: Rule, share: TensorParallelRank, name: str, rows: int) -> Iterator[tuple[str, int, int]]:
        def even(total: int, what: str) -> int:
            if total % share.ranks:
                raise CheckpointError(
                    f"{name!r} ({enumerate_some(rule.parts)}) cannot be split over {share.ranks} tensor-parallel "
                    f"ranks, since it has {total} {what}. Choose a size that divides them."
                )
            return total // share.ranks

        head, heads, groups, first = self.size("head"), self.size("heads"), self.size("groups"), next(iter(rule.parts))
        if rule.split == "not":
            yield first, 0, self.shape_of(rule, first)[0]
        elif rule.split == "vocabulary":
            yield first, share.rank * rows, max(min(rows, self.size("vocabulary") - share.rank * rows), 0)
        elif rule.split != "heads":
            for part in rule.parts:
                size = even(self.shape_of(rule, part)[rule.split == "columns"], rule.split)
                yield part, share.rank * size, size
        elif share.interleaved:
            even(heads, "heads")
            sizes = (heads // groups * head, head, head)
            own = even(groups * sum(sizes), "rows")
            position = -share.rank * own
            for group in range(groups):
                for part, size in zip(rule.parts, sizes, strict=True):
                    start, stop = max(-position, 0), min(own - position, size)
                    if start < stop:
                        yield part, group * size + start, stop - start
                    position += size
        else:
            queries = even(heads, "heads") * head
            keys = head if share.ranks % groups == 0 else even(groups, "KV heads") * head
            yield first, share.rank * queries, queries
            for part in list(rule.parts)[1:]:
                yield part, share.rank * groups // share.ranks * head, keys


def _slab(whole: Box, axis: int, start: int, size: int) -> Box:
    offset, shape = list(whole.offset), list(whole.shape)
    offset[axis], shape[axis] = start, size
    return Box(tuple(offset), tuple(shape))
