"""A run's history: which job owns the run, and which steps form its chain. It is plain data, without I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, model_validator

from ckpt.core.manifest import Manifest

VERSION = 1


class Base(NamedTuple):
    """The step from which a generation started. Generation 0 stands for the steps that record none."""

    generation: int = 0
    step: int = -1


class Origin(NamedTuple):
    """The step whose state a job holds. Its generation is None if it records none of this run's."""

    step: int
    generation: int | None
    save_id: str = ""
    is_local: bool = False
    """Whether it may be on the nodes' disks alone."""


class History(BaseModel):
    """One record of the journal. Each record is complete, so only the newest is ever read."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    version: int = VERSION
    run: str = ""
    generation: int = 0
    owner: str = ""
    """The random name of the job that has taken this generation."""
    bases: dict[int, Base] = {}
    branch: Base | None = None
    """This generation's true base, which takes effect with its first commit. Until then no step is abandoned."""
    dropped: frozenset[str] = frozenset()
    """The saves that are abandoned although they record no generation."""
    tip: int = -1
    """The newest step of the chain that has been in the root. A node's disk adds only steps after it."""

    writing: frozenset[int] = frozenset()
    """The steps whose save was announced, and is not known to be committed or swept."""
    retiring: dict[int, str] = {}
    """The steps that count as deleted while their files may still be there, each with its attempt."""
    contested: frozenset[int] = frozenset()
    """The steps in whose folder a job that has been superseded may still write or delete once."""
    guarded: dict[int, str] = {}
    """The attempt of each contested step. A copy of its manifest lies in the journal, out of that job's reach."""

    pins: dict[int, str] = {}
    """The pinned steps, each with its save."""
    late_metrics: dict[int, tuple[str, dict[str, float]]] = {}
    known_metrics: dict[int, dict[str, float]] = {}
    """The metrics of steps that stay anyway, so that `keep_best` need not read their manifests after a restart."""

    @model_validator(mode="after")
    def _bases_lead_back(self) -> Self:
        if any(base.generation >= generation for generation, base in self.bases.items()):
            raise ValueError("a generation starts from a later one")
        return self

    def changed(self, **fields: Any) -> History:
        return self.model_copy(update=fields)

    def generation_of(self, manifest: Manifest) -> int | None:
        """The generation that saved a checkpoint. None if it is older than histories, or came from another run."""
        lineage = manifest.lineage
        return lineage.generation if lineage and lineage.generation and lineage.run == self.run else None

    def origin_of(self, step: int, manifest: Manifest) -> Origin:
        return Origin(step, self.generation_of(manifest), manifest.save_id)

    def last_step_of(self, generation: int) -> float:
        """The number up to which that generation's steps are on the chain, or -1 if none of them is."""
        current, last = self.generation, math.inf
        for own, base in sorted(self.bases.items(), reverse=True):  # One without a base goes on from the one before.
            if generation < own <= current:
                current, last = base.generation, min(last, base.step)
        return last if current >= generation or generation > self.generation else -1

    def includes(self, step: int, manifest: Manifest) -> bool:
        """Whether a step in the root is on the chain."""
        generation = self.generation_of(manifest)
        if generation is not None:
            return step <= self.last_step_of(generation)
        # An upload from a disk of generation 0 may have landed after `dropped` was listed.
        is_late = manifest.lineage is not None and not manifest.lineage.generation and step > self.last_step_of(0)
        return manifest.save_id not in self.dropped and not is_late

    def includes_local(self, step: int, manifest: Manifest) -> bool:
        """Whether a step on a node's disk is on the chain. The disk may have been away for many generations."""
        if self.generation_of(manifest) is not None:
            return self.includes(step, manifest)
        return manifest.lineage is None and step <= self.last_step_of(0) and self.includes(step, manifest)

    def rebased(self, base: Base, dropped: Iterable[str] = ()) -> History:
        """This history with the current generation starting from `base`, and these saves abandoned."""
        return self.changed(
            bases=self.bases | {self.generation: base},
            branch=None,
            dropped=self.dropped.union(dropped),
            tip=min(self.tip, base.step),
            known_metrics={step: known for step, known in self.known_metrics.items() if step <= base.step},
        )

    def settled(self) -> History:
        """This history as it is once the current generation has committed a step, which makes `branch` its base."""
        return self if self.branch is None else self.rebased(self.branch)

    def metrics_of(self, step: int, manifest: Manifest) -> dict[str, float]:
        save_id, late = self.late_metrics.get(step, ("", {}))
        return manifest.metrics | (late if save_id == manifest.save_id else {})


def without(entries: dict[int, Any], steps: Iterable[int]) -> dict[int, Any]:
    return {step: entries[step] for step in entries.keys() - set(steps)}
