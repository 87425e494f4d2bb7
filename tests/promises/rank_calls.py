"""The calls that the trials of ranks disturb. Each takes a folder and a timeout, and also works in one process."""

import functools

import torch
import torch.distributed as dist

import ckpt
from ckpt.core.box import Box
from ckpt.interop.vllm import sync_model_weights
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper
from tests.support.engines import RecordingEngine, assert_weights, weights_of
from tests.support.states import assert_same, noise

WORLD_SIZE = 3
WHOLE = {"rows": noise(9, 6), "replicated": noise(300, 256, seed=1), "step": 7}


def _position():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _share(whole, axis):
    rank, size = _position()
    return ckpt.ShardedTensor.from_rank_offsets("rows", whole.chunk(size, axis)[rank].clone(), (axis, rank, size))


def _state():
    return WHOLE | {"rows": _share(WHOLE["rows"], 0)}


def save(path, timeout):
    ckpt.save(_state(), path / "new", timeout=timeout)


def async_save(path, timeout):
    ckpt.async_save(_state(), path / "new", timeout=timeout).result()


def save_with_exchange(path, timeout):
    """Zarr moves the ragged edges of shards to the owners of its chunks."""
    rank, size = _position()
    start, end = [0, 997, 2002, 3011][rank : rank + 2] if size > 1 else (0, 3011)
    box = Box((start, 0), (end - start, 64))
    shard = ckpt.ShardedTensor("rows", torch.ones(box.shape), torch.float32, (3011, 64), box)
    ckpt.save({"rows": shard}, path / "new", backend="zarr", timeout=timeout)


def load(path, timeout):
    target = {"rows": _share(torch.zeros(9, 6), 1), "replicated": torch.zeros(300, 256), "step": 0}
    strategy = FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy())
    ckpt.load(target, path / "state", strategy=strategy, timeout=timeout)
    assert_same(target | {"rows": target["rows"].data}, WHOLE | {"rows": _share(WHOLE["rows"], 1).data})


def sync(path, timeout):
    """Each rank holds some of the weights, as the stages of a pipeline do."""
    rank, size = _position()
    _sync(dict(list(weights_of(_model()).items())[rank::size]), timeout)


def sync_from_checkpoint(path, timeout):
    _sync(path / "model", timeout)


def _sync(source, timeout):
    engine = None if _position()[0] == 2 else RecordingEngine(_model())
    sync_model_weights(engine, source, bucket_bytes=4096, timeout=timeout)
    if engine:
        assert_weights(engine.weights.items(), weights_of(_model()))


@functools.cache
def _model():
    import transformers

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def write_sources(path):
    """What the loads and the syncs read."""
    ckpt.save(WHOLE, path / "state")
    ckpt.save({"model": _model()}, path / "model")


CALLS = {call.__name__: call for call in (save, async_save, save_with_exchange, load, sync, sync_from_checkpoint)}
