"""Whatever jobs do to one run, and wherever one freezes, a resume gives the step and the state that the model has."""

import contextlib
import itertools
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from ckpt.manager.owner import Owner
from tests.promises.run_machine import RunMachine
from tests.support.stress import SEED, STRESS, dice_for, trials


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path / "runs")


def explore(store, tmp_path, examples, name=SEED, pairs=0):
    numbers = itertools.count()

    @seed(name)
    def machine():
        return RunMachine(f"{store}/{(number := next(numbers))}", tmp_path / str(number), pairs)

    phases = [Phase.generate, *([Phase.shrink] if STRESS and name == SEED else [])]
    limits = {"max_examples": examples, "stateful_step_count": 30, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(machine, settings=settings(database=None, deadline=None, phases=phases, **limits))


def test_a_resume_gives_the_models_state_after_every_rule(store, tmp_path):
    explore(store, tmp_path, trials(2, 30) if store.startswith("s3:") else trials(12, 300), pairs=trials(1, 3))


def test_the_machine_fails_without_the_fencing(tmp_path):
    def unfenced(owner, history):
        return history or owner.history

    with mock.patch.object(Owner, "_owned", unfenced), pytest.raises((AssertionError, BaseExceptionGroup)):
        explore(str(tmp_path / "runs"), tmp_path, 200, name=0)


def first_save(machine, node, call):
    machine.start(node)
    machine.save(0, call)


def later_save(machine, node, call):
    machine.start(node)
    machine.save(0), machine.save(0)
    machine.save(0, call)


def save_again(machine, node, call):
    machine.start(node)
    machine.save(0), machine.save(0)
    machine.save(0, call, steps=0)


def save_over_an_abandoned_step(machine, node, call):
    machine.start(node)
    machine.save(0), machine.save(0)
    machine.roll_back(0, 1)
    machine.save(0, call)


def rollback(machine, node, call):
    machine.start(node)
    machine.save(0), machine.save(0)
    machine.roll_back(0, 1, call)


def test_a_woken_job_leaves_alone_the_upload_of_its_successor_on_the_same_node(tmp_path):
    """It froze after its local commit, and now finds the successor's step of that number on the disk."""
    machine, call = None, 0
    while machine is None or (3, 3) not in machine.on_node.values():
        if machine:
            machine.teardown()
        call += 4
        later_save(machine := RunMachine(str(tmp_path / f"run{call}"), tmp_path / str(call)), "a", call)
    machine.teardown()
    for later in range(call, call + 8, 2):
        machine = RunMachine(str(tmp_path / f"again{later}"), tmp_path / f"disks{later}")
        with contextlib.ExitStack() as ending:
            ending.callback(machine.teardown)
            later_save(machine, "a", later)
            machine.start("a")
            frozen = machine.jobs.pop(0)
            ending.callback(frozen.process.kill)
            machine.roll_back(0, 1)
            machine.save(0), machine.save(0)
            machine.jobs.append(frozen)
            machine.wake(0)
            machine.a_resume_gives_the_models_state()


SCENES = [first_save, later_save, save_again, save_over_an_abandoned_step, rollback]
CASES = [case for case in itertools.product(SCENES, ["one tier", "two tiers", "zarr"]) if case != (save_again, "zarr")]


@pytest.mark.parametrize(("scene", "kind"), CASES, ids=lambda item: getattr(item, "__name__", item))
def test_a_job_that_froze_at_any_call_harms_nothing_when_it_wakes(tmp_path, scene, kind):
    """Its replacement saves the same numbers again, from the newest step or from the one before."""
    node, options = "a" if kind == "two tiers" else None, {} if "tier" in kind else {"backend": kind}
    dice = dice_for(f"{scene.__name__} {kind}")
    for number, call in enumerate(range(200) if STRESS else sorted(dice.sample(range(90 if node else 45), 3))):
        with contextlib.ExitStack() as ending:
            machine = RunMachine(str(tmp_path / f"run{number}"), tmp_path / str(number), **options)
            ending.callback(machine.teardown)
            scene(machine, node, call)
            if not machine.frozen():
                break
            machine.start(node and dice.choice("ab"))
            frozen = machine.jobs.pop(0)  # Out of the way of the rules, which roll back only while nothing is frozen.
            ending.callback(frozen.process.kill)
            if dice.random() < 0.5 and machine.in_root[0]:
                machine.roll_back(0, 1)
            for _ in range(dice.randrange(1, 4)):
                machine.save(0)
                machine.a_resume_gives_the_models_state()
            machine.jobs.append(frozen)
            machine.wake(0)
            machine.a_resume_gives_the_models_state()
            assert machine.read_directly(machine.in_root) == machine.in_root[1]
            machine.save(0)
            machine.a_resume_gives_the_models_state()
