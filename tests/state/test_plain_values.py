import math
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
import torch

import ckpt
from tests.support.disk import names
from tests.support.ranks import on_ranks
from tests.support.states import assert_same, noise

VALUES = {
    "none": None,
    "bool": True,
    "whole float": 1.0,
    "negative zero": -0.0,
    "nan": math.nan,
    "infinities": [math.inf, -math.inf],
    "big int": -(2**200) - 1,
    "text": 'naïve "quoted"\n\0',
    "bytes": bytes(range(256)),
    "tuple": (1, (2.0, "3"), []),
    "set": {1, "a", (2, 3)},
    "frozenset": frozenset({1, 2}),
    "int keys": {1: "int", "1": "str", -2: {3: 4}},
    "tuple keys": {(1, 2): "a", None: "b"},
    "counter": Counter({30: 1, 80: 2}),
    "ordered dict": OrderedDict(b=1, a=2),
    "empty containers": [{}, [], (), set()],
    "empty dict": {},
    "dots and slashes": {"a.b": 1, "a": {"b": 2}, "c/d": 3, "": 4},
    "array": np.arange(6, dtype=np.uint32).reshape(2, 3),
    "strided array": np.arange(6.0).reshape(2, 3).T,
    "empty array": np.empty((0, 2), dtype=np.float16),
    "numpy scalars": [np.float32(1.5), np.float64(0.1), np.int64(7), np.bool_(True)],
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_comes_back_equal_in_value_and_type_whatever_the_target_held(path, kind):
    ckpt.save({"w": noise(2), "value": VALUES[kind]}, path)

    assert_same(ckpt.read(path)["value"], VALUES[kind])
    for held in (None, "stale", [9, 9, 9, 9, 9], {"stale": 1}):
        target = {"w": torch.zeros(2), "value": held}
        ckpt.load(target, path)
        assert_same(target["value"], VALUES[kind])


@pytest.mark.parametrize("held", [[], [0.0], [0.0] * 5], ids=["empty", "shorter", "longer"])
def test_a_list_comes_back_at_its_saved_length(path, held):
    ckpt.save({"losses": [3.0, 2.0, 1.0]}, path)
    target = {"losses": list(held)}

    ckpt.load(target, path)

    assert target == {"losses": [3.0, 2.0, 1.0]}


def test_a_value_that_the_target_lacks_is_restored(path):
    state = {"trainer": {"w": noise(2), "best": 0.5}, "epoch": 3}
    ckpt.save(state, path)
    target = {"trainer": {"w": torch.zeros(2)}}

    ckpt.load(target, path)

    assert_same(target, state)


def test_a_value_beside_a_tensor_in_a_tuple_is_restored(path):
    ckpt.save({"pair": (noise(2), 5)}, path)
    target = {"pair": (torch.zeros(2), 0)}

    ckpt.load(target, path)

    assert_same(target, {"pair": (noise(2), 5)})


def test_tensors_may_sit_under_keys_with_dots_slashes_and_ints(path):
    def build(fill):
        return {"a.b": {"c/d": fill(1), 3: fill(2), "../e@0": fill(3)}, "__metadata__": fill(4)}

    saved = build(lambda seed: noise(2, seed=seed))
    ckpt.save(saved, path)
    target = build(lambda seed: torch.zeros(2))

    ckpt.load(target, path)

    assert_same(target, saved)
    assert_same(ckpt.read(path), saved)


def test_two_tensors_whose_paths_join_to_one_key_stay_apart(path):
    saved = {"a.b": noise(2), "a": {"b": noise(2, seed=1)}}
    ckpt.save(saved, path)
    target = {"a": {"b": torch.zeros(2)}, "a.b": torch.zeros(2)}

    ckpt.load(target, path)

    assert_same(target, saved)


@pytest.mark.parametrize(
    "value",
    [object(), print, Fraction(1, 3), np.array([object()]), [1, {"deep": object()}]],
    ids=["object", "function", "fraction", "object array", "nested"],
)
def test_any_other_type_is_refused_by_key_with_the_remedy(path, value):
    with pytest.raises(ckpt.CheckpointError, match=r"(?s)config\.odd.*register_codec"):
        ckpt.save({"w": noise(2), "config": {"w": noise(2), "odd": value}}, path)

    assert names(path) == set()


def test_a_default_dict_keeps_its_factory_when_it_holds_tensors(path):
    ckpt.save({"sums": defaultdict(list, a=noise(2))}, path)
    target = {"sums": defaultdict(list, a=torch.zeros(2))}

    ckpt.load(target, path)

    assert target["sums"].default_factory is list
    assert_same(target["sums"]["a"], noise(2))


@dataclass
class Span:
    start: int
    tags: set


@on_ranks(1)
def test_a_registered_codec_stores_a_type_of_the_users(path):
    ckpt.register_codec(Span, lambda span: (span.start, span.tags), lambda fields: Span(*fields))
    ckpt.save({"spans": [Span(1, {"a"})]}, path)
    target = {"spans": None}

    ckpt.load(target, path)

    assert target == {"spans": [Span(1, {"a"})]}


def test_reading_a_type_without_its_codec_names_the_codec(path):
    @on_ranks(1)
    def save_elsewhere():
        ckpt.register_codec(Fraction, str, Fraction, name="exact-ratio")
        ckpt.save({"ratio": Fraction(1, 3)}, path)

    save_elsewhere()

    with pytest.raises(ckpt.CheckpointError, match="exact-ratio"):
        ckpt.read(path)
