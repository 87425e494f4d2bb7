"""torchtitan's debug model. The trainer expects an accelerator, so a few of its parts have stand-ins here."""

import collections
import dataclasses
import functools
import importlib
import json
import time
import types

import tokenizers
import torch
import torch.distributed as dist
from torchtitan.tools import utils


class _Cpu:
    def __getattr__(self, name):
        return getattr(torch.cpu, name, lambda *args, **kwargs: None)

    def get_device_name(self, *_):
        return "cpu"

    def get_device_properties(self, *_):
        return types.SimpleNamespace(total_memory=1 << 34)

    def memory_stats(self, *_):
        return collections.defaultdict(int)


utils.device_type, utils.device_module = "cpu", _Cpu()
utils.get_local_device, utils.get_peak_flops = lambda: torch.device("cpu"), lambda name: 1e12

# These take the names above as they are imported.
recipes = importlib.import_module("torchtitan_recipes.tests.models.llama3")
attention = importlib.import_module("torchtitan.models.common.attention.attention").FlexInnerAttention
stock = importlib.import_module("torchtitan.components.checkpointer").CheckpointManager
ours = importlib.import_module("ckpt.interop.torchtitan").CheckpointManager
importlib.import_module("torchtitan.distributed.utils").set_pg_timeouts = lambda *args, **kwargs: None
importlib.import_module("torchtitan.trainer").time = types.SimpleNamespace(perf_counter=time.perf_counter, sleep=id)


@functools.wraps(attention.forward)
def _attend(self, q, k, v, **_):
    """FlexAttention has no backward pass on a CPU."""
    heads = (x.transpose(0, 1) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(0, 1)


attention.forward = _attend
attention.Config.build_attention_metadata = lambda *args, **kwargs: torch.zeros(())


def _assets(folder):
    folder.mkdir(parents=True, exist_ok=True)
    words = {word: index for index, word in enumerate(["<s>", "</s>", *map(str, range(99))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    rows = ({"text": " ".join(str(i * j % 99) for j in range(14))} for i in range(11))
    (folder / "data.json").write_text("\n".join(map(json.dumps, rows)))
    return folder


def train(job, step, outcome):
    options, assets = dict(job.options), _assets(job.folder / f"assets{dist.get_rank()}")
    config = recipes.llama3_debugmodel(16, attn_backend="flex")
    config.model.layers[1:] = []
    config.hf_assets_path, config.dump_folder, config.activation_remat = str(assets), str(job.folder), None
    dataset = config.dataloader.dataset.dataset
    source = dataclasses.replace(
        dataset.source, load_dataset_kwargs={"data_files": str(assets / "data.json"), "cache_dir": str(assets)}
    )
    config.dataloader.dataset = dataclasses.replace(
        config.dataloader.dataset, dataset=dataclasses.replace(dataset, source=source)
    )
    config.dataloader.shuffle, config.debug.seed = True, 0
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = job.steps, 16
    config.training.mixed_precision_param, config.training.disable_cuda_graphs = "float32", True
    config.optim.lr_scheduler.warmup_steps, config.optim.lr_scheduler.decay_ratio = 6, 0.0
    if job.layout == "ddp":
        config.parallelism.data_parallel_replicate_degree = dist.get_world_size()
    options.pop("configure", lambda config: None)(config)
    settings = {"interval": job.every, "last_save_model_only": False} | options
    settings |= {"checkpointing": job.checkpointing} if job.checkpointing else {}
    config.checkpointer = (stock if job.is_stock else ours).Config(**settings)
    trainer = config.build()
    (model,), train_step = trainer.engine.model_parts, trainer.train_step
    for module in model.modules():
        if hasattr(module, "set_force_sum_reduction_for_comms"):
            module.set_force_sum_reduction_for_comms(True)  # gloo cannot multiply as it sums.
    trainer.train_step = lambda batches: (step(trainer.engine.num_completed_steps + 1), train_step(batches))
    try:
        trainer.train()
    finally:
        trainer.close()
    outcome.take_weights(model.named_parameters())
