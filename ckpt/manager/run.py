"""`Run`: a run as other jobs see it, such as one that evaluates its steps."""

from __future__ import annotations

import contextlib
import logging
import operator
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from datetime import timedelta
from typing import Any

from ckpt.core.compat.threads import start_thread
from ckpt.core.errors import CheckpointError, StorageError, enumerate_some
from ckpt.manager.history import History, without
from ckpt.manager.journal import new_hold
from ckpt.manager.metrics import checked_metrics
from ckpt.manager.steps import RunFolder, Step
from ckpt.storage import Location, StorageOptions, open_storage
from ckpt.storage.registry import StorageUrl

_POLL = 0.1, 5.0  # The first pause between two looks, and the longest.
_REFRESH = 30.0

log = logging.getLogger("ckpt")


class Run:
    """A run as another program sees it: it lists, follows, pins and scores the steps in the run's root.

    It needs no model and no process group, and does not disturb the job that is training. Its methods raise
    `CheckpointError` if storage fails.

    Args:
        root: The run's folder or URL, as given to the manager. It need not exist yet.
        storage_options: For a URL, the arguments of its fsspec file system, such as `endpoint_url` for S3.
    """

    def __init__(self, root: Location, *, storage_options: StorageOptions = None) -> None:
        self._folder = RunFolder(open_storage(root, storage_options))
        self._yielded: dict[int, str] = {}

    def steps(self) -> list[int]:
        """The committed steps, ascending, without those that are abandoned or known to be damaged."""
        with self._reporting():
            return [step.number for step in self._folder.steps() if step.state == "committed"]

    def path(self, step: int) -> str:
        """A step's folder, to pass to `ckpt.load` or `ckpt.read`. Whether the step exists is not checked.

        Returns:
            A path, or a URL that carries the run's `storage_options` with it.
        """
        storage = self._folder.folder(checked_step(step))
        return storage.url if storage.is_local else StorageUrl.of(storage)

    def pin(self, step: int) -> None:
        """Protect a step from the `keep_` rules and from `ckpt-inspect gc`, until it is unpinned or saved again.

        Raises:
            CheckpointError: If the run has no such step, or it was saved again since `follow` yielded it.
        """
        self._annotate(step, lambda history, found: history.changed(pins=history.pins | dict([found.version])))

    def unpin(self, step: int) -> None:
        """Leave a step to the `keep_` rules again, from the run's next save on. It need not have been pinned."""
        number = checked_step(step)
        with self._reporting():
            if number in self._folder.history().pins:
                self._folder.update(lambda history: history.changed(pins=without(history.pins, [number])))

    def set_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add to a step's metrics, or replace some. They count for `keep_best` from the run's next save on.

        Args:
            step: A step of the run. Its checkpoint is not changed: the metrics go into the run's history.
            metrics: Names with numbers or one-element tensors, such as `{"eval_loss": 0.5}`.

        Raises:
            CheckpointError: If the run has no such step, or it was saved again since `follow` yielded it.
        """
        given = checked_metrics(metrics)

        def add(history: History, found: Step) -> History:
            save_id, earlier = history.late_metrics.get(found.number, ("", {}))
            late = found.version[1], (earlier if save_id == found.version[1] else {}) | given
            known = without(history.known_metrics, [found.number])
            return history.changed(late_metrics=history.late_metrics | {found.number: late}, known_metrics=known)

        self._annotate(step, add)

    def follow(self, timeout: float | timedelta | None = None) -> Generator[int, None, None]:
        """Yield the newest step, and then later ones as they commit. Each is held until the next is asked for.

        The `keep_` rules do not delete a held step. After a rollback, the next step may have a lower number.

        Args:
            timeout: End after this long without a new step, in seconds or as a timedelta. By default it never ends.

        Returns:
            A generator of step numbers.
        """
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and (isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds < 0):
            raise CheckpointError(f"timeout must be None, a number of seconds or a timedelta, not {timeout!r}.")
        return self._follow(float("inf") if seconds is None else seconds)

    def _follow(self, timeout: float) -> Generator[int, None, None]:
        last: tuple[int, int] | None = None
        since = time.monotonic()
        while True:
            with self._reporting():
                found = self._next_after(last)
            if found is not None:
                with self._holding(found[1]) as is_there:
                    if is_there:
                        last = found
                        yield found[1]
                        since = time.monotonic()
            elif (waited := time.monotonic() - since) >= timeout:
                return
            else:
                time.sleep(min(_POLL[0] + waited / 10, _POLL[1], timeout - waited))

    def _next_after(self, last: tuple[int, int] | None) -> tuple[int, int] | None:
        """The generation and number of the step after `last`. After a rollback, a later step has a lower number."""
        history, found = self._folder.history(), None
        for number in reversed(self._folder.numbers()):
            if (step := self._folder.inspect(number, history)).state == "committed" and step.manifest:
                place = history.generation_of(step.manifest) or (last[0] if last else 0), number
                if last is None:
                    return place
                if place <= last:
                    break
                found = place
        return found

    @contextlib.contextmanager
    def _holding(self, number: int) -> Iterator[bool]:
        """Hold a step against retention for the length of the block, and yield whether it is still there."""
        storage, name, ended = self._folder.journal.storage, new_hold(number), threading.Event()
        writing = threading.Lock()

        def refresh() -> None:
            while not ended.wait(_REFRESH):
                with writing, contextlib.suppress(OSError, StorageError):
                    if not ended.is_set():
                        storage.put(name, b"")

        try:
            try:
                storage.put(name, b"")
                # A retention pass that has not seen the hold now finds its record's number taken, and looks again.
                history = self._folder.update(lambda same: same, even_if_equal=True)
                start_thread("ckpt-hold", refresh)
            except (OSError, StorageError) as error:
                log.warning("Step %d cannot be held, so the run's retention may delete it: %s", number, error)
                history = self._folder.history()
            step = self._folder.inspect(number, history)
            self._yielded[number] = step.version[1]
            yield step.state == "committed"
        finally:
            ended.set()
            with writing, contextlib.suppress(OSError, StorageError):
                storage.delete([name])

    def _annotate(self, step: int, change: Callable[[History, Step], History]) -> None:
        number = checked_step(step)

        def checked(history: History) -> History:
            if (found := self._folder.inspect(number, history)).manifest is None:
                listed = enumerate_some(self.steps()[::-1]) or "none"
                raise CheckpointError(f"{self._folder.storage.url} has no step {number}. Its steps are: {listed}.")
            if self._yielded.get(number, found.version[1]) != found.version[1]:
                raise CheckpointError(f"Step {number} has been saved again since follow() gave it. Go on to the next.")
            return change(history, found)

        with self._reporting():
            self._folder.update(checked)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Cannot use the run {self._folder.storage.url}: {error}. Check the root.") from error


def checked_step(step: Any) -> int:
    """A user's step number as a plain int. A trainer's counter may be a NumPy integer or a tensor."""
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and (number := operator.index(step)) >= 0:
            return number
    raise CheckpointError(f"step must be an int of 0 or more, not {step!r}.")
