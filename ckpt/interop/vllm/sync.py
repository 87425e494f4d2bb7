"""One sync: check that the source is the engine's model, and stream it in."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ckpt.core.errors import CheckpointError
from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout, context_for
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.vllm.engine import Engine
from ckpt.interop.vllm.feed import Feed
from ckpt.interop.vllm.model import EngineModel
from ckpt.interop.weights.gather import BUCKET_BYTES
from ckpt.interop.weights.sources import open_weights
from ckpt.storage import StorageOptions

_MIXED = "The engine may now hold a mix of weights: do not generate until a sync has succeeded."


@dataclass(frozen=True, slots=True, kw_only=True)
class SyncOptions:
    bucket_bytes: int = BUCKET_BYTES
    scratch_dir: str | os.PathLike[str] | None = None
    storage_options: StorageOptions = field(default=None, repr=False)


def sync_model_weights(
    llm: Any,
    source: Any,
    *,
    bucket_bytes: int = BUCKET_BYTES,
    scratch_dir: str | os.PathLike[str] | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> None:
    """Replace all weights of an awake `vllm.LLM`, and reset its prefix cache. Every rank of `group` calls it.

    Args:
        llm: This rank's engine, or None on a rank that holds a part of the source but has no engine.
        source: A module, however it is sharded, its sharded state dict, the list of this rank's chunks, or the path of
            a checkpoint.
        bucket_bytes: Bounds the memory of the stream of weights, which is at most twice this plus the largest tensor.
        scratch_dir: For an engine in other processes, a folder that they can read. The weights pass through it. By
            default it is the system's temporary folder.
        group: The ranks that hold the source together. By default, all ranks.
        timeout: How long a rank waits for the others or for storage, in seconds or as a timedelta.
        storage_options: Options for the store, if `source` is a URL.

    Raises:
        CheckpointError: On every rank. If names or shapes do not fit, that is before any weight has changed. After a
            later failure, the engine must not generate until a sync has succeeded.
    """
    with context_for(group).ranks("sync of weights", timeout) as ranks:
        engine = None if llm is None else Engine(llm)
        if engine is not None:
            engine.check_awake()
        sync(
            engine,
            source,
            ranks,
            SyncOptions(bucket_bytes=bucket_bytes, scratch_dir=scratch_dir, storage_options=storage_options),
        )
        if engine is not None:
            engine.forget_prefixes()


def sync(engine: Engine | None, source: Any, ranks: Coordinator, options: SyncOptions) -> None:
    model = None if engine is None else engine.model
    own = None if model is None else (model.dtype, _settings(model))
    dtype, config = ranks.decide("comparing engines", own, _common)
    weights = open_weights(source, config, ranks, options.storage_options)
    if engine is not None:
        engine.check_idle()
    feed = None if model is None else Feed(weights, model)
    with contextlib.closing(weights.stream(dtype, options.bucket_bytes, feed.unrounded if feed else ())) as stream:
        if engine is None or feed is None:
            for _ in stream:
                pass
            return
        try:
            engine.load(feed.tensors(stream), options.scratch_dir, options.bucket_bytes // 4)
        except CheckpointError as error:
            error.advising(_MIXED)
            raise
        except Exception as error:
            raise CheckpointError(f"Loading into vLLM failed: {type(error).__name__}: {error}. {_MIXED}") from error
        if not feed.is_drained:
            raise CheckpointError(f"vLLM did not take all the weights. {_MIXED}")


def _settings(model: EngineModel) -> dict[str, Any]:
    """The part of the engine's config that says which weights the model has. It is sent to the other ranks."""

    def is_plain(item: object) -> bool:
        return all(map(is_plain, item)) if isinstance(item, list) else isinstance(item, str | int)

    return {name: item for name, item in model.config.items() if is_plain(item)}


def _common(engines: list[tuple[torch.dtype, dict[str, Any]] | None]) -> tuple[torch.dtype, dict[str, Any]]:
    present = [engine for engine in engines if engine is not None]
    if not present:
        raise CheckpointError("No rank has an engine to sync. Pass the vllm.LLM on at least one.")
    if len(dtypes := {str(dtype) for dtype, _ in present}) > 1:
        raise CheckpointError(f"The engines have the dtypes {sorted(dtypes)}. Start them all with the same one.")
    return present[0]
