"""Brings the ranks to one plan for a save, from the cache if it can, and applies that plan to a live state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import encode_value
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.plan_cache import common_id
from ckpt.pipeline.replicas import Comparison, ReplicaDigests, ReplicaSummary, compare
from ckpt.planning.save import SavePlan, own_plan, plan_save
from ckpt.state.flatten import FlatState, flatten
from ckpt.state.live import LiveState
from ckpt.strategies.commit import Annotations, SaveContents


def agree_on_plan(
    live: LiveState, flat: FlatState, ranks: Coordinator, *, balance: bool, check_replicas: bool, is_last: bool
) -> tuple[FlatState, SavePlan, frozenset[str]]:
    """The state as the plan describes it, the plan, and the keys whose replicas differ between ranks this time.

    With a cached plan and no new difference this takes one round, in which the replicas are compared as well.
    """
    itemized: frozenset[Path] = frozenset()
    while True:
        description, digests = flat.describe(), ReplicaDigests(flat, check_replicas)
        candidates: dict[str, SavePlan] = ranks.context.plans.candidates((description, balance))
        offers = {name: digests.summary(plan) for name, plan in candidates.items()}
        if found := ranks.decide("planning", offers, _choose):
            name, plan, comparison = found[0], candidates[found[0]], found[1]
        else:
            answer = ranks.scatter("planning", description.packed(), lambda reports: plan_save(reports, balance))
            name, plan = ranks.unique_name(), own_plan(description, *answer)
            comparison = ranks.decide("comparing replicas", digests.summary(plan), compare)
        differing = digests.differing(plan, comparison, ranks)
        ranks.context.plans.keep(name, (description, balance), replace(plan, suspects=plan.suspects | differing))
        if not plan.itemize:
            return flat, plan, differing
        if plan.itemize <= itemized:
            raise CheckpointError(f"The ranks hold different kinds of thing at {min(plan.itemize, key=repr)}.")
        itemized |= plan.itemize
        flat = flatten(live, itemized)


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
    )
