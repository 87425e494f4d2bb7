"""The interface that every tier implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.run import Step
from ckpt.pipeline.save import SaveTarget
from ckpt.storage import Storage

Damage = Sequence[tuple[Step, str]]
"""Steps that failed to load, each with its problem."""


class OpenStep(NamedTuple):
    step: Step
    storage: Storage
    needs_upload: bool = False


class Tier(ABC):
    """The place where a run's steps go first. It passes them on to any further tier, on all ranks."""

    @abstractmethod
    def target(self, step: int) -> SaveTarget: ...

    @abstractmethod
    def check(self, step: int, is_last: bool) -> None:
        """Raise if a save must not begin. The last save of a preempted job goes ahead wherever it can."""

    @abstractmethod
    def conclude(self, step: int) -> Sequence[int]:
        """Rank 0's last act in a save, once that is committed everywhere. The result goes to `committed`."""

    def committed(self, step: int, lasting: Sequence[int]) -> None:  # noqa: B027
        """Pass a step on. `lasting` are those that must not be passed over for a later one."""

    @abstractmethod
    def newest(self, ranks: Coordinator, tried: Sequence[Step]) -> Step | None:
        """The newest step that has not been tried. It is looked up anew each time, since another job may be saving."""

    @abstractmethod
    def open(self, step: Step, ranks: Coordinator) -> OpenStep:
        """Raises CorruptCheckpointError if some of the step's files are nowhere."""

    @abstractmethod
    def resumed(self, opened: OpenStep, is_whole: bool, damage: Damage) -> None:
        """Note that this step has loaded, whole or in part, and which newer ones have not."""

    def wait(self) -> None:  # noqa: B027
        """Return once all that was committed here has been passed on, or raise why it has not."""

    def close(self) -> None:  # noqa: B027
        """Free threads and connections."""
