import pytest
import torch

import ckpt
from tests.support.disk import pieces, stored_bytes
from tests.support.states import MIB, assert_same, bits, noise

# Quantized tensors carry a scale beside their bytes, so these dtypes cannot be viewed from raw storage.
QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTIZED, key=str)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back_bit_for_bit(path, dtype):
    raw = torch.randint(2 if dtype is torch.bool else 256, (3, 5 * dtype.itemsize), dtype=torch.uint8)
    # The odd-sized neighbour would push a carelessly placed tensor off its alignment.
    ckpt.save({"a": torch.ones(3, dtype=torch.uint8), "x": raw.view(dtype)}, path)

    target = torch.zeros_like(raw)
    ckpt.load({"a": torch.zeros(3, dtype=torch.uint8), "x": target.view(dtype)}, path)
    assert torch.equal(target, raw)
    read = ckpt.read(path)["x"]
    assert (read.dtype, read.shape) == (dtype, (3, 5))
    assert torch.equal(read.view(torch.uint8), raw)


SOURCES = {
    "scalar": lambda: torch.tensor(2.5),
    "empty": lambda: torch.empty(0),
    "empty inner axis": lambda: torch.empty(3, 0, 2),
    "transposed": lambda: noise(4, 6).T,
    "every other column": lambda: noise(4, 6)[:, ::2],
    "one column": lambda: noise(4, 6)[:, 2],
    "storage offset": lambda: noise(4, 6)[2:],
    "expanded": lambda: noise(1, 6).expand(4, 6),
    "channels last": lambda: noise(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "lazy conjugate": lambda: torch.complex(noise(4), noise(4, seed=1)).conj(),
    "lazy negation": lambda: torch.complex(noise(4), noise(4, seed=1)).conj().imag,
    "parameter": lambda: torch.nn.Parameter(noise(4)),
    "transposed, many blocks": lambda: noise(1500, 2001).T,
}


@pytest.mark.parametrize("save", [ckpt.save, lambda *args: ckpt.async_save(*args).result()], ids=["save", "async"])
@pytest.mark.parametrize("kind", SOURCES)
def test_any_memory_layout_saves_its_values(path, kind, save):
    source = SOURCES[kind]()
    save({"x": source}, path)

    target = {"x": torch.zeros(source.shape, dtype=source.dtype)}
    ckpt.load(target, path)
    assert_same(target, {"x": source})
    assert_same(ckpt.read(path), {"x": source})


def test_a_strided_target_is_filled_in_place_and_its_neighbours_are_left_alone(path):
    ckpt.save({"x": noise(4, 3)}, path)
    backing = torch.zeros(6, 4)

    ckpt.load({"x": backing[::2].T}, path)

    assert_same(backing[::2].T, noise(4, 3))
    assert not backing[1::2].any()


def test_a_parameter_is_filled_in_place_and_stays_a_leaf(path):
    ckpt.save({"x": noise(4)}, path)
    parameter = torch.nn.Parameter(torch.zeros(4))
    state = {"x": parameter}

    ckpt.load(state, path)

    assert state["x"] is parameter
    assert parameter.is_leaf and parameter.requires_grad
    assert_same(parameter, noise(4))


def test_tensors_load_in_place_at_any_nesting(path):
    def nest(a, b, c):
        return {"list": [a, {"tuple": (b, "label")}], 7: {"c": c}}

    saved = [noise(2, seed=seed) for seed in range(3)]
    ckpt.save(nest(*saved), path)
    targets = [torch.zeros(2) for _ in range(3)]

    ckpt.load(nest(*targets), path)

    assert_same(targets, saved)
    assert_same(ckpt.read(path), nest(*saved))


def test_tied_tensors_are_stored_once_and_load_tied_or_not(path):
    weight = noise(MIB // 4)
    ckpt.save({"embed": weight, "head": weight.detach()}, path)

    assert stored_bytes(path) < 1.1 * MIB
    assert len(pieces(path, "embed") + pieces(path, "head")) == 1
    untied = {"embed": torch.zeros_like(weight), "head": torch.zeros_like(weight)}
    ckpt.load(untied, path)
    assert_same(untied, {"embed": weight, "head": weight})
    tied = torch.zeros_like(weight)
    ckpt.load({"embed": tied, "head": tied}, path)
    assert_same(tied, weight)


@pytest.mark.parametrize("name", ["embed", "head"])
def test_either_name_of_a_tied_tensor_can_be_selected_alone(path, name):
    weight = noise(5)
    ckpt.save({"embed": weight, "head": weight}, path)

    assert_same(ckpt.read(path, select=name), {name: weight})


def test_different_views_of_one_storage_are_not_taken_for_tied(path):
    base = noise(4, 4)
    state = {"base": base, "transposed": base.T, "top": base[:2], "bottom": base[2:], "ints": base.view(torch.int32)}
    ckpt.save(state, path)

    assert_same(ckpt.read(path), state)


def test_saving_leaves_the_state_as_it_was(path):
    weight = noise(3, 4).T
    state = {"weight": weight, "history": [1, 2]}

    ckpt.save(state, path)

    assert state["weight"] is weight
    assert bits(weight) == bits(noise(3, 4).T)
    assert state["history"] == [1, 2]


def test_a_meta_tensor_is_refused_by_key(path):
    with pytest.raises(ckpt.CheckpointError, match=r"layer\.odd"):
        ckpt.save({"layer": {"odd": torch.empty(3, device="meta")}}, path)


def test_a_sparse_tensor_comes_back_sparse(path):
    ckpt.save({"x": torch.eye(3).to_sparse()}, path)
    target = {"x": torch.zeros(3, 3).to_sparse()}

    ckpt.load(target, path)

    assert target["x"].is_sparse
    assert_same(target["x"].to_dense(), torch.eye(3))


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("dtype", sorted(QUANTIZED, key=str), ids=str)
def test_a_quantized_tensor_comes_back_with_its_scale(path, dtype):
    saved = torch.quantize_per_tensor(noise(4, 4), 0.25, 1, dtype)
    ckpt.save({"x": saved}, path)
    target = {"x": torch.quantize_per_tensor(torch.zeros(4, 4), 1.0, 0, dtype)}

    ckpt.load(target, path)

    assert target["x"].dtype == dtype
    assert_same(target["x"].dequantize(), saved.dequantize())


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize(("dtype", "zeros"), [(torch.qint8, [1, 2]), (torch.quint4x2, [1.5, 2.25])], ids=str)
def test_a_tensor_quantized_per_channel_comes_back_with_its_scales(path, dtype, zeros):
    saved = torch.quantize_per_channel(noise(2, 8), torch.tensor([0.3, 0.1]), torch.tensor(zeros), 0, dtype)
    ckpt.save({"x": saved}, path)

    read = ckpt.read(path)["x"]

    assert (read.dtype, read.shape) == (dtype, (2, 8))
    assert_same(read.int_repr(), saved.int_repr())
    assert_same(read.dequantize(), saved.dequantize())
