"""An actor and a critic that save in turn."""

import threading
from unittest import mock

import pytest
import torch.distributed as dist

import ckpt
from ckpt.pipeline import plan
from ckpt.strategies import SafetensorsSaveStrategy
from tests.support.disk import disk_full, watching
from tests.support.ranks import on_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise
from tests.support.training import Job, fsdp


@on_ranks(2)
def test_states_that_save_in_turn_are_each_planned_once(path):
    states = {name: {"w": distributed(noise(rows, 4), mesh_of())} for name, rows in [("actor", 6), ("critic", 10)]}

    with mock.patch.object(plan, "plan_save", wraps=plan.plan_save) as planner:
        for step in range(3):
            for name, state in states.items():
                state["w"] += 1
                ckpt.async_save(state, path / name / str(step)).result()
                assert_same(ckpt.read(path / name / str(step)), state)

    assert planner.call_count == (2 if dist.get_rank() == 0 else 0)


@on_ranks(2)
def test_a_critic_commits_while_the_actors_save_is_stuck(path):
    jobs, proceed = [Job(seed, fsdp) for seed in range(2)], threading.Event()
    actor, critic = (ckpt.CheckpointManager(*job.parts, root=path / name) for job, name in zip(jobs, "ac", strict=True))

    with watching(path, "create", lambda store, *_: not store.url.startswith(str(path / "a")) or proceed.wait(60)):
        actor.save(1)
        for step in (1, 2):
            jobs[1].train(step)
            critic.save(step)
        critic.wait()
        assert (actor.steps(), critic.steps()) == ([], [1, 2])
        dist.barrier()
        proceed.set()
        actor.wait()

    for job, folder in zip(jobs, ("a/step_00000001", "c/step_00000002"), strict=True):
        assert_same(ckpt.read(path / folder, select="model")["model"], dict(job.model.state_dict()))


@on_ranks(2)
def test_one_states_failure_is_raised_once_and_spares_the_other(path):
    actor, critic = ({"w": distributed(noise(6, 4, seed=seed), mesh_of())} for seed in range(2))
    started = threading.Event()

    def fail_the_actor(store, *_):
        if store.url.endswith("actor") and started.wait(60) and dist.get_rank() == 1:
            disk_full()

    with watching(path, "create", fail_the_actor):
        ckpt.async_save(actor, path / "actor")
        future = ckpt.async_save(critic, path / "critic")
        dist.barrier()
        started.set()
        future.result()
        with pytest.raises(ckpt.CheckpointError, match="No space left"):
            ckpt.release()

    ckpt.save(actor, path / "again")
    assert_same((ckpt.read(path / "again"), ckpt.read(path / "critic")), (actor, critic))


@pytest.mark.parametrize("shared", ["a strategy", "a folder under two names"])
def test_saves_that_share_something_run_one_after_the_other(path, tmp_path, shared):
    states, order, second_began = [{"w": noise(3, seed=seed)} for seed in range(2)], [], threading.Event()
    options = {"strategy": SafetensorsSaveStrategy()} if shared == "a strategy" else {}
    if not options:
        path.mkdir()
        (tmp_path / "other").symlink_to(path)

    def slow_first(store, *_):
        second_began.wait(0.5) if store.url == str(path) else second_began.set()
        order.append(store.url)

    with watching(path, "create", slow_first):
        ckpt.async_save(states[0], path, **options)
        ckpt.async_save(states[1], tmp_path / "other", **options)
        ckpt.release()

    assert order == [str(path), str(tmp_path / "other")]
    assert_same(ckpt.read(tmp_path / "other"), states[1])
