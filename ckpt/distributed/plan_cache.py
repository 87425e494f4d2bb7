"""The plans of a group's last few states. A plan holds no tensors, and is reused only if every rank has it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from ckpt.distributed.coordinator import Coordinator

T = TypeVar("T")
Common = TypeVar("Common")
Own = TypeVar("Own")

_CAPACITY = 8


class PlanCache:
    """The plans that were used last, each under an id that all ranks share and with this rank's description."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[object, Any]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def candidates(self, description: object) -> dict[str, Any]:
        """By their ids, the plans made while this rank had this description. The other ranks may have differed."""
        return {name: plan for name, (known, plan) in self._entries.items() if known == description}

    def keep(self, name: str, description: object, plan: object) -> None:
        self._entries[name] = description, plan
        self._entries.move_to_end(name)
        if len(self._entries) > _CAPACITY:
            self._entries.popitem(last=False)

    def drop(self, name: str) -> None:
        self._entries.pop(name, None)

    def get(
        self,
        ranks: Coordinator,
        phase: str,
        description: object,
        report: Callable[[], T],
        plan: Callable[[list[T]], tuple[Common, Sequence[Own]]],
    ) -> tuple[Common, Own]:
        """The result of `ranks.scatter(phase, report(), plan)`, from the cache if no rank's description is new."""
        candidates = self.candidates((phase, description))
        name = ranks.decide(phase, list(candidates), common_id)
        result: tuple[Common, Own] = candidates[name] if name else ranks.scatter(phase, report(), plan)
        self.keep(name or ranks.unique_name(), (phase, description), result)
        return result


def common_id(offers: Sequence[Collection[str]]) -> str | None:
    """The id of a plan that all ranks have among their candidates."""
    return next((name for name in offers[0] if all(name in offer for offer in offers)), None)
