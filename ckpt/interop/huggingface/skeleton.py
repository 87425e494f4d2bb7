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

from ckpt.interop.huggingface.conversions import has_tables, initialize


def class_of(model: nn.Module) -> Any:
    """A model's own class, which FSDP2 hides behind a subclass of its making."""
    return next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))


def is_stock(model: nn.Module) -> bool:
    return bool(class_of(model).__module__.startswith("transformers."))


def skeleton_of(model: Any) -> Any:
    """The whole model on the meta device, however `model` is wrapped, cut or adapted. None if it takes arguments."""
    with contextlib.suppress(Exception), _own_randomness(), torch.device("meta"):
        return _another(model)
    return None


def initial_values(model: Any, parameters: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """The buffers of a new model like this one, and these of its parameters. Nothing if it takes arguments."""
    # Only the stock models of transformers 5 promise that initializing them sets every buffer.
    if (new := skeleton_of(model) if has_tables() and is_stock(model) else _with_buffers(model)) is None:
        return {}
    tensors = dict(new.named_buffers(remove_duplicate=False))
    tensors |= {name: tensor for name, tensor in new.named_parameters(remove_duplicate=False) if name in parameters}
    if unset := {name: tensor for name, tensor in tensors.items() if tensor.is_meta}:
        for name, tensor in unset.items():
            (owner, _, attribute), zeros = name.rpartition("."), torch.zeros_like(tensor, device="cpu")
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(new.get_submodule(owner), attribute, nn.Parameter(zeros, False) if is_parameter else zeros)
        with _own_randomness():
            initialize(new)
    return {name: new.get_parameter_or_buffer(name).detach() for name in tensors}


@contextlib.contextmanager
def on_parameters(hook: Callable[[nn.Parameter], nn.Parameter | None]) -> Iterator[None]:
    """Has `hook` see, and perhaps replace, each parameter that this thread gives to a module."""
    thread = threading.get_ident()

    def on_this_thread(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return hook(parameter) if threading.get_ident() == thread else None

    with register_module_parameter_registration_hook(on_this_thread):
        yield


def _with_buffers(model: Any) -> Any:
    """Like a skeleton, but with the buffers that its constructor computes."""
    with contextlib.suppress(Exception), _own_randomness(), torch.device("cpu"), on_parameters(_to_meta):
        return _another(model)
    return None


def _another(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    if isinstance(dtype := getattr(config, "dtype", None), str):  # As `save_pretrained` leaves it.
        config.dtype = getattr(torch, dtype)
    return class_of(model)(config)


def _to_meta(parameter: nn.Parameter) -> nn.Parameter | None:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


@contextlib.contextmanager
def _own_randomness() -> Iterator[None]:
    """Draw random numbers that are the same on every rank, and leave the training's stream as it is."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
