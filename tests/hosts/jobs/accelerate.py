import accelerate
import torch
import torch.distributed as dist

from ckpt.interop.huggingface import Accelerator
from tests.hosts.jobs import BATCH, Samples, Stream, cpu, loss_of, network


class Counter:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def train(job, step, outcome):
    options, batch = job.options, BATCH // dist.get_world_size()
    cpu.use_accelerates_plugins()
    settings = {"checkpointing": job.checkpointing} if job.checkpointing else {}
    if job.layout.startswith("fsdp2"):
        kind = "FULL_STATE_DICT" if job.layout.endswith("full") else "SHARDED_STATE_DICT"
        settings["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=kind, cpu_ram_efficient_loading=False
        )
    elif job.layout.startswith("zero"):
        cpu.use_deepspeed_without_compiling()
        settings["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(hf_ds_config=cpu.zero_config(job.layout, batch))
    project = accelerate.utils.ProjectConfiguration(
        str(job.folder), automatic_checkpoint_naming=True, total_limit=options.get("total_limit")
    )
    accelerator = (accelerate.Accelerator if job.is_stock else Accelerator)(
        cpu=True,
        project_config=project,
        dataloader_config=accelerate.DataLoaderConfiguration(**options.get("loaders", {})),
        step_scheduler_with_optimizer=False,
        **settings,
    )
    model = network(job.is_random)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = Stream(job.is_random) if options.get("is_stream") else Samples(job.is_random)
    shuffles = not options.get("is_stream") and options.get("shuffle", True)
    loader = torch.utils.data.DataLoader(data, batch, shuffle=shuffles, num_workers=options.get("workers", 0))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    accelerator.register_for_checkpointing(counter := Counter())
    options.get("prepare", lambda accelerator: None)(accelerator)

    if job.resume is not True:
        accelerator.load_state(job.resume)
    elif not job.is_stock or (job.folder / "checkpoints").exists():
        accelerator.load_state()
    if job.is_stock:
        project.iteration = counter.step // job.every
    skip = options.get("skip", accelerate.skip_first_batches if job.is_stock else None)
    batches = loader
    if skip and (done := counter.step % 5):
        batches = accelerator.skip_first_batches(loader, done) if skip == "method" else skip(loader, done)
    while counter.step < job.steps:
        for rows in batches:
            step(counter.step + 1)
            accelerator.backward(loss_of(model(rows)))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            counter.step += 1
            if counter.step % job.every == 0:
                outcome.notes["saved"] = accelerator.save_state()
            if counter.step == job.steps:
                break
        batches = loader
    outcome.take_weights(cpu.zero_weights(model) if job.layout.startswith("zero") else model.named_parameters())
    accelerator.free_memory()
