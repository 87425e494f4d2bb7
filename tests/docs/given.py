"""What the manual's pages take for granted."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckpt
from ckpt import CheckpointManager

TESTED = set()


def runs(name, *others):
    """Give the test the first page as `page`. It opens any others itself."""
    TESTED.update([name, *others])
    return pytest.mark.parametrize("page", [name], indirect=True)


class Given:
    """What the pages take for granted: a model, an optimizer, a scheduler, and a way to train them."""

    def __init__(self, seed=0, steps=0):
        torch.manual_seed(seed)
        self.model = torch.nn.Linear(3, 2)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.steps = 0
        for _ in range(steps):
            self.train()

    def train(self, batch=None):
        loss = (self.model(torch.randn(2, 3) if batch is None else batch) - 1).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.steps += 1
        return loss.item()

    @property
    def names(self):
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return parts | {"train_one_step": self.train, "ckpt": ckpt, "CheckpointManager": CheckpointManager}

    @property
    def weights(self):
        return dict(self.model.state_dict())

    @property
    def contents(self):
        return self.weights, self.optimizer.state_dict()["state"]

    def save_with_dcp(self, path, **more):
        weights, moments = get_state_dict(self.model, self.optimizer)
        dcp.save({"model": weights, "optimizer": moments, **more}, checkpoint_id=path)


def language_model(seed=0):
    from tests.support.language_models import tiny_qwen  # Here, since transformers is slow to import.

    return tiny_qwen(seed=seed)


def assert_resumes(page, phrase):
    """A job that ends after step 502 is run again from other weights, and goes on from step 500."""
    page.run(phrase, **(first := Given()).names, total_steps=502)
    page.run(phrase, **(second := Given(seed=1)).names, total_steps=502)
    assert (first.steps, second.steps) == (502, 2)
    return first, second


def save_step_500(model):
    with CheckpointManager(model, root="runs/a") as manager:
        manager.save(500)
