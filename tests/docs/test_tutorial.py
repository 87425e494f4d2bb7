"""The tutorial, followed with its own script and commands."""

import os
import re
import shlex
import signal
import subprocess
import sys

from tests.docs.given import runs
from tests.support.pages import ROOT, snippets


def launch(phrase, send=None):
    """Run the page's torchrun command, and signal rank 0 past step 100. Returns the first step and the losses."""
    [command] = [text for _, _, text in snippets("docs/tutorial.md") if text.startswith("torchrun") and phrase in text]
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *shlex.split(command)[1:]]
    environment, printed = os.environ | {"PYTHONPATH": str(ROOT)}, ""
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        for line in job.stdout:
            printed += line
            if send and line.startswith("step 110 "):
                os.kill(int(re.search(r"process (\d+) starts", printed)[1]), send)
    assert (job.returncode == 0) == (send is None), printed
    losses = {int(step): loss for step, loss in re.findall(r"^step (\d+) loss (\S+)", printed, re.MULTILINE)}
    return int(re.search(r"starts after step (\d+)", printed)[1]), losses


@runs("docs/tutorial.md")
def test_the_tutorial(page, tmp_path):
    (tmp_path / "train.py").write_text(page.text("import os").replace("sleep(0.1)", "sleep(0.005)"))
    start, unbroken = launch("runs/unbroken")
    assert start == 0 and unbroken.keys() == set(range(10, 301, 10))

    launch("runs/killed", signal.SIGKILL)
    assert "50" in page.command("ckpt-inspect runs/killed")
    page.command("verify")
    start, resumed = launch("runs/killed")
    assert 50 <= start < 300 and resumed == {step: loss for step, loss in unbroken.items() if step > start}

    _, preempted = launch("2 train.py runs/preempted", signal.SIGTERM)
    start, wider = launch("3 train.py runs/preempted")
    assert max(preempted) <= start < min(wider) and max(wider) == 300
