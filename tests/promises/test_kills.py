"""SIGKILL a two-rank training run at a random moment, start it again, and compare it with an unbroken run."""

import os
import subprocess
import time
from collections import Counter
from functools import partial

import pytest
import torch.distributed as dist

from ckpt import CheckpointManager
from tests.support.disk import age
from tests.support.ranks import Died, gather, run_ranks
from tests.support.states import assert_same
from tests.support.stress import dice_for, trials
from tests.support.training import Job, fsdp

STEPS = 5
SETTINGS = [
    {},
    {"backend": "zarr"},
    {"local_dir": "local"},
    {"backend": "torch_dist"},
    {"reuse_unchanged": True},
    {"overlap": True},
]


def manager_of(job, place, settings):
    def note(event):
        if event.kind == "save":
            with open(place / "committed", "a") as log:
                log.write(f"{event.step}\n")

    if "local_dir" in settings:
        settings = {"local_dir": place / f"local{dist.get_rank()}"}
    return CheckpointManager(
        *job.parts, root=place / "run", every=1, keep_last=1, on_event=note, timeout=60, **settings
    )


def unbroken_run():
    job, history = Job(parallelize=fsdp), {}
    for step in range(STEPS):
        job.train(step)
        history[step + 1] = job.contents()
    return history


def run_until_killed(place, settings, seed):
    """Another process sends the signals, so that they can land anywhere, and not just where Python changes threads."""
    draw, job, pids = dice_for(seed), Job(parallelize=fsdp), gather(os.getpid())
    fatal_step = draw.randrange(1, STEPS - 1)
    first = " ".join(map(str, draw.sample(pids, draw.choice([1, 2]))))
    try:
        with manager_of(job, place, settings) as manager:
            for step in range(manager.resume(), STEPS):
                if step == 0:
                    started = time.perf_counter()
                if step == fatal_step and dist.get_rank() == 0:
                    delay = draw.uniform(0, 1.5) * (time.perf_counter() - started) / step
                    # As under torchrun, a rank that survives has a moment to react before it is killed too.
                    script = f'sleep {delay:.4f}; : > "$0"; kill -9 {first}; sleep {draw.uniform(0, 0.05):.4f}'
                    rest = " ".join(str(pid) for pid in pids if str(pid) not in first.split())
                    subprocess.Popen(["sh", "-c", script + (f"; kill -9 {rest}" if rest else ""), place / "killed"])
                job.train(step)
                manager.step()
    except Exception:
        if not (place / "killed").exists():
            raise
    time.sleep(600)


def recover(place, settings, history, committed):
    job = Job(parallelize=fsdp, seed=1 if committed else 0)  # A run with nothing to resume must start alike.
    with manager_of(job, place, settings) as manager:
        resumed = manager.resume()
        assert resumed >= committed, f"step {committed} was committed, and the resume gave {resumed}"
        if resumed:
            assert_same(job.contents(), history[resumed])
        for step in range(resumed, STEPS):
            job.train(step)
            manager.step()
    assert manager.steps()[-1] == STEPS
    assert_same(job.contents(), history[STEPS])
    dist.barrier()
    if dist.get_rank() == 0:
        (place / "resumed").write_text(str(resumed))


def in_turn(*stages):
    for stage in stages:
        stage()


@pytest.mark.timeout(trials(300, 1800))
def test_a_run_that_is_killed_at_any_moment_resumes_and_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    history, recovery, kills = run_ranks(2, unbroken_run)[0], [], trials(3, 200)
    committed, found = {}, Counter()
    for trial in range(kills):
        place, settings = tmp_path / str(trial), SETTINGS[trial % len(SETTINGS)]
        place.mkdir()
        (place / "committed").touch()
        # One launch serves to recover from the last kill and to suffer the next.
        doomed = partial(run_until_killed, place, settings, trial)
        assert run_ranks(2, in_turn, *recovery, doomed, may_die=(0, 1)) == [Died(-9)] * 2
        committed[place] = max(map(int, (place / "committed").read_text().split()), default=0)
        found["left a marker"] += any(place.rglob("attempt-*"))
        age(place.rglob("*.claim.json"), minutes=1.1)  # In place of the minute that the next save would wait.
        recovery = [partial(recover, place, settings, history, committed[place])]
    run_ranks(2, in_turn, *recovery)
    for place, step in committed.items():
        newer = int((place / "resumed").read_text()) > step
        found["resumed a newer step" if newer else "resumed the last step reported as committed"] += 1
    print(f"\nkills: {kills} runs ended with the unbroken run's weights; {dict(found)}")
