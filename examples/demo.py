"""Kill train.py in mid-run, resume it bit for bit, then resume it on another number of ranks."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TRAIN = Path(__file__).with_name("train.py")
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


@dataclass
class Run:
    """What one launch of train.py printed."""

    pids: list[int] = field(default_factory=list)
    start: int = 0
    losses: dict[int, float] = field(default_factory=dict)
    eval_losses: list[float] = field(default_factory=list)

    def read(self, line):
        if match := re.search(r"train: rank \d+ is process (\d+)", line):
            self.pids.append(int(match[1]))
        elif match := re.search(r"train: step (\d+) loss (\S+)", line):
            self.losses[int(match[1])] = float(match[2])
        elif match := re.search(r"train: (?:start at step (\d+)|end), eval loss (\S+)", line):
            self.start = int(match[1] or self.start)
            self.eval_losses.append(float(match[2]))


def train(root, model, *, ranks, steps, every, kill_at=None):
    """Run train.py under torchrun. From step `kill_at` on, SIGKILL every rank as soon as a checkpoint exists."""
    # On the CPU, so that three ranks run on any machine and every kernel is deterministic.
    command = [*TORCHRUN, f"--nproc-per-node={ranks}", TRAIN, "--device=cpu"]
    command += [f"--root={root}", f"--steps={steps}", f"--every={every}", *([f"--model={model}"] if model else [])]
    run, output, killed = Run(), [], False
    with subprocess.Popen(
        command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            for line in map(str.rstrip, job.stdout):
                output.append(line)
                run.read(line)
                if line.startswith("ckpt"):
                    print(f"   {line}")
                if kill_at and not killed and kill_at in run.losses and any(root.glob("step_*/manifest.json")):
                    for pid in run.pids:
                        with contextlib.suppress(ProcessLookupError):  # It went down with the rank before it.
                            os.kill(pid, signal.SIGKILL)
                    killed = True
        except BaseException:
            job.terminate()  # torchrun takes its ranks with it.
            raise
    if job.returncode != 0 and not killed:
        sys.exit("\n".join([*output, "train.py failed"]))
    return run


def check(holds, claim):
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"   ok: {claim}")


def demo(folder, model):
    every = 2 if model else 10  # A real model's step takes seconds on a CPU.
    steps, root = 3 * every, folder / "run"

    print(f"1. Train {model or 'a small transformer'} for {steps} steps on 2 ranks, unbroken and with no checkpoints")
    unbroken = train(folder / "unbroken", model, ranks=2, steps=steps, every=steps + 1)
    print("   eval loss {} -> {}".format(*unbroken.eval_losses))

    print(f"\n2. Train it again, saving every {every} steps, and kill it")
    killed = train(root, model, ranks=2, steps=steps, every=every, kill_at=every + every // 2)
    check(max(killed.losses) < steps, f"SIGKILL ended both ranks after step {max(killed.losses)}")

    print("\n3. Run the same command again")
    resumed = train(root, model, ranks=2, steps=steps, every=every)
    print(f"   {'step':>4}  {'unbroken':<22}resumed")
    for step, loss in resumed.losses.items():
        print(f"   {step:>4}  {unbroken.losses[step]!r:<22}{loss!r}")
    check(resumed.start >= every, f"resumed from step {resumed.start}")
    expected = {step: loss for step, loss in unbroken.losses.items() if step > resumed.start}
    check(resumed.losses == expected, f"all {len(expected)} losses equal the unbroken run's bit for bit")

    print("\n4. Resume on 3 ranks")
    wider = train(root, model, ranks=3, steps=steps + every, every=every)
    check(wider.start == steps, f"3 ranks resumed from step {wider.start}")
    before, after = wider.eval_losses
    check(before == unbroken.eval_losses[-1], f"their eval loss, {before!r}, equals the unbroken run's bit for bit")
    print(f"   trained on to step {max(wider.losses)}, eval loss {after!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face causal language model to train instead")
    name = parser.parse_args().model
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="ckpt-demo-") as temporary:
        demo(Path(temporary), name)
