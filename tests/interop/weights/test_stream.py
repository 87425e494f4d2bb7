"""What a caller may do while it iterates, and what happens when ranks part ways."""

import contextlib
import ctypes

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import ckpt
from ckpt.interop.vllm import stream_weights
from tests.support.engines import assert_weights
from tests.support.memory import peak_growth
from tests.support.ranks import gather, on_ranks
from tests.support.states import distributed, mesh_of, noise

TWO_TENSORS = 4096  # A bucket of this size makes many loads of the state below.


def state_and_weights(count=8, shape=(15, 17)):
    mesh, weights = mesh_of(), {f"w{number}": noise(*shape, seed=number) for number in range(count)}
    return {name: distributed(tensor, mesh) for name, tensor in weights.items()}, weights


def sources(folder):
    state, weights = state_and_weights()
    ckpt.save(state, folder / "saved")
    return [(state, weights), (folder / "saved", weights)]


@on_ranks(2)
def test_the_tensors_are_the_callers_to_keep_and_to_change():
    state, weights = state_and_weights(6, (1024, 600))
    state["plain"], weights["plain"] = noise(5), noise(5)
    kept = list(stream_weights(state, bucket_bytes=6 << 20))
    for _, tensor in stream_weights(state, bucket_bytes=6 << 20):
        tensor.zero_()
    assert_weights(kept, weights)
    assert_weights(stream_weights(state), weights)


@on_ranks(2)
def test_a_view_of_a_tensor_is_kept_while_the_buckets_around_it_are_used_again():
    state, weights = state_and_weights(8, (1024, 600))
    stream = stream_weights(state, bucket_bytes=6 << 20)
    kept = {name: tensor[-1].numpy() for name, tensor in stream if name in ("w1", "w4")}
    assert {name: row.tolist() for name, row in kept.items()} == {n: weights[n][-1].tolist() for n in ("w1", "w4")}


@on_ranks(4)
def test_each_group_of_ranks_may_stream_its_own_model():
    mesh, seed = mesh_of(2, 2), dist.get_rank() // 2
    pair = DeviceMesh.from_group(group := mesh.get_group(1), "cpu")
    weights = {f"w{number}": noise(15, 17, seed=10 * seed + number) for number in range(8)}
    state = {name: distributed(tensor, pair) for name, tensor in weights.items()}
    assert_weights(stream_weights(state, group=group, bucket_bytes=TWO_TENSORS), weights)


@on_ranks(2)
def test_a_stream_works_in_inference_mode(tmp_path):
    for source, weights in sources(tmp_path):
        with torch.inference_mode():
            assert_weights(stream_weights(source, bucket_bytes=TWO_TENSORS), weights)


@on_ranks(2)
def test_the_caller_may_run_collectives_while_it_iterates(tmp_path):
    for source, weights in sources(tmp_path):
        sums = {}
        for name, tensor in stream_weights(source, bucket_bytes=TWO_TENSORS):
            dist.all_reduce(tensor)
            sums[name] = tensor
        assert_weights(sums.items(), {name: 2 * tensor for name, tensor in weights.items()})


@on_ranks(2)
def test_extra_memory_stays_under_two_buckets_and_the_largest_tensor():
    state, _ = state_and_weights(24, (1024, 512))
    state["largest"] = distributed(noise(3072, 1024), mesh_of())
    bucket_bytes = 8 << 20

    def drain():
        for _ in stream_weights(state, bucket_bytes=bucket_bytes):
            pass

    drain()
    ctypes.CDLL(None).malloc_trim(0)
    assert peak_growth(drain) <= 2 * bucket_bytes + 3072 * 1024 * 4


@on_ranks(2)
def test_a_rank_that_raises_in_its_loop_fails_the_others_and_the_next_stream_works(tmp_path):
    for source, weights in sources(tmp_path):
        for culprit, last in ((0, "w0"), (1, "w3"), (1, "w7")):
            is_culprit = dist.get_rank() == culprit
            with pytest.raises(KeyError) if is_culprit else pytest.raises(ckpt.CheckpointError, match=f"k {culprit}"):
                for name, _ in stream_weights(source, bucket_bytes=TWO_TENSORS, timeout=20):
                    if is_culprit and name == last:
                        raise KeyError(name)
            assert_weights(stream_weights(source, bucket_bytes=TWO_TENSORS), weights)


@on_ranks(2)
def test_a_rank_that_leaves_early_fails_the_others_and_the_next_stream_works(tmp_path):
    for source, weights in sources(tmp_path):
        with contextlib.closing(stream_weights(source, bucket_bytes=TWO_TENSORS, timeout=20)) as stream:
            next(stream)
            if dist.get_rank() == 0:
                with pytest.raises(ckpt.CheckpointError, match="not taken to the end on rank 1"):
                    list(stream)
        assert_weights(stream_weights(source), weights)


@on_ranks(2)
def test_all_ranks_may_leave_early(tmp_path):
    for source, weights in sources(tmp_path):
        for name, _ in stream_weights(source, bucket_bytes=TWO_TENSORS, timeout=20):
            if name == "w2":
                break
        assert_weights(stream_weights(source), weights)


@on_ranks(2)
def test_a_bad_source_on_one_rank_raises_the_same_error_on_all():
    state, weights = state_and_weights()
    lacking = {name: tensor for name, tensor in state.items() if name != "w5"}
    for bad, message in ((None, "must be a model"), (lacking, "w5")):
        with pytest.raises(ckpt.CheckpointError, match=message) as caught:
            next(stream_weights(bad if dist.get_rank() == 1 else state, timeout=20))
        assert len(set(gather(str(caught.value)))) == 1
    assert_weights(stream_weights(state), weights)


@on_ranks(2)
def test_ranks_that_ask_for_different_streams_are_refused():
    state, weights = state_and_weights()
    rank = dist.get_rank()
    for options in ({"dtype": (torch.float16, torch.bfloat16)[rank]}, {"bucket_bytes": TWO_TENSORS << rank}):
        with pytest.raises(ckpt.CheckpointError, match="same dtype and bucket_bytes"):
            next(stream_weights(state, timeout=20, **options))
    assert_weights(stream_weights(state), weights)
