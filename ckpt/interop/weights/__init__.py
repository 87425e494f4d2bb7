"""A model's whole weights under Hugging Face's names, one after another, on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

import torch
import torch.distributed as dist

from ckpt.core.errors import CheckpointError
from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout, context_for
from ckpt.interop.weights.gather import BUCKET_BYTES, vote
from ckpt.interop.weights.sources import open_weights
from ckpt.storage import StorageOptions


def stream_weights(
    source: Any,
    *,
    config: Any = None,
    dtype: torch.dtype | None = None,
    bucket_bytes: int = BUCKET_BYTES,
    group: dist.ProcessGroup | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Yield the name and the whole tensor of each of a model's weights, however the model is sharded.

    Every rank of `group` iterates, and gets all the weights. A tied weight comes once, under its first name. PEFT's
    LoRA on linear layers is merged on the way. The tensors are the caller's to keep.

    Args:
        source: A module, its sharded state dict, the list of this rank's chunks or pipeline stages, or the path of a
            checkpoint. It must not change until the stream ends.
        config: The Hugging Face config, as an object or a dict. A Megatron model needs it, so that its fused tensors
            can be yielded as Hugging Face's weights.
        dtype: Floating-point weights are cast to it before they are sent, unless the model keeps them in float32.
        bucket_bytes: Bounds the stream's memory, which is at most twice this plus the largest tensor.
        group: The ranks that hold the source together. By default, all ranks.
        timeout: How long a rank waits for the others or for storage, in seconds or as a timedelta.
        storage_options: Options for the store, if `source` is a URL.

    Raises:
        CheckpointError: On every rank, if one fails or leaves the stream before the others.
    """
    with contextlib.ExitStack() as call:
        ranks = call.enter_context(context_for(group).ranks("stream of weights", timeout))
        weights = open_weights(source, config, ranks, storage_options)
        try:
            yield from weights.stream(dtype, bucket_bytes)
        except GeneratorExit:
            with contextlib.suppress(CheckpointError), call.pop_all():
                vote(ranks, stopping=True)
