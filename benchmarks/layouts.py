"""The model in other layouts, loaded from a cold cache: replicated on every rank, and resharded."""

import statistics
from functools import partial

from torch.distributed.tensor import Replicate, Shard

from benchmarks import page_cache
from benchmarks.contenders import CKPT_AND_DCP, DCP
from benchmarks.gauges import bytes_read, bytes_written, extra_memory
from benchmarks.growth import ALLOWANCE_MB
from benchmarks.ranks import interleave, run_on_ranks, timed
from benchmarks.rounds import Figures, checked_load, warm_up
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.workloads import empty_state, random_state

READ, WRITTEN, SIZE, MEAN = "MB read", "MB written by the busiest rank", "the checkpoint's size", "the mean rank"
EXTRA = "MB extra in a load"
# The ranks that save, the ranks that load, and the dimension that these split.
RESHARDS = {"reshard 4 to 3 ranks": (4, 3, 0), "reshard rows to columns": (2, 2, 1)}


def run_replicas(options: Options) -> Results:
    timings, targets = [], []
    for ranks in (2, 4):
        workload = f"model on {ranks} replicas"
        timings += run_on_ranks(ranks, partial(_measure_replicas, workload, options))
        targets += [Target(workload, "save", "faster", 2, DCP), Target(workload, "cold load", "faster", ranks, DCP)]
        targets.append(Target(workload, EXTRA, "under", ALLOWANCE_MB, ()))
        targets.append(Target(workload, WRITTEN, "within", 1.05, (MEAN,)))
    return Results(timings, targets)


def _measure_replicas(workload: str, options: Options) -> list[Timing]:
    state, figures = random_state("model", Replicate()), Figures()
    contenders = {name: CKPT_AND_DCP[name](state) for name in options.contenders}
    warm_up(contenders, options.scratch)
    for name in interleave(options.contenders, options.repeats):
        path = options.scratch / name
        written: list[list[float]] = []
        with bytes_written(written), timed(figures[name, "save"]):
            contenders[name].save(path)
        figures[name, WRITTEN].append(max(written[0]))
        page_cache.evict(path)
        with bytes_read(figures[name, READ]):
            checked_load(name, contenders[name], path, figures[name, "cold load"])
        if name == "ckpt":  # Apart from the timed load and its check. The gauge counts shared memory in full.
            page_cache.evict(path)
            with extra_memory(figures[name, EXTRA]):
                contenders[name].load(state, path)
            figures[MEAN, WRITTEN].append(statistics.mean(written[0]))
        page_cache.delete(path)
    return figures.timings(workload)


def run_reshard(options: Options) -> Results:
    timings, targets = [], []
    for workload, (savers, loaders, dimension) in RESHARDS.items():
        run_on_ranks(savers, partial(_save, options))
        timings += run_on_ranks(loaders, partial(_measure_reshard, workload, dimension, options))
        targets += [Target(workload, "cold load", "faster", 3, DCP), Target(workload, READ, "within", 1.1, (SIZE,))]
    return Results(timings, targets)


def _save(options: Options) -> None:
    state = random_state("model")
    for name in options.contenders:
        CKPT_AND_DCP[name](state).save(options.scratch / name)


def _measure_reshard(workload: str, dimension: int, options: Options) -> list[Timing]:
    state, figures = empty_state("model", Shard(dimension)), Figures()
    contenders = {name: CKPT_AND_DCP[name](state) for name in options.contenders}
    for name in interleave(options.contenders, options.repeats):
        page_cache.evict(options.scratch / name)
        with bytes_read(figures[name, READ]):
            checked_load(name, contenders[name], options.scratch / name, figures[name, "cold load"])
    figures[SIZE, READ].append(page_cache.size(options.scratch / "ckpt") / 1e6)
    for name in options.contenders:
        page_cache.delete(options.scratch / name)
    return figures.timings(workload)


REPLICAS = Suite(run_replicas, list(CKPT_AND_DCP))
RESHARD = Suite(run_reshard, list(CKPT_AND_DCP))
