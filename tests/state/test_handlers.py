"""A stranger's handler, through `register_handler`."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import ckpt
from ckpt.state.handler import HANDLERS
from tests.support.ranks import on_ranks, run_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise


class Crate:
    def __init__(self, contents):
        self.contents = contents


class CrateHandler:
    def __init__(self, kind=Crate):
        self.kind = kind

    def matches(self, obj, context):
        return isinstance(obj, self.kind)

    def export(self, obj, context):
        return obj.contents

    def prepare(self, obj, context):
        loaded = context.load(obj.contents)
        return lambda: setattr(obj, "contents", loaded())


@pytest.fixture(autouse=True)
def own_registry():
    with mock.patch.object(HANDLERS, "_parts", HANDLERS.parts()[::-1]):
        yield


@on_ranks(2)
def test_a_handled_object_is_resharded_wherever_it_lies(path):
    ckpt.register_handler(CrateHandler())
    ckpt.save({"crates": [Crate({"w": distributed(noise(6, 4), mesh_of()), "n": 3})]}, path)
    crate = Crate({"w": distributed(torch.zeros(6, 4), mesh_of(), Shard(1)), "n": 0})

    ckpt.load({"crates": [crate]}, path)

    assert_same(crate.contents, {"w": noise(6, 4), "n": 3})


def test_a_strangers_handler_is_asked_before_the_built_in_ones(path):
    ckpt.register_handler(CrateHandler(nn.Linear))
    (layer := nn.Linear(2, 2)).contents = {"only": noise(2)}

    ckpt.save({"layer": layer}, path)

    assert_same(ckpt.read(path), {"layer": {"only": noise(2)}})


def test_a_refused_load_restores_nothing(path):
    ckpt.register_handler(CrateHandler())
    ckpt.save({"crate": Crate({"w": noise(3), "n": 3})}, path)
    crate = Crate({"w": torch.zeros(3), "n": 0})

    with pytest.raises(ckpt.CheckpointError, match="more"):
        ckpt.load({"crate": crate, "more": noise(1)}, path)

    assert_same(crate.contents, {"w": torch.zeros(3), "n": 0})


@pytest.mark.parametrize(
    ("handler", "message"), [(CrateHandler, r"Pass CrateHandler\(\)"), (object(), "lacks matches")]
)
def test_what_is_no_handler_is_refused(handler, message):
    with pytest.raises(ckpt.CheckpointError, match=message):
        ckpt.register_handler(handler)


def test_selecting_a_part_of_a_handled_object_is_refused(path):
    ckpt.register_handler(CrateHandler())
    ckpt.save(state := {"crate": Crate({"w": noise(3), "n": 3})}, path)

    with pytest.raises(ckpt.CheckpointError, match="Select 'crate'"):
        ckpt.load(state, path, select="crate.n")
    assert ckpt.load(state, path, select="crate") == ckpt.LoadReport()


def test_a_handled_object_is_never_replaced_by_what_it_exported(path):
    class Forgetful(CrateHandler):
        def prepare(self, obj, context):
            return None

    ckpt.register_handler(Forgetful())
    ckpt.save(state := {"crate": (crate := Crate(5))}, path)

    assert ckpt.load(state, path, strict=False).unexpected == ("crate",)
    assert state["crate"] is crate


def test_values_and_tensors_come_from_one_rank_on_another_rank_count(path):
    class ByItem(CrateHandler):
        def prepare(self, obj, context):
            about = context.child("about")
            owner, same = about.child("owner").value(), about.child("same").value()
            rows = context.child("rows").load(None)
            return lambda: setattr(obj, "contents", (owner, same, rows()))

    def save():
        ckpt.register_handler(ByItem())
        rank = torch.distributed.get_rank()
        ckpt.save({"c": Crate({"about": {"owner": rank, "same": []}, "rows": noise(2 + rank)})}, path)

    def load():
        ckpt.register_handler(ByItem())
        with pytest.warns(ckpt.CheckpointWarning, match="c.about.owner"):
            ckpt.load({"c": (crate := Crate(None))}, path)
        assert_same(crate.contents, (0, [], noise(2)))

    run_ranks(2, save)
    run_ranks(3, load)
