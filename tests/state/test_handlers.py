"""A stranger's handler, through `register_handler`."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import ckpt
from ckpt.state.handler import HANDLERS
from tests.support.ranks import on_ranks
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
