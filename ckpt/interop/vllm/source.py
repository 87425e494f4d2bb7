"""ckpt's sources as vLLM's `WeightSource`, from which its own transports send."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout, context_for
from ckpt.interop.vllm.feed import Feed
from ckpt.interop.vllm.model import EngineModel
from ckpt.interop.weights.gather import BUCKET_BYTES, Stream
from ckpt.interop.weights.sources import WeightSource, open_weights
from ckpt.storage import StorageOptions


def weight_source(
    source: Any,
    *,
    config: Any = None,
    dtype: torch.dtype | None = None,
    bucket_bytes: int = BUCKET_BYTES,
    group: dist.ProcessGroup | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> Any:
    """Wrap a model or a checkpoint as the source from which vLLM's own weight transports send.

    Every rank of `group` calls this, and later iterates. With a config, given or the source's own, the weights are
    checked against it, and laid out as in a Hugging Face folder. The arguments are those of `stream_weights`.

    Returns:
        A `vllm.distributed.weight_transfer.WeightSource`, to pass as `source=` to vLLM's `trainer_init`. It yields
        whole tensors on every rank.
    """
    base = importlib.import_module("vllm.distributed.weight_transfer.base")

    def tensors(are_empty: bool) -> Iterator[tuple[str, torch.Tensor]]:
        with context_for(group).ranks("stream of weights", timeout) as ranks:
            weights = open_weights(source, config, ranks, storage_options)
            settings = weights.settings()
            feed = Feed(weights, EngineModel(settings, dtype or torch.float32)) if settings else None
            options = dtype, bucket_bytes, feed.unrounded if feed else ()
            with contextlib.closing(_empty(weights, *options) if are_empty else weights.stream(*options)) as stream:
                yield from feed.tensors(stream) if feed else stream

    # Now, since an engine may read `metadata` on its sender alone.
    declared = [base.ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors(are_empty=True)]

    class Source(base.WeightSource):  # type: ignore[name-defined,misc]
        @cached_property
        def metadata(self) -> list[Any]:
            return declared

        def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
            return tensors(are_empty=False)

    return Source()


def _empty(weights: WeightSource, *options: Any) -> Stream:
    cast = weights.cast_to(*options)
    for name, shape in weights.shapes.items():
        yield name, torch.empty(shape, dtype=cast(name, weights.dtypes[name]), device="meta")
