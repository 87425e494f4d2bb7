"""Make and spoil the step folders under a manager's root."""

import contextlib
import multiprocessing
import os
import signal

import torch
from torch import nn

from ckpt import CheckpointManager
from tests.support.disk import before, flip_bit, pieces


def folder_of(root, step):
    return root / f"step_{step:08d}"


def stamped(step):
    """A model whose weights tell which step they are from."""
    model = nn.Linear(4, 4, bias=False)
    nn.init.constant_(model.weight, step)
    return model


def stamp_of(model):
    return torch.unique(model.weight).item()


def save_steps(root, steps, losses=None, **settings):
    """Save these steps as one run of a job would, and return the steps that are then kept."""
    model = stamped(0)
    with CheckpointManager(model, root=root, **settings) as manager:
        for step, loss in zip(steps, losses or [None] * len(steps), strict=True):
            nn.init.constant_(model.weight, step)
            manager.save(step, None if loss is None else {"loss": loss})
    return manager.steps()


def train_to(root, total, offset=0, every=1, **settings):
    """Resume and train, with `offset` added to each step's stamp."""
    with CheckpointManager(model := stamped(0), root=root, every=every, **settings) as manager:
        for step in range(manager.resume(), total):
            nn.init.constant_(model.weight, offset + step + 1)
            manager.step()


def resumed(root, close=True, **settings):
    """The step and the stamp. Closing uploads a step that is only on the disk."""
    manager = CheckpointManager(model := stamped(0), root=root, **settings)
    with manager if close else contextlib.nullcontext():
        return manager.resume(), stamp_of(model)


def die_while_saving(root, step, **settings):
    """Leave what a job leaves when it is killed just before its commit."""

    def die(name, *_, **__):
        if name == "manifest.json":
            os.kill(os.getpid(), signal.SIGKILL)

    def save():
        with before("put", die):
            save_steps(root, [step], **settings)

    process = multiprocessing.get_context("fork").Process(target=save)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def flip_a_weight(folder, key="model.weight"):
    """Damage the last stored piece of `key`, and return its file."""
    file, extent = pieces(folder, key)[-1]
    flip_bit(file, extent.start)
    return file


def files_under(folder):
    """But for those of a run's journal."""
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.parent.name != "history"}
