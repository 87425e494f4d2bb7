"""Builds a transformers model without memory, to learn its names, its ties and the values that no file holds."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ckpt.interop.huggingface.conversions import has_tables


def class_of(model: nn.Module) -> Any:
    """FSDP2 swaps a model's class for a subclass of its own making."""
    return next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))


def is_stock(model: nn.Module) -> bool:
    return bool(class_of(model).__module__.startswith("transformers."))


def skeleton_of(model: Any) -> Any:
    """The whole model on the meta device, however `model` is wrapped, cut or adapted. None if it takes arguments."""
    with contextlib.suppress(Exception), _own_randomness(), torch.device("meta"):
        return class_of(model)(copy.deepcopy(model.config))
    return None


def initial_values(model: Any, parameters: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """The buffers of a new model like this one, and as far as they can be had, these of its parameters."""
    if not (has_tables() and is_stock(model)):  # Only these promise that initializing sets every buffer.
        with contextlib.suppress(Exception), _own_randomness(), torch.device("cpu"), on_parameters(_to_meta):
            return dict(class_of(model)(copy.deepcopy(model.config)).named_buffers(remove_duplicate=False))
        return {}
    if (new := skeleton_of(model)) is None:
        return {}
    tensors = dict(new.named_buffers(remove_duplicate=False))
    tensors |= {name: tensor for name, tensor in new.named_parameters(remove_duplicate=False) if name in parameters}
    for name, tensor in tensors.items():
        empty, (owner, _, attribute) = torch.zeros_like(tensor, device="cpu"), name.rpartition(".")
        setattr(
            new.get_submodule(owner),
            attribute,
            nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty,
        )
    with _own_randomness():
        new.initialize_weights()
    return {name: new.get_parameter_or_buffer(name).detach() for name in tensors}


@contextlib.contextmanager
def on_parameters(hook: Callable[[nn.Parameter], nn.Parameter | None]) -> Iterator[None]:
    """Has `hook` see, and perhaps replace, each parameter that this thread gives to a module."""
    thread = threading.get_ident()

    def on_this_thread(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return hook(parameter) if threading.get_ident() == thread else None

    with register_module_parameter_registration_hook(on_this_thread):
        yield


def _to_meta(parameter: nn.Parameter) -> nn.Parameter | None:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


@contextlib.contextmanager
def _own_randomness() -> Iterator[None]:
    """The same on every rank, and without a trace in the training's."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
