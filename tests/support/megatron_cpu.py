"""Stand-ins for the parts of CUDA that megatron-core insists on, so that it builds and trains on a CPU.

Megatron's own code runs unchanged: only what it takes from `torch` is replaced. ckpt needs none of this, so tests
call it outside `cuda_stand_ins()`.
"""

import contextlib
import functools
import logging
from unittest import mock

import torch
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.optimizer import optimizer_config
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel import random as tracker_module
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.moe import moe_utils

_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros")


@contextlib.contextmanager
def cuda_stand_ins():
    """Within the block, whatever is asked of CUDA is done by the CPU. Blocks may be nested."""
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in _stand_ins():
            stack.enter_context(mock.patch.object(owner, name, stand_in, create=True))
        # Megatron compiles its small fused functions, which takes a C++ compiler many seconds on each rank.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _stand_ins():
    for name in _FACTORIES:
        yield torch, name, _placing_on_cpu(getattr(torch, name))
    yield torch.Tensor, "to", _placing_on_cpu(torch.Tensor.to)
    yield torch.Tensor, "cuda", lambda self, *args, **kwargs: self
    yield torch.Tensor, "type", _type_as_on_cuda
    yield torch.cuda, "current_device", lambda: "cpu"
    yield torch.cuda, "synchronize", _nothing
    yield torch.cuda, "Stream", _Stream
    yield torch.cuda, "current_stream", _Stream
    yield torch.cuda, "default_stream", _Stream
    yield torch.cuda, "stream", contextlib.nullcontext
    yield torch.cuda, "is_current_stream_capturing", lambda: False
    for module in (rotary_pos_embedding, schedules):
        yield module, "torch", _TorchWithOneDevice()
    # The router asks whether this is None, but without Transformer Engine 0.16 never defines it.
    yield moe_utils, "te_general_gemm", None
    # Latent attention asks whether its layers are of these classes, which are None without Transformer Engine.
    for name in ("TELinear", "TEColumnParallelLinear"):
        yield multi_latent_attention, name, type(name, (), {})
    yield torch.distributed, "all_to_all_single", _with_listed_splits(torch.distributed.all_to_all_single)
    yield optimizer_config, "is_te_min_version", lambda version: False
    yield torch.Tensor, "pin_memory", lambda self: self
    split = "_get_sub_optimizer_param_groups"
    yield HybridDeviceOptimizer, split, _offloading(getattr(HybridDeviceOptimizer, split))

    # Dropout on a CPU draws from the CPU's generator, so that is the one which the RNG tracker has to swap.
    generator = torch.default_generator
    for module in (torch.cuda, torch.cuda.random):
        yield module, "get_rng_state", lambda device=None: generator.get_state()
        yield module, "set_rng_state", lambda state, device=None: generator.set_state(state)
        yield module, "manual_seed", generator.manual_seed
    yield torch.cuda, "default_generators", {"cpu": generator}
    # Otherwise the tracker queues its work for a CUDA that never starts.
    yield tracker_module, "_lazy_call", lambda callback: callback()
    # It would warn of every dropout, since to it the CPU's generator is the wrong one.
    yield logging.getLogger(tracker_module.__name__), "disabled", True


def _offloading(split):
    """An offloading optimizer copies to the CPU only what says that it is on a GPU."""

    def call(optimizer, fraction):
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        with mock.patch.object(torch.Tensor, "is_cuda", property(lambda self: id(self) in own)):
            return split(optimizer, fraction)

    return call


def _nothing(*args, **kwargs):
    pass


class _Stream:
    """Also its own event. Work on a CPU is done when the call returns, so there is never anything to wait for."""

    __init__ = synchronize = wait = wait_event = wait_stream = _nothing

    def record_event(self):
        return self


class _TorchWithOneDevice:
    """For a module that builds `torch.device("cuda", index)`. Others test against that class, so it has to stay."""

    def __getattr__(self, name):
        return (lambda *args: torch.device("cpu")) if name == "device" else getattr(torch, name)


def _placing_on_cpu(function):
    def moved(value):
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})

    return call


def _with_listed_splits(all_to_all):
    """The token dispatcher turns its split sizes into numbers only on their way from a GPU."""

    def call(output, input, output_split_sizes=None, input_split_sizes=None, **kwargs):
        splits = (
            sizes if sizes is None else list(map(int, sizes)) for sizes in (output_split_sizes, input_split_sizes)
        )
        return all_to_all(output, input, *splits, **kwargs)

    return call


def _type_as_on_cuda(self, *args, **kwargs):
    """The optimizers tell dtypes apart by names such as "torch.cuda.FloatTensor"."""
    result = torch._C.TensorBase.type(self, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result
