"""A DDP job with DataLoader workers. As a script for torchrun, it waits for a signal or dies in mid-run."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt
from tests.support.training import Job

TOTAL, EVERY = 16, 4
INTERRUPTED_STEP = 5


def train(root, interrupt=lambda manager: None, on_preempted=lambda step: None):
    """Return the loss of each step that this run took."""
    job, losses = Job(0, DistributedDataParallel), {}
    seeds = range(dist.get_rank(), 2 * TOTAL, 2)
    loader = StatefulDataLoader(
        seeds, batch_size=None, num_workers=1, multiprocessing_context="fork", generator=torch.Generator()
    )
    with ckpt.CheckpointManager(*job.parts, root=root, dataloader=loader, every=EVERY) as manager:
        start = manager.resume()
        for step, seed in enumerate(loader, start + 1):
            if step == INTERRUPTED_STEP:
                interrupt(manager)
            losses[step] = job.train(seed)
            try:
                manager.step()
            except ckpt.Preempted as preempted:
                on_preempted(preempted.step)
                raise
    return losses


def main(folder, mode):
    if mode == "die":
        # torchrun's own port lies unbound until now, so another test may get it. The kernel hands out none this low.
        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        os.environ["MASTER_PORT"] = str(20_000 + 2 * (os.getppid() % 5000) + restarts)
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def report(name, value):
        draft = folder / f"draft-{rank}"
        draft.write_text(json.dumps(value))
        draft.rename(folder / f"{name}-{rank}.json")

    def wait_for_a_signal(manager):
        # The wake-up descriptor shows that a signal has come without replacing the manager's handler.
        receiver, sender = os.pipe()
        os.set_blocking(sender, False)
        signal.set_wakeup_fd(sender)
        report("processes", {"rank": os.getpid(), "workers": [p.pid for p in multiprocessing.active_children()]})
        if rank == 1:
            os.read(receiver, 1)

    def die_once(manager):
        manager.wait()
        if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)

    interrupt = {"wait": wait_for_a_signal, "die": die_once}[mode]
    report("losses", train(folder / "run", interrupt, lambda step: report("preempted", step)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
