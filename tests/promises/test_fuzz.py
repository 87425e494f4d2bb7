"""Whatever a file holds, its parser returns or raises CheckpointError, soon and in bounded memory."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import ckpt
from tests.promises.fuzz.harnesses import HARNESSES
from tests.promises.fuzz.trainers import SLOW_TO_IMPORT
from tests.support.stress import STRESS, trials
from tests.support.torchrun import REPOSITORY

# libFuzzer limits the peak of memory. A child of pytest starts with pytest's own peak, and a child of a shell does not.
FORKED = ["sh", "-c", '"$@"; exit $?', "sh"]


def test_only_checkpoint_errors_escape_the_parsers():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as name:
        folder, length = Path(name), trials("-runs=2000", "-max_total_time=300")
        command = [sys.executable, "-m", "tests.promises.fuzz", name, "-seed=1", "-verbosity=0", length]
        run = subprocess.run(FORKED + command, cwd=REPOSITORY, capture_output=True, text=True, errors="replace")
        finds = {find.name: find.read_bytes() for find in (folder / "finds").glob("*")}
        assert (run.returncode, finds) == (0, {}), run.stderr[-8000:]
        counts = json.loads((folder / "counts.json").read_text())
    assert counts.keys() == HARNESSES.keys()
    if STRESS:
        print(f"\nfuzzing: {sum(counts.values())} inputs to {len(counts)} parsers, no finds: {counts}")


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("history_record", rb'"generation":\d+', rb'"generation":1099511627776'),
        ("lineage", rb'"run": "', rb'"run": "\\ud800'),
        ("note_of_damage", rb"It fails its checksum.", rb""),
        ("node_identity", rb'"root": "', rb'"root": "\\ud800'),
        ("manifest_pages", rb'"own":', rb'"\\ud800":'),
        ("delta_index", rb"(\[\d+),\d+,", rb"\1,1099511627776,"),
        ("trainer_pickles", rb'\["tensor 2", "tensor 2"\]', rb"[]"),
        ("zero_2", rb'"w": \[2, 3\]', rb'"w": [2147483648, [0, 1099511627776]]'),
        ("zero_3", rb'"frozen": \[4\]', rb'"frozen": [2147483648, [0, 1099511627776]]'),
        ("megatron_buckets", rb"\[131\]", rb"[]"),
        ("adapter_record", rb'"configs": {"default"', rb'"configs": {"other"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inputs_that_a_short_run_seldom_reaches(tmp_path, name, good, bad):
    start, run = HARNESSES[name](tmp_path / name)
    changed, count = re.subn(good, bad, start)
    assert count

    with contextlib.suppress(ckpt.CheckpointError):
        run(changed)


@pytest.mark.parametrize("field", ["float32", "never_float16", "tied"])
def test_a_stored_pattern_that_cannot_be_matched_is_named(tmp_path, field):
    start, run = SLOW_TO_IMPORT["model_traits"](tmp_path / "step")

    with pytest.raises(ckpt.CheckpointError, match=r"model_traits.json is malformed .*'norm\(' is no regular"):
        run(json.dumps(json.loads(start) | {field: ["norm("]}).encode())
