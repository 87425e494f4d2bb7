"""The allow-list, and archives that `torch.save` wrote."""

import os
import pickle
import random
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from fractions import Fraction

import numpy as np
import pytest
import torch

import ckpt
from ckpt.core.box import Box
from ckpt.storage import open_storage
from ckpt.strategies.block_reads import read_blocks
from ckpt.strategies.foreign import PlainFile
from ckpt.strategies.torch_save.pickles import materialize, open_archive, restricted_loads
from ckpt.strategies.torch_save.rebuilt import stand_in
from tests.support.disk import before
from tests.support.states import assert_same, noise

VALUES = {
    "numbers": [1, 2**70, 1.5, 2j, None, True, range(3)],
    "containers": [{1, 2}, frozenset("a"), OrderedDict(a=1), Counter([3, 3]), deque([1], 4), b"\xff", b""],
    "numpy": [np.arange(6.0).reshape(2, 3), np.float32(2), np.random.RandomState(0).get_state()],
    "random": random.Random(0).getstate(),
    "torch": [torch.bfloat16, torch.Size([2]), torch.device("cpu")],
}
VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.T,
    "stepped": lambda t: t[3::2, 1::3],
    "rows": lambda t: t[5:],
    "expanded": lambda t: t[0].expand(1200, -1),
}


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def archive_of(folder, tree):
    """Opened in the middle of a file, as it lies in DCP's."""
    torch.save(tree, folder / "alone.pt")
    data = (folder / "alone.pt").read_bytes()
    (folder / "joined").write_bytes(b"before" + data + b"after")
    return open_archive(PlainFile(open_storage(folder), "joined"), 6, len(data))


@pytest.mark.parametrize("protocol", [2, 4])
def test_plain_values_come_back(protocol):
    assert_same(materialize(restricted_loads(pickle.dumps(VALUES, protocol), "here")), VALUES)


def test_other_names_are_refused_and_do_not_run_unless_allowed(path):
    data = pickle.dumps(MakesFolder(path))
    with pytest.raises(ckpt.CheckpointError, match=r"here holds a pickled 'posix\.mkdir'.*allow_pickle"):
        restricted_loads(data, "here")
    assert not path.exists()
    restricted_loads(data, "here", allow_pickle=True)
    assert path.is_dir()


def test_a_stand_in_records_what_it_is_given():
    found = restricted_loads(pickle.dumps(Fraction(1, 3)), "here", {("fractions", "Fraction"): stand_in("Fraction")})
    assert not isinstance(found, Fraction)
    assert found.args == Fraction(1, 3).__reduce__()[1]


def test_an_array_of_objects_is_refused():
    with pytest.raises(ckpt.CheckpointError, match="dtype object"):
        materialize(restricted_loads(pickle.dumps(np.array([{}])), "here"))


@pytest.mark.parametrize("protocol", range(6))
def test_ordinary_sharing_and_nesting_are_read(protocol):
    nested = {"rows": [[0.5] * 500] * 500, "text": "a\nb" * 30000, "keys": {(1, (2, 3)): 2**70}}
    for _ in range(100):
        nested = [nested]
    assert restricted_loads(pickle.dumps(nested, protocol), "here") == nested


def test_objects_may_point_back_to_their_parent():
    parent = Namespace()
    parent.children = [Namespace(parent=parent) for _ in range(3)]
    found = restricted_loads(pickle.dumps(parent), "here", {("argparse", "Namespace"): stand_in("Namespace")})
    assert [child.fields["parent"] for child in found.fields["children"]] == [found] * 3


def test_a_damaged_dtype_is_damage():
    with pytest.raises(ckpt.CorruptCheckpointError, match="malformed"):
        materialize(restricted_loads(pickle.dumps(np.zeros(1)).replace(b"f8", b",8"), "here"))


def test_a_cut_pickle_is_damage():
    with pytest.raises(ckpt.CorruptCheckpointError, match="here is malformed"):
        restricted_loads(pickle.dumps(VALUES)[:-9], "here")


def test_tensors_of_every_kind_come_back(tmp_path):
    dtypes = [torch.float64, torch.bfloat16, torch.bool, torch.uint16, torch.float8_e4m3fn, torch.complex64]
    tree = [*(noise(3, 2).abs().to(dtype) for dtype in dtypes), torch.tensor(2), torch.zeros(0, 3), VALUES]
    assert_same(materialize(archive_of(tmp_path, tree)), tree)
    assert_same(archive_of(tmp_path, torch.nn.Parameter(noise(2))).load(), noise(2))


def test_opening_reads_no_tensor(tmp_path):
    sizes = []
    with before("read_into", lambda name, offset, buffers: sizes.extend(map(len, buffers))):
        stored = archive_of(tmp_path, noise(1000, 1000))
    assert (stored.dtype, stored.shape) == (torch.float32, (1000, 1000))
    assert 0 < sum(sizes) < 4000


@pytest.mark.parametrize("view", VIEWS)
def test_a_box_is_read_whatever_the_strides(tmp_path, view):
    tensor = VIEWS[view](noise(1500, 1500))
    stored = archive_of(tmp_path, tensor)
    shard = ckpt.ShardedTensor("key", torch.zeros(600, 400), torch.float32, (2000, 2000), Box((110, 27), (600, 400)))
    read_blocks(list(stored.reads(Box((100, 20), stored.shape), shard)), open_storage(tmp_path), lambda *_: None)
    assert torch.equal(shard.data, tensor[10:610, 7:407])
    assert torch.equal(stored.load(), tensor)
