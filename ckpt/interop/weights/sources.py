"""The things that weights can be streamed from."""

from __future__ import annotations

import json
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn

from ckpt.core.box import Shape
from ckpt.core.context import Call
from ckpt.core.errors import CheckpointError, CheckpointWarning, enumerate_some
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE
from ckpt.interop.architecture import refuse_adapters
from ckpt.interop.megatron.families import EMBEDDING, HEAD
from ckpt.interop.megatron.live import chunks_of, huggingface_views
from ckpt.interop.megatron.stored import RenamedCheckpoint, holds_megatron_model
from ckpt.interop.slabs import model_prefix, unread
from ckpt.interop.weights.lora import Lora
from ckpt.pipeline.garbage import collection_paused
from ckpt.pipeline.load import LoadOptions, default_strategy, open_for_load
from ckpt.state.megatron.classes import is_model
from ckpt.state.megatron.model import finish_gathering
from ckpt.state.modules import ModuleAdapter, without_wrappers
from ckpt.state.tensors import LocalTensor, TensorDescriber, find_ties, is_tensor
from ckpt.storage import StorageOptions
from ckpt.strategies.base import folder_argument
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.foreign import parsing
from ckpt.strategies.gather import Gather, vote
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.inventory import Holding, Inventory

Stream = Generator[tuple[str, torch.Tensor], None, None]

_SMALLEST_BUCKET = 1 << 10
_WRAPPERS = 8


class Weights(ABC):
    shapes: dict[str, Shape]
    """Of all that will be streamed, the same on every rank."""
    aliases: dict[str, str]
    """The further names of tied weights, each with the name under which it is streamed."""
    integers: list[str]
    """The weights that are not in floating point."""
    config: Mapping[str, Any] = {}
    """The source's own Hugging Face config, if it has one."""
    _ranks: Call

    def stream(self, dtype: torch.dtype | None, bucket_bytes: int) -> Stream:
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise CheckpointError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}.")
        if not isinstance(bucket_bytes, int) or bucket_bytes < _SMALLEST_BUCKET:
            raise CheckpointError(f"bucket_bytes must be an int of {_SMALLEST_BUCKET} or more, not {bucket_bytes!r}.")
        self._ranks.decide("comparing settings", (str(dtype), bucket_bytes), _check_alike)
        return self._stream(dtype, bucket_bytes)

    @abstractmethod
    def _stream(self, dtype: torch.dtype | None, bucket_bytes: int) -> Stream: ...


def open_weights(source: Any, config: Any, ranks: Call, storage_options: StorageOptions) -> Weights:
    if isinstance(source, str | os.PathLike):
        ranks.context.wait()
        return _Stored(open_for_load(source, LoadOptions(storage_options=storage_options), ranks), config, ranks)
    with collection_paused():
        if isinstance(source, Mapping):
            return _Live(_described({without_wrappers(str(name)): item for name, item in source.items()}), ranks)
        if not isinstance(source, nn.Module | list | tuple):
            raise CheckpointError(f"The source must be a model, a state dict or a path, not a {type(source).__name__}.")
        chunks = chunks_of(source)
        if not all(map(is_model, chunks)):
            stages = ModuleAdapter(chunks)
            if not stages.names_are_distinct():
                raise CheckpointError("The modules in the list share names. Pass one model, or the stages of one.")
            lora = Lora(chunks)
            live = _Live(_described(lora.in_order(stages.export(()))), ranks, lora)
            configs = (getattr(module, "config", None) for module in islice(chunks[0].modules(), _WRAPPERS))
            live.config = next((vars(own) for own in configs if hasattr(own, "model_type")), {})
            return live
        finish_gathering(chunks, ranks)
        views, required, tied = huggingface_views(chunks, config)
        weights = _Live(views, ranks)
        if lacking := sorted(required - weights.shapes.keys()):
            raise CheckpointError(f"No rank has {enumerate_some(lacking, 4)}. Pass all of each rank's chunks.")
        if ranks.decide("comparing ties", tied, any):
            weights.aliases[HEAD] = EMBEDDING
        return weights


class _Live(Weights):
    def __init__(self, held: dict[str, LocalTensor], ranks: Call, lora: Lora | None = None) -> None:
        self._lora, self._ranks = lora or Lora([]), ranks
        ties = find_ties(held)
        holdings = {
            name: Holding(
                DTYPE_NAME[local.dtype],
                local.shape,
                tuple([(box, True) for box, _ in local.pieces]),
                "",
                ties.get(name),
            )
            for name, local in held.items()
        }
        self._gather = Gather(Inventory.of(holdings), {name: local.pieces for name, local in held.items()}, ranks)
        self.shapes, self.aliases = self._lora.merged(self._gather.shapes, self._gather.ties)
        self.integers = [name for name, dtype in self._gather.dtypes.items() if not dtype.is_floating_point]
        refuse_adapters(self.shapes)
        if not self.shapes:
            raise CheckpointError("The source holds no tensors. Pass a model, or its state dict.")

    def _stream(self, dtype: torch.dtype | None, bucket_bytes: int) -> Stream:
        def cast(name: str, own: torch.dtype) -> torch.dtype:
            return own if self._lora.is_merged(name) else _cast(own, dtype)

        return self._lora.merge(self._gather.run(cast, bucket_bytes), dtype)


class _Stored(Weights):
    def __init__(self, checkpoint: Checkpoint, config: Any, ranks: Call) -> None:
        if (name := f"{FOLDER}/config.json") in checkpoint.manifest.attachments:
            with parsing(checkpoint.storage.describe(name)):
                self.config = dict(json.loads(checkpoint.attachment(name)))
        if holds_megatron_model(checkpoint.manifest):
            checkpoint = RenamedCheckpoint(checkpoint, self.config if config is None else config)
            for note in checkpoint.notes():
                warnings.warn(note, CheckpointWarning, stacklevel=4)
        self._checkpoint, self._ranks = checkpoint, ranks
        self._prefix = prefix = model_prefix(checkpoint.manifest)
        entries = {key: entry for key, entry in checkpoint.manifest.tensors.items() if key.startswith(prefix)}
        ties = {key: entry.tied_to for key, entry in entries.items() if entry.tied_to in entries}
        self.aliases = {key.removeprefix(prefix): str(first).removeprefix(prefix) for key, first in ties.items()}
        coded = (key for key, entry in entries.items() if not TORCH_DTYPE[entry.dtype].is_floating_point)
        self.integers = [key.removeprefix(prefix) for key in coded]
        self.shapes = {key.removeprefix(prefix): entry.shape for key, entry in entries.items() if key not in ties}
        refuse_adapters(self.shapes)
        if odd := [
            key for key, entry in checkpoint.manifest.values.items() if key.startswith(prefix) and entry.per_rank
        ]:
            raise CheckpointError(f"{odd[0]!r} differed between the ranks that saved it, so it has no one value.")
        if not self.shapes:
            raise CheckpointError(f"{checkpoint.storage.url} holds no tensors. Pass the checkpoint of a model.")

    def _stream(self, dtype: torch.dtype | None, bucket_bytes: int) -> Stream:
        checkpoint, ranks = self._checkpoint, self._ranks
        reader = default_strategy(checkpoint, ranks).reader(folder_argument(checkpoint.storage), ranks, checkpoint)
        names = list(self.shapes)[::-1]
        while names:
            batch, size = [], 0
            while names and size < bucket_bytes // 2:
                key = self._prefix + (name := names.pop())
                shard = unread(checkpoint, checkpoint.manifest.tensors[key].tied_to or key)
                shard.dtype = _cast(shard.dtype, dtype)
                batch.append((name, shard))
                size += shard.nbytes
            vote(ranks, stopping=False)
            reader.read([shard for _, shard in batch if shard.init_data().numel()])
            batch.reverse()
            while batch:
                name, shard = batch.pop()
                yield name, shard.view()
        vote(ranks, stopping=False)


def _described(state: Mapping[str, Any]) -> dict[str, LocalTensor]:
    describer, held = TensorDescriber(), {}
    for name, item in state.items():
        if isinstance(item, torch.Tensor | LocalTensor) and is_tensor(item):
            held[name] = describer.describe(item, name)
        elif not name.endswith("_extra_state"):
            raise CheckpointError(f"{name!r} is a {type(item).__name__}, not a weight. Pass the model itself.")
    return held


def _check_alike(settings: list[tuple[str, int]]) -> None:
    """Or one rank would take another's bytes for something else."""
    if len(distinct := sorted(set(settings))) > 1:
        raise CheckpointError(f"All ranks must pass the same dtype and bucket_bytes, but they pass {distinct}.")


def _cast(own: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    return wanted if wanted is not None and own.is_floating_point else own
