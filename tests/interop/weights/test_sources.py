"""Whatever holds the weights, a stream yields those of the unsharded model."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, StateDictType, fully_shard
from torch.distributed.tensor import Replicate, Shard

import ckpt
from ckpt.interop.vllm import stream_weights
from tests.support.engines import assert_weights, weights_of
from tests.support.ranks import on_ranks
from tests.support.setups import SETUPS, Net, Trainer, fsdp1, fsdp2
from tests.support.states import distributed, mesh_of, noise


def net_and_weights(tied=False, dtype=None):
    torch.manual_seed(0)
    net = Net(tied)
    net.register_buffer("count", torch.tensor(2**40 + 1))
    return net, weights_of(net, dtype)


@on_ranks(4)
def test_every_kind_of_parallelism_gives_the_unsharded_weights():
    for name, wrap in SETUPS.items():
        torch.manual_seed(0)
        expected = weights_of(net := Net())
        assert_weights(stream_weights(wrap(net)), expected, name)


@on_ranks(2)
def test_the_weights_are_those_after_the_last_step_even_after_an_evaluation():
    for name in ("fsdp1", "fsdp1-grad-op-orig", "fsdp1-bf16-orig", "fsdp2"):
        trainer = Trainer(name)
        for _ in range(2):
            trainer.train()
            trainer.evaluate()
            streamed = {key: tensor for key, tensor in stream_weights(trainer.model) if "gain" not in key}
            expected = {key: tensor for key, tensor in trainer.contents()["model"].items() if "gain" not in key}
            assert_weights(streamed.items(), expected, name)


@on_ranks(2)
def test_mixed_precision_gives_the_master_weights_while_the_model_is_unsharded():
    torch.manual_seed(0)
    expected = weights_of(net := torch.nn.Linear(3, 5))
    fully_shard(net, mesh=mesh_of(), mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=False)
    with torch.no_grad():
        net(torch.ones(3))
    assert net.weight.dtype == torch.bfloat16
    assert_weights(stream_weights(net), expected)


@on_ranks(4)
def test_sharded_state_dicts_give_the_unsharded_weights():
    for name in ("fsdp1", "fsdp1-hybrid", "fsdp2", "hsdp", "fsdp2-tp"):
        net, expected = net_and_weights()
        assert_weights(stream_weights(get_model_state_dict(SETUPS[name](net))), expected, name)


@on_ranks(2)
def test_the_sharded_state_dict_of_fsdp1_without_a_mesh_gives_the_unsharded_weights():
    net, expected = net_and_weights()
    with FullyShardedDataParallel.state_dict_type(model := fsdp1(net), StateDictType.SHARDED_STATE_DICT):
        assert_weights(stream_weights(model.state_dict()), expected)


@on_ranks(4)
def test_any_placement_and_any_bucket_size_give_the_same_weights():
    mesh = mesh_of(2, 2)
    shapes = [(1, 7), (3, 1), (0, 4), (37, 29), (37, 29), (2, 1100), (301, 257)]
    placements = [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(0)), (Replicate(), Replicate())]
    cases = list(enumerate((shape, each) for each in placements for shape in shapes))
    expected = {f"w{number}": noise(*shape, seed=number) for number, (shape, _) in cases}
    state = {f"w{number}": distributed(expected[f"w{number}"], mesh, *each) for number, (_, each) in cases}
    for bucket_bytes in (16 << 10, 1 << 20, 64 << 20):
        assert_weights(stream_weights(state, bucket_bytes=bucket_bytes), expected, bucket_bytes)
    small = {name: tensor for name, tensor in expected.items() if tensor.numel() < 5000}
    assert_weights(stream_weights({name: state[name] for name in small}, bucket_bytes=1024), small)


@on_ranks(2)
def test_a_cast_changes_the_floats_alone():
    for wrap in (fsdp1, fsdp2):
        for dtype in (torch.bfloat16, torch.float16, torch.float64):
            net, expected = net_and_weights(dtype=dtype)
            assert_weights(stream_weights(wrap(net), dtype=dtype), expected, dtype)


@on_ranks(4)
def test_a_tied_weight_comes_once_under_its_first_name():
    for name in ("bare", "fsdp1", "fsdp1-orig", "fsdp2", "hsdp"):
        net, expected = net_and_weights(tied=True)
        assert "head.weight" not in expected
        assert_weights(stream_weights(SETUPS[name](net)), expected, name)


@on_ranks(2)
def test_a_checkpoint_gives_the_weights_of_its_model_alone(tmp_path):
    for tied in (False, True):
        net, expected = net_and_weights(tied)
        halved = weights_of(net, torch.bfloat16)
        ckpt.save({"model": fsdp2(net), "average": noise(3), "step": 3}, tmp_path / "run")
        ckpt.save(net, tmp_path / "bare")
        assert_weights(stream_weights(tmp_path / "run"), expected, tied)
        assert_weights(stream_weights(str(tmp_path / "bare"), dtype=torch.bfloat16, bucket_bytes=1024), halved, tied)


@on_ranks(2)
def test_a_hugging_face_folder_gives_its_weights(tmp_path):
    from tests.support.language_models import tiny_qwen

    model = tiny_qwen(tied=True)
    if dist.get_rank() == 0:
        model.save_pretrained(tmp_path)
    dist.barrier()
    assert_weights(stream_weights(tmp_path), weights_of(model))


def test_one_process_needs_no_process_group():
    net, expected = net_and_weights(tied=True)
    assert_weights(stream_weights(net), expected)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (3, {}, "must be a model"),
        ({}, {}, "no tensors"),
        ({"model": {"weight": torch.ones(1)}}, {}, "not a weight"),
        ([torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)], {}, "share names"),
        (torch.nn.Linear(1, 1, device="meta"), {}, "meta device"),
        ({"weight": torch.ones(1)}, {"dtype": torch.int8}, "floating-point"),
        ({"weight": torch.ones(1)}, {"bucket_bytes": 0}, "bucket_bytes"),
    ],
)
def test_what_cannot_be_streamed_is_refused(source, options, message):
    with pytest.raises(ckpt.CheckpointError, match=message):
        next(stream_weights(source, **options))
