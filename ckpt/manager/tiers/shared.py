"""The run's root, which all ranks see."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.retention import Retention
from ckpt.manager.run import Run, Step
from ckpt.manager.tiers.base import Damage, OpenStep, Tier
from ckpt.pipeline.save import SaveTarget
from ckpt.strategies.safetensors.baseline import Baseline


class SharedTier(Tier):
    def __init__(self, run: Run, retention: Retention, rank: int, baseline: Baseline) -> None:
        """A resume tells `baseline` of this rank's files in the step that it has loaded."""
        self.run, self.retention, self._rank, self.baseline = run, retention, rank, baseline

    def target(self, step: int) -> SaveTarget:
        return SaveTarget(self.run.folder(step), self.run.folder(step).url, self.run.storage)

    def check(self, step: int, is_last: bool) -> None:
        if self._rank == 0:
            self.run.check_links()

    def conclude(self, step: int) -> Sequence[int]:
        self.retention.apply(self.run, step)
        return ()

    def newest(self, ranks: Coordinator, tried: Sequence[Step]) -> Step | None:
        def choose() -> Step | None:
            done = {step.version for step in tried}
            while True:
                numbers = self.run.numbers()
                found = next((step for step in self.candidates(reversed(numbers)) if step.version not in done), None)
                if found is not None or numbers == self.run.numbers():
                    return found

        return ranks.broadcast("listing", choose)

    def candidates(self, numbers: Iterable[int]) -> Iterator[Step]:
        return (step for step in map(self.run.inspect, numbers) if step.state != "unfinished")

    def open(self, step: Step, ranks: Coordinator) -> OpenStep:
        return OpenStep(step, self.run.folder(step.number))

    def resumed(self, opened: OpenStep, is_whole: bool, damage: Damage) -> None:
        step = opened.step
        self.baseline.advance(self.run.folder(step.number), step.manifest.files if step.manifest else (), self._rank)
        if self._rank == 0:
            for failed, problem in damage:
                self.run.note_damage(failed, problem)
            if is_whole and step.state == "damaged":
                self.run.note_damage(step, None)
