"""A publisher and a follower are killed at random points, and the follower ends with the trainer's weights."""

import itertools
import os
import signal

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.strategies.delta import load
from tests.support.disk import watching
from tests.support.ranks import Died, gather, run_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise
from tests.support.stress import dice_for, trials

LAYERS, SHAPE = 6, (96, 128)


def steps():
    """The fp32 masters after each step of AdamW."""
    masters = {f"w{layer}": (noise(*SHAPE, seed=layer) / 20).requires_grad_() for layer in range(LAYERS)}
    optimizer = torch.optim.AdamW(masters.values(), lr=3e-6)
    for step in itertools.count():
        for layer, master in enumerate(masters.values()):
            master.grad = noise(*SHAPE, seed=1000 * step + layer)
        optimizer.step()
        yield {name: master.detach() for name, master in masters.items()}


def publish_until_killed(root, writes):
    pids, count, state, mesh = gather(os.getpid()), itertools.count(1), {}, mesh_of()

    def kill_all(*_, **__):
        for pid in reversed(pids) if dist.get_rank() == 0 and next(count) == writes else ():
            os.kill(pid, signal.SIGKILL)

    publisher = ckpt.WeightPublisher(state, root, dtype=torch.bfloat16, full_every=4, keep_last=2)
    done = max(gather(ckpt.Run(root).steps())[0], default=0)
    with watching(root, "put", kill_all), watching(root, "create", kill_all), watching(root, "delete", kill_all):
        for version, masters in enumerate(itertools.islice(steps(), done, None), done + 1):
            state |= {name: distributed(master, mesh) for name, master in masters.items()}
            assert publisher.publish() == version


def memory_in(file):
    """It outlives its process, with whatever half of an update a kill has left in it."""
    memory = torch.from_file(str(file), True, LAYERS * SHAPE[0] * SHAPE[1], dtype=torch.bfloat16)
    return {f"w{layer}": tensor for layer, tensor in enumerate(memory.view(LAYERS, *SHAPE))}


def follow(root, file, patches):
    count, apply_patch = itertools.count(1), load.apply_patch

    def apply_and_die(patch, block, itemsize):
        half = bytes(block[len(block) // 2 :])
        apply_patch(patch, block, itemsize)
        if next(count) == patches:
            block[len(block) // 2 :] = half
            os.kill(os.getpid(), signal.SIGKILL)

    load.apply_patch = apply_and_die
    return ckpt.WeightFollower(root).update(memory_in(file))


@pytest.mark.timeout(trials(300, 3600))
def test_the_follower_is_bit_exact_after_kills_on_both_sides(s3_url, tmp_path):
    dice, version, deaths = dice_for("published weights"), 0, 0
    while version < trials(6, 100):
        size = dice.choice([1, 2, 3])
        ended = run_ranks(size, publish_until_killed, s3_url, dice.randrange(2, 35), may_die=range(size))
        assert all(isinstance(outcome, Died) for outcome in ended)
        if not (published := ckpt.Run(s3_url).steps()):
            continue
        [version] = run_ranks(1, follow, s3_url, tmp_path / "memory", dice.randrange(1, LAYERS), may_die=[0])
        if isinstance(version, Died):
            deaths, [version] = deaths + 1, run_ranks(1, follow, s3_url, tmp_path / "memory", None)

        masters = next(itertools.islice(steps(), version - 1, None))
        assert version == published[-1]
        assert_same(memory_in(tmp_path / "memory"), {name: master.bfloat16() for name, master in masters.items()})
    print(f"The follower was exact up to version {version}, and was killed {deaths} times.")
