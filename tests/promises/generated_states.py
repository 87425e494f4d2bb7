"""Hypothesis strategies for whole states, and for the ways in which ranks can share a tensor."""

import math
from collections import OrderedDict
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

import ckpt
from tests.support.boxes import tilings
from tests.support.plain_values import keys, values

DTYPES = [
    getattr(torch, name)
    for name in (
        *("float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz"),
        *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint64", "complex64", "complex128"),
    )
]


def random_bits(shape, dtype, seed):
    """Any bit pattern, so NaNs with payloads too."""
    dice, limit = torch.Generator().manual_seed(seed), 2 if dtype == torch.bool else 256
    raw = torch.randint(limit, (math.prod(shape) + 1, dtype.itemsize), dtype=torch.uint8, generator=dice)
    return raw.view(dtype)[1:].reshape(shape)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    tensor = random_bits(shape, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 99)))
    views = [tensor, tensor.permute(draw(st.permutations(range(len(shape))))), tensor.expand(2, *shape), tensor.conj()]
    return draw(st.sampled_from(views + ([tensor[..., ::2], tensor[1:]] if shape else [])))


# Names that are hard to keep apart once a path is joined by dots, or that a format has a use for.
_CONFUSABLE = ["a", "b", "a.b", "a.", ".", "", "0", 0, 1, "a.0", "a.b.#2", "A", "a@0", "../a", "__metadata__", "state"]
_names = st.sampled_from(_CONFUSABLE) | keys


@st.composite
def state_trees(draw):
    tied = draw(tensors())
    trees = st.recursive(
        st.one_of(tensors(), tensors(), st.just(tied), values),
        lambda inner: st.one_of(
            st.dictionaries(_names, inner, max_size=4),
            st.lists(inner, max_size=3),
            st.lists(inner, max_size=3).map(tuple),
        ),
        max_leaves=6,
    )
    return draw(st.dictionaries(_names, trees, max_size=4) | st.lists(trees, min_size=1, max_size=3))


def blank(tree):
    """The state as a program has it before a load: zeros for tensors, and None for the rest."""
    return _mapped(tree, lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype), lambda value: None)


def dense_copy(tree):
    return _mapped(tree, lambda tensor: tensor.clone(memory_format=torch.contiguous_format), lambda value: value)


def _mapped(tree, of_tensor, of_value):
    if isinstance(tree, torch.Tensor):
        return of_tensor(tree)
    if type(tree) in (dict, OrderedDict):
        return type(tree)((name, _mapped(item, of_tensor, of_value)) for name, item in tree.items())
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(item, of_tensor, of_value) for item in tree)
    return of_value(tree)


@dataclass(frozen=True)
class Partition:
    """Boxes that cover a tensor once, each with the ranks that hold it. The first of those has the main replica."""

    holders: dict

    def shards(self, key, whole, rank=0):
        return [
            ckpt.ShardedTensor(key, part(whole, box).clone(), whole.dtype, tuple(whole.shape), box, ranks.index(rank))
            for box, ranks in self.holders.items()
            if rank in ranks
        ]


def part(whole, box):
    return whole[tuple(slice(start, start + size) for start, size in zip(box.offset, box.shape, strict=True))]


@st.composite
def reshardings(draw, world_size):
    """A shape, a dtype, and the partitions that save and that load."""
    shape = tuple(draw(st.lists(st.integers(1, 9) | st.integers(30, 50), max_size=3)))
    holders = st.lists(st.integers(0, world_size - 1), min_size=1, unique=True)
    saved, loaded = (Partition({box: draw(holders) for box in draw(tilings(shape))}) for _ in range(2))
    return shape, draw(st.sampled_from(DTYPES)), saved, loaded
