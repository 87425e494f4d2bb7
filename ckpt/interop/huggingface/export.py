"""Writes a checkpoint's model as a Hugging Face folder, one slab at a time."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from ckpt.core.box import Shape
from ckpt.core.buffers import in_batches
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE, bytes_of
from ckpt.interop.huggingface.architecture import Architecture, UnknownArchitectureError
from ckpt.interop.weights.lora import refuse_adapters
from ckpt.interop.weights.maps import with_huggingface_names
from ckpt.pipeline.slabs import same_tensor, slabs, unread
from ckpt.storage import Storage
from ckpt.storage.output import check_vacant, new_folder
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.data_file import encode_header
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.huggingface.load import DTYPE_OF_CODE, INDEX, SINGLE

_CONFIG, _HEAD = "config.json", "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "shared.weight", "word_embeddings.weight", "embed_in.weight")
_CODE_OF_DTYPE = {name: code for code, name in DTYPE_OF_CODE.items()}
_CASTABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class _Weight(NamedTuple):
    name: str
    key: str
    dtype: torch.dtype
    """As it is written."""
    shape: Shape

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(slots=True)
class Exported:
    tensors: int = 0
    nbytes: int = 0
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def export(
    source: Checkpoint,
    output: Storage,
    dtype: str | None,
    max_shard_bytes: int,
    base: Mapping[str, bytes] | None = None,
) -> Exported:
    """`base` is a config, and perhaps a tokenizer's files for a checkpoint that has none."""
    check_vacant(output)
    base = base or {}
    result = Exported()
    prefix = f"{FOLDER}/"
    files = {n.removeprefix(prefix): source.attachment(n) for n in source.manifest.attachments if n.startswith(prefix)}
    files = {**base, **files}
    source, notes = with_huggingface_names(source, partial(_config, base.get(_CONFIG, files.get(_CONFIG)), source))
    result.notes += notes
    weights = _weights(source, TORCH_DTYPE[dtype] if dtype else None, result.notes)
    refuse_adapters({name: weight.shape for name, weight in weights.items()})
    config = _config(base.get(_CONFIG, files.get(_CONFIG)), source)
    _settle_tie(source, weights, config, result.notes)
    # A Hugging Face folder under its own config keeps its names, which from_pretrained may translate.
    if source.manifest.backend == "huggingface" and not base:
        result.notes.append("The weights keep the names that they had, and were not checked against the config.")
    else:
        _check_architecture(config, {name: weight.shape for name, weight in weights.items()}, result.notes)
    if not any("token" in name or "vocab" in name or "processor" in name for name in files):
        result.notes.append("There is no tokenizer to export. --hf-config takes one from the folder that it names.")
    if floats := {weight.dtype for weight in weights.values() if weight.dtype in _CASTABLE}:
        stored = reduce(torch.promote_types, floats)  # from_pretrained casts all weights to it.
        config |= dict.fromkeys({"dtype", "torch_dtype"} & {"dtype", *config}, DTYPE_NAME[stored])

    groups = list(in_batches(weights.values(), lambda weight: weight.nbytes, max_shard_bytes))
    numbered = [f"model-{i + 1:05d}-of-{len(groups):05d}.safetensors" for i in range(len(groups))]
    names = numbered if len(groups) > 1 else [SINGLE]
    result.tensors, result.nbytes = len(weights), sum(weight.nbytes for weight in weights.values())
    files.pop(_CONFIG, None)
    if len(groups) > 1:
        weight_map = {weight.name: name for name, group in zip(names, groups, strict=True) for weight in group}
        files[INDEX] = json.dumps(
            {"metadata": {"total_size": result.nbytes}, "weight_map": weight_map}, indent=2
        ).encode()
    files[_CONFIG] = json.dumps(config, indent=2).encode() + b"\n"  # Last, since without it nothing loads.
    result.files = [*names, *files]
    with new_folder(output) as storage:
        try:
            for name, group in zip(names, groups, strict=True):
                _write_weights(source, group, storage, name)
            for name, content in files.items():
                storage.put(name, content)
        except BaseException:
            storage.delete(result.files)
            raise
    return result


def _weights(source: Checkpoint, cast: torch.dtype | None, notes: list[str]) -> dict[str, _Weight]:
    weights = {}

    def add(key: str, dtype: torch.dtype, shape: Shape) -> None:
        dtype = cast if cast and dtype in _CASTABLE else dtype
        if DTYPE_NAME[dtype] not in _CODE_OF_DTYPE:
            raise CheckpointError(f"{key!r} has the dtype {DTYPE_NAME[dtype]}, which safetensors cannot hold.")
        weights[key.removeprefix("model.")] = _Weight(key.removeprefix("model."), key, dtype, shape)

    for key, entry in source.manifest.tensors.items():
        if key.startswith("model."):
            add(key, TORCH_DTYPE[entry.dtype], entry.shape)
    for key in (key for key in source.manifest.values if key.startswith("model.")):
        if not isinstance(value := source.value(key), torch.Tensor):
            raise CheckpointError(f"{key!r} is part of the model but no tensor, so the export would lack it.")
        add(key, value.dtype, tuple(value.shape))
        notes.append(f"{key!r} differed between ranks. The export has the first rank's.")
    if not weights:
        raise CheckpointError(f"{source.storage.url} has no tensors under 'model', which is what is exported.")
    return weights


def _config(text: bytes | None, source: Checkpoint) -> dict[str, Any]:
    if text is None:
        raise CheckpointError(f"{source.storage.url} holds no Hugging Face config. Pass one with --hf-config.")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"The config is not valid JSON ({error}). Pass a good one with --hf-config.") from None
    if not isinstance(config, dict):
        raise CheckpointError("The config is not a JSON object. Pass a good one with --hf-config.")
    if not isinstance(config.get("architectures"), list | None):
        raise CheckpointError("The config's architectures are not a list. Pass a good one with --hf-config.")
    return config


def _check_architecture(config: Mapping[str, Any], shapes: Mapping[str, Shape], notes: list[str]) -> None:
    try:
        mismatch = Architecture.of(config).mismatch(shapes, "the checkpoint")
    except UnknownArchitectureError as reason:
        notes.append(f"The weights were not checked against the config, since {reason}.")
        return
    if mismatch:
        raise CheckpointError(
            f"The weights do not fit the config: {mismatch}. The export would differ from what was trained. "
            "Pass the right config with --hf-config, or save the transformers model itself under 'model'."
        )


def _settle_tie(source: Checkpoint, weights: dict[str, _Weight], config: dict[str, Any], notes: list[str]) -> None:
    """With `tie_word_embeddings`, transformers takes the embedding for the head, whatever was trained."""
    head, tensors = weights.get(_HEAD), source.manifest.tensors
    embedding = next((weight for weight in weights.values() if weight.name.endswith(_EMBEDDINGS)), None)
    if head is None or embedding is None or config.get("tie_word_embeddings") is False:
        return
    if not {head.key, embedding.key} <= tensors.keys():
        return
    if not same_tensor(source, head.key, embedding.key):
        if config.get("tie_word_embeddings"):
            notes.append("The head was trained apart from the embedding, so tie_word_embeddings is now false.")
        config["tie_word_embeddings"] = False
    elif config.get("tie_word_embeddings"):
        del weights[_HEAD]


def _write_weights(source: Checkpoint, weights: Sequence[_Weight], storage: Storage, name: str) -> None:
    """The safetensors library wants a file's tensors in memory all at once, so this streams the format itself."""
    weights = sorted(weights, key=lambda weight: -weight.dtype.itemsize)
    header: dict[str, Mapping[str, object]] = {"__metadata__": {"format": "pt"}}
    size = 0
    for weight in weights:
        start, size = size, size + weight.nbytes
        code = _CODE_OF_DTYPE[DTYPE_NAME[weight.dtype]]
        header[weight.name] = {"dtype": code, "shape": weight.shape, "data_offsets": (start, size)}
    head = encode_header(header)
    with storage.create(name, len(head) + size) as file:
        file.write(memoryview(head))
        for weight in weights:
            is_tensor = weight.key in source.manifest.tensors
            parts = (
                (slab.view() for slab in slabs(source, [unread(source, weight.key)]))
                if is_tensor
                else [source.value(weight.key)]
            )
            for part in parts:
                cast = part.to(weight.dtype)
                if cast is not part and (cast.isinf() & part.isfinite()).any():
                    raise CheckpointError(
                        f"{weight.key!r} overflows {DTYPE_NAME[weight.dtype]}. Choose another --dtype."
                    )
                file.write(bytes_of(cast))
