"""States with known contents, and a comparison that forgives nothing."""

import struct

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import ckpt

MIB = 1 << 20


def noise(*shape, seed=0):
    """Random numbers that are the same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def distributed(whole, mesh, *placements):
    """`whole` as a DTensor, split by rows unless `placements` says otherwise."""
    return distribute_tensor(whole.clone(), mesh, placements or [Shard(0)], src_data_rank=None)


def own_slice(key, whole, axis=0):
    """This rank's equal share of `whole` along `axis`."""
    rank, count = dist.get_rank(), dist.get_world_size()
    return ckpt.ShardedTensor.from_rank_offsets(key, whole.chunk(count, axis)[rank].clone(), (axis, rank, count))


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype) if tensor.numel() == 0 else tensor.detach().reshape(-1)
    return flat.resolve_conj().resolve_neg().contiguous().view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, where="state"):
    """Equal in type and bit for bit, at every depth. A DTensor counts as its `full_tensor()`."""
    actual, expected = (x.full_tensor() if isinstance(x, DTensor) else x for x in (actual, expected))
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), f"{where} is {actual!r}, not a tensor"
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{where} is {actual!r}"
        assert bits(actual) == bits(expected), f"{where} is {actual!r}, not {expected!r}"
        return

    def mismatch():
        return f"{where} is {actual!r:.2000}, not {expected!r:.2000}"

    assert type(actual) is type(expected), mismatch()
    if isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), mismatch()
        is_boxed = expected.dtype == object  # Its bytes are addresses.
        assert actual.tolist() == expected.tolist() if is_boxed else actual.tobytes() == expected.tobytes(), mismatch()
    elif isinstance(expected, dict):
        assert _typed(actual) == _typed(expected), f"{where} has keys {list(actual)}, not {list(expected)}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), mismatch()
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, set | frozenset):
        assert _typed(actual) == _typed(expected), mismatch()
    elif isinstance(expected, float):
        both_nan = actual != actual and expected != expected
        assert both_nan or struct.pack("d", actual) == struct.pack("d", expected), mismatch()
    else:
        assert actual == expected, mismatch()


def _typed(items):
    return {(type(item), item) for item in items}
