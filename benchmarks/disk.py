"""Save, load and stall on a local disk: 2 ranks, tensors split by rows."""

from collections.abc import Callable, Mapping
from functools import partial

from benchmarks import page_cache
from benchmarks.contenders import CKPT_AND_DCP, DCP, Contender, TorchCheckpointing, TorchSave
from benchmarks.megatron_peer import MegatronTorchDist
from benchmarks.ranks import interleave, run_on_ranks, timed
from benchmarks.raw_disk import RawDisk
from benchmarks.rounds import Figures, checked_load, warm_up
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.workloads import State, random_state

CONTENDERS: dict[str, Callable[[State], Contender]] = {
    **CKPT_AND_DCP,
    "torch-save": TorchSave,
    "torch-checkpointing": TorchCheckpointing,
    "megatron": MegatronTorchDist,
    "raw": RawDisk,
}
PEERS = (*DCP, "torch-save", "torch-checkpointing", "megatron")

TARGETS = (
    Target("model", "save", "within", 1.1, ("raw",)),
    Target("model", "save", "faster", 1, PEERS),
    Target("model", "cold load", "within", 1.2, ("raw",)),
    Target("model", "warm load", "faster", 3, DCP),
    Target("model", "warm load", "faster", 1, ("torch-save",)),
    Target("model", "warm load", "faster", 2, PEERS),
    Target("model", "async stall", "within", 1.25, ("raw",)),
    *(Target("small", measure, "faster", 10, DCP) for measure in ("save", "cold load", "async stall")),
    *(Target("small", measure, "faster", 2, ("torch-save",)) for measure in ("save", "cold load")),
)


def run(options: Options) -> Results:
    # Fresh ranks for each workload, so that none inherits another's plans or buffers.
    per_workload = [run_on_ranks(2, partial(_measure, workload, options)) for workload in options.workloads]
    return Results([timing for timings in per_workload for timing in timings], TARGETS)


def _measure(workload: str, options: Options) -> list[Timing]:
    state, figures = random_state(workload), Figures()
    targets = [target for target in TARGETS if target.workload == workload]
    wanted = {"ckpt", *(peer for target in targets for peer in target.peers)}
    contenders = {name: CONTENDERS[name](state) for name in options.contenders if name in wanted}
    stalling = {name: contender for name, contender in contenders.items() if "async stall" in contender.measures}
    # Stalls come first: Megatron forks its writers, after which each page of a reused buffer faults once more.
    _stalls(stalling, options, figures)
    warm_up({name: contender for name, contender in contenders.items() if name not in stalling}, options.scratch)
    measures = {target.measure for target in targets}
    for name in interleave(list(contenders), options.repeats):
        contender, path = contenders[name], options.scratch / name
        with timed(figures[name, "save"]):
            contender.save(path)
        for measure, prepare in (("cold load", page_cache.evict), ("warm load", page_cache.warm)):
            if measure in measures and measure in contender.measures:
                prepare(path)
                checked_load(name, contender, path, figures[name, measure])
        page_cache.delete(path)
    return figures.timings(workload)


def _stalls(contenders: Mapping[str, Contender], options: Options, figures: Figures) -> None:
    warm_up(contenders, options.scratch, in_background=True)
    for name in interleave(list(contenders), options.repeats):
        path = options.scratch / name
        with timed(figures[name, "async stall"]):
            wait = contenders[name].async_save(path)
        wait()
        if name == "ckpt":
            checked_load(name, contenders[name], path, [])
        page_cache.delete(path)


SUITE = Suite(run, list(CONTENDERS))
