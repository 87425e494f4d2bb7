import lightning
import torch
import torch.distributed as dist
from lightning.pytorch import strategies as stock
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader

from ckpt.interop import lightning as ours
from tests.hosts.jobs import BATCH, Samples, Stream, loss_of, network


class Module(lightning.LightningModule):
    def __init__(self, is_random=True, plateau=False):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.note_step = network(is_random), lambda number: None

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, rows):
        self.note_step(self.global_step + 1)
        return loss_of(self.net(rows))

    def validation_step(self, rows):
        self.log("score", loss_of(self.net(rows)), sync_dist=True, batch_size=len(rows))

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.AdamW(self.parameters(), lr=1e-2), torch.optim.lr_scheduler
        if not self.hparams.plateau:
            return [optimizer], [schedulers.ExponentialLR(optimizer, 0.8)]
        return [optimizer], [
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, "max", patience=0), "monitor": "score"}
        ]


def strategy_of(job):
    kinds, settings = stock if job.is_stock else ours, {"checkpointing": job.checkpointing} if job.checkpointing else {}
    if job.layout == "fsdp2":
        return kinds.ModelParallelStrategy(data_parallel_size=dist.get_world_size(), tensor_parallel_size=1, **settings)
    if job.layout == "fsdp1":

        class OnCpu(kinds.FSDPStrategy):
            """Lightning wants a GPU for FSDP, and gives it the device's number."""

            def _setup_model(self, model):
                return torch.distributed.fsdp.FullyShardedDataParallel(
                    model, device_id=torch.device("cpu"), use_orig_params=True
                )

        connector = lightning.pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector
        connector._check_strategy_and_fallback = lambda self: None
        return OnCpu(state_dict_type="sharded", **settings)
    return kinds.DDPStrategy(**settings) if job.layout == "ddp" else kinds.SingleDeviceStrategy("cpu", **settings)


def train(job, step, outcome):
    options, batch = dict(job.options), BATCH // dist.get_world_size()
    module = options.pop("module", Module)(job.is_random, options.pop("plateau", False))
    module.note_step, inspect = step, options.pop("inspect", lambda trainer: None)
    saving = {"dirpath": job.folder, "every_n_train_steps": job.every, "save_last": True}
    saving = options.pop("saving", saving)
    callbacks = [] if saving is None else [ModelCheckpoint(**{"dirpath": job.folder} | saving)]
    kind, workers = options.pop("loader", "plain"), options.pop("workers", 0)
    data = Stream(job.is_random) if kind == "stream" else Samples(job.is_random)
    make = StatefulDataLoader if kind == "stateful" else torch.utils.data.DataLoader
    sampler = torch.utils.data.WeightedRandomSampler(range(1, 31), 30, generator=torch.Generator().manual_seed(3))
    order = {"sampler": sampler} if kind == "weighted" else {"shuffle": kind != "stream"}
    loader = make(data, batch, num_workers=workers, **order)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy_of(job),
        default_root_dir=job.folder,
        callbacks=[*callbacks, *options.pop("callbacks", list)()],
        **quiet | {"max_steps": job.steps} | options,
    )
    validation = torch.utils.data.DataLoader(Samples(job.is_random, 6), batch)
    trainer.fit(module, loader, validation, ckpt_path="last" if job.resume is True else job.resume)
    with torch.distributed.fsdp.FullyShardedDataParallel.summon_full_params(trainer.model):
        outcome.take_weights(module.named_parameters())
    outcome.notes = {"inspected": inspect(trainer), "path": trainer.ckpt_path}
