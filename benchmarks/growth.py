"""How ckpt's time and memory grow with the bytes, the tensors and the number of saves: 2 ranks."""

import gc
import os
from dataclasses import replace
from functools import partial

from benchmarks import page_cache
from benchmarks.contenders import Ckpt
from benchmarks.gauges import counter, extra_memory
from benchmarks.ranks import on_each_rank, run_on_ranks, timed
from benchmarks.rounds import Figures, checked_load, warm_up
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.trainer import module_of
from benchmarks.workloads import random_state, share_bytes
from ckpt import CheckpointManager

ALLOWANCE_MB = (256 << 20) / 1e6
BLOCKING, BACKGROUND = "MB extra, blocking save and load", "MB extra, async save"
FIXED, SHARE = "256 MiB", "its share plus 256 MiB"
TENFOLD = {"ten times the bytes": ("0.6 GB", "6 GB"), "ten times the tensors": ("1,000 tensors", "small")}
SAVES, SETTLED = 100, 10
LONG_RUN, EARLY = f"{SAVES} saves", f"the count at save {SETTLED}"
GROWN = f"MB grown since save {SETTLED}"

TARGETS = (
    *(Target(size, BLOCKING, "within", 1, (FIXED,)) for size in TENFOLD["ten times the bytes"]),
    *(Target(size, BACKGROUND, "within", 1, (SHARE,)) for size in TENFOLD["ten times the bytes"]),
    Target(LONG_RUN, GROWN, "under", 8, ()),  # Half of what one leaked snapshot would add.
    *(Target(LONG_RUN, measure, "within", 1, (EARLY,)) for measure in ("threads", "open files")),
    *(
        Target(workload, measure, "within", 11, (tenth,))
        for workload, (tenth, _) in TENFOLD.items()
        for measure in ("save", "cold load")
    ),
)


def run(options: Options) -> Results:
    timings = []
    for workload, (tenth, whole) in TENFOLD.items():
        for size, label in ((tenth, tenth), (whole, "ckpt")):
            # In fresh ranks, so that the buffers that the first save allocates and keeps are counted.
            for timing in run_on_ranks(2, partial(_measure, size, options)):
                is_time = not timing.measure.startswith("MB ")
                timings.append(replace(timing, workload=workload, contender=label) if is_time else timing)
    return Results(timings + run_on_ranks(2, partial(_long_run, options)), TARGETS)


def _measure(size: str, options: Options) -> list[Timing]:
    contender, figures, path = Ckpt(random_state(size)), Figures(), options.scratch / "ckpt"
    with extra_memory(figures["ckpt", BACKGROUND]):
        with extra_memory(figures["ckpt", BLOCKING]):
            warm_up({"ckpt": contender}, options.scratch)
            for _ in range(options.repeats):
                with timed(figures["ckpt", "save"]):
                    contender.save(path)
                page_cache.evict(path)
                checked_load("ckpt", contender, path, figures["ckpt", "cold load"])
                page_cache.delete(path)
        warm_up({"ckpt": contender}, options.scratch, in_background=True)
    figures[FIXED, BLOCKING].append(ALLOWANCE_MB)
    figures[SHARE, BACKGROUND].append(share_bytes(contender.state) / 1e6 + ALLOWANCE_MB)
    return figures.timings(size)


def _long_run(options: Options) -> list[Timing]:
    figures, resident = Figures(), []
    with CheckpointManager(
        module_of(random_state("1,000 tensors")), root=options.scratch / "run", keep_last=2
    ) as manager:
        for step in range(1, SAVES + 1):
            manager.save(step)
            manager.wait()
            if name := {SETTLED: EARLY, SAVES: "ckpt"}.get(step):
                gc.collect()
                resident.append(counter("status", "VmRSS") * 1024 / 1e6)
                figures[name, "threads"].append(max(on_each_rank(counter("status", "Threads"))))
                figures[name, "open files"].append(max(on_each_rank(len(os.listdir("/proc/self/fd")))))
    figures["ckpt", GROWN].append(max(on_each_rank(resident[1] - resident[0])))
    return figures.timings(LONG_RUN)


SUITE = Suite(run, ["ckpt"])
