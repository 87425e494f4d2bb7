"""Whatever one rank does, and wherever in a call, the others raise in time and say which rank it was."""

import collections
import itertools
import os
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ckpt
from tests.promises.rank_calls import CALLS, WORLD_SIZE
from tests.promises.rank_faults import SILENCES, Case, Stage
from tests.support.ranks import run_ranks
from tests.support.states import assert_same, mesh_of, noise
from tests.support.stress import STRESS, dice_for, trials

FAULTS = ("raises", *SILENCES, "loses its disk", "makes another call", "passes another path")
PATIENT = 30.0  # For a fault that the others need not wait out.


def cases_of(call, points_by_rank, dice):
    """Each fault at each point, on one of the ranks that pass it."""
    passers = collections.defaultdict(list)
    for rank, points in sorted(points_by_rank.items()):
        for point in points:
            passers[point].append(rank)
    for point, ranks in sorted(passers.items()):
        kind, turns = point[0], itertools.cycle(dice.sample(ranks, len(ranks)))
        faults = ["dies", "stalls", "loses its disk" if kind == "storage" else "raises"]
        for fault in faults + ["strays"] * (kind == "round"):
            case = Case(call, fault, next(turns), point)
            yield case if fault in SILENCES or kind == "exchange" else replace(case, timeout=PATIENT)
    for other in CALLS:
        if ("save" in other) != ("save" in call) or (other == "load") != (call == "load"):
            yield Case(call, "makes another call", dice.randrange(WORLD_SIZE), instead=other, timeout=PATIENT)
    if call != "sync":
        yield from (Case(call, "passes another path", rank, timeout=PATIENT) for rank in range(WORLD_SIZE))


def sampled(cases, dice):
    """One case of each fault at each kind of point, and a fault of the exchange in each call that has one."""
    kinds = {}
    for case in dice.sample(cases, len(cases)):
        kind = case.point and case.point[0]
        kinds.setdefault((case.fault, kind), case)
        kinds.setdefault((case.call, kind == "exchange"), case)
    return list(dict.fromkeys(kinds.values()))


def campaign(folder, store_port):
    stage, dice = Stage(folder, store_port), dice_for("ranks")
    clean = {outcome.case.call: outcome for outcome in stage.run(Case(call, timeout=PATIENT) for call in CALLS)}
    cases = [case for call in CALLS for case in cases_of(call, clean[call].points, dice)]
    cases = [replace(case, store_on_rank_0=dice.random() < 0.5) for case in cases]
    chosen = cases if STRESS else sampled(cases, dice)
    return clean, stage.run(dice.sample(chosen, len(chosen)))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    # Torch looks up the name of each connection's address. A lost query takes longer than these cases' timeout.
    with mock.patch.dict(os.environ, RES_OPTIONS="attempts:0"):
        return run_ranks(1, campaign, tmp_path_factory.mktemp("ranks"), agent.port, timeout=trials(280, 1100))[0]


def ranks_named(message):
    return {int(rank) for listed in re.findall(r"\b[Rr]anks? (\d+(?:, \d+)*)", message) for rank in listed.split(",")}


def complaints(outcome):
    case = outcome.case
    if outcome.struck is None:
        yield f"the fault was never reached: {outcome.ended}"
        return
    for rank in range(WORLD_SIZE):
        if rank == case.culprit and case.fault in SILENCES:
            continue
        when, error = outcome.ended.get(rank, (None, None))
        if error is None:
            yield f"rank {rank} {'hangs' if when is None else 'did not raise'}"
            continue
        is_ours, message = error
        if not is_ours or case.culprit not in ranks_named(message):
            yield f"rank {rank} does not blame the culprit: {message}"
        if case.fault in SILENCES and ranks_named(message) != {case.culprit}:
            yield f"rank {rank} blames a bystander: {message}"
        # A rank may wait out the exchange and then the round after it, and lingers so that the others hear why.
        if when - outcome.struck > (PATIENT / 2 if case.timeout == PATIENT else 2 * case.timeout + 5):
            yield f"rank {rank} raised after {when - outcome.struck:.1f} s: {message}"


@pytest.mark.timeout(1200)
def test_undisturbed_calls_succeed_and_pass_every_kind_of_point(results):
    for call, outcome in results[0].items():
        assert [error for _, error in outcome.ended.values()] == [None] * WORLD_SIZE, call
        expected = {"round", "decision"}
        expected |= {"exchange"} if call in ("save_with_exchange", "load", "sync") else set()
        expected |= {"storage"} if call != "sync" else set()
        assert expected <= {kind for points in outcome.points.values() for kind, _, _ in points}, call


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_other_rank_raises_in_time_and_names_the_rank_that(results, fault):
    outcomes = [outcome for outcome in results[1] if outcome.case.fault == fault]

    found = [f"{outcome.case}: {complaint}" for outcome in outcomes for complaint in complaints(outcome)]

    assert outcomes
    assert not found, "\n".join(found)
    if STRESS:
        points = {(outcome.case.call, outcome.case.point) for outcome in outcomes}
        slowest = max((when - o.struck, o.case.timeout) for o in outcomes for when, _ in o.ended.values())
        print(f"\none rank {fault}: {len(outcomes)} cases at {len(points)} points;", end=" ")
        print("the last rank raised after {:.1f} s, with timeout={:g}".format(*slowest))


def train_amid_messages(steps, after_backward=lambda step, state: None):
    """Returns the whole weights before each step, and every loss."""
    torch.manual_seed(0)
    model, mesh = nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 5)), mesh_of()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    rank, size = dist.get_rank(), dist.get_world_size()
    weights, losses = [], []
    for step in range(steps):
        loss = model(noise(4, 7, seed=step * size + rank)).square().mean()
        loss.backward()
        total, neighbours = loss.detach().clone(), torch.zeros(())
        under_way = [dist.all_reduce(total, async_op=True), dist.irecv(neighbours, (rank - 1) % size)]
        after_backward(step, {"model": model, "optimizer": optimizer})
        dist.send(loss.detach(), (rank + 1) % size)
        for work in under_way:
            work.wait()
        weights.append({name: DTensor.full_tensor(weight) for name, weight in model.state_dict().items()})
        losses.append((total, neighbours))
        optimizer.step()
        optimizer.zero_grad()
    return weights, losses


def test_saves_amid_collectives_change_no_loss_and_hold_the_weights_of_their_step(tmp_path):
    steps, backends = trials(6, 60), ["safetensors", "zarr", "torch_dist"]

    def job():
        pending = []

        def save(step, state):
            call = ckpt.save if step % 4 == 3 else ckpt.async_save
            pending.append(call(state, tmp_path / str(step), backend=backends[step % 3], timeout=60))

        weights, losses = train_amid_messages(steps, save)
        for future in filter(None, pending):
            future.result()
        assert_same((weights, losses), train_amid_messages(steps))
        for step in range(dist.get_rank(), steps, WORLD_SIZE):
            assert_same(ckpt.read(tmp_path / str(step), select="model")["model"], weights[step])

    run_ranks(WORLD_SIZE, job)
    if STRESS:
        print(f"\nsaves amid collectives: {steps} saves on {WORLD_SIZE} ranks, every loss and weight exact")
