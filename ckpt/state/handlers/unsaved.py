"""What a module's state dict cannot restore, and `to_empty` destroys: ties, and buffers that are not saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
import xxhash
from torch.utils.weak import WeakTensorKeyDictionary

from ckpt.core.compat.tensors import versions
from ckpt.core.errors import enumerate_some
from ckpt.core.memory import bytes_of, is_freed, sample, storage_address
from ckpt.state.load_context import LoadContext

_digests = WeakTensorKeyDictionary()
"""Each buffer's last digest, so that one which stays as it is costs no wait for its accelerator at later saves."""


class Unsaved(NamedTuple):
    """A buffer that is not persistent."""

    name: str
    tensor: torch.Tensor
    module: torch.nn.Module


def digests_of(buffers: Iterable[tuple[str, torch.Tensor]]) -> dict[str, str]:
    """A digest of each buffer, by key: its dtype and shape, a space, and a hash of a sample of its elements."""
    found = {}
    for key, buffer in buffers:
        is_plain = type(buffer) is torch.Tensor and buffer.layout is torch.strided and not buffer.is_quantized
        if is_plain and buffer.numel() and not buffer.is_meta and not is_freed(buffer):
            mark = buffer.data_ptr(), versions([buffer])
            if buffer.is_cpu or _digests.get(buffer, (None,))[0] != mark:
                _digests[buffer] = mark, xxhash.xxh3_64_hexdigest(bytes_of(sample(buffer.detach())))
            found[key] = f"{buffer.dtype}{list(buffer.shape)} {_digests[buffer][1]}"
    return found


def restore_buffers(
    buffers: Sequence[Unsaved], fresh: Callable[[], Mapping[str, torch.Tensor]], context: LoadContext
) -> None:
    """Gives buffers the values of a newly built model, where those are known to be right, and warns of other doubts.

    A buffer of another shape or dtype than at the save has been rebuilt, as a cache is, and is left alone.
    """
    prefix, hints = context.prefix, context.saved.manifest.hints
    here = digests_of((buffer.name, buffer.tensor) for buffer in buffers)
    differing, newly_built = [], cache(fresh)
    for name, tensor, module in buffers:
        own, saved = here.get(name, ""), hints.buffers.get(prefix + name)
        if not tensor.is_meta and (not own or own == saved or (saved and own[:-16] != saved[:-16])):
            continue
        new = newly_built().get(name)
        new = new.to(tensor.dtype) if new is not None and new.shape == tensor.shape else None
        digest = None if new is None else digests_of([(name, new)]).get(name)
        if new is not None and (
            digest == saved if saved else tensor.is_meta or (hints.layouts and not _is_rescaled(tensor, new))
        ):
            if tensor.is_meta or not torch.equal(tensor.cpu(), new):
                setattr(
                    module, name.rpartition(".")[2], new.to(_device_of(context) if tensor.is_meta else tensor.device)
                )
        elif saved or (digest and digest != own):
            differing.append(prefix + name)
    if differing:
        context.warn(
            f"The buffers {enumerate_some(differing)} are not persistent, so they were not saved, and they differ from "
            "those of the run that saved, or of a new model. After to_empty() they hold garbage: compute them again "
            "before loading. If they change in training, register them with persistent=True."
        )


def _is_rescaled(buffer: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether the program has scaled it in place, as is done to rotary frequencies. Garbage does not look like that."""
    if not any(versions([buffer])) or not buffer.is_floating_point() or buffer.unique().numel() < 2:
        return False
    ratios = buffer.cpu() / new
    return bool(((ratios > 1e-3) & (ratios < 1e3)).all())


def _device_of(context: LoadContext) -> torch.device:
    devices = (parameter.device for module in context.modules() for parameter in module.parameters())
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


def check_ties(state: Mapping[str, object], context: LoadContext) -> None:
    """Warn of parameters in a module's state dict that were tied at the save, and are not tied here."""
    prefix, tied = context.prefix, dict[str, list[str]]()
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
