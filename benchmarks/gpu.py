"""The model on up to 2 GPUs, in a job whose default group is NCCL. Skipped without a GPU.

CKPT_TEST_DEVICE=cpu runs it on gloo, which checks only the benchmark.
"""

import os
from functools import partial

import torch

from benchmarks import page_cache
from benchmarks.contenders import CKPT_AND_DCP, DCP, Contender
from benchmarks.ranks import interleave, run_on_ranks, timed
from benchmarks.rounds import Figures, warm_up
from benchmarks.suite import Options, Results, Suite, Timing
from benchmarks.trainer import Managed, model_and_adam
from benchmarks.workloads import check_loaded, erase, random_state

OVERLAP = "ckpt-overlap"


def run(options: Options) -> Results:
    if os.environ.get("CKPT_TEST_DEVICE") == "cpu":
        return Results(run_on_ranks(2, partial(_measure, "a dry run on the CPU", "cpu", options)), [])
    if not torch.cuda.is_available():
        print("gpu: skipped, since this machine has no accelerator.")
        return Results([], [])
    ranks = min(2, torch.cuda.device_count())
    return Results(run_on_ranks(ranks, partial(_measure, f"model on {ranks} GPU(s)", "cuda", options), "nccl"), [])


def _measure(workload: str, device: str, options: Options) -> list[Timing]:
    state, figures = random_state("model", device=device), Figures()
    accelerator = torch.get_device_module(device)
    contenders: dict[str, Contender] = {
        name: Managed(state, *model_and_adam(state), options.scratch / name, overlap=True)
        if name == OVERLAP
        else CKPT_AND_DCP[name](state)
        for name in options.contenders
    }
    warm_up(contenders, options.scratch, in_background=True)

    def load(name: str, seconds: list[float]) -> None:
        page_cache.evict(options.scratch / name)
        erase(state)
        accelerator.synchronize()
        with timed(seconds):
            contenders[name].load(state, options.scratch / name)
            accelerator.synchronize()
        check_loaded(name, state)
        page_cache.delete(options.scratch / name)

    for name in interleave(options.contenders, options.repeats):
        with timed(figures[name, "async stall"]):
            wait = contenders[name].async_save(options.scratch / name)
            if device == "cuda":  # What training's stream has to wait for is a stall too.
                accelerator.current_stream().synchronize()
        wait()
        load(name, [])
        if name != OVERLAP:
            with timed(figures[name, "save"]):
                contenders[name].save(options.scratch / name)
            load(name, figures[name, "cold load"])
    return figures.timings(workload)


SUITE = Suite(run, ["ckpt", OVERLAP, *DCP])
