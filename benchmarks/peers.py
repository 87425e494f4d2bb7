"""What peer copies cost: two nodes of one rank, each with a folder in memory."""

import queue
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import ckpt
from benchmarks.ranks import interleave, on_each_rank, run_on_ranks, timed
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.trainer import module_of
from benchmarks.workloads import random_state

WORKLOAD, PLAIN, RAW = "model", "no copies", "raw send + local write"
TARGETS = (Target(WORKLOAD, "protected", "within", 1.5, (RAW,)), Target(WORKLOAD, "stall", "within", 1.1, (PLAIN,)))


def run(options: Options) -> Results:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        return Results(run_on_ranks(2, partial(_measure, options, Path(memory))), TARGETS)


def _measure(options: Options, memory: Path) -> list[Timing]:
    state, rank = random_state(WORKLOAD), dist.get_rank()
    model, events = module_of(state), queue.Queue[ckpt.Event]()
    sent = torch.ones(sum(tensor.to_local().nbytes for tensor in state.values()), dtype=torch.uint8)
    received, seconds = torch.zeros_like(sent), defaultdict[tuple[str, str], list[float]](list)
    managers = {
        name: ckpt.CheckpointManager(
            model,
            root=options.scratch / name,
            local_dir=ckpt.LocalTier(memory / f"{name}-{rank}", peer_copies=copies, upload_every=10**9),
            keep_last=1,
            on_event=events.put,
        )
        for name, copies in (("ckpt", 1), (PLAIN, 0))
    }

    def save(name: str, step: int) -> None:
        with timed(seconds[name, "protected" if name == "ckpt" else "local write"]):
            managers[name].save(step)
            saved = events.get()
            if name == "ckpt":
                events.get()
        seconds[name, "stall"].append(max(on_each_rank(saved.stall)))
        while len(list((memory / f"{name}-{rank}").glob("step_*"))) > 1:  # Or the next contender would pay for that.
            time.sleep(0.01)

    for name in managers:  # The first saves connect, plan and fill the tier.
        save(name, 1)
        save(name, 2)
    seconds.clear()
    for step, name in enumerate(interleave([*managers, RAW], options.repeats), 3):
        if name in managers:
            save(name, step)
            continue
        with timed(seconds[RAW, "send"]):
            works = [dist.irecv(received, 1 - rank), dist.isend(sent, 1 - rank)]
            for work in filter(None, works):
                work.wait()
    seconds[RAW, "protected"] = list(map(sum, zip(seconds[RAW, "send"], seconds[PLAIN, "local write"], strict=True)))
    for manager in managers.values():
        manager.close()
    return [Timing(WORKLOAD, *key, values) for key, values in seconds.items()]


SUITE = Suite(run, ["ckpt"])
