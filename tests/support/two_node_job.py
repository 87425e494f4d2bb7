"""An FSDP job with a local tier. As a script for torchrun, it trains up to a step and reports what it saw."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import ckpt
from tests.support.disk import watching
from tests.support.training import Job, fsdp


def train(root, local_dir, total):
    job, fetched = Job(parallelize=fsdp), set()
    with ckpt.CheckpointManager(*job.parts, root=root, local_dir=local_dir, every=2, keep_last=1) as manager:
        with watching(root, "read_into", lambda store, name, *_: fetched.add(name)):
            start = manager.resume()
        losses = []
        for step in range(start, total):
            losses.append(job.train(step))
            manager.step()
    return {"losses": losses, "fetched": sorted(fetched)}


if __name__ == "__main__":
    root, local_dir, total, report = sys.argv[1:]
    dist.init_process_group("gloo")
    Path(report).write_text(json.dumps(train(root, local_dir, int(total))))
    dist.barrier()
    dist.destroy_process_group()
