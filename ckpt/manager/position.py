"""Where a job stands in its run: which step its state is at, and whether it may write."""

from __future__ import annotations

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Lineage
from ckpt.manager.history import History, Origin


class Position:
    """A job's step count and its place in the history. All ranks change it by the same calls, and so agree."""

    def __init__(self) -> None:
        self.step = 0
        """The number of steps that are done."""
        self.origin: Origin | None = None
        """The last step of the run that the state was loaded from, or saved as."""
        self.seen: int | None = None
        """The run's generation when the job last looked. None until it has."""
        self.claimed: History | None = None
        """The history as of the job's claim. None until it means to write, and again after it has moved."""
        self._floor = 0  # The lowest number that the state may be saved under.
        self._saves = 0  # How many saves this generation has begun.
        self._doubt = ""  # Why the count may be wrong, which the next step raises.
        self._is_own = False  # Whether the state has been the origin's.

    def move_to(self, step: int, origin: Origin | None, seen: int) -> None:
        self.step = self._floor = step
        self.origin, self.seen, self.claimed, self._doubt = origin, seen, None, ""
        self._is_own = True

    def note_outside_state(self, step: int, url: str, is_exact: bool) -> None:
        """The state has been loaded from something that is no step of the run. `step` may be one short unless exact."""
        if self.seen is None and is_exact:
            self.step = step
        elif self.step not in (0, step, step if is_exact else step + 1):
            self._is_own = False
            self._doubt = (
                f"The state is that of step {step} from {url}, and this run is at step {self.step}, so its steps would "
                "be misnumbered. Use rollback(), or resume(start_from=...) with a new root, or select= to take a part "
                "of the state, or say which step it is with save()."
            )

    def adopt(self, head: Origin | None, seen: int) -> None:
        """Begin to write without a resume, after `head`, the run's newest step."""
        self.origin, self.seen = head, seen

    def forget_adoption(self) -> None:
        """Undo `adopt`, because the save for which it was called has been refused."""
        if not self._is_own and self.claimed is None:
            self.origin = self.seen = None

    def take(self, history: History) -> None:
        self.claimed, self.seen, self._saves = history, history.generation, 0

    def release(self) -> None:
        self.claimed = None

    def skip_to(self, step: int) -> None:
        """Set the count, for a trainer whose own may go up by more than one."""
        self.step = step

    def advance(self) -> None:
        if self._doubt:
            raise CheckpointError(self._doubt)
        if self.origin is not None and not self._is_own:
            raise CheckpointError(f"The run holds step {self.origin.step}. Call resume() before the first step().")
        self.step += 1

    def check_save(self, step: int) -> None:
        if step < self._floor:
            raise CheckpointError(
                f"The state is that of step {self._floor} or later, and cannot be saved as step {step}. To go back, "
                "call rollback() with a step of the run."
            )

    def may_overwrite(self, step: int) -> bool:
        """Whether this job may replace the run's step of this number, since it has come to that step itself."""
        return self.origin is None or step > self.origin.step or (step == self.origin.step and self._is_own)

    def saving(self, step: int) -> Lineage:
        """Note a save, and return its place in the history."""
        assert self.claimed is not None
        self._saves += 1
        lineage = self.lineage(step)
        assert lineage is not None
        self._doubt = ""
        if self.origin is None or step >= self.origin.step:
            self.origin, self._is_own = Origin(step, self.claimed.generation), True
        if self.origin.step > self.step + 1:  # A loop may save a step just before it counts that step.
            self.step = self.origin.step
        return lineage

    def lineage(self, step: int | None = None) -> Lineage | None:
        """A step's place in the history, by default the current step's. None before the job has claimed the run."""
        step = self.step if step is None else step
        if (history := self.claimed) is None:
            return None
        base = history.settled().bases[history.generation]
        parent = self.origin.step if self.origin else None
        return Lineage(history.run, history.generation, (base.generation, base.step), step, parent, self._saves)
