"""Stop a run after each of its steps, and compare what follows with the run that never stopped."""

import contextlib
import logging
import logging.handlers
import shutil

import torch.distributed as dist

from tests.support.setups import rank_and_size


def endless(loader):
    while True:
        yield from loader


def forget_after(root, step):
    """Leave `root` as it would be had the run been stopped after `step`."""
    barrier = dist.barrier if dist.is_initialized() else lambda: None
    barrier()
    if rank_and_size()[0] == 0:
        for folder in root.glob("step_*"):
            if int(folder.name.removeprefix("step_")) > step:
                shutil.rmtree(folder)
    barrier()


@contextlib.contextmanager
def logged():
    """The records that the library logs. Unlike `caplog`, this works on any rank."""
    logger, handler = logging.getLogger("ckpt"), logging.handlers.BufferingHandler(10_000)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
