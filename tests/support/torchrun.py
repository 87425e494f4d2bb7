"""Launch `preemptible_job` on two ranks under real torchrun."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


@dataclass
class Launch:
    agent: subprocess.Popen
    folder: Path

    def reports(self, name):
        """What each rank reports under `name`, as soon as both have."""
        files = [self.folder / f"{name}-{rank}.json" for rank in range(2)]
        while self.agent.poll() is None and not all(file.exists() for file in files):
            time.sleep(0.02)
        assert all(file.exists() for file in files), self.output
        return [json.loads(file.read_text()) for file in files]

    @property
    def rank_output(self):
        return "".join(file.read_text() for file in sorted(self.folder.rglob("stderr.log")))

    @property
    def output(self):
        return self.rank_output + (self.folder / "agent.log").read_text()


@contextlib.contextmanager
def torchrun(folder, mode, *flags):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", f"--log-dir={folder / 'logs'}", "--redirects=2", *flags]
    command += ["-m", "tests.support.preemptible_job", folder, mode]
    # With the agent's store, restarted gloo ranks may read the addresses of their dead predecessors.
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if mode == "die" else None
    with (folder / "agent.log").open("w") as log:
        agent = subprocess.Popen(command, cwd=REPOSITORY, env=environment, stdout=log, stderr=log)
    try:
        yield Launch(agent, folder)
    finally:
        agent.terminate()  # Not SIGKILL: the agent has to take its ranks along.
        agent.wait()
