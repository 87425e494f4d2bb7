"""Whatever a file holds, its parser returns or raises CheckpointError, soon and in bounded memory."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.promises.fuzz.harnesses import HARNESSES
from tests.support.stress import STRESS, trials
from tests.support.torchrun import REPOSITORY

# libFuzzer limits the peak of memory. A child of pytest starts with pytest's own peak, and a child of a shell does not.
FORKED = ["sh", "-c", '"$@"; exit $?', "sh"]


def test_only_checkpoint_errors_escape_the_parsers():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as name:
        folder, length = Path(name), trials("-runs=1000", "-max_total_time=140")
        command = [sys.executable, "-m", "tests.promises.fuzz", name, "-seed=1", "-verbosity=0", length]
        run = subprocess.run(FORKED + command, cwd=REPOSITORY, capture_output=True, text=True, errors="replace")
        finds = {find.name: find.read_bytes() for find in (folder / "finds").glob("*")}
        assert (run.returncode, finds) == (0, {}), run.stderr[-8000:]
        counts = json.loads((folder / "counts.json").read_text())
    assert counts.keys() == HARNESSES.keys()
    if STRESS:
        print(f"\nfuzzing: {sum(counts.values())} inputs to {len(counts)} parsers, no finds: {counts}")
