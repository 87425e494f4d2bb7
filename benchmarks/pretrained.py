"""Start a sharded mixture of experts from its Hugging Face folder: 1 GB in bfloat16, 4 ranks, a cold page cache."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
import xxhash
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckpt
from benchmarks import page_cache
from benchmarks.gauges import bytes_read, extra_memory
from benchmarks.ranks import interleave, on_each_rank, run_on_ranks, timed
from benchmarks.rounds import Figures
from benchmarks.suite import Options, Results, Suite, Target, Timing
from ckpt.core.memory import bytes_of, local_of

WORKLOAD, RANKS = "Qwen3-MoE of 1 GB", 4
START, EXTRA, READ = "cold start", "MiB beyond the shards", "MB read"
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_experts": 32,
    "moe_intermediate_size": 512,
}
_MODELS: Any = transformers.AutoModelForCausalLM


def _sharded(model: Any) -> Any:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    return model


def _by_ckpt(folder: Path) -> Any:
    with torch.device("meta"):
        model = _MODELS.from_config(transformers.AutoConfig.from_pretrained(folder))
    ckpt.load(_sharded(model).to_empty(device="cpu"), folder)
    return model


def _by_from_pretrained(folder: Path) -> Any:
    return _sharded(_MODELS.from_pretrained(folder))


CONTENDERS: dict[str, Callable[[Path], Any]] = {"ckpt": _by_ckpt, "from_pretrained": _by_from_pretrained}
TARGETS = (Target(WORKLOAD, START, "faster", 2, ("from_pretrained",)), Target(WORKLOAD, EXTRA, "under", 256, ()))


def run(options: Options) -> Results:
    run_on_ranks(1, partial(_save, options.scratch))
    return Results(run_on_ranks(RANKS, partial(_measure, options)), TARGETS)


def _save(folder: Path) -> None:
    config: Any = transformers.AutoConfig.for_model("qwen3_moe", **SIZES)
    _MODELS.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _measure(options: Options) -> list[Timing]:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    figures, folder = Figures(), options.scratch
    digests = {_digest(CONTENDERS[name](folder)) for name in options.contenders}  # This also imports what they need.
    if len(digests) > 1:
        raise AssertionError("The contenders gave this rank different tensors")
    for name in interleave(options.contenders, options.repeats):
        gc.collect()  # FSDP2 makes cycles, and a file that is still mapped would stay in the cache.
        page_cache.evict(folder)
        peak: list[float] = []
        with extra_memory(peak), bytes_read(figures[name, READ]), timed(figures[name, START]):
            model = CONTENDERS[name](folder)
        own = max(on_each_rank(sum(local_of(parameter).nbytes for parameter in model.parameters())))
        figures[name, EXTRA].append((peak[0] * 1e6 - own) / 2**20)
        del model
    return figures.timings(WORKLOAD)


def _digest(model: Any) -> str:
    digest = xxhash.xxh3_64()
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(bytes_of(local_of(tensor.detach())))
    return digest.hexdigest()


SUITE = Suite(run, list(CONTENDERS))
