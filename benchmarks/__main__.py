"""Measure ckpt beside its peers, and print the medians and the ratios that it aims for."""

import argparse
import pkgutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.report import print_results, write_json
from benchmarks.suite import Options, Suite
from benchmarks.workloads import WORKLOADS

# Only those that are asked for are imported, since some need packages that a GPU machine may lack.
SUITES = {
    "disk": "disk:SUITE",
    "training": "training:SUITE",
    "launches": "launches:SUITE",
    "replicas": "layouts:REPLICAS",
    "reshard": "layouts:RESHARD",
    "growth": "growth:SUITE",
    "reuse": "reuse:SUITE",
    "scale": "scale:SUITE",
    "gpu": "gpu:SUITE",
    "s3": "s3:SUITE",
    "cloud": "cloud:SUITE",
    "peers": "peers:SUITE",
    "step": "step:SUITE",
    "inspect": "tree_view:SUITE",
    "megatron": "megatron:SUITE",
    "sync": "sync:SUITE",
    "deltas": "deltas:SUITE",
    "pretrained": "pretrained:SUITE",
    "trainers": "trainers:SUITE",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    parser.add_argument("--contenders", nargs="+", metavar="NAME", help="default: all")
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
    suites: dict[str, Suite] = {n: pkgutil.resolve_name(f"benchmarks.{SUITES[n]}") for n in arguments.suites or SUITES}
    known = list(dict.fromkeys(name for suite in suites.values() for name in suite.contenders))
    if unknown := [name for name in arguments.contenders or () if name not in known]:
        raise SystemExit(f"These suites have no contender {unknown[0]!r}. Choose from {', '.join(known)}.")
    arguments.dir.mkdir(parents=True, exist_ok=True)
    results, failures = {}, {}
    for name, suite in suites.items():
        start = time.monotonic()
        contenders = [contender for contender in suite.contenders if contender in (arguments.contenders or known)]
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
