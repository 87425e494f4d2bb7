"""Save, load and stall on a local disk: 2 ranks, tensors split by rows."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import page_cache
from benchmarks.contenders import Ckpt, Contender, Dcp, TorchSave, TunedDcp
from benchmarks.ranks import interleave, run_on_ranks, timed
from benchmarks.raw_disk import RawDisk
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.workloads import State, check_loaded, empty_state, erase, random_state

CONTENDERS: dict[str, Callable[[State], Contender]] = {
    "ckpt": Ckpt,
    "dcp": Dcp,
    "dcp-tuned": TunedDcp,
    "torch-save": TorchSave,
    "raw": RawDisk,
}

TARGETS = (
    Target("model", "save", "within", 1.25, ("raw",)),
    Target("model", "cold load", "faster", 2, ("dcp", "dcp-tuned")),
    Target("model", "async stall", "within", 1.5, ("raw",)),
)


def run(options: Options) -> Results:
    # Fresh ranks for each workload, so that none inherits another's plans or buffers.
    per_workload = [run_on_ranks(2, partial(_measure, workload, options)) for workload in options.workloads]
    return Results([timing for timings in per_workload for timing in timings], TARGETS)


def _measure(workload: str, options: Options) -> list[Timing]:
    state, target = random_state(workload), empty_state(workload)
    contenders = {name: CONTENDERS[name](state) for name in options.contenders}
    seconds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    def load(name: str, measure: str, path: Path) -> None:
        erase(target)
        with timed(seconds[name, measure]):
            contenders[name].load(target, path)
        contenders[name].unpack(target)
        check_loaded(name, target, state)

    # A run saves many times, so the first save, which plans and allocates, is left off the clock.
    for name, contender in contenders.items():
        wait = contender.async_save(options.scratch / name)
        wait()
        page_cache.delete(options.scratch / name)

    # The cold load reads the blocking save and the warm load the async one, so that both saves are checked.
    for name in interleave(options.contenders, options.repeats):
        path = options.scratch / name
        with timed(seconds[name, "save"]):
            contenders[name].save(path)
        page_cache.evict(path)
        load(name, "cold load", path)
        page_cache.delete(path)

        with timed(seconds[name, "async stall"]):
            wait = contenders[name].async_save(path)
        wait()
        page_cache.warm(path)
        load(name, "warm load", path)
        page_cache.delete(path)

    return [
        Timing(workload, name, measure, seconds[name, measure])
        for name, contender in contenders.items()
        for measure in contender.measures
    ]


SUITE = Suite(run, list(CONTENDERS))
