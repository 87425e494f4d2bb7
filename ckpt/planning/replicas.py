"""Judges replicas that differ: each rank keeps its own, one replica is saved for all, or the save is refused."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ckpt.core.box import Shape
from ckpt.core.errors import CheckpointError, name_ranks

Item = tuple[str, Shape]
"""A key, and the offset of a box of it."""

_MOST_PAIRS = 1024


class Copy(NamedTuple):
    """One rank's copy of a box or a value."""

    digest: bytes
    is_summed: bool = False
    """Whether the digest is an accelerator's kind, which cannot be compared with a CPU's."""
    is_small: bool = True
    """Whether it is a value or a small plain tensor, of which each rank may have its own."""
    scope: int | None = None
    """Copies with the same scope are declared to be replicas of each other."""
    is_main: bool = True
    shape: Shape = ()
    is_small_state: bool = False
    """Whether an optimizer keeps it for a DDP parameter. It may be each rank's own, as error feedback is."""


class Report(NamedTuple):
    """One rank's copies of what is in dispute, and whether it saves with `check_replicas` or for the last time."""

    copies: dict[Item, Copy]
    is_strict: bool
    is_last: bool


class Pair(NamedTuple):
    """Two ranks whose copies of one box differ. The first has the copy that is saved."""

    key: str
    offset: Shape
    ranks: tuple[int, int]


class Findings(NamedTuple):
    """The keys whose copies differ, by what becomes of them."""

    small: frozenset[str] = frozenset()
    """Each rank stores its own."""
    drifted: frozenset[str] = frozenset()
    """Declared replicas. The main one is saved."""
    undeclared: frozenset[str] = frozenset()
    """Any save but the job's last refuses these."""
    mixed: frozenset[str] = frozenset()
    """Some ranks hold them on a CPU and some on an accelerator, so all must compute the accelerator's digest."""
    saves_adrift: int = 0
    """How many saves with this plan have had `drifted` tensors."""
    is_last: bool = False
    news: tuple[tuple[str, Shape, int | None], ...] = ()
    """The drifted tensors not yet reported as far apart: each one's key, a box's shape, and its scope."""
    pairs: tuple[Pair, ...] = ()
    """Where to measure those."""


def judge(reports: Sequence[Report], reported: Container[object]) -> Findings:
    """Decide what becomes of each key whose copies differ, and raise if the save is to be refused.

    The save counts as strict, or as the job's last, if any one rank says so.
    """
    holders: dict[Item, dict[int, Copy]] = {}
    for rank, report in enumerate(reports):
        for item, copy in report.copies.items():
            holders.setdefault(item, {})[rank] = copy
    if mixed := {key for (key, _), copies in holders.items() if len({c.is_summed for c in copies.values()}) > 1}:
        return Findings(mixed=frozenset(mixed))

    small, drifted, undeclared = set(), {}, {}
    for item, copies in holders.items():
        if len(_sides(copies)) == 1:
            continue
        if len(_sides(mains := _main_of_each_scope(copies))) == 1:
            drifted[item] = copies
        elif all(copy.is_small for copy in copies.values()):
            small.add(item[0])
        else:
            undeclared[item] = mains
    if all(copy.is_small_state for copies in drifted.values() for copy in copies.values()):  # No weight has drifted.
        small, drifted = small | {key for key, _ in drifted}, {}
    is_last = any(report.is_last for report in reports)
    if undeclared and not is_last:
        raise _refusal(undeclared, _advice(next(iter(undeclared.values()))))
    if drifted and not is_last and any(report.is_strict for report in reports):
        raise _refusal(drifted, "Without check_replicas=True, its main replica is saved, with a warning.")

    names: dict[str, tuple[str, Shape, int | None]] = {}
    pairs: dict[str, list[Pair]] = {}
    for (key, offset), copies in drifted.items():
        kept, copy = min(copies.items(), key=_main_first)
        if names.setdefault(key, (key, copy.shape, copy.scope)) not in reported:
            others = (ranks[0] for digest, ranks in _sides(copies).items() if digest != copy.digest)
            pairs.setdefault(key, []).extend(Pair(key, offset, (kept, other)) for other in others)
    measured = [pair for own in pairs.values() for pair in own[: max(_MOST_PAIRS // len(pairs), 1)]]
    return Findings(
        small=frozenset(small),
        drifted=frozenset(names),
        undeclared=frozenset(key for key, _ in undeclared),
        is_last=is_last,
        news=tuple(names[key] for key in pairs),
        pairs=tuple(measured[:_MOST_PAIRS]),
    )


def _sides(copies: Mapping[int, Copy]) -> dict[bytes, list[int]]:
    sides: dict[bytes, list[int]] = {}
    for rank, copy in copies.items():
        sides.setdefault(copy.digest, []).append(rank)
    return sides


def _main_first(holder: tuple[int, Copy]) -> tuple[bool, int]:
    return not holder[1].is_main, holder[0]


def _main_of_each_scope(copies: Mapping[int, Copy]) -> dict[int, Copy]:
    """The copies that nothing declares to be replicas of each other. One without a scope stands for itself."""
    mains: dict[object, tuple[int, Copy]] = {}
    for rank, copy in sorted(copies.items(), key=_main_first):
        mains.setdefault((rank,) if copy.scope is None else copy.scope, (rank, copy))
    return dict(mains.values())


def _advice(mains: Mapping[int, Copy]) -> str:
    if all(copy.scope is not None for copy in mains.values()):
        return (
            "These ranks are in different meshes or process groups. If they hold different tensors, give those "
            "different keys; if parts or replicas of one, pass a DTensor on a mesh of all of them."
        )
    return (
        "If it is sharded, pass a DTensor or a ckpt.ShardedTensor. If each rank has its own, wrap it in ckpt.PerRank, "
        "or for a module's tensor, add ckpt.PerRank(tensor) beside the model, as in a manager's extra=. "
        "If a DDP model keeps it in step, pass that model itself, and not what it wraps."
    )


def _refusal(refused: Mapping[Item, Mapping[int, Copy]], advice: str) -> CheckpointError:
    (key, _), copies = next(iter(refused.items()))
    one, other, *_ = _sides(copies).values()
    more = f", and so do {len(refused) - 1} more shards" if len(refused) > 1 else ""
    return CheckpointError(
        f"{key!r} should be the same on the ranks that hold it, but differs between {name_ranks(one)} "
        f"and {name_ranks(other)}{more}. Nothing was written. {advice}"
    )
