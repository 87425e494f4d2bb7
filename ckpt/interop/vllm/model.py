"""The model that an engine runs, as far as its config tells."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ckpt.core.errors import CheckpointError
from ckpt.interop.huggingface.architecture import Architecture, UnknownArchitectureError


class EngineModel(NamedTuple):
    config: Mapping[str, Any]
    dtype: torch.dtype
    may_be_tied: bool = False
    """vLLM may tie a head that its config calls untied: when the file that it started from has it twice."""

    @classmethod
    def of(cls, model_config: Any) -> EngineModel:
        may_be_tied = bool(getattr(model_config, "word_embeddings_untied_by_checkpoint", False))
        return cls(model_config.hf_config.to_dict(), model_config.dtype, may_be_tied)

    def architecture(self, at_most_tied: bool = False) -> Architecture:
        config = dict(self.config) | ({"tie_word_embeddings": True} if at_most_tied and self.may_be_tied else {})
        if config.get("quantization_config"):
            raise CheckpointError("The engine expects quantized weights. Start it from the model that is trained.")
        try:
            return Architecture.of(config)
        except UnknownArchitectureError as reason:
            raise CheckpointError(
                f"Cannot tell which weights the engine needs, since {reason}. Feed it from stream_weights yourself."
            ) from None
