"""A workload's tensors as the module and the optimizer that a `CheckpointManager` is given."""

from pathlib import Path

import torch
from torch import nn

from benchmarks.contenders import Contender, Wait
from benchmarks.workloads import State
from ckpt import CheckpointManager


def module_of(state: State) -> nn.Module:
    """Its parameters share the state's memory."""
    return nn.ParameterDict({key.replace(".", "_"): nn.Parameter(tensor) for key, tensor in state.items()})


def model_and_adam(state: State) -> tuple[nn.Module, torch.optim.Optimizer]:
    """From the "model" workload. Nothing has a gradient, so a step runs its hooks and changes no value."""
    weights = {key.removeprefix("model."): tensor for key, tensor in state.items() if key.startswith("model.")}
    model = module_of(weights)
    optimizer = torch.optim.Adam(model.parameters())
    for key in weights:
        moments = {moment: state[f"{moment}.{key}"] for moment in ("exp_avg", "exp_avg_sq")}
        optimizer.state[model.get_parameter(key.replace(".", "_"))] = {"step": torch.tensor(1.0), **moments}
    return model, optimizer


class Managed(Contender):
    """`manager.save()`, into the run at `root`. Its checkpoints are folders in there, whatever path is asked for."""

    keeps_caches = True

    def __init__(
        self, state: State, model: nn.Module, optimizer: torch.optim.Optimizer, root: Path, overlap: bool
    ) -> None:
        super().__init__(state)
        self.manager = CheckpointManager(model, optimizer, root=root, overlap=overlap, handle_signals=False)
        self.step = 0

    def async_save(self, path: Path) -> Wait:
        self.step += 1
        self.manager.save(self.step)
        return self.manager.wait

    def save(self, path: Path) -> None:
        self.async_save(path)()

    def load(self, target: State, path: Path) -> None:
        self.manager.load_checkpoint(path / f"step_{self.step:08d}")
