import os
import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


def test_the_demo_survives_a_kill_bit_for_bit_and_resumes_on_three_ranks(tmp_path):
    demo = subprocess.run(
        [sys.executable, DEMO], env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr

    killed_after = int(re.search(r"SIGKILL ended both ranks after step (\d+)", demo.stdout)[1])
    steps, unbroken, resumed = zip(*re.findall(r"^ +(\d+) +(\S+) +(\S+)$", demo.stdout, re.MULTILINE), strict=True)
    start = int(steps[0]) - 1
    assert 10 <= start <= killed_after < 30
    assert [int(step) for step in steps] == list(range(start + 1, 31))
    assert resumed == unbroken
    assert float(resumed[-1]) < float(resumed[0])
    assert "3 ranks resumed from step 30" in demo.stdout
    assert re.search(r"ckpt: .*stall.*B/s|ckpt: .*B/s.*stall", demo.stdout)
    assert not list(tmp_path.glob("ckpt-demo-*"))
