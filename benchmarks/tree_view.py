"""How long a user waits to see what a checkpoint holds: whole processes, from start to exit."""

import subprocess
import sys
import time
from collections import defaultdict
from functools import partial

from benchmarks.contenders import Ckpt, Dcp
from benchmarks.ranks import run_on_ranks
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.workloads import random_state

WORKLOAD, MEASURE = "model", "list contents"
_READ_DCP_METADATA = """
import sys, torch
from torch.distributed.checkpoint import FileSystemReader
print(*FileSystemReader(sys.argv[1]).read_metadata().state_dict_metadata)
"""
COMMANDS = {"ckpt": ["-m", "ckpt.tools"], "dcp": ["-c", _READ_DCP_METADATA]}


def run(options: Options) -> Results:
    run_on_ranks(2, partial(_save, options))
    seconds = defaultdict(list)
    for _ in range(options.repeats):
        for name in options.contenders:
            command = [sys.executable, *COMMANDS[name], str(options.scratch / name)]
            start = time.perf_counter()
            listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            seconds[name].append(time.perf_counter() - start)
            if "embed_tokens" not in listing:
                raise AssertionError(f"{name} did not list the checkpoint's tensors")
    timings = [Timing(WORKLOAD, name, MEASURE, rounds) for name, rounds in seconds.items()]
    return Results(timings, [Target(WORKLOAD, MEASURE, "faster", 5, ("dcp",))])


def _save(options: Options) -> None:
    state = random_state(WORKLOAD)
    for name in options.contenders:
        {"ckpt": Ckpt, "dcp": Dcp}[name](state).save(options.scratch / name)


SUITE = Suite(run, list(COMMANDS))
