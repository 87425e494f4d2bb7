"""The things that weights can be streamed from."""

from __future__ import annotations

import json
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn

from ckpt.core.box import Box, Shape
from ckpt.core.compat.tensors import without_wrappers
from ckpt.core.errors import CheckpointError, CheckpointWarning, enumerate_some, redirecting
from ckpt.core.memory import TORCH_DTYPE
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.huggingface.architecture import Architecture
from ckpt.interop.huggingface.conversions import Traits
from ckpt.interop.huggingface.files import TRAITS, describe
from ckpt.interop.huggingface.quantized import SCALES
from ckpt.interop.weights.gather import BUCKET_BYTES, Cast, Gather, Stream, vote
from ckpt.interop.weights.lora import Lora, refuse_adapters
from ckpt.interop.weights.maps import WEIGHT_MAPPERS, chunks_of, with_huggingface_names
from ckpt.interop.weights.share import own_parts
from ckpt.pipeline.gc_pause import gc_paused
from ckpt.pipeline.load import default_strategy
from ckpt.pipeline.slabs import model_prefix, unread
from ckpt.planning.metadata import RankMetadata
from ckpt.state.handlers.modules import Stages
from ckpt.state.tensors import LocalTensor, TensorDescriber, find_ties, is_tensor
from ckpt.storage import Location, StorageOptions
from ckpt.strategies.base import folder_argument
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.foreign import parsing
from ckpt.strategies.huggingface import FOLDER, GENERATION_CONFIG
from ckpt.strategies.registry import open_checkpoint
from ckpt.strategies.source import open_source

_CONFIG = f"{FOLDER}/config.json"
_SMALLEST_BUCKET = 1 << 10
_WRAPPERS = 8


class WeightSource(ABC):
    """The weights of a model or a checkpoint, under their final names. All ranks open and use it together."""

    shapes: dict[str, Shape]
    """The shape of each weight that will be streamed, the same on every rank."""
    aliases: dict[str, str]
    """The further names of tied weights, each with the name under which it is streamed."""
    dtypes: dict[str, torch.dtype]
    """The dtype of each weight, before any cast."""
    config: Mapping[str, Any] = {}
    """The source's own Hugging Face config, if it has one."""
    is_pretrained = False
    """Whether it is laid out as in a Hugging Face folder."""
    _ranks: Coordinator

    @property
    def integers(self) -> list[str]:
        """The weights that are not in floating point."""
        return [name for name, dtype in self.dtypes.items() if not dtype.is_floating_point]

    def stream(self, dtype: torch.dtype | None, bucket_bytes: int, unrounded: Collection[str] = ()) -> Stream:
        return self._stream(self.cast_to(dtype, bucket_bytes, unrounded), bucket_bytes)

    def cast_to(
        self, dtype: torch.dtype | None, bucket_bytes: int = BUCKET_BYTES, unrounded: Collection[str] = ()
    ) -> Cast:
        """Agree with the other ranks on the dtype in which each weight is sent.

        A weight is not narrowed if any rank has it in `unrounded`, or if its model keeps it in float32.
        """
        check_dtype(dtype)
        if not isinstance(bucket_bytes, int) or bucket_bytes < _SMALLEST_BUCKET:
            raise CheckpointError(f"bucket_bytes must be an int of {_SMALLEST_BUCKET} or more, not {bucket_bytes!r}.")
        own = {*unrounded, *(self._kept_in(dtype) if dtype is not None and dtype.itemsize < 4 else ())}
        kept = self._ranks.decide("comparing settings", (str(dtype), bucket_bytes, own), _agree)

        def cast(name: str, own: torch.dtype) -> torch.dtype:
            is_code = own.itemsize == 1 and any(f"{name}{end}" in self.shapes for end in SCALES)
            if dtype is None or not own.is_floating_point or is_code:
                return own
            is_kept = name in kept or name.endswith("weight_scale_inv")
            return own if is_kept and own.itemsize > dtype.itemsize else dtype

        return cast

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files that describe the model, by the names under which a checkpoint holds them."""

    def settings(self) -> dict[str, Any]:
        """The content of its config.json, or nothing."""
        return dict(json.loads(self.files().get(_CONFIG, b"{}")))

    def own_parts(self, cast: Cast) -> Iterator[tuple[str, Box, torch.Tensor]]:
        """Yield this rank's boxes, so that the ranks together cover each weight once. They may not be cast yet."""
        ranks = self._ranks
        for turn, (name, tensor) in enumerate(self._stream(cast, BUCKET_BYTES)):
            whole = Box.whole(tensor.shape)
            for box in own_parts(whole, range(ranks.size), ranks.rank, turn) if whole.numel else ():
                yield name, box, tensor[box.slices(whole)]

    @abstractmethod
    def _kept_in(self, dtype: torch.dtype) -> Collection[str]: ...

    @abstractmethod
    def _stream(self, cast: Cast, bucket_bytes: int) -> Stream: ...


def open_stored(path: Location, storage_options: StorageOptions, ranks: Coordinator) -> Checkpoint:
    """Open a checkpoint for a call that takes a state dict in its place, and none of the keywords of a load."""
    with redirecting("That is a keyword of ckpt.read. Read the weights with it, and pass their dict as the source."):
        return open_checkpoint(open_source(path, storage_options, ranks.timeout), ranks)


def open_weights(source: Any, config: Any, ranks: Coordinator, storage_options: StorageOptions) -> WeightSource:
    if isinstance(source, str | os.PathLike):
        ranks.context.wait()
        return StoredWeights(open_stored(source, storage_options, ranks), config, ranks)
    with gc_paused():
        if isinstance(source, Mapping):
            return _Live(
                _described({without_wrappers(str(name)): item for name, item in source.items()}), ranks, config=config
            )
        if not isinstance(source, nn.Module | list | tuple):
            raise CheckpointError(f"The source must be a model, a state dict or a path, not a {type(source).__name__}.")
        chunks = chunks_of(source)
        for mapper in WEIGHT_MAPPERS.parts():
            if model := mapper.map_live(chunks, config, ranks):
                weights = _Live(model.views, ranks, ties=model.ties, config=config)
                if lacking := sorted(model.required - weights.shapes.keys()):
                    raise CheckpointError(f"No rank has {enumerate_some(lacking, 4)}. Pass all of each rank's chunks.")
                return weights
        if not (stages := Stages(chunks)).names_are_distinct():
            raise CheckpointError("The modules in the list share names. Pass one model, or the stages of one.")
        lora, outer = Lora(chunks), islice(chunks[0].modules(), _WRAPPERS)
        owner = next((module for module in outer if hasattr(getattr(module, "config", None), "model_type")), None)
        return _Live(
            _described(lora.in_order(stages.state_dict()), chunks), ranks, lora=lora, owner=owner, config=config
        )


class _Live(WeightSource):
    """The weights of a model in memory, of which this rank holds some boxes."""

    def __init__(
        self,
        held: dict[str, LocalTensor],
        ranks: Coordinator,
        *,
        lora: Lora | None = None,
        owner: Any = None,
        ties: Mapping[str, str] = {},
        config: Any = None,
    ) -> None:
        """`ties` are those that the tensors' memory does not show. `owner` is the module with the config."""
        self._lora, self._ranks, self._owner = lora or Lora([]), ranks, owner
        self.config, self._given_config = {} if owner is None else vars(owner.config), config
        shared = find_ties(held)
        metadata = {name: local.describe()._replace(kind="", tied_to=shared.get(name)) for name, local in held.items()}
        self._gather = Gather(RankMetadata.of(metadata), {name: local.pieces for name, local in held.items()}, ranks)
        self.shapes, self.aliases = self._lora.merged(self._gather.shapes, {**self._gather.ties, **ties})
        own = {self._lora.renamed(name): dtype for name, dtype in self._gather.dtypes.items()} | self._gather.dtypes
        self.dtypes = {name: own[name] for name in self.shapes}
        refuse_adapters(self.shapes)
        if not self.shapes:
            raise CheckpointError("The source holds no tensors. Pass a model, or its state dict.")

    def files(self) -> dict[str, bytes]:
        # Wrappers pass on a model's attributes, but not its class.
        inside = () if self._owner is None else self._owner.modules()
        pretrained = next((module for module in inside if hasattr(type(module), "_auto_class")), None)
        return _config_file(self._given_config) if pretrained is None else describe(pretrained)

    def own_parts(self, cast: Cast) -> Iterator[tuple[str, Box, torch.Tensor]]:
        """Nothing travels, unless adapters have to be merged."""
        is_merged = self.shapes.keys() != self._gather.shapes.keys()
        return super().own_parts(cast) if is_merged else self._gather.own_parts()

    def _kept_in(self, dtype: torch.dtype) -> Collection[str]:
        traits = Traits() if self._owner is None else Traits.of(self._owner)
        return [name for name in self.shapes if traits.keeps_float32(name, dtype)]

    def _stream(self, cast: Cast, bucket_bytes: int) -> Stream:
        def sent(name: str, own: torch.dtype) -> torch.dtype:
            return own if self._lora.is_merged(name) else cast(self._lora.renamed(name), own)

        return self._lora.merge(self._gather.run(sent, bucket_bytes), cast)


class StoredWeights(WeightSource):
    """The weights of the model in a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, config: Any, ranks: Coordinator) -> None:
        if _CONFIG in checkpoint.manifest.attachments:
            with parsing(checkpoint.storage.describe(_CONFIG)):
                self.config = dict(json.loads(checkpoint.attachment(_CONFIG)))
        self._stored, self._given_config = checkpoint, config
        checkpoint, notes = with_huggingface_names(checkpoint, lambda: self.config if config is None else config)
        for note in notes:
            warnings.warn(note, CheckpointWarning, stacklevel=4)
        self._checkpoint, self._ranks, self.is_pretrained = checkpoint, ranks, bool(checkpoint.manifest.hints.layouts)
        self._prefix = prefix = model_prefix(checkpoint.manifest)
        entries = {key: entry for key, entry in checkpoint.manifest.tensors.items() if key.startswith(prefix)}
        ties = {key: entry.tied_to for key, entry in entries.items() if entry.tied_to in entries}
        self.aliases = {key.removeprefix(prefix): str(first).removeprefix(prefix) for key, first in ties.items()}
        self.dtypes = {key.removeprefix(prefix): TORCH_DTYPE[entry.dtype] for key, entry in entries.items()}
        self.shapes = {key.removeprefix(prefix): entry.shape for key, entry in entries.items() if key not in ties}
        refuse_adapters(self.shapes)
        if odd := [
            key for key, entry in checkpoint.manifest.values.items() if key.startswith(prefix) and entry.per_rank
        ]:
            raise CheckpointError(f"{odd[0]!r} differed between the ranks that saved it, so it has no one value.")
        if not self.shapes:
            raise CheckpointError(f"{checkpoint.storage.url} holds no tensors. Pass the checkpoint of a model.")

    def files(self) -> dict[str, bytes]:
        names = {_CONFIG, GENERATION_CONFIG, TRAITS}.intersection(self._stored.manifest.attachments)
        return _config_file(self._given_config) | {name: self._stored.attachment(name) for name in sorted(names)}

    def _kept_in(self, dtype: torch.dtype) -> Collection[str]:
        try:
            architecture = Architecture.of(self.config, len(self.shapes)) if self.config else None
        except CheckpointError:  # The stream itself needs no architecture.
            architecture = None
        return architecture.kept_in(dtype, as_stored=self.is_pretrained) if architecture else ()

    def _stream(self, cast: Cast, bucket_bytes: int) -> Stream:
        checkpoint, ranks = self._checkpoint, self._ranks
        strategy = default_strategy(checkpoint, ranks, in_parts=True)
        reader = strategy.reader(folder_argument(checkpoint.storage), ranks, checkpoint)
        names = list(self.shapes)[::-1]
        while names:
            batch, size = [], 0
            while names and size < bucket_bytes // 2:
                key = self._prefix + (name := names.pop())
                shard = unread(checkpoint, checkpoint.manifest.tensors[key].tied_to or key)
                shard.dtype = cast(name, shard.dtype)
                batch.append((name, shard))
                size += shard.nbytes
            vote(ranks, stopping=False)
            reader.read([shard for _, shard in batch if shard.init_data().numel()])
            batch.reverse()
            while batch:
                name, shard = batch.pop()
                yield name, shard.view()
        vote(ranks, stopping=False)


def check_dtype(dtype: object) -> None:
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise CheckpointError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}.")


def _config_file(config: Any) -> dict[str, bytes]:
    if hasattr(config, "to_json_string"):
        return {_CONFIG: config.to_json_string().encode()}
    return {_CONFIG: json.dumps(config, default=str).encode()} if isinstance(config, dict) else {}


def _described(state: Mapping[str, Any], modules: Sequence[nn.Module] = ()) -> dict[str, LocalTensor]:
    describer, held = TensorDescriber(lambda: modules), {}
    for name, item in state.items():
        if isinstance(item, torch.Tensor | LocalTensor) and is_tensor(item):
            held[name] = describer.describe(item, name)
        elif not name.endswith("_extra_state"):
            raise CheckpointError(f"{name!r} is a {type(item).__name__}, not a weight. Pass the model itself.")
    return held


def _agree(reports: list[tuple[str, int, set[str]]]) -> set[str]:
    """Refuse settings that differ between ranks, with which one would take another's bytes for something else."""
    if len(distinct := sorted({report[:2] for report in reports})) > 1:
        raise CheckpointError(f"All ranks must pass the same dtype and bucket_bytes, but they pass {distinct}.")
    return set[str]().union(*(kept for _, _, kept in reports))
