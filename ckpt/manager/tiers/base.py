"""The interface that every tier implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpt.core.manifest import Manifest, StoredFile
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.history import History, Origin
from ckpt.manager.steps import Step
from ckpt.pipeline.save import SaveTarget
from ckpt.storage import Storage

Damage = Sequence[tuple[Step, str]]
"""Steps that failed to load, each with its problem."""


def with_files(step: Step, files: Iterable[StoredFile] = ()) -> Step:
    """The step with only these files in its manifest. It passes between ranks without any, since they are many."""
    if step.manifest is None:
        return step
    return replace(step, manifest=step.manifest.model_copy(update={"files": tuple(files), "placements": ()}))


def name_on_nodes(manifest: Manifest, name: str) -> str:
    """What one of a manifest's files is called on the nodes' disks. A repeated upload gives the files new names."""
    return name.replace(manifest.attempt, manifest.save_id)


class OpenStep(NamedTuple):
    """A step, whose manifest lists this rank's own files, and the folder to load it from."""

    step: Step
    storage: Storage
    needs_upload: bool = False


class Found(NamedTuple):
    """A step, if there is one, and the history by which it was chosen. Its manifest need not list its files."""

    step: Step | None
    history: History


class Tier(ABC):
    """The place where a run's steps go first. It passes them on to any further tier, on all ranks."""

    @abstractmethod
    def claim(self, ranks: Coordinator, seen: int | None, origin: Origin | None, is_rollback: bool) -> History:
        """Take the run's next generation, before anything is written. The arguments are those of `Owner.claim`."""

    @abstractmethod
    def target(self, step: int) -> SaveTarget:
        """Where and how a save of this step commits."""

    @abstractmethod
    def check(self, step: int) -> None:
        """Raise if a save must not begin."""

    def raise_failure(self) -> None:  # noqa: B027
        """Raise on all ranks, and once, if an earlier step could not be passed on."""

    @abstractmethod
    def conclude(self, step: int) -> Sequence[int]:
        """Rank 0's last act in a save, once that is committed everywhere. The result goes to `committed`."""

    def committed(self, step: int, lasting: Sequence[int]) -> None:  # noqa: B027
        """Pass a step on. `lasting` are those that must not be passed over for a later one."""

    @abstractmethod
    def newest(self, ranks: Coordinator, tried: Sequence[Step] = (), number: int | None = None) -> Found:
        """The newest step of the chain that has not been tried, or step `number` even if it is abandoned."""

    @abstractmethod
    def open(self, step: Step, ranks: Coordinator) -> OpenStep:
        """Prepare a step for loading. Raises CorruptCheckpointError if some of its files are nowhere."""

    def salvage(self, opened: OpenStep, ranks: Coordinator) -> OpenStep:
        """The step as it is to be read once more, after a load has met damage."""
        return opened

    @abstractmethod
    def resumed(self, opened: OpenStep | None, is_whole: bool, damage: Damage) -> None:
        """Note which step has loaded, whole or in part, and which newer ones have not."""

    def wait(self, is_final: bool) -> None:  # noqa: B027
        """Return once all that was committed here has been passed on, or raise why not. Only if `is_final` does that
        include a failure which the job may train through."""

    def close(self) -> None:  # noqa: B027
        """Free threads and connections."""
