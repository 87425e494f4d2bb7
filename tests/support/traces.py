"""Tells whether a test has left its rank as it found it, so that the next test can have that rank."""

import gc
import multiprocessing
import signal
import sys
import warnings

import torch
import torch.distributed as dist

import ckpt
from ckpt.core.plugins import Registry
from ckpt.distributed import context

_WATCHED = ("builtins", "os", "socket", "time", "torch.distributed")
_MOST_GROUPS = 40


def leaving_no_trace(test):
    """Run the test. True unless it has patched or registered something, or left processes or many groups behind."""
    before, world = _look(), dist.group.WORLD
    with warnings.catch_warnings():
        test()
    gc.collect()
    gc.freeze()  # Or each collection would walk through all of torch.
    try:
        for group in list(context._contexts.values()):
            group.release()
    except ckpt.CheckpointError:
        return False
    context._contexts.clear()
    after, megatron = _look(), sys.modules.get("megatron.core.parallel_state")
    return (
        all(after.get(name) == state for name, state in before.items())
        and dist.group.WORLD is world
        and dist.get_pg_count() < _MOST_GROUPS
        and not multiprocessing.active_children()
        and not (megatron and megatron.is_initialized())
    )


def _look():
    found = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    found["torch"] = torch.is_grad_enabled(), torch.get_default_dtype()
    for name, module in list(sys.modules.items()):
        if name in _WATCHED or name.startswith("ckpt."):
            classes = [item for item in vars(module).values() if isinstance(item, type) and item.__module__ == name]
            for owner in (module, *classes):
                members = (item for item in vars(owner).items() if not item[0].startswith("__") or callable(item[1]))
                found |= {(owner, key): _identity(item) for key, item in members}
    return found


def _identity(item):
    if isinstance(item, Registry):  # ckpt's own parts come whenever they are first needed.
        return [part for part in item._parts if not part.__module__.startswith("ckpt.")]
    return id(item), len(item) if type(item) in (dict, list) else None
