"""Planning for thousands of ranks, by simulation, beside DCP's global plan. Times are rank 0's CPU seconds.

The store's figures for "a rank" are those of the busiest rank but rank 0.
"""

import gc
import multiprocessing
import re
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from benchmarks.suite import Options, Results, Suite, Target, Timing
from tests.support.simulated_job import SimulatedJob
from tests.support.simulated_model import Model

T = TypeVar("T")

FEWEST, MOST = 1024, 16384
LAYOUTS = {"FSDP": (1, 1), "TP8 x PP8 x DP": (8, 8)}
ROUNDS = {FEWEST: 3, 4096: 1, MOST: 1}
SAVE, LOAD, MEMORY, RECEIVED = "plan a save", "plan a load", "MB of memory", "MB received"
MANIFEST, REPEATED = "MB of manifest", "bytes a rank, repeated save"
STORE = "store operations a rank, repeated save", "store operations a rank, load", "store bytes a rank, load"


def run(options: Options) -> Results:
    timings: list[Timing] = []
    targets = [Target(_workload("FSDP"), SAVE, "faster", 20, ("dcp",))]
    for layout, (tensor, pipeline) in LAYOUTS.items():
        sizes, growth = _workload(layout), f"simulated {layout}, {MOST:,} ranks"
        figures: dict[tuple[int, str], list[float]] = defaultdict(list)
        for ranks, rounds in ROUNDS.items() if "ckpt" in options.contenders else ():
            for _ in range(min(rounds, options.repeats)):
                for measure, value in _apart(simulate, Model(ranks, tensor, pipeline)).items():
                    figures[ranks, measure].append(value)
        for (ranks, measure), values in figures.items():
            if ranks == FEWEST:
                timings.append(Timing(sizes, "ckpt", measure, values))
            timings.append(Timing(growth, "ckpt" if ranks == MOST else _at(ranks), measure, values))
        targets.append(Target(sizes, MANIFEST, "under", 1, ()))
        targets += [Target(growth, m, "within", MOST / FEWEST, (_at(FEWEST),)) for m in (SAVE, LOAD, MEMORY, RECEIVED)]
        targets += [Target(growth, m, "within", 1, (_at(FEWEST),)) for m in (REPEATED, *STORE)]
    if "dcp" in options.contenders:
        timings.append(Timing(_workload("FSDP"), "dcp", SAVE, [_apart(plan_with_dcp, Model(FEWEST))]))
    return Results(timings, targets)


def simulate(model: Model) -> dict[str, float]:
    """The memory includes the simulation's own record of the other ranks, so rank 0 needs less."""
    gc.disable()  # As it is during a save or a load.
    before = _megabytes("VmRSS")
    job = SimulatedJob(model)
    save, repeated, load = job.save(), job.save_again(), job.load()
    figures = {
        SAVE: save.seconds,
        LOAD: load.seconds,
        MEMORY: _megabytes("VmHWM") - before,
        RECEIVED: (save.bytes_received + load.bytes_received) / 1e6,
        MANIFEST: len(job.manifest) / 1e6,
        "MB of placements file": job.placement_bytes / 1e6,
        REPEATED: repeated.bytes_received / model.ranks,
        "files rank 0 opens": len(job.files_opened(0)),
    }
    for call, cost in {"first save": save, "repeated save": repeated, "load": load}.items():
        for who, counts in {"a rank": cost.store.most_of_another_rank(), "of rank 0": cost.store.of_rank_0()}.items():
            figures[f"store operations {who}, {call}"], figures[f"store bytes {who}, {call}"] = counts
    return figures


def plan_with_dcp(model: Model) -> float:
    """DCP's global plan alone. Unlike ckpt's figure, this leaves out pickling, the commit check and the manifest."""
    gc.disable()
    # DCP's best case: its check for overlaps is far slower unless a tensor is sharded along its longest side.
    tensors = {key: (tuple(sorted(shape, reverse=True)), dim) for key, (shape, dim) in model.tensors(0).items()}
    properties = TensorProperties(torch.bfloat16)
    plans = []
    for rank in range(model.ranks):
        written = {}
        for form in set(tensors.values()):
            box = model.box(rank, form)
            chunk = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))
            written[form] = TensorWriteData(chunk, properties, torch.Size(form[0]))
        items = [
            WriteItem(MetadataIndex(key, written[form].chunk.offsets), WriteItemType.SHARD, tensor_data=written[form])
            for key, form in tensors.items()
        ]
        plans.append(SavePlan(items, planner_data={}))
    planner = DefaultSavePlanner()
    planner.set_up_planner({}, is_coordinator=True)
    start = time.process_time()
    _, metadata = planner.create_global_plan(plans)
    seconds = time.process_time() - start
    if metadata.state_dict_metadata.keys() != tensors.keys():
        raise AssertionError("DCP did not plan every tensor")
    return seconds


def _apart(function: Callable[[Model], T], model: Model) -> T:
    """In a new process, whose peak memory is this run's alone."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, model).result()


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _workload(layout: str) -> str:
    return f"simulated {layout}, {FEWEST:,} ranks"


def _at(ranks: int) -> str:
    return f"ckpt at {ranks:,}"


SUITE = Suite(run, ["ckpt", "dcp"])
