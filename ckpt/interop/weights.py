"""A model's whole weights under Hugging Face's names, one after another, on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

import torch
import torch.distributed as dist

from ckpt.core.context import DEFAULT_TIMEOUT, Timeout, context_for
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import DTYPE_NAME
from ckpt.interop.megatron.live import chunks_of, huggingface_views
from ckpt.state.megatron.model import finish_gathering
from ckpt.strategies.gather import BUCKET_BYTES, Gather
from ckpt.strategies.inventory import Holding, Inventory


def stream_weights(
    source: Any,
    *,
    config: Any = None,
    dtype: torch.dtype | None = None,
    bucket_bytes: int = BUCKET_BYTES,
    group: dist.ProcessGroup | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Yield each weight's name and whole tensor. Every rank of `group` iterates, and gets all of them."""
    ranks = context_for(group).ranks("stream of weights", timeout)
    with contextlib.ExitStack() as call:
        call.enter_context(ranks)
        finish_gathering(chunks_of(source), ranks)
        views = huggingface_views(source, config)
        holdings = {
            name: Holding(DTYPE_NAME[local.dtype], local.shape, tuple([(box, True) for box, _ in local.pieces]))
            for name, local in views.items()
        }
        gather = Gather(Inventory.of(holdings), {name: local.pieces for name, local in views.items()}, ranks)
        try:
            yield from gather.run(lambda _, own: dtype if dtype and own.is_floating_point else own, bucket_bytes)
        except GeneratorExit:
            with contextlib.suppress(CheckpointError), call.pop_all():
                gather.stop()
