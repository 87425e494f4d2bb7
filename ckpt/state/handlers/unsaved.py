"""Warns of what a module's state dict cannot restore, and `to_empty` destroys: ties, and buffers that are not saved."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
import xxhash
from torch.utils.weak import WeakTensorKeyDictionary

from ckpt.core.compat.tensors import versions
from ckpt.core.errors import enumerate_some
from ckpt.core.memory import bytes_of, is_freed, sample, storage_address
from ckpt.state.load_context import LoadContext

_digests = WeakTensorKeyDictionary()
"""So that a buffer which stays as it is costs one wait for its accelerator, and not one at every save."""


def digests_of(buffers: Iterable[tuple[str, torch.Tensor]]) -> dict[str, str]:
    """Each is the buffer's form, a space, and a hash of a sample of its elements."""
    found = {}
    for key, buffer in buffers:
        is_plain = type(buffer) is torch.Tensor and buffer.layout is torch.strided and not buffer.is_quantized
        if is_plain and buffer.numel() and not buffer.is_meta and not is_freed(buffer):
            mark = buffer.data_ptr(), versions([buffer])
            if buffer.is_cpu or _digests.get(buffer, (None,))[0] != mark:
                _digests[buffer] = mark, xxhash.xxh3_64_hexdigest(bytes_of(sample(buffer.detach())))
            found[key] = f"{buffer.dtype}{list(buffer.shape)} {_digests[buffer][1]}"
    return found


def check_buffers(buffers: Iterable[tuple[str, torch.Tensor]], context: LoadContext) -> None:
    """A buffer of another shape or dtype has been rebuilt, as a cache is, and is not compared."""
    saved = context.saved.manifest.hints.buffers
    wanted = {key: buffer for key, buffer in buffers if key in saved}
    here = digests_of(wanted.items())
    differing = [key for key, own in here.items() if own != saved[key] and own[:-16] == saved[key][:-16]]
    if differing := differing + [key for key, buffer in wanted.items() if buffer.is_meta]:
        context.warn(
            f"The buffers {enumerate_some(differing)} are not persistent, so they were not saved, and they differ from "
            "those of the run that saved. After to_empty() they hold garbage: compute them again before loading. If "
            "they change in training, register them with persistent=True."
        )


def check_ties(state: Mapping[str, object], context: LoadContext) -> None:
    """`state` is a module's, by name."""
    prefix, tied = f"{context.key}." if context.path else "", dict[str, list[str]]()
    for key, source in context.saved.ties.items():
        tied.setdefault(source, [source]).append(key)
    for keys in tied.values():
        items = {key: state.get(key.removeprefix(prefix)) for key in keys if key.startswith(prefix)}
        held = {key: item for key, item in items.items() if isinstance(item, torch.nn.Parameter)}
        if len({storage_address(item) for item in held.values()}) > 1 and any(map(context.selects, held)):
            context.warn(
                f"{enumerate_some(held)} were tied when they were saved, and are not tied here, so they will train "
                "apart. to_empty() unties weights: tie them again after it, before building the optimizer."
            )
