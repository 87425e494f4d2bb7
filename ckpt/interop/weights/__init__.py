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
    """Yield each weight's name and whole tensor. Every rank of `group` iterates, and gets all of them.

    A tied weight comes once, under its first name. The tensors are the caller's to keep.

    Args:
        source: A module, however it is sharded, its sharded state dict, the list of this rank's chunks, or the path of
            a checkpoint. It must not change until the stream ends.
        config: The Hugging Face config, for a model whose tensors are fused or have other names.
        dtype: Floating-point weights are cast to it before they are sent, unless the model keeps them in float32.
        bucket_bytes: The stream holds at most twice this, plus the largest tensor.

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
