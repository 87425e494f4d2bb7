"""A loop of the user's own around an engine. The layout "fsdp2" runs the same loop without DeepSpeed."""

import contextlib

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import ckpt
from tests.hosts.jobs import BATCH, SAMPLES, Samples, cpu, loss_of, network


def engine_of(layout, model, settings=None):
    cpu.use_deepspeed_without_compiling()
    optimizer, scheduler = optimizer_of(model)
    config = cpu.zero_config(layout, BATCH // dist.get_world_size()) | (settings or {})
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def optimizer_of(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1]},
        {"params": [p for p in trained if p.ndim < 2], "lr": 0.02},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def train(job, step, outcome):
    model, data, done = job.options.get("model", network)(job.is_random), Samples(job.is_random), 0
    if job.layout == "fsdp2":
        parts = (fully_shard(model), *optimizer_of(model))
    else:
        parts = (engine := engine_of(job.layout, model, job.options.get("config")),)
    with contextlib.ExitStack() as stack:
        if not job.is_stock:
            settings = {"root": job.folder, "every": job.every} | (job.checkpointing or {})
            manager = stack.enter_context(ckpt.CheckpointManager(*parts, **settings))
            done = manager.resume(None if job.resume is True else job.resume)
        elif engine.load_checkpoint(job.folder)[0]:
            done = engine.global_steps
        for number in range(done + 1, job.steps + 1):
            step(number)
            indices = range(number * BATCH + dist.get_rank(), (number + 1) * BATCH, dist.get_world_size())
            rows = torch.stack([data[index % SAMPLES] for index in indices]).to(next(model.parameters()).dtype)
            if job.layout == "fsdp2":
                loss_of(model(rows)).backward()
                for action in (parts[1].step, parts[2].step, parts[1].zero_grad):
                    action()
            else:
                engine.backward(loss_of(engine(rows)))
                engine.step()
            if not job.is_stock:
                manager.step()
            elif number % job.every == 0:
                engine.save_checkpoint(job.folder, client_state={"mine": number})
    outcome.take_weights(model.named_parameters() if job.layout == "fsdp2" else cpu.zero_weights(engine))
    if job.layout != "fsdp2":
        outcome.notes = {"steps": engine.global_steps, "scale": getattr(engine.optimizer, "cur_scale", None)}
