"""Loads weights with Hugging Face's names into a Megatron model, straight into each rank's slices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from ckpt.core.errors import CheckpointError, MismatchError
from ckpt.core.memory import TORCH_DTYPE
from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.megatron.families import EMBEDDING, HEAD
from ckpt.interop.megatron.geometry import Geometry
from ckpt.interop.megatron.live import LiveModel
from ckpt.interop.megatron.merged import MergedStateDict
from ckpt.interop.megatron.state.masters import Masters
from ckpt.interop.megatron.state.model import finish_gathering
from ckpt.interop.megatron.stored import as_published
from ckpt.interop.weights.maps import with_huggingface_names
from ckpt.interop.weights.sources import open_stored
from ckpt.pipeline.load import LoadOptions, Opener, load_state
from ckpt.pipeline.slabs import model_prefix, same_tensor
from ckpt.state.handler import Handled, Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.storage import Location, StorageOptions
from ckpt.strategies import CheckpointLoadStrategy
from ckpt.strategies.checkpoint import Checkpoint

_VALUE_HEADS = ("lm_head", "reward_head")


def load_weights(
    chunks: Any,
    source: Mapping[str, torch.Tensor] | Location | None,
    config: Any,
    *,
    is_value_model: bool = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> None:
    """Fill a Megatron model from Hugging Face's weights, each cast to its parameter's dtype. Every rank calls it.

    Args:
        chunks: This rank's model or list of chunks, bare or wrapped: `GPTModel`s, or the models of older verl releases.
        source: The path of a Hugging Face folder or of a checkpoint. Or a state dict of whole tensors, on all ranks
            or on some, with None on the others.
        config: The model's Hugging Face config, as an object or a dict.
        is_value_model: The head has one row, which comes from `lm_head` or `reward_head` if either fits.
        timeout: How long a rank waits for the others or for storage, in seconds or as a timedelta.
        storage_options: Options for the store, if `source` is a URL.

    Raises:
        CheckpointError: On every rank and before any weight has changed, if source, config and model do not fit.
    """
    _WeightsHandler(chunks, config, None, is_value_model, tied=False).load(source, timeout, storage_options)


def load_state_dict_to_megatron_qwen2(
    state_dict: Mapping[str, torch.Tensor] | Location | None,
    wrapped_models: Any,
    config: Any,
    params_dtype: torch.dtype,
    is_value_model: bool = False,
    tie_word_embeddings: bool = False,
    *,
    timeout: Timeout = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> None:
    """Do as `load_weights`, with the signature of this function in older verl releases. It serves every family.

    Args:
        state_dict: The `source` of `load_weights`.
        wrapped_models: The `chunks` of `load_weights`.
        config: The model's Hugging Face config, as an object or a dict.
        params_dtype: The dtype in which the model was built. If it was another, there is a warning.
        is_value_model: The head has one row, which comes from `lm_head` or `reward_head` if either fits.
        tie_word_embeddings: The head is the embedding, even if neither the config nor the model says so.
        timeout: How long a rank waits for the others or for storage, in seconds or as a timedelta.
        storage_options: Options for the store, if `state_dict` is a URL.
    """
    weights = _WeightsHandler(wrapped_models, config, params_dtype, is_value_model, tie_word_embeddings)
    weights.load(state_dict, timeout, storage_options)


class _WeightsHandler:
    """Loads weights with Hugging Face's names into views of one model's parameters."""

    def __init__(self, chunks: Any, config: Any, dtype: torch.dtype | None, value_head: bool, tied: bool) -> None:
        self._chunks, self._config, self._dtype, self._value_head, self._tied = chunks, config, dtype, value_head, tied

    def load(
        self, source: Mapping[str, torch.Tensor] | Location | None, timeout: Timeout, storage_options: StorageOptions
    ) -> None:
        def open_weights(ranks: Coordinator) -> Checkpoint:
            if source is None or isinstance(source, Mapping):
                return self._meet(MergedStateDict(source or {}, ranks), (), ranks)
            stored = open_stored(source, storage_options, ranks)
            return self._meet(*with_huggingface_names(stored, lambda: self._config), ranks)

        # With a state dict the checkpoint does its own exchange.
        strategy = CheckpointLoadStrategy() if source is None or isinstance(source, Mapping) else None
        options = LoadOptions(strategy=strategy, timeout=timeout)
        try:
            load_state({"model": Handled(None, self)}, Opener("Hugging Face weights", open_weights), options)
        except MismatchError as error:
            error.advising("Build the model from the config of these weights, and pass that config.")
            raise

    def _meet(self, checkpoint: Checkpoint, notes: Sequence[str], ranks: Coordinator) -> Checkpoint:
        """Settle where the head comes from. This is inside the load, so that any refusal reaches all ranks."""
        geometry, saved = Geometry.of(self._config), checkpoint.manifest.tensors
        self._model = LiveModel(self._chunks, geometry, self._value_head)
        self._hidden, self._notes = geometry.size("hidden"), notes
        finish_gathering(self._model.chunks, ranks.barrier)
        self._prefix = model_prefix(checkpoint.manifest)
        head, embedding = self._prefix + HEAD, self._prefix + EMBEDDING
        shared = (self._tied or self._model.shares_embedding) and not self._value_head
        self._head = EMBEDDING if shared or (geometry.tied and head not in saved) else HEAD

        def same() -> bool:
            if not shared or head not in saved or embedding not in saved or saved[head].tied_to == embedding:
                return True
            return not isinstance(checkpoint, MergedStateDict) and same_tensor(checkpoint, head, embedding)

        if not ranks.broadcast("comparing head and embedding", same):
            raise CheckpointError(
                f"The model ties its head to the embedding, but the source's {HEAD!r} differs from {EMBEDDING!r} "
                "and would be dropped. Build the model untied, or leave that weight out."
            )
        # Layers that predict further tokens follow the last one. transformers leaves them out too.
        further = range(layers := geometry.size("layers"), layers + (geometry.config["num_nextn_predict_layers"] or 0))
        self._further = tuple(f"{self._prefix}model.layers.{layer}." for layer in further)
        return as_published(checkpoint, geometry)

    def export(self, obj: None, context: StateContext) -> NoReturn:
        raise NotImplementedError("It is only ever loaded into.")

    def prepare(self, obj: None, context: LoadContext) -> Restore:
        manifest, weights = context.saved.manifest, list(self._model.weights())
        value_head = self._find_value_head(context) if self._value_head else None
        heads = tuple(f"{self._prefix}{name}." for name in _VALUE_HEADS) if self._value_head else ()
        for key in (*manifest.tensors, *manifest.values):
            is_accounted_for = key.startswith(heads + self._further) or (
                key == self._prefix + HEAD and self._head == EMBEDDING
            )
            is_unused = not key.startswith(self._prefix) or key.endswith("rotary_emb.inv_freq") or is_accounted_for
            if is_unused and key != f"{self._prefix}{value_head}.bias":  # The model must have a place for that one.
                context.ignore([key])
        wanted = {self._prefix + name for weight in weights for name in weight.views} & manifest.tensors.keys()
        if coded := sorted(key for key in wanted if not TORCH_DTYPE[manifest.tensors[key].dtype].is_floating_point):
            raise CheckpointError(f"{coded[0]!r} is not in floating point. Dequantize the weights first.")
        for note in (*self._model.other_constants(), *self._notes):
            context.warn(note)
        masters, loaded = Masters(lambda: self._model.chunks), []
        for weight in weights:
            for name, local in weight.views.items():
                if self._value_head and name.startswith("lm_head."):
                    if value_head is None:
                        continue
                    name = value_head + name.removeprefix("lm_head")
                context.want(local, self._prefix + (self._head if name == HEAD and not self._value_head else name))
                loaded.append(weight.parameter)
            masters.check(weight.name, weight.parameter, context)
            if weight.padding is not None:
                context.want_zeros(weight.padding)
        if (dtypes := {weight.parameter.dtype for weight in weights}) and self._dtype not in (None, *dtypes):
            built = " and ".join(sorted(map(str, dtypes)))
            context.warn(f"params_dtype is {self._dtype}, but the model is in {built}, and stays so.")
        return lambda: [masters.follow(parameter) for parameter in dict.fromkeys(loaded)]

    def _find_value_head(self, context: LoadContext) -> str | None:
        for name in _VALUE_HEADS:
            entry = context.saved.manifest.tensors.get(f"{self._prefix}{name}.weight")
            if entry is not None and entry.shape == (1, self._hidden):
                return name
        context.warn(
            f"Neither 'lm_head.weight' nor 'reward_head.weight' has the shape {(1, self._hidden)} in the source, "
            "so the value head stays as it is."
        )
        return None
