"""`CheckpointManager`: the three lines that make a training loop resumable."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from ckpt.core.context import DEFAULT_TIMEOUT, Timeout, context_for
from ckpt.core.manifest import MANIFEST
from ckpt.pipeline.event import Event
from ckpt.pipeline.load import LoadOptions, load_state
from ckpt.pipeline.save import Annotations, Save, SaveOptions
from ckpt.state.rng import RandomState
from ckpt.storage import Location, open_storage

log = logging.getLogger("ckpt")


class CheckpointManager:
    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        *,
        root: Location,
        every: int | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        parts = {"model": model, "optimizer": optimizer, "lr_scheduler": lr_scheduler, "rng": RandomState()}
        self._state = {name: part for name, part in parts.items() if part is not None}
        self._root, self._every, self._timeout, self._on_event = open_storage(root), every, timeout, on_event
        self._step = 0

    def resume(self) -> int:
        self.wait()
        with context_for().ranks(f"resume from {self._root.url}", self._timeout) as ranks:
            steps = ranks.broadcast("listing", self.steps)
        if steps:
            options = LoadOptions(select=list(self._state), timeout=self._timeout)
            self._announce(load_state(self._state, self._root.child(f"step_{steps[-1]:08d}"), options)[2])
        self._step = steps[-1] if steps else 0
        return self._step

    def step(self, metrics: Mapping[str, float] | None = None) -> None:
        self._step += 1
        if self._every and self._step % self._every == 0:
            self.save(self._step, metrics)

    def save(self, step: int, metrics: Mapping[str, float] | None = None) -> None:
        path, options = self._root.child(f"step_{step:08d}"), SaveOptions(timeout=self._timeout)
        Save(self._state, path, options, lambda: Annotations(step, metrics or {})).in_background(self._announce)

    def wait(self) -> None:
        context_for().wait()

    def close(self) -> None:
        context_for().release()

    def steps(self) -> list[int]:
        names = [name for name in self._root.folders() if re.fullmatch(r"step_\d{8,}", name)]
        return sorted(int(name[5:]) for name in names if MANIFEST in self._root.child(name).files())

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _announce(self, event: Event) -> None:
        mailbox = context_for().mailbox
        if mailbox is None or mailbox.rank == 0:
            log.info("%s", event)
        if self._on_event is not None:
            self._on_event(event)
