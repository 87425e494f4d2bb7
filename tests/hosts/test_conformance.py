"""What every plug-in promises. The oracle is the stock host's unbroken run."""

import contextlib
import functools
import os
import shutil

import pytest

import ckpt
from ckpt.tools.main import main
from tests.hosts.jobs import Job, sigkill_after, sigkill_before_commit_of, sigterm_at
from tests.support.ranks import Died
from tests.support.stress import dice_for, trials

LAYOUTS = {
    "trainer": ["ddp", "fsdp2", "zero2-bf16"],
    "accelerate": ["ddp", "fsdp2"],
    "lightning": ["ddp", "fsdp2"],
    "deepspeed": ["zero1", "zero2-bf16", "zero3-bf16"],
}
if os.environ["CKPT_HOSTS"] == "torchtitan":
    LAYOUTS = {"torchtitan": ["ddp", "fsdp2"]}


@pytest.fixture(params=[(host, layout) for host, layouts in LAYOUTS.items() for layout in layouts], ids="-".join)
def job(request, tmp_path):
    return Job(*request.param, tmp_path / "ours")


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    @functools.cache
    def of(host, layout, is_random):
        job = Job(host, layout, tmp_path_factory.mktemp("unbroken"), is_stock=True, is_random=is_random)
        return job.run()

    return lambda job: of(job.host, job.layout, job.is_random)


def test_a_run_that_gets_sigterms_equals_the_unbroken_one(job, unbroken):
    """The second comes in the last step of an epoch. An Accelerator stops at its next `save_state`."""
    job = job.but(every=1) if job.host == "accelerate" else job
    done = 0
    for number in (1, 4, 5, 7):
        if number > done:
            outcome = job.but(before_step=sigterm_at(number)).run()
            assert outcome.steps[0] == done + 1 and outcome.preempted_at is not None
            done = outcome.steps[-1]
            assert number <= done <= number + 2
    last = job.run()
    assert last.steps == list(range(done + 1, 13)) and not last.warnings
    last.assert_equals(unbroken(job))


@pytest.mark.parametrize(("every", "number"), [(3, 6), (5, 10)], ids=["in an epoch", "at its end"])
def test_a_run_that_is_killed_in_a_save_equals_the_unbroken_one(job, unbroken, every, number):
    job = job.but(every=every)
    assert job.but(before_step=sigkill_before_commit_of(number)).run(may_die=(0, 1)) == Died(-9)
    last = job.run()
    assert last.steps[0] == number - every + 1 and not last.warnings
    last.assert_equals(unbroken(job))


@pytest.mark.parametrize("host", LAYOUTS)
def test_kills_at_random_moments(host, tmp_path, unbroken):
    dice, scores, count = dice_for(host), {False: [0, 0], True: [0, 0]}, trials(1, 50)
    for trial in range(count):
        job = Job(host, dice.choice(LAYOUTS[host]), tmp_path / str(trial), every=2)
        kill = sigkill_after(dice.choice([4, 6, 8, 10]), dice.uniform(0, 0.05))
        for one in (job, job.stock(f"stock{trial}"))[: trials(1, 2)]:
            with contextlib.suppress(AssertionError):  # One rank may see the other die.
                one.but(before_step=kill, steps=12).run(may_die=(0, 1))
            with contextlib.suppress(AssertionError) if one.is_stock else contextlib.nullcontext():
                outcome = one.run()
                scores[one.is_stock][0] += 1
                outcome.assert_equals(unbroken(job))
                scores[one.is_stock][1] += 1
            shutil.rmtree(one.folder)
    print(f"{host}: of {count} kills, resumed and bit for bit: {scores[False]} with ckpt, {scores[True]} stock.")
    assert scores[False] == [count, count]


def test_it_goes_on_from_two_ranks_on_three_and_from_a_bucket(job, unbroken, s3_url):
    job = job.but(is_random=False, checkpointing={"root": s3_url})
    job.but(before_step=sigterm_at(7), every=1 if job.host == "accelerate" else 3).run()
    shutil.rmtree(job.folder, ignore_errors=True)
    outcome = job.run(3)
    assert 7 < outcome.steps[0] < 10 and outcome.steps[-1] == 12 and ckpt.Run(s3_url).steps()
    if job.host == "torchtitan":
        assert any("cannot keep its position" in message for message in outcome.warnings)
    else:
        assert not any("dataloader" in message for message in outcome.warnings)
        outcome.assert_equals(unbroken(job), tolerance=3e-2 if "bf16" in job.layout else 1e-4)


def test_the_hosts_own_checkpoint_resumes_as_it_is_and_is_listed(job, capsys):
    job = job.but(is_random=False, options={"shuffle": False, "skip": "method"} if job.host == "accelerate" else {})
    job.but(is_stock=True, steps=6).run()
    shutil.copytree(job.folder, job.stock().folder)
    patterns = ("checkpoint-6", "checkpoints/checkpoint_1", "last.ckpt", "global_step6", "checkpoint/step-6")
    (own,) = (path for pattern in patterns for path in job.folder.glob(pattern))
    assert main([str(own)]) == 0 and "exp_avg" in capsys.readouterr().out

    outcome = job.but(resume=job.folder if job.host == "deepspeed" else True).run()
    assert outcome.steps == list(range(7, 13))
    outcome.assert_equals(job.stock().run())
