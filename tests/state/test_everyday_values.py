"""Values that `torch.save` takes without being asked, stored with no pickle and loaded with no import."""

import argparse
import dataclasses
import datetime
import decimal
import enum
import pathlib
import sys
import types
import typing
import uuid
from unittest import mock

import pytest
import torch

import ckpt
from ckpt.core import instances, values


class Mode(enum.Enum):
    FAST = (1, 2)
    SLOW = "slow"


class Level(enum.IntFlag):
    READ, WRITE = 1, 2


class Name(str):
    pass


class Options(dict):
    __getattr__ = dict.__getitem__


class Point(typing.NamedTuple):
    x: int
    mode: Mode


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    point: Point


@dataclasses.dataclass
class Config:
    widths: list
    inner: Frozen | None = None


VALUES = [
    pathlib.Path("/a/ü b"),
    pathlib.PureWindowsPath("c:/a"),
    datetime.timedelta(3, 2, 1),
    datetime.date(2026, 1, 2),
    datetime.time(1, 2, fold=1),
    datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.timezone(datetime.timedelta(hours=-3))),
    decimal.Decimal("1.10"),
    uuid.UUID(int=5),
    slice(1, None, 2),
    torch.__version__,
    Name("a"),
    Options(a=[1]),
    argparse.Namespace(lr=0.1, out=pathlib.Path("a")),
    types.SimpleNamespace(a=[1]),
    Mode.FAST,
    Level.READ | Level.WRITE,
    Point(1, Mode.SLOW),
    Config([1, 2], Frozen(Point(2, Mode.FAST))),
    {Mode.FAST: {Point(1, Mode.SLOW)}},
]


@pytest.mark.parametrize("value", VALUES, ids=[type(value).__name__ for value in VALUES])
def test_it_comes_back_equal_in_value_and_type(path, value):
    ckpt.save({"v": value}, path)
    ckpt.load(state := {"v": None}, path)
    for found in (state["v"], ckpt.read(path)["v"]):
        assert (found, type(found), repr(found)) == (value, type(value), repr(value))


def test_a_dataclass_and_a_namespace_are_filled_in_place(path):
    ckpt.save({"config": Config([1, torch.ones(2)]), "args": argparse.Namespace(a=1)}, path)
    config, args = Config(widths := [0, tensor := torch.zeros(2)]), argparse.Namespace(a=0)
    ckpt.load({"config": config, "args": args}, path)
    assert config.widths is widths and widths[0] == args.a == tensor[0] == 1


class Totals(dict):
    pass


class LabelledPoint(Point):
    pass


class History(list):
    __slots__ = ("label",)


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Mirrored(dict):
    """Shows each item as an attribute too, as EasyDict does."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def labelled(container, label):
    container.label = label
    return container


@pytest.fixture
def codecs():
    with mock.patch.dict(values._BY_TYPE), mock.patch.dict(values._BY_TAG):
        ckpt.register_codec(History, lambda own: (list(own), own.label), lambda p: labelled(History(p[0]), p[1]))
        ckpt.register_codec(Pair, tuple, lambda items: Pair(*items))
        yield


@pytest.mark.parametrize(
    "make",
    [lambda n: Totals(a=n), lambda n: History([n]), lambda n: LabelledPoint(n, Mode.FAST)],
    ids=["dict", "list with a codec", "named tuple"],
)
def test_a_subclass_of_a_container_gets_its_attributes_back(path, codecs, make):
    ckpt.save({"v": labelled(make(1), "saved")}, path)
    ckpt.load(state := {"v": (own := labelled(make(0), "new"))}, path)
    assert (state["v"], type(state["v"]), state["v"].label) == (make(1), type(own), "saved")
    assert state["v"] is own or isinstance(own, tuple)


@pytest.mark.parametrize("kind", [Mirrored, Attributes])
def test_items_that_are_attributes_too_stay_one_object(path, kind):
    ckpt.save({"v": kind(count=1, seen=[1])}, path)
    ckpt.load({"v": (own := kind(count=0, seen=(seen := [])))}, path)
    assert own.seen is own["seen"] is seen and (seen, own.count, own["count"]) == ([1], 1, 1)


def test_a_tuple_with_a_codec_and_a_constructor_of_its_own_is_replaced(path, codecs):
    ckpt.save({"v": Pair(1, 2)}, path)
    ckpt.load(state := {"v": Pair(0, 0)}, path)
    assert (state["v"], type(state["v"])) == ((1, 2), Pair)


def test_a_modules_class_in_a_configuration_is_refused_by_its_key(path):
    with pytest.raises(ckpt.CheckpointError, match=r"not a plain value, at 'config\.activation'"):
        ckpt.save({"config": {"activation": torch.nn.ReLU}}, path)


def test_a_class_of_a_function_is_found_and_a_new_field_keeps_its_value(path):
    def make(*fields):
        return dataclasses.make_dataclass("Local", fields)(*range(len(fields), 0, -1))

    ckpt.save({"v": make("a")}, path)
    ckpt.load(state := {"v": (fresh := make("a", "b", "c"))}, path)
    assert state["v"] is fresh and dataclasses.asdict(fresh) == {"a": 1, "b": 2, "c": 1}


@pytest.mark.parametrize("name", ["this:Zen", "os:system", "subprocess:Popen"])
def test_a_file_can_name_neither_an_import_nor_any_other_class(path, name):
    with mock.patch.object(instances, "name_of", return_value=name):
        ckpt.save({"v": Config([1])}, path)
    with pytest.warns(ckpt.CheckpointWarning, match="no such class"):
        assert ckpt.read(path)["v"] == {"widths": [1], "inner": None}
    assert "this" not in sys.modules


def test_a_refusal_says_where_in_a_value_the_object_is(path):
    with pytest.raises(ckpt.CheckpointError, match=r"at 'extra\.log\.1\.file'"):
        ckpt.save({"extra": {"log": [0, {"file": object()}]}}, path)


@pytest.mark.parametrize("base", [dict, list])
def test_the_attributes_of_a_container_of_tensors_are_named_as_unsaved_and_the_advice_keeps_them(path, base):
    class Tally(base):
        pass

    class KeptTally(Tally):
        def state_dict(self):
            return {"items": base(self), "count": self.count}

        def load_state_dict(self, state):
            self[0], self.count = state["items"][0], state["count"]

    def made(kind, count):
        tensor = torch.full((2,), float(count))
        tally = kind({0: tensor} if base is dict else [tensor])
        tally.count = count
        return {"tally": tally}

    with pytest.warns(ckpt.CheckpointWarning, match=r"'tally' are saved, but not the attributes of this Tally: count"):
        ckpt.save(made(Tally, 3), path)

    ckpt.save(made(KeptTally, 3), path)
    ckpt.load(state := made(KeptTally, 0), path)
    assert (state["tally"].count, state["tally"][0].tolist()) == (3, [3, 3])
