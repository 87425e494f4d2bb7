"""One small model under every kind of parallelism, with torch's own gathers to see what it holds."""

import random
import re
import warnings
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ckpt.core.compat.tensors import HAS_TWO_STRIDED_RULES
from tests.support.states import mesh_of, noise

VOCABULARY, WIDTH, DEPTH = 11, 5, 4  # Odd sizes leave every sharding uneven or padded.
# Old torches' own gathers are wrong for uneven strided shards, so tests/core/test_compat.py has those.
INNER = 8 if HAS_TWO_STRIDED_RULES else 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH), nn.Dropout(0.2)
        self.register_buffer("gain", torch.rand(WIDTH))

    def forward(self, hidden):
        return hidden + self.gain * self.dropout(self.down(self.up(hidden).tanh()))


class Net(nn.Module):
    """A pipeline stage is a `Net` that has kept only some of its parts, under the names they have in the whole."""

    def __init__(self, tied=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({f"{index}": Block() for index in range(DEPTH)})
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, hidden):
        for part in (self.embed, *self.blocks.values(), self.head):
            hidden = hidden if part is None else part(hidden)
        return hidden


def ddp(net):
    return nn.parallel.DistributedDataParallel(net)


def fsdp1(net, strategy="FULL_SHARD", **options):
    warnings.filterwarnings("ignore", message=".*NO_SHARD")
    return FullyShardedDataParallel(
        net,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        sharding_strategy=ShardingStrategy[strategy],
        device_id=torch.device("cpu"),
        **options,
    )


def fsdp1_hybrid(net, **options):
    return fsdp1(net, "HYBRID_SHARD", device_mesh=_grid("replicate", "shard"), **options)


def fsdp1_recomputing(net, **options):
    model = fsdp1(net, **options)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    return model


def fsdp2(net, mesh=None):
    mesh = mesh or mesh_of()
    for block in net.blocks.values():
        fully_shard(block, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def hsdp(net):
    return fsdp2(net, _grid("replicate", "shard"))


def fsdp2_tp(net):
    mesh = _grid("dp", "tp")
    for block in net.blocks.values():
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fsdp2(net, mesh["dp"])


def pipeline(net):
    """This rank's stages of an interleaved pipeline with one block to a stage."""
    stages = []
    for index in range(dist.get_rank(), DEPTH, dist.get_world_size()):
        stage = Net()
        stage.embed, stage.head = net.embed if index == 0 else None, net.head if index == DEPTH - 1 else None
        stage.blocks = nn.ModuleDict({f"{index}": net.blocks[f"{index}"]})
        stages.append(stage)
    return stages


_BF16 = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, buffer_dtype=torch.bfloat16)

SETUPS = {
    "bare": lambda net: net,
    "ddp": ddp,
    "fsdp1": fsdp1,
    "fsdp1-orig": partial(fsdp1, use_orig_params=True),
    "fsdp1-grad-op": partial(fsdp1, strategy="SHARD_GRAD_OP"),
    "fsdp1-grad-op-orig": partial(fsdp1, strategy="SHARD_GRAD_OP", use_orig_params=True),
    "fsdp1-no-shard": partial(fsdp1, strategy="NO_SHARD"),
    "fsdp1-no-shard-orig": partial(fsdp1, strategy="NO_SHARD", use_orig_params=True),
    "fsdp1-bf16": partial(fsdp1, mixed_precision=_BF16),
    "fsdp1-bf16-orig": partial(fsdp1, mixed_precision=_BF16, use_orig_params=True),
    "fsdp1-recompute": fsdp1_recomputing,
    "fsdp1-recompute-orig": partial(fsdp1_recomputing, use_orig_params=True),
    "fsdp1-hybrid": fsdp1_hybrid,
    "fsdp1-hybrid-orig": partial(fsdp1_hybrid, use_orig_params=True),
    "fsdp2": fsdp2,
    "hsdp": hsdp,
    "fsdp2-tp": fsdp2_tp,
    "pipeline": pipeline,
}


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def draw():
    """One number from each global generator."""
    return torch.rand(()).item(), np.random.normal(), random.gauss(0, 1)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Trainer:
    """Each loss depends on the weights, the buffers, the optimizer, the scheduler and all three generators."""

    def __init__(self, setup, seed=0, tied=False):
        torch.manual_seed(seed)
        self.model = SETUPS[setup](Net(tied))
        self.is_pipeline = isinstance(self.model, list)
        self.stages = self.model if self.is_pipeline else [self.model]
        self.optimizers = [torch.optim.AdamW(stage.parameters(), lr=0.02) for stage in self.stages]
        self.schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 10) for each in self.optimizers]
        # Ranks that split one model between them work on the same samples, with the same dropout.
        self.replica = rank_and_size()[0] // {"fsdp2-tp": 2, "pipeline": DEPTH}.get(setup, 1)
        seed_everything(100 * seed + self.replica)

    @property
    def parts(self):
        parts = self.stages, self.optimizers, self.schedulers
        return parts if self.is_pipeline else tuple(part[0] for part in parts)

    def train(self, tokens=None):
        tokens = torch.randint(VOCABULARY, (3,)) if tokens is None else tokens % VOCABULARY
        target = noise(VOCABULARY) + sum(draw())

        def loss_of(output):
            return (output.float() - target).square().mean()

        if self.is_pipeline:
            loss = self._through_stages(tokens, loss_of)
        else:
            (loss := loss_of(self.model(tokens))).backward()
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return loss.item()

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            output = self.model(torch.arange(VOCABULARY))
        self.model.train()
        return output

    def contents(self):
        """Whole weights and optimizer state by the bare model's names. Of a pipeline, this rank's part."""
        if isinstance(self.model, FullyShardedDataParallel):
            weights = self.model.state_dict()
            state = _fsdp1_state(self.model, self.optimizers[0], weights)
        else:
            weights, state = {}, {}
            for stage, optimizer in zip(self.stages, self.optimizers, strict=True):
                bare = getattr(stage, "module", stage)
                weights |= bare.state_dict()
                state |= {name: optimizer.state.get(weight, {}) for name, weight in bare.named_parameters()}
        return {
            "model": {name: whole(tensor) for name, tensor in weights.items()},
            "optimizer": {name: {f: whole(t) for f, t in fields.items()} for name, fields in state.items() if fields},
        }

    def _through_stages(self, tokens, loss_of):
        rank, size = rank_and_size()
        before, after, passes = (rank - 1) % size, (rank + 1) % size, []
        for stage in self.stages:
            given = tokens if stage.embed else _receive(len(tokens), before).requires_grad_()
            passes.append((stage, given, output := stage(given)))
            if not stage.head:
                dist.send(output.detach(), after)
        for stage, given, output in reversed(passes):
            if stage.head:
                loss_of(output).backward()
            else:
                output.backward(_receive(len(tokens), after))
            if not stage.embed:
                dist.send(given.grad, before)
        return loss_of(passes[-1][2]) if self.stages[-1].head else passes[-1][2].sum()


def _fsdp1_state(model, optimizer, weights):
    if any(name.endswith("_flat_param") for name, _ in model.named_parameters()):
        return FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
    # For original parameters on a CPU, torch's gather returns both moments in one buffer. So join the pieces here.
    own = {re.sub(r"_\w+_wrapped_module\.", "", name): optimizer.state.get(p) for name, p in model.named_parameters()}
    ranks = [own]
    if model.sharding_strategy is not ShardingStrategy.NO_SHARD:
        dist.all_gather_object(ranks := [None] * model.process_group.size(), own, model.process_group)
    state = {}
    for name in own:
        pieces = [rank[name] for rank in ranks if rank[name]]
        state[name] = {
            field: torch.cat([piece[field] for piece in pieces]).view_as(weights[name]) if item.ndim else item
            for field, item in (pieces[0] if pieces else {}).items()
        }
    return state


def _receive(rows, source):
    dist.recv(tensor := torch.empty(rows, WIDTH), source)
    return tensor


def _grid(*names):
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=names)
