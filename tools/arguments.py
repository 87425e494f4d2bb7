"""The command line of `ckpt-inspect`."""

from __future__ import annotations

import argparse
import difflib
import math
import re
from collections.abc import Sequence
from typing import NoReturn

from ckpt.core.errors import CheckpointError

_DESCRIPTION = """Look into a run or a checkpoint, at a path or URL. With no command, `ckpt-inspect RUN` lists the steps
and `ckpt-inspect CHECKPOINT` the contents. The exit status is 0 for good, 1 for damaged, different or a
failed check, and 2 for a wrong call."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CheckpointError(f"{message}. See {self.prog} --help.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="ckpt-inspect", description=_DESCRIPTION)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, **positionals: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        for destination, shown in positionals.items():
            sub.add_argument(destination, metavar=shown)
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.add_argument("--allow-pickle", action="store_true", help="let a DCP or torch.save file run its own code")
        return sub

    listing = command("list", "the steps of a run, or the contents of a checkpoint (the default)", path="PATH")
    show = command("show", "a value, or a slice of a tensor with its statistics", path="CHECKPOINT", key="KEY")
    show.add_argument("--slice", help="such as 0:4,2; the same as KEY[0:4,2]")
    show.add_argument("--rank", type=int, default=0, help="whose value, where ranks differed")
    verify = command("verify", "check every checksum of a checkpoint or a run", path="PATH")
    verify.add_argument("--finite", action="store_true", help="also look for NaN and Inf")
    diff = command("diff", "compare two checkpoints", path="A", other="B")
    for sub in (listing, diff):
        sub.add_argument("--match", metavar="GLOB", help="only the keys that match")
    export = command(
        "export",
        "write the model or the adapter of a checkpoint, or of a run's newest step, as a Hugging Face folder",
        path="CHECKPOINT",
        output="OUT",
    )
    export.add_argument("--dtype", type=_dtype, help="float32, bfloat16 or float16 (default: as stored)")
    export.add_argument("--max-shard-size", type=_size, default="5GB", metavar="SIZE", help="default: 5GB")
    export.add_argument("--tokenizer", metavar="PATH", help="the folder or Hub id of a tokenizer or processor to add")
    export.add_argument("--hf-config", metavar="PATH", help="a config.json to use, or its folder or Hub id")
    export.add_argument("--merge", action="store_true", help="write the base model with the adapter merged into it")
    export.add_argument("--base", metavar="PATH", help="for --merge, the folder, checkpoint or Hub id of the base")
    convert = command(
        "convert", "write a checkpoint with another backend or on another store", path="SRC", output="DST"
    )
    strip = command("strip", "copy a checkpoint without its optimizer", path="SRC", output="DST")
    average = command("average", "write the mean of several checkpoints' weights")
    average.add_argument("paths", nargs="+", metavar="CHECKPOINT")
    average.add_argument("output", metavar="OUT")
    average.add_argument("--factors", type=_factors, help="one for each checkpoint, such as 1,1,2 (default: equal)")
    for sub in (convert, strip, average):
        sub.add_argument("--match", action="append", metavar="GLOB", help="only the keys that match; may be repeated")
        sub.add_argument(
            "--backend", default="safetensors", help="safetensors (default), zarr, zarr-zstd or torch_dist"
        )
    gc = command("gc", "list a run's abandoned steps, and what dead attempts left", path="RUN")
    gc.add_argument("--delete", action="store_true", help="delete them")
    for name, text in {
        "rollback": "make a run go on from this step, and abandon the later ones",
        "pin": "keep a step from retention and gc",
        "unpin": "leave a step to retention again",
    }.items():
        command(name, text, path="RUN").add_argument("step", type=_step, metavar="STEP")
    doctor = command("doctor", "try ckpt on these devices and this storage, alone or under torchrun", path="PATH")
    doctor.add_argument("--size", type=_size, help="the data of each rank (default: what a minute allows, up to 1GiB)")
    doctor.add_argument(
        "--timeout", type=_seconds, default=60.0, metavar="SECONDS", help="the wait for a rank or a store (default: 60)"
    )

    words = list(argv)
    first = next((word for word in words if not word.startswith("-")), None)
    if first in commands.choices:
        words.insert(0, words.pop(words.index(first)))
    elif not words:
        parser.error("pass a run or a checkpoint, or a command")
    elif words[0] not in ("-h", "--help"):
        words.insert(0, "list")
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        is_misspelled = first is not None and first not in commands.choices and not unknown[0].startswith("-")
        near = difflib.get_close_matches(str(first), commands.choices, 1) if is_misspelled else []
        unrecognized = f"unrecognized arguments: {' '.join(unknown)}"
        parser.error(f"{first!r} is not a command, but {near[0]!r} is" if near else unrecognized)
    return arguments


def _step(text: str) -> int:
    if (match := re.fullmatch(r"(?:step_)?([0-9]{1,18})/?", text.strip())) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a step such as 500")
    return int(match[1])


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text.strip()) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds such as 120")
    return float(text)


def _factors(text: str) -> list[float]:
    try:
        factors = [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 0.25,0.75") from None
    if not 1e-9 * sum(map(abs, factors)) < sum(factors) < math.inf:
        raise argparse.ArgumentTypeError(f"the mean is divided by the sum of {text!r}, which must be a positive number")
    return factors


def _dtype(text: str) -> str:
    name = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(text, text)
    if name not in ("float32", "bfloat16", "float16"):
        raise argparse.ArgumentTypeError(f"{text!r} is not float32, bfloat16 or float16")
    return name


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    return size
