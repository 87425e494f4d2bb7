"""A tiny training job whose every step depends on model, optimizer, scheduler and RNG state."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.support.states import mesh_of, noise


class Job:
    def __init__(self, seed=0, parallelize=lambda model: model, width=10):
        torch.manual_seed(seed)
        self.model = parallelize(nn.Sequential(nn.Linear(6, width), nn.Dropout(0.3), nn.Linear(width, 6)))
        torch.manual_seed(seed + (dist.get_rank() if dist.is_initialized() else 0))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5], gamma=0.5)

    @property
    def parts(self):
        return self.model, self.optimizer, self.scheduler

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "lr_scheduler": self.scheduler}

    def train(self, step):
        loss = (self.model(noise(4, 6, seed=step)) - 1).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss.item()

    def contents(self):
        """Whole copies of the weights and the optimizer's state, by parameter name."""

        def whole(tensor):
            return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()

        return {
            name.removeprefix("module."): {
                field: whole(tensor) for field, tensor in {"data": weight, **self.optimizer.state[weight]}.items()
            }
            for name, weight in self.model.named_parameters()
        }


def fsdp(model):
    return fully_shard(model, mesh=mesh_of())
