import json
from collections import defaultdict, deque

import pytest
import torch
from hypothesis import given

import ckpt
from ckpt.core.values import Encoded, decode_value, encode_value
from tests.support.plain_values import values
from tests.support.states import assert_same


def round_trip(value):
    return decode_value(Encoded.from_bytes(encode_value(value, "key").to_bytes()), "key")


@given(values)
def test_any_plain_value_comes_back_equal_in_value_and_type(value):
    assert_same(round_trip(value), value)


@given(values)
def test_an_encoding_is_strict_json(value):
    tree = encode_value(value, "key").tree

    assert json.loads(json.dumps(tree, allow_nan=False)) == tree


@pytest.mark.parametrize(
    "value",
    [bytearray(b"ab"), range(1, 9, 2), torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), torch.eye(2)[0]],
    ids=lambda value: type(value).__name__,
)
def test_types_that_training_code_often_holds_need_no_codec(value):
    assert_same(round_trip(value), value)


def test_containers_keep_their_settings():
    assert round_trip(deque([1], maxlen=3)).maxlen == 3
    assert round_trip(defaultdict(list)).default_factory is list
    assert list(round_trip({"b": 1, 2: 2, "a": 3})) == ["b", 2, "a"]


def test_an_int_too_long_to_print_in_decimal_comes_back():
    assert round_trip(10**5000) == 10**5000


def test_equal_sets_encode_equally_whatever_their_order():
    # 0 and 8 collide in a small set, so insertion decides the order of iteration.
    first, second = {0}, {8}
    first.add(8)
    second.add(0)

    assert list(first) != list(second)
    assert encode_value(first, "key") == encode_value(second, "key")


def test_a_value_that_contains_itself_is_refused_by_key():
    loop = []
    loop.append(loop)

    with pytest.raises(ckpt.CheckpointError, match="history"):
        encode_value(loop, "history")


@pytest.mark.parametrize(
    "tree",
    [
        {"int": "xyz"},
        {"tuple": 3},
        {"int": "0x1", "float": "1"},
        {"ndarray": ["|O", [1], {"raw": [0, 8]}]},
        {"ndarray": ["<f4", [3], {"raw": [0, 8]}]},
        {"tensor": ["dense", "float32", [2**40], {"raw": [0, 8]}]},
    ],
    ids=["bad digits", "bad payload", "two tags", "object array", "short array", "short tensor"],
)
def test_a_malformed_value_is_corruption(tree):
    with pytest.raises(ckpt.CorruptCheckpointError, match="history"):
        decode_value(Encoded(tree, bytes(8)), "history")
