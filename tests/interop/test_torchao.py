"""Tensor subclasses, with torchao's as the real thing and an unbroken run as the oracle."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.two_tensor import TwoTensor

import ckpt
from tests.support.ranks import run_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def float8(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model, config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True))


def int8(model):
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model, int8_weight_only_quantized_training())


def job(convert, optimizer, seed, is_sharded=False):
    import torchao.optim

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, 192, bias=False))
    if convert:
        convert(model)
    if is_sharded:
        fully_shard(model, mesh=mesh_of())
    return {"model": model, "optimizer": getattr(torchao.optim, optimizer)(model.parameters(), 0.01)}


def train(state):
    torch.manual_seed(0)
    losses = []
    with mock.patch.object(torch, "compile", lambda function, **_: function):  # The same sums, with no C++ compiler.
        for _ in range(3):
            (loss := state["model"](noise(16, 128)).square().mean()).backward()
            state["optimizer"].step(), state["optimizer"].zero_grad()
            losses.append(loss.item())
    return losses


def assert_continues(path, *kind, **options):
    saved, fresh = job(*kind, 0, **options), job(*kind, 1, **options)
    train(saved), ckpt.async_save(saved, path).result()
    expected = train(saved)
    for state in (fresh, saved):  # A new job, and one that goes back.
        ckpt.load(state, path)
        assert train(state) == expected


KINDS = [(None, "AdamW8bit"), (None, "AdamW4bit"), (None, "AdamWFp8"), (float8, "_AdamW"), (int8, "_AdamW")]


@pytest.mark.parametrize("kind", KINDS, ids=["8-bit", "4-bit", "fp8", "float8 weights", "int8 weights"])
def test_it_goes_on_as_if_unbroken(path, kind):
    assert_continues(path, *kind)


def test_it_does_so_inside_dtensors_and_on_another_layout_is_loaded_or_refused_by_name(path):
    def in_bytes(output, own, gather=dist.all_gather_single, **options):  # Gloo knows no float8.
        return gather(output.view(torch.uint8), own.view(torch.uint8), **options)

    def resume():
        with mock.patch.object(dist, "all_gather_single", in_bytes):
            for number, kind in enumerate(KINDS):
                assert_continues(path / str(number), *kind, is_sharded=True)

    def reshard():
        for number, kind in enumerate(KINDS):
            if kind[0] is float8:
                ckpt.load(job(*kind, 1, is_sharded=True), path / str(number))
                continue
            with pytest.raises(ckpt.CheckpointError, match=r"0\.weight.* cannot be resharded"):
                ckpt.load(job(*kind, 1, is_sharded=True), path / str(number))

    run_ranks(2, resume), run_ranks(3, reshard)


def test_float8_weights_are_stored_as_plain_ones(path):
    ckpt.save(job(float8, "_AdamW", 0), path)
    ckpt.load(plain := job(None, "_AdamW", 1), path)
    assert_same(plain["model"].state_dict(), job(None, "_AdamW", 0)["model"].state_dict())


def test_a_model_that_was_quantized_for_inference_comes_back(path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    saved, fresh = (job(lambda model: quantize_(model, Int8WeightOnlyConfig()), "_AdamW", n)["model"] for n in (0, 1))
    ckpt.save({"model": saved}, path), ckpt.load({"model": fresh}, path)
    assert_same(fresh(noise(2, 128)), saved(noise(2, 128)))


def test_any_subclass_of_torchs_protocol_reshards_if_its_parts_are_shaped_like_it(path):
    def pair(seed):
        a, b = (distributed(noise(6, 2, seed=seed + n), mesh_of()) for n in range(2))
        local = TwoTensor(a.to_local(), b.to_local())
        return DTensor.from_local(local, a.device_mesh, a.placements, shape=a.shape, stride=a.stride())

    def load():
        ckpt.load({"w": (target := pair(5))}, path)
        assert_same([target._local_tensor.a, target._local_tensor.b], [getattr(pair(0)._local_tensor, n) for n in "ab"])

    run_ranks(2, lambda: ckpt.save({"w": pair(0)}, path))
    run_ranks(3, load)
    ckpt.load({"w": (whole := TwoTensor(torch.zeros(6, 2), torch.zeros(6, 2)))}, path)
    assert_same([whole.a, whole.b], [noise(6, 2), noise(6, 2, seed=1)])


def test_plain_weights_are_refused_untouched_by_a_model_that_cannot_take_them(path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    ckpt.save({"model": job(None, "_AdamW", 0)["model"], "bias": torch.ones(2)}, path)
    model = job(lambda model: quantize_(model, Int8WeightOnlyConfig()), "_AdamW", 1)["model"]
    with pytest.raises(ckpt.CheckpointError, match="quantize the model after"):
        ckpt.load({"bias": (bias := torch.zeros(2)), "model": model}, path)
    assert not bias.any()


def test_low_bit_state_is_not_resized(path):
    train(saved := job(None, "AdamW8bit", 0))
    ckpt.save(saved, path)
    model = nn.Sequential(nn.Linear(128, 256, bias=False))
    with pytest.raises(ckpt.CheckpointError, match="cannot be resized"):
        ckpt.load({"model": model, "optimizer": type(saved["optimizer"])(model.parameters())}, path, resize="model")
