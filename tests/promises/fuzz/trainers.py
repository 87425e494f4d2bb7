"""Harnesses for the folders of other tools: DeepSpeed, the Trainer, Accelerate, verl, Megatron and PEFT.

The unpickler has its own harnesses. Here an input is the JSON of what a sound pickle holds, so that it gets as far as
the code that gives those contents a meaning.
"""

import argparse
import json
import re
import warnings
from dataclasses import asdict
from types import SimpleNamespace

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import ckpt
from ckpt.core.manifest import Manifest
from ckpt.interop.huggingface.adapters.record import ADAPTERS
from ckpt.interop.huggingface.conversions import Traits
from ckpt.interop.huggingface.files import TRAITS, describe
from ckpt.interop.megatron.state import buckets
from ckpt.interop.megatron.state.meaning import meaning_in
from ckpt.interop.weights.export import files_of, folder_of
from ckpt.manager.foreign import TRACKER, foreign_steps, tracked_step
from ckpt.storage import open_storage
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.megatron.load import saved_arguments, saved_progress
from ckpt.strategies.registry import open_checkpoint
from tests.promises.fuzz.forgery import sealed
from tests.promises.fuzz.reading import of_json, read_all, reading
from tests.support.stress import STRESS


def _as_saved(node, name=""):
    """The text "tensor 2 3" stands for a tensor of that shape, the key "0" for an int, and "args" are a Namespace."""
    if isinstance(node, str) and re.fullmatch(r"tensor( [0-9]{1,2}){0,3}", node):
        return torch.ones([int(size) for size in node.split()[1:]])
    if isinstance(node, list):
        return [_as_saved(item) for item in node]
    if not isinstance(node, dict):
        return node
    items = {int(key) if re.fullmatch("[0-9]", key) else key: _as_saved(item, key) for key, item in node.items()}
    return argparse.Namespace(**{str(key): item for key, item in items.items()}) if name == "args" else items


def _pickles(folder, files, read=read_all):
    """The harness whose input has the contents of each of these files."""

    def run(trees):
        for name in files.keys() & trees if isinstance(trees, dict) else ():
            try:
                torch.save(_as_saved(trees[name]), folder / name)
            except RecursionError:
                return
        read(folder)

    folder.mkdir(parents=True, exist_ok=True)
    return of_json(files, run)


_STATE = {"0": {"step": "tensor", "exp_avg": "tensor 5"}}
_OPTIMIZER = {"state": _STATE, "param_groups": [{"lr": 0.1, "params": [0]}]}


def _zero(stage):
    model = {
        "module": {"w": "tensor 2 3", "b": "tensor 3"} if stage < 3 else {"w": "tensor 0", "frozen": "tensor 0"},
        "param_shapes": [{"w": [2, 3], "b": [3]}],
        "shared_params": {"tied": "w"},
        "lr_scheduler": {"last": 1},
        "frozen_param_shapes": {"frozen": [4]},
        "frozen_param_fragments": {"frozen": "tensor 4" if stage < 3 else "tensor 2"},
        "dp_world_size": 2,
        "global_steps": 3,
        "global_samples": 6,
        "ds_version": "0.20",
        "client": 1,
    }
    if stage < 3:
        own = {"single_partition_of_fp32_groups": ["tensor 5"], "base_optimizer_state": _OPTIMIZER}
        own["param_alignment_paddings"], files = [[1, 0]], {"mp_rank_00_model_states.pt": model}
    else:
        own = {"fp32_flat_groups": ["tensor 5"], "optimizer_state_dict": _OPTIMIZER}
        files = {f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt": model for rank in range(2)}
    files |= {f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt": {"optimizer_state_dict": own} for rank in range(2)}
    return lambda folder: _pickles(folder, files)


def zero_tag(folder):
    start, run = _zero(2)(folder / "global_step3")
    run(start)
    return reading(folder, b"global_step3\n", (folder / "latest").write_bytes)


def _with_weights(folder):
    folder.mkdir()
    safetensors.torch.save_file({"w": torch.ones(5)}, folder / "model.safetensors")
    return folder


def trainer_pickles(folder):
    (_with_weights(folder) / "trainer_state.json").write_text("{}")
    rng = {"python": [3], "numpy": ["MT19937"], "cpu": "tensor 4", "cuda": ["tensor 2", "tensor 2"]}
    return _pickles(folder, {"optimizer.pt": _OPTIMIZER, "scheduler.pt": {"last_epoch": 1}, "rng_state.pth": rng})


def trainer_state(folder):
    start, run = trainer_pickles(folder)
    run(start)
    return reading(folder, b'{"global_step": 3, "log_history": [{}]}', (folder / "trainer_state.json").write_bytes)


def accelerate_pickles(folder):
    rng = {"step": 1, "random_state": [3], "numpy_random_seed": [], "torch_manual_seed": "tensor 4"}
    files = {"random_states_0.pkl": rng | {"torch_cuda_manual_seed": ["tensor 2"]}, "optimizer.bin": _OPTIMIZER}
    return _pickles(
        _with_weights(folder), files | {"custom_checkpoint_0.pkl": {}, "pytorch_model_1.bin": {"v": "tensor"}}
    )


def per_rank_pickles(folder):
    named = {"state": {"w": _STATE["0"]}, "param_groups": [{"lr": 0.1, "params": ["w"]}]}
    kinds = {"model": {"w": "tensor 5"}, "optim": named, "extra_state": {"rng": {"cpu": "tensor 4"}, "step": 1}}
    return _pickles(folder, {f"{kind}_world_size_2_rank_{r}.pt": kinds[kind] for kind in kinds for r in range(2)})


def megatron_tracker(folder):
    def read(folder):
        tracked_step(root := open_storage(folder), foreign_steps(root))

    (folder / "iter_0000003").mkdir(parents=True)
    (folder / "iter_0000003" / ".metadata").touch()
    return reading(folder, b"3\n", (folder / TRACKER).write_bytes, read)


def megatron_common_state(folder):
    def read(folder):
        checkpoint = open_checkpoint(open_storage(folder))
        meaning_in(saved_arguments(checkpoint))
        saved_progress(checkpoint)
        for key in checkpoint.manifest.values.keys() - {"args"}:  # Only allow_pickle=True gives the args whole.
            checkpoint.value(key)

    with warnings.catch_warnings(action="ignore"):
        dcp.save({"w": torch.ones(2)}, checkpoint_id=folder, no_dist=True)
    args = {"consumed_train_samples": 8, "num_attention_heads": 2, "group_query_attention": False, "layers": [1]}
    common = {"args": args, "iteration": 3, "opt_param_scheduler": {"num_steps": 8}}
    return _pickles(folder, {"common.pt": common, "train_state.pt": {"consumed_valid_samples": "tensor"}}, read)


def megatron_buckets(folder):
    """The `dp_reshardable` format, whose keys and shapes are all that says where a parameter's state lies."""
    parameters = [torch.ones(70), torch.ones(3), torch.ones(64)]
    optimizer = type("DistributedOptimizer", (), {"__module__": "megatron.core", "data_parallel_group_idx": 0})()
    optimizer.buffers = [SimpleNamespace(param_index_map={p: (place,) for place, p in enumerate(parameters)})]

    def run(data):
        manifest = Manifest.from_bytes(sealed(data), "a manifest")
        context = SimpleNamespace(key="optimizer", saved=SimpleNamespace(manifest=manifest))
        saved = buckets.SavedBuckets(context, buckets.keys_in_buckets(context), [optimizer], [optimizer])
        for parameter in parameters:
            view = saved.view(SimpleNamespace(parameter=parameter, held=None), parameter)
            ((box, _),) = view.pieces
            assert box.offset[0] + box.numel <= view.shape[0]

    prefix = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.float32, torch.float32).bucket_idx_"
    sizes = {f"{prefix}{n}.{field}": size for n, size in enumerate([131, 64]) for field in ("param", "exp_avg")}
    tensors = {key: {"path": ["a"], "dtype": "float32", "shape": [size]} for key, size in sizes.items()}
    return json.dumps({"backend": "megatron", "attempt": "a", "tensors": tensors}).encode(), run


_LORA = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": ["0"], "base_model_name_or_path": "base"}


def _export(folder):
    source = open_checkpoint(open_storage(folder))
    folder_of(source, None, files_of(source), None, False, 1 << 30)


def adapter_record(folder):
    """What ckpt stores about a model's adapters, from which an export writes PEFT's folder."""
    weights = {f"base_model.model.0.lora_{part}.default.weight": torch.ones(1, 1) for part in "AB"}
    ckpt.save({"model": weights}, folder)
    start = {"configs": {"default": _LORA}, "markers": {"default": "lora_"}, "active": ["default"], "trained": ["a"]}

    def run(data):
        source = open_checkpoint(open_storage(folder))
        source.manifest = source.manifest.model_copy(update={"attachments": (ADAPTERS,)})
        source.attachment = {ADAPTERS: data}.get
        folder_of(source, None, {}, None, False, 1 << 30)

    return json.dumps(start).encode(), run


def adapter_config(folder):
    import peft

    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(2, 2)), peft.LoraConfig(r=1, target_modules=["0"]))
    weights, config = peft.get_peft_model_state_dict(model, save_embedding_layers=False), folder / "adapter_config.json"
    folder.mkdir()
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")

    def read(folder):
        _export(folder)
        ckpt.load({"model": model}, folder)

    return reading(folder, json.dumps(_LORA | {"lora_alpha": 8}).encode(), config.write_bytes, read)


def _export_with(name):
    """The harness for one of the files that are stored with a transformers model."""

    def make(folder):
        import transformers

        sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "head_dim"], 4)
        config = transformers.MixtralConfig(
            num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True, **sizes
        )
        ckpt.save({"model": (model := transformers.MixtralForCausalLM(config))}, folder)
        files = describe(model) | {TRAITS: json.dumps(asdict(Traits.of(model)) | {"float32": ["norm"]}).encode()}

        def run(data):
            source = open_checkpoint(open_storage(folder))
            source.manifest = source.manifest.model_copy(update={"attachments": tuple(files)})
            source.attachment = (files | {name: data}).get
            folder_of(source, None, files_of(source), torch.float16, False, 1 << 30)

        return files[name], run

    return make


SLOW_TO_IMPORT = {
    "adapter_config": adapter_config,
    "model_config": _export_with(f"{FOLDER}/config.json"),
    "model_traits": _export_with(TRAITS),
}
HARNESSES = {
    "zero_2": _zero(2),
    "zero_3": _zero(3),
    **{f.__name__: f for f in (zero_tag, trainer_state, trainer_pickles, accelerate_pickles, per_rank_pickles)},
    **{f.__name__: f for f in (megatron_tracker, megatron_common_state, megatron_buckets, adapter_record)},
    **(SLOW_TO_IMPORT if STRESS else {}),  # Importing transformers takes longer than all the others run.
}
