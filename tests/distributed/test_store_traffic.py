"""What each rank asks of the key-value store, counted by a relay in front of a real TCPStore."""

import re
import signal
import time

import pytest
import torch.distributed as dist

import ckpt
from tests.support.ranks import gather, run_ranks
from tests.support.relay import Relay
from tests.support.runs import stamped
from tests.support.states import assert_same, noise, own_slice

RANKS = 4


def through_relays(function, *args):
    """Run `function(relay, *args)` on ranks that each reach the store through a relay of their own."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def job(port):
        rank, relay = dist.get_rank(), Relay(port)
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", relay.port), rank=rank, world_size=RANKS)
        return function(relay, *args)

    return run_ranks(RANKS, job, store.port)


def forget_traffic(relay):
    dist.barrier()
    time.sleep(0.5)
    relay.replies.clear()
    relay.requests.clear()
    dist.barrier()


@pytest.mark.parametrize("signalled", [0, 2])
def test_steps_with_no_save_due_are_silent_and_a_preemption_still_saves_within_two(path, signalled):
    def train(relay):
        manager = ckpt.CheckpointManager(stamped(0), root=path, every=1000, time_limit=3600)
        with pytest.raises(ckpt.Preempted) as stop, manager:
            manager.step()
            forget_traffic(relay)
            for step in range(2, 100):
                if step == 50:
                    traffic = len(relay.requests), len(relay.replies)
                dist.barrier()  # In place of the training's collectives.
                if step == 50 and dist.get_rank() == signalled:
                    signal.raise_signal(signal.SIGTERM)
                manager.step()
        return traffic, stop.value.step, manager.steps()

    results = through_relays(train)

    step = results[0][1]
    assert results == [((0, 0), step, [step])] * RANKS
    assert 50 <= step <= 52


@pytest.mark.parametrize("verb", ["save", "manager"])
@pytest.mark.parametrize("late", [0, 3])
def test_a_repeated_save_with_a_late_rank_takes_four_rounds_and_thirty_replies(path, verb, late):
    def count(relay):
        state = {"sharded": own_slice("sharded", noise(8, 8)), "replicated": noise(300, 300), "step": 1}
        manager = ckpt.CheckpointManager(stamped(0), root=path, extra=state, keep_last=1)

        def save(step):
            if verb == "save":
                return ckpt.save(state, path)
            manager.save(step)
            return manager.wait()

        save(1)
        forget_traffic(relay)
        time.sleep(0.5 * (dist.get_rank() == late))
        save(2)
        gather(None)
        return len(relay.replies), len(set(re.findall(rb"/(\d+/\d+)/verdict", b"".join(relay.requests))))

    replies, rounds = zip(*through_relays(count), strict=True)

    print(f"replies {replies}, rounds {rounds}")
    assert min(replies) > 0 and max(replies) <= 30
    assert min(rounds) > 0 and max(rounds) <= 4
    assert_same(ckpt.read(path if verb == "save" else path / "step_00000002", select="sharded")["sharded"], noise(8, 8))
