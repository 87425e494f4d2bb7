"""Where the rows and columns of Hugging Face's weights lie in a fused, tensor-parallel one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.weight_map import MappedWeight, Segment, WeightMap
from ckpt.interop.megatron.families import FAMILIES, OUTSIDE_LAYERS, Rule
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

    layer_rules: tuple[Rule, ...]
    layers: int
    heads: int
    groups: int
    sizes: Mapping[str, int]
    tied: bool
    constants: Mapping[str, float | None]

    @classmethod
    def of(cls, config: Any) -> Geometry:
        """From a transformers config, or the dict in its config.json."""

        def setting(name: str) -> Any:
            return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)

        def size(name: str, default: int | None = None) -> int:
            value = setting(name) or default
            if type(value) is not int or value < 1:
                raise CheckpointError(
                    f"The config's {name} is {value!r}. Pass the model's Hugging Face config as `config`."
                )
            return value

        hidden, heads = size("hidden_size"), size("num_attention_heads")
        if (family := setting("model_type") or "qwen2") not in list(FAMILIES):
            raise CheckpointError(
                f"The config's model_type is {family!r}, and the known ones are {enumerate_some(FAMILIES)}."
            )
        groups, head = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        if heads % groups:
            raise CheckpointError(f"The config's {heads} heads do not form {groups} equal groups. Correct it.")
        sizes = {"hidden": hidden, "head": head, "queries": heads * head, "keys": groups * head}
        sizes |= {"intermediate": size("intermediate_size"), "vocabulary": size("vocab_size")}
        rules = tuple(rule for rule in FAMILIES[family] if rule.only_if is None or setting(rule.only_if))
        theta = (setting("rope_parameters") or {}).get("rope_theta") or setting("rope_theta")
        constants = {"rope_theta": theta, "rms_norm_eps": setting("rms_norm_eps")}
        tied = bool(setting("tie_word_embeddings"))
        return cls(rules, size("num_hidden_layers"), heads, groups, sizes, tied, constants)

    @property
    def meaning(self) -> dict[str, int]:
        """The sizes that give the weights their meaning, as the settings of a Megatron model."""
        sizes = {"num_attention_heads": self.heads, "num_query_groups": self.groups, "kv_channels": self.sizes["head"]}
        return sizes | dict.fromkeys(SWITCHES, False)

    def names(self) -> set[str]:
        layer = [part for rule in self.layer_rules for part in rule.parts]
        inside = {f"model.layers.{number}.{part}" for number in range(self.layers) for part in layer}
        return inside.union(*(rule.parts for rule in OUTSIDE_LAYERS))

    def shape_of(self, rule: Rule, part: str) -> Shape:
        return tuple(self.sizes[dimension] for dimension in rule.parts[part])

    def map(
        self, rule: Rule, share: TensorParallelRank, prefix: str, name: str, dtype: str, shape: Shape, layer: Shape = ()
    ) -> WeightMap:
        """The rule's parts, under `prefix`, as boxes of the tensor `name`. The rest of that tensor is padding.

        `shape` must be right. If the tensor stacks layers, it is the shape of one, and `layer` is that one's index.
        """
        axis, length = int(rule.split == "columns"), 0
        segments: dict[str, list[Segment]] = {part: [] for part in rule.parts}
        for part, start, size in self._ranges(rule, share, name, shape[0] if shape else 0):
            whole = Box.whole(self.shape_of(rule, part))
            box, at = _slab(whole, axis, start, size), _slab(whole, axis, length, size)
            segments[part] += [Segment(box, name, Box((*layer, *at.offset), (*[1] * len(layer), *at.shape)))] * (
                size > 0
            )
            length += size
        first = next(iter(rule.parts))
        if rule.split == "vocabulary":
            length = max(shape[0] if shape else 0, -(-self.sizes["vocabulary"] // share.ranks))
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

        head, first = self.sizes["head"], next(iter(rule.parts))
        if rule.split == "not":
            yield first, 0, self.shape_of(rule, first)[0]
        elif rule.split == "vocabulary":
            yield first, share.rank * rows, max(min(rows, self.sizes["vocabulary"] - share.rank * rows), 0)
        elif rule.split != "heads":
            for part in rule.parts:
                size = even(self.shape_of(rule, part)[rule.split == "columns"], rule.split)
                yield part, share.rank * size, size
        elif share.interleaved:
            even(self.heads, "heads")
            sizes = (self.heads // self.groups * head, head, head)
            own = even(self.groups * sum(sizes), "rows")
            position = -share.rank * own
            for group in range(self.groups):
                for part, size in zip(rule.parts, sizes, strict=True):
                    start, stop = max(-position, 0), min(own - position, size)
                    if start < stop:
                        yield part, group * size + start, stop - start
                    position += size
        else:
            queries = even(self.heads, "heads") * head
            keys = head if share.ranks % self.groups == 0 else even(self.groups, "KV heads") * head
            yield first, share.rank * queries, queries
            for part in list(rule.parts)[1:]:
                yield part, share.rank * self.groups // share.ranks * head, keys


def _slab(whole: Box, axis: int, start: int, size: int) -> Box:
    offset, shape = list(whole.offset), list(whole.shape)
    offset[axis], shape[axis] = start, size
    return Box(tuple(offset), tuple(shape))
