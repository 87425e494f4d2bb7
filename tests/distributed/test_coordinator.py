import pickle

import pytest
import torch.distributed as dist

import ckpt
from ckpt.distributed.context import context_for
from ckpt.distributed.coordinator import pickle_answers
from tests.support.ranks import on_ranks


@on_ranks(3)
def test_rank_zero_answers_all_reports_even_those_too_large_for_one_store_value():
    rank = dist.get_rank()

    def decide(reports):
        return [len(report) for report in reports], reports[::-1]

    with context_for().ranks("test") as ranks:
        lengths, mirrored = ranks.scatter("phase", bytes([rank]) * (9_000_000 + rank), decide)

    assert lengths == [9_000_000, 9_000_001, 9_000_002]
    assert mirrored == bytes([2 - rank]) * (9_000_002 - rank)


@on_ranks(2)
def test_a_failure_after_the_last_round_still_reaches_every_rank():
    with pytest.raises(ckpt.CheckpointError, match=r"rank 1.*too late") as caught, context_for().ranks("test") as ranks:
        ranks.barrier("only round")
        if dist.get_rank() == 1:
            raise ValueError("too late")

    assert caught.value.rank == 1


@on_ranks(2)
def test_an_interrupt_stays_an_interrupt_and_releases_the_other_ranks():
    interrupted = dist.get_rank() == 1

    with (
        pytest.raises(KeyboardInterrupt if interrupted else ckpt.CheckpointError),
        context_for().ranks("test") as ranks,
    ):
        ranks.barrier("first")
        if interrupted:
            raise KeyboardInterrupt
        ranks.barrier("second")


@on_ranks(2)
def test_a_plan_is_made_again_only_when_some_ranks_description_changes():
    rank, cache, planned = dist.get_rank(), context_for().plans, []

    def get(description):
        def report():
            planned.append(description)
            return description

        with context_for().ranks("test") as ranks:
            return cache.get(ranks, "planning", description, report, lambda reports: ("".join(reports), reports))[0]

    assert [get("a"), get("a"), get("ab"[rank]), get("ab"[rank])] == ["aa", "aa", "ab", "ab"]
    assert planned == ["a", "ab"[rank]]


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "60"])
def test_a_timeout_that_is_no_deadline_is_refused(path, timeout):
    with pytest.raises(ckpt.CheckpointError, match="timeout"):
        ckpt.save({"step": 1}, path, timeout=timeout)


def test_a_long_answer_that_ranks_share_is_compressed():
    answer = [("key", number % 7) for number in range(50_000)]
    _, sent = pickle_answers(None, [None, answer, answer])
    assert pickle.loads(sent[1]) == answer and len(sent[2]) < len(pickle.dumps(answer)) / 10
