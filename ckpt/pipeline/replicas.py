"""Compares replicas across ranks, so that a checkpoint is never a mix of ranks that have drifted apart.

At every save a rank reports one digest for each set of ranks with which it shares something. Only if those disagree
does it report its copies one by one, for `planning/replicas.py` to judge.
"""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import torch
import xxhash

from ckpt.core.errors import CheckpointWarning, enumerate_some
from ckpt.core.memory import bytes_of, sample
from ckpt.distributed.coordinator import Coordinator
from ckpt.pipeline.digests import hashed, summed
from ckpt.pipeline.drift import largest_difference
from ckpt.planning.replicas import Copy, Findings, Item, Report, judge
from ckpt.planning.save import Replica
from ckpt.state.flatten import FlatState
from ckpt.state.live import LiveState
from ckpt.state.tensors import ALL_RANKS, SMALL_BYTES

log = logging.getLogger("ckpt")

T = TypeVar("T")
_Digests = dict[tuple[str, int | None], bytes]
"""By key and piece."""
_MEASURE_EVERY = 8
_ROUNDING = 1 / 64  # Of the largest value: two steps of bfloat16.


class ReplicaSummary(NamedTuple):
    """What a rank says of its replicas, however many they are: one digest for each replica group, and each suspect."""

    groups: dict[int, bytes]
    suspects: dict[str, bytes]


class Comparison(NamedTuple):
    """The replica groups and the suspects on which the ranks disagree."""

    groups: set[int]
    suspects: set[str]


def compare(summaries: Sequence[ReplicaSummary]) -> Comparison:
    return Comparison(_disputed([own.groups for own in summaries]), _disputed([own.suspects for own in summaries]))


@dataclass(frozen=True, slots=True)
class ReplicaMemory:
    """What one rank remembers of a process group's saves, whatever their plans."""

    compared: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)
    """The memory of the large CPU replicas that have been compared whole. Two states may share a plan."""
    reported: set[object] = field(default_factory=set)
    """The drifted tensors of which rank 0 has warned."""
    far_apart: set[object] = field(default_factory=set)
    """Those of them that differed by more than rounding. The others are measured again from time to time."""


class ReplicaCheck:
    """One rank's side of the comparison in one save."""

    def __init__(self, live: LiveState, flat: FlatState, memory: ReplicaMemory, is_strict: bool, is_last: bool) -> None:
        self._live, self._flat, self._memory = live, flat, memory
        self._is_strict, self._is_last = is_strict, is_last
        self._hashes: _Digests = {}
        self._samples: _Digests = {}
        self._sums: _Digests = {}
        self._hashed_whole: list[torch.UntypedStorage] = []

    def summary(self, replicas: Sequence[Replica], known: Findings | None) -> ReplicaSummary:
        """`known` is what earlier saves with this plan have found, and None at the first."""
        whole = known is None or bool(known.drifted) or self._is_strict or self._is_last
        known = known or Findings()
        excused = frozenset() if self._is_strict or known.saves_adrift % _MEASURE_EVERY == 0 else known.drifted
        groups: dict[int, list[bytes]] = {}
        suspects = {}
        for (group, key, piece), digest in zip(replicas, self._digests_of(replicas, known, whole), strict=True):
            if key in known.small:
                suspects[key] = digest
                continue
            if key in excused and (scope := self._scope(key, piece)) is not None:
                digest = b"%d" % scope  # It is saved from one replica anyway, so it only has to be declared still.
            groups.setdefault(group, []).append(digest)
        return ReplicaSummary({group: xxhash.xxh3_64_digest(b"".join(own)) for group, own in groups.items()}, suspects)

    def settle(
        self, replicas: Sequence[Replica], known: Findings, comparison: Comparison, ranks: Coordinator
    ) -> Findings:
        """What differs in this save. Raises if that is a reason to refuse it, and warns of what is not."""
        found = Findings(mixed=known.mixed)
        if comparison.groups:
            disputed = [replica for replica in replicas if replica.group in comparison.groups]
            found = self._judged(disputed, known, ranks)
            if found.mixed:
                known = known._replace(mixed=known.mixed | found.mixed)
                found = self._judged(disputed, known, ranks)
            self._warn(found, ranks)
        self._memory.compared.update(self._hashed_whole if not found.undeclared else ())
        return found._replace(small=found.small | comparison.suspects, mixed=known.mixed)

    def _judged(self, replicas: Sequence[Replica], known: Findings, ranks: Coordinator) -> Findings:
        copies: dict[Item, Copy] = {}
        for (_, key, piece), digest in zip(replicas, self._digests_of(replicas, known, True), strict=True):
            if piece is None:
                copies[key, ()] = Copy(digest)
                continue
            box, data = self._flat.pieces(key)[piece]
            is_small = key in self._flat.tensors and self._flat.tensors[key].is_small
            is_main, is_summed = self._flat.is_main(key, piece), not data.is_cpu or key in known.mixed
            scope, is_state = self._scope(key, piece), is_small and self._in_ddp(data)[1]
            copies[key, box.offset] = Copy(digest, is_summed, is_small, scope, is_main, box.shape, is_state)
        report = Report(copies, self._is_strict, self._is_last)
        return ranks.decide("comparing replicas", report, lambda reports: judge(reports, self._memory.far_apart))

    def _warn(self, found: Findings, ranks: Coordinator) -> None:
        messages, news, far_apart = [], [], []
        if found.news:
            size, scale, (key, _, (kept, other)) = largest_difference(self._flat, found.pairs, ranks)
            is_far = size > scale * _ROUNDING
            news = [name for name in found.news if name not in self._memory.reported or (is_far and name[0] == key)]
            far_apart = news if is_far else []
            verdict = "That could be rounding, but only a sample was measured."
            if is_far:
                verdict = (
                    f"That is more than rounding{' (a NaN or an infinity)' * math.isinf(size)}: check the training."
                )
            if news:
                messages.append(
                    f"The replicas of {enumerate_some(key for key, *_ in news)} differ between ranks, so each is saved "
                    f"whole from its main replica, and a load gives all ranks that one. The largest difference found "
                    f"is {size:.3g}, in {key!r} between rank {kept} and rank {other}, among values of up to "
                    f"{scale:.3g}. {verdict} check_replicas=True refuses such a save."
                )
        if found.undeclared:
            messages.append(
                f"The ranks hold different copies of {enumerate_some(sorted(found.undeclared))}. Since the job is "
                "stopping, each rank's own is saved, and a load on the same ranks gives it back. Other saves refuse "
                "this: pass a DTensor or a ckpt.ShardedTensor, or use ckpt.PerRank."
            )
        for message in messages if ranks.rank == 0 else ():
            try:
                warnings.warn(message, CheckpointWarning, stacklevel=6)
            except CheckpointWarning:  # The caller has made warnings errors, which must not cost the last save.
                if not found.is_last:
                    raise
                log.warning("%s", message)
        self._memory.reported.update(news)
        self._memory.far_apart.update(far_apart)

    def _scope(self, key: str, piece: int | None) -> int | None:
        """The ranks among which this is declared to be a replica, as in `LocalTensor.scope`."""
        if (local := self._flat.tensors.get(key)) is None:
            return None if piece is None else ALL_RANKS
        return local.scope if local.sharded else self._in_ddp(local.whole())[0]

    def _in_ddp(self, tensor: torch.Tensor) -> tuple[int | None, bool]:
        return self._data_parallel.get(tensor.data_ptr(), (None, False))

    @cached_property
    def _data_parallel(self) -> dict[int, tuple[int, bool]]:
        return self._live.data_parallel_memory()

    def _digests_of(self, replicas: Sequence[Replica], known: Findings, whole: bool) -> list[bytes]:
        """Unless `whole`, a large CPU tensor whose memory has been compared whole before is judged by a sample."""
        places: list[tuple[_Digests, tuple[str, int | None]]] = []
        to_sum: dict[tuple[str, int | None], torch.Tensor] = {}
        hashes, samples, sums = self._hashes, self._samples, self._sums
        for _, key, piece in replicas:
            name, table = (key, piece), hashes
            if piece is None:
                if name not in hashes:
                    hashes[name] = xxhash.xxh3_64_digest(self._flat.values[key].to_bytes())
            elif not (data := self._flat.pieces(key)[piece][1]).is_cpu or key in known.mixed:
                if name not in (table := sums):
                    to_sum[name] = data
            elif not whole and data.nbytes > SMALL_BYTES and data.untyped_storage() in self._memory.compared:
                if name not in (table := samples):
                    samples[name] = xxhash.xxh3_64_digest(bytes_of(sample(data)))
            elif name not in hashes:
                hashes[name] = hashed(data)
                if data.nbytes > SMALL_BYTES:
                    self._hashed_whole.append(data.untyped_storage())
            places.append((table, name))
        sums.update(zip(to_sum, summed(list(to_sum.values())), strict=True))
        return [table[name] for table, name in places]


def _disputed(digests_by_rank: Sequence[dict[T, bytes]]) -> set[T]:
    first: dict[T, bytes] = {}
    return {name for own in digests_by_rank for name, digest in own.items() if first.setdefault(name, digest) != digest}
