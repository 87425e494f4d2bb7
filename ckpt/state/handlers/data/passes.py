"""A pass over a DataLoader: torch's own iterator, with a note of how far the training has come."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ckpt.core.compat import loaders
from ckpt.state.handlers.data.draws import LOOKAHEAD, Draws
from ckpt.state.handlers.data.generators import set_state, state_of
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.handlers.data.workers import ReportingCollate, RestoringInit


@dataclass(eq=False)
class Progress:
    """How far a pass has come. It holds no worker, so it can be kept after the program has dropped its iterator."""

    draws: Draws | None = None
    taken: int = 0
    """How many batches the training has got. The draws are ahead of that by the prefetch."""
    is_over: bool = False
    seed: bytes | None = None
    """The state of the generator from which the workers' seed was drawn."""
    reports: dict[int, bytes] = field(default_factory=dict)
    """Each worker's state after the last batch that the training has got from it."""
    replaced: deque[tuple[int, bytes | None]] = field(default_factory=lambda: deque(maxlen=LOOKAHEAD))
    """For each of the last few batches, its worker and the report that it has replaced."""

    def back_to(self, taken: int) -> Progress:
        """The progress as it was a few batches ago, for a host that fetches ahead of the training."""
        earlier = self.reports | dict(list(reversed(self.replaced))[: self.taken - taken])
        return replace(self, taken=taken, reports={worker: own for worker, own in earlier.items() if own is not None})


def prefetch_of(loader: Any) -> int:
    return int(loader.num_workers * (loader.prefetch_factor or 0))


class _Feed:
    """Stands for a loader's sampler, and records each pass over it. While it is held, it gives nothing."""

    def __init__(self, loader: Any, progress: Progress, is_held: bool) -> None:
        self.progress, self.requests, self._is_held = progress, 0, is_held
        self._samplers, self._prefetch = Samplers(loader), prefetch_of(loader)
        self._seeder = loader.generator or torch.default_generator

    def release(self) -> None:
        self._is_held = False

    def __iter__(self) -> _Feed:
        if not self._is_held:
            draws = Draws(self._samplers, self._prefetch)
            draws.begin()
            # Torch draws the workers' seed right after its first call of this.
            seed = self.progress.seed or state_of(self._seeder)
            self.progress = Progress(draws, seed=seed, reports=self.progress.reports)
        return self

    def __next__(self) -> Any:
        if self._is_held or self.progress.draws is None:
            raise StopIteration
        self.requests += 1
        return next(self.progress.draws)

    def __len__(self) -> int:
        return len(self._samplers.outer)


class Pass:
    """Torch's iterator over a copy of the loader, whose sampler is recorded and whose workers report their state.

    Args:
        restored: The pass to go on with. If it is over, only its workers go on, with a new pass.
    """

    def __init__(self, loader: Any, restored: Progress | None = None) -> None:
        self._feed = _Feed(loader, restored or Progress(), is_held=restored is not None)
        self._has_workers = loader.num_workers > 0
        changes: dict[str, Any] = {"sampler" if loader.batch_sampler is None else "batch_sampler": self._feed}
        if self._has_workers:
            changes["collate_fn"] = ReportingCollate(loader.collate_fn)
        if restored is not None:
            seeder = loader.generator or torch.default_generator
            restored.seed = restored.seed or state_of(seeder)
            # The unbroken run drew its seed long ago, so this draw must not come from the training's generators.
            changes["generator"] = torch.Generator(seeder.device)
            set_state(changes["generator"], restored.seed)
            changes["worker_init_fn"] = RestoringInit(loader.worker_init_fn, dict(restored.reports))
        self._loader = loaders.copy_with(loader, changes)
        self.iterator = iter(self._loader)
        self._feed.release()
        if restored is not None and restored.is_over:
            self.begin_again()
        elif restored is not None and self._has_workers:
            loaders.prefetch_from(self.iterator, restored.taken % loader.num_workers, prefetch_of(loader))

    @property
    def progress(self) -> Progress:
        return self._feed.progress

    def begin_again(self) -> None:
        """Begin the next pass on the same persistent workers."""
        self.iterator = iter(self._loader)

    def __next__(self) -> Any:
        progress, requests = self.progress, self._feed.requests
        try:
            batch = next(self.iterator)
        except StopIteration:
            progress.is_over = True
            raise
        except Exception:
            # A batch that fails is used up, which torch shows by asking for another. One that is only late is not.
            if self._feed.requests > requests and progress.draws is not None:
                progress.taken = min(progress.taken + 1, progress.draws.count)
            raise
        progress.taken += 1
        if self._has_workers:
            batch, worker, report = batch
            progress.replaced.append((worker, progress.reports.get(worker)))
            progress.reports[worker] = report
        return batch
