"""Brings the ranks to one plan for a save, from the cache if it can, and applies that plan to a live state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import encode_value
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.plan_cache import PlanCache, common_id
from ckpt.pipeline.replicas import Comparison, ReplicaCheck, ReplicaMemory, ReplicaSummary, compare
from ckpt.planning.replicas import Findings
from ckpt.planning.save import SavePlan, StateDescription, own_plan, plan_save
from ckpt.state.flatten import FlatState, flatten
from ckpt.state.live import LiveState
from ckpt.state.own_copies import with_own_copies
from ckpt.strategies.commit import Annotations, SaveContents

_memories: WeakKeyDictionary[PlanCache, ReplicaMemory] = WeakKeyDictionary()
"""Like a group's plans, these last until `release`."""


def agree_on_plan(
    live: LiveState, flat: FlatState, ranks: Coordinator, *, balance: bool, check_replicas: bool, is_last: bool
) -> tuple[FlatState, SavePlan, frozenset[str]]:
    """The state as the plan describes it, the plan, and the keys that each rank is to store for itself this time.

    With a cached plan and no new difference this takes one round, in which the replicas are compared as well.
    """

    def new_plan(description: StateDescription) -> tuple[str, SavePlan]:
        answer = ranks.scatter("planning", description.packed(), lambda reports: plan_save(reports, balance))
        return ranks.unique_name(), own_plan(description, *answer)

    cache = ranks.context.plans
    memory = _memories.get(cache) or _memories.setdefault(cache, ReplicaMemory())
    itemized: frozenset[Path] = frozenset()
    while True:
        description, check = flat.describe(), ReplicaCheck(live, flat, memory, check_replicas, is_last)
        candidates: dict[str, tuple[SavePlan, Findings]] = cache.candidates((description, balance))
        offers = {name: check.summary(plan.replicas, known) for name, (plan, known) in candidates.items()}
        if chosen := ranks.decide("planning", offers, _choose):
            name, comparison = chosen
            plan, known = candidates[name]
        else:
            (name, plan), known = new_plan(description), Findings()
            comparison = ranks.decide("comparing replicas", check.summary(plan.replicas, None), compare)
        found = check.settle(plan.replicas, known, comparison, ranks)
        drifted = known.drifted | found.drifted
        if found.undeclared:  # Any other save refuses these, so nothing of this one is cached.
            cache.drop(name)
            in_parts = ranks.decide("planning", {key for key in found.undeclared if flat.is_in_parts(key)}, _union)
            flat = with_own_copies(flat, in_parts)
            _, plan = new_plan(flat.describe(drifted | in_parts))
            return flat, plan, found.small | (found.undeclared - in_parts)
        if drifted != known.drifted:
            cache.drop(name)
            name, plan = new_plan(flat.describe(drifted))
        adrift = known.saves_adrift + bool(drifted)
        known = Findings(small=known.small | found.small, drifted=drifted, mixed=found.mixed, saves_adrift=adrift)
        cache.keep(name, (description, balance), (plan, known))
        if not plan.itemize:
            return flat, plan, found.small
        if plan.itemize <= itemized:
            raise CheckpointError(f"The ranks hold different kinds of thing at {min(plan.itemize, key=repr)}.")
        itemized |= plan.itemize
        flat = flatten(live, itemized)


def _union(keys: Sequence[set[str]]) -> frozenset[str]:
    return frozenset().union(*keys)


def _choose(offers: Sequence[Mapping[str, ReplicaSummary]]) -> tuple[str, Comparison] | None:
    name = common_id(offers)
    return None if name is None else (name, compare([offer[name] for offer in offers]))


def contents_of(flat: FlatState, plan: SavePlan, differing: frozenset[str], annotations: Annotations) -> SaveContents:
    """What this rank is to write, still on live memory. Each rank stores the `differing` keys for itself."""
    shards, last, pieces = [], None, None
    for key, piece, index, dtype, shape, box, replica_id in plan.items:
        if key in differing:
            continue
        if key is not last or pieces is None:
            last, pieces = key, flat.pieces(key)
        data = torch.empty(shape, dtype=TORCH_DTYPE[dtype], device="cpu") if piece is None else pieces[piece][1]
        shards.append(ShardedTensor(key, data if index is None else data[index], data.dtype, shape, box, replica_id))
    own_values = dict(flat.own_values)
    changed = [key for key in flat.paths if plan.ties.get(key, key) in differing] if differing else []
    for key in (*plan.own, *changed):
        if key not in own_values:
            own_values[key] = flat.values.get(key) or encode_value(flat.tensors[key].whole(), key)
    return SaveContents(
        shards=shards,
        layout=plan.layout and plan.layout.without(differing),
        values={key: flat.values[key] for key in plan.values if key not in differing},
        own_values=own_values,
        annotations=annotations,
        hints=flat.hints,
    )
