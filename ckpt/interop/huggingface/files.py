"""The files that are stored with a transformers model: its configs, its remote code and the traits of its class."""

from __future__ import annotations

import copy
import json
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ckpt.core.errors import CorruptCheckpointError
from ckpt.interop.huggingface.conversions import Traits, used_conversions
from ckpt.interop.huggingface.hub import CONFIG, GENERATION_CONFIG
from ckpt.interop.huggingface.skeleton import class_of, is_stock
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.huggingface import FOLDER

TRAITS = "model_traits.json"
"""What an export could not learn from the config: the traits of a class that is not transformers' own, and the
conversions that `from_pretrained` used."""
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def describe(model: Any) -> dict[str, bytes]:
    """The files to attach to a checkpoint of this model, by their names."""
    config, cls = copy.deepcopy(model.config), class_of(model)
    config.architectures = [cls.__name__]
    if dtype := bulk_dtype((p.dtype, p.numel()) for p in model.parameters()):
        setattr(config, "dtype" if hasattr(config, "dtype") else "torch_dtype", dtype)
    if getattr(model, "hf_quantizer", None) is None and all(p.dtype in FLOATS for p in model.parameters()):
        vars(config).pop("quantization_config", None)  # It was built from a quantized model's config, and is not one.
    files = {} if is_stock(model) else _code_of(cls, config)
    files[CONFIG] = config.to_json_string().encode()
    if (generation := getattr(model, "generation_config", None)) is not None:
        files[GENERATION_CONFIG] = generation.to_json_string().encode()
    files = {f"{FOLDER}/{name}": content for name, content in files.items()}
    if not is_stock(model) or used_conversions(model):
        files[TRAITS] = json.dumps(asdict(Traits.of(model))).encode()
    return files


def bulk_dtype(tensors: Iterable[tuple[torch.dtype, int]]) -> torch.dtype | None:
    """Of tensors that are given by dtype and size, the floating-point dtype that most elements have."""
    totals = Counter[torch.dtype]()
    for dtype, numel in tensors:
        totals[dtype] += numel
    return max((dtype for dtype in FLOATS if dtype in totals), key=totals.__getitem__, default=None)


def stored_json(checkpoint: Checkpoint, name: str) -> dict[str, Any] | None:
    if name not in checkpoint.manifest.attachments:
        return None
    try:
        return dict(json.loads(checkpoint.attachment(name)))
    except (ValueError, TypeError, RecursionError) as error:
        file = name.removeprefix(f"{FOLDER}/")
        raise CorruptCheckpointError(
            f"The {file} of {checkpoint.storage.url} is not a JSON object ({error})."
        ) from None


def _code_of(cls: Any, config: Any) -> dict[str, bytes]:
    """The source files of the classes that `trust_remote_code` imports. They are entered in the config's `auto_map`."""
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory() as folder:
        for part in (cls.__new__(cls), config):
            if part._auto_class is not None:
                custom_object_save(part, folder, config=config)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
