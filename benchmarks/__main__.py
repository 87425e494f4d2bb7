"""Measure ckpt beside its peers, and print the medians and the ratios that it aims for."""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import disk, gpu, growth, layouts, megatron, reuse, s3, scale, step, sync, training, tree_view
from benchmarks.report import print_results, write_json
from benchmarks.suite import Options, Suite
from benchmarks.workloads import WORKLOADS

SUITES: dict[str, Suite] = {
    "disk": disk.SUITE,
    "training": training.SUITE,
    "replicas": layouts.REPLICAS,
    "reshard": layouts.RESHARD,
    "growth": growth.SUITE,
    "reuse": reuse.SUITE,
    "scale": scale.SUITE,
    "gpu": gpu.SUITE,
    "s3": s3.SUITE,
    "step": step.SUITE,
    "inspect": tree_view.SUITE,
    "megatron": megatron.SUITE,
    "sync": sync.SUITE,
}


def parse_arguments() -> argparse.Namespace:
    contenders = list(dict.fromkeys(name for suite in SUITES.values() for name in suite.contenders))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders, help="default: all")
    parser.add_argument("--repeats", type=int, default=5, metavar="N", help="timed rounds (default: %(default)s)")
    parser.add_argument("--dir", type=Path, default="runs", help="a folder on the disk to test (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every timing and ratio to this file")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"unknown suite {unknown[0]!r} (choose from {', '.join(SUITES)})")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    results, failures = {}, {}
    for name in arguments.suites or SUITES:
        suite, start = SUITES[name], time.monotonic()
        contenders = [contender for contender in suite.contenders if contender in arguments.contenders]
        if not contenders:
            continue
        try:
            with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.dir) as scratch:
                results[name] = suite.run(Options(arguments.workloads, contenders, arguments.repeats, Path(scratch)))
            print_results(name, results[name])
        except Exception:  # The other suites' figures are still worth having.
            failures[name] = traceback.format_exc()
            print(failures[name], file=sys.stderr)
        if arguments.json:
            write_json(arguments.json, results, failures)
        print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    if failures:
        raise SystemExit(f"These suites failed: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
