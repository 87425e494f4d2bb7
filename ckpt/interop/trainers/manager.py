"""The manager behind each plug-in. The host counts the steps, says when to save, and adds its own state."""

from __future__ import annotations

import inspect
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from ckpt.core.errors import CheckpointError, Preempted, enumerate_some, redirecting
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.distributed.background import BackgroundTask
from ckpt.interop.trainers.names import HostFolder
from ckpt.interop.trainers.retention import HostRetention
from ckpt.manager import journal
from ckpt.manager.history import History
from ckpt.manager.manager import CheckpointManager, Metrics
from ckpt.manager.owner import Owner
from ckpt.manager.start import load_step_of
from ckpt.manager.steps import RunFolder, Step
from ckpt.manager.trigger import SaveTrigger
from ckpt.pipeline.event import Event
from ckpt.pipeline.load import LoadOptions
from ckpt.pipeline.save import save_state
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import Whole
from ckpt.storage import Location, Storage, open_storage
from ckpt.strategies.commit import Annotations
from ckpt.strategies.folder import STEP, step_name
from ckpt.strategies.registry import open_checkpoint
from ckpt.strategies.source import open_source

log = logging.getLogger("ckpt")

State = dict[str, Any]
Load = Callable[[Location], Manifest]

_SETTINGS = [
    name
    for name, parameter in inspect.signature(CheckpointManager).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "dataloader"
]
_OUTSIDE_THE_HOST = (
    "If the trainer has no such setting, pass it to ckpt.load({'model': model}, path, select='model') before the "
    "training, and start a new run from those weights."
)


def checked_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """A plug-in's `checkpointing=`. Its values are checked when the manager is built, at the start of the training."""
    if not isinstance(settings, Mapping | None):
        raise CheckpointError(f"checkpointing must be a dict such as {{'root': 's3://bucket/run'}}, not {settings!r}.")
    if unknown := [name for name in settings or () if name not in _SETTINGS]:
        raise CheckpointError(f"checkpointing has no {enumerate_some(unknown)}. It takes {', '.join(_SETTINGS)}.")
    return dict(settings or {})


def numbered(name: str, items: Iterable[object]) -> State:
    """A state with the items as `name`, `name_1`, `name_2` and so on. An item that is None leaves its name unused."""
    return {f"{name}_{index}" if index else name: item for index, item in enumerate(items) if item is not None}


class Objects(NamedTuple):
    """The first arguments of a manager."""

    model: Any
    optimizer: Any = None
    lr_scheduler: Any = None
    processing_class: Any = None


class Slot:
    """Handles a host's own plain value. After a load, `loaded` is what the nearest rank saved, or else None."""

    def __init__(self) -> None:
        self.loaded: Any = None

    def export(self, value: object, context: StateContext) -> object:
        return Whole(value)

    def prepare(self, value: object, context: LoadContext) -> Restore | None:
        return partial(setattr, self, "loaded", context.value_of() if context.has_value() else None)


class HostedManager(CheckpointManager):
    """A manager that a trainer drives, instead of the user's loop. All ranks make the same calls.

    Args:
        settings: The keyword arguments of a `CheckpointManager`.
        complete: Adds the host's parts to the manager's state before a save. It is also told whether the job is about
            to stop.
        folder: The host's folder of checkpoints, followed by the other fields of its `HostFolder`.
        is_exempt: Picks steps that retention must keep.
        may_share: The host saves one state under several names, which may then be written from one snapshot.
    """

    def __init__(
        self,
        objects: Objects,
        settings: Mapping[str, Any],
        complete: Callable[[State, bool], State],
        folder: tuple[Location, str, str] | tuple[Location, str, str, Callable[[Storage], bool]] | None = None,
        is_exempt: Callable[[int], bool] | None = None,
        may_share: bool = False,
    ) -> None:
        on_event = settings.get("on_event")
        super().__init__(*objects, **{**settings, "on_event": partial(self._note, on_event)})
        self._complete, self._save_options = complete, replace(self._save_options, may_share=may_share)
        self._folder = folder and HostFolder(self.open(folder[0]), *folder[1:])
        if self._places:
            retention = HostRetention(**asdict(self._places.retention), is_exempt=is_exempt)
            self._places = self._places._replace(retention=retention)
        else:  # The host names a folder for each save, and a signal stops it after one.
            self._trigger = SaveTrigger(
                self._trigger.schedule, settings.get("handle_signals", True), None, self._timeout
            )

    @property
    def run(self) -> RunFolder:
        return self._session.run

    @property
    def has_root(self) -> bool:
        return self._places is not None

    @property
    def position(self) -> int:
        """The step that the state is at."""
        return self._session.position.step

    @property
    def stored_step(self) -> int | None:
        """The last step that this rank has seen committed, or resumed from."""
        return self._stored_step

    def open(self, location: Location) -> Storage:
        return open_storage(location, self._save_options.storage_options, self._timeout)

    def state(self) -> State:
        return self._state()

    def on_rank_0(self, what: str, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0, and return its result, or raise its failure, on all ranks."""
        with self._context.ranks(what, self._timeout) as ranks:
            return ranks.finish("looking", None, lambda _: work())

    @redirecting(_OUTSIDE_THE_HOST)
    def parts_in(self, path: Location, allow_pickle: bool = False) -> set[str]:
        """The top-level names in a checkpoint."""
        source = open_source(path, self._save_options.storage_options, self._timeout)

        def names() -> set[str]:
            manifest = open_checkpoint(source, None, allow_pickle).manifest
            return {str(entry.path[0]) for entry in (manifest.tensors | manifest.values).values()}

        self._context.wait()
        return set(self.on_rank_0(f"look into {source.storage.url}", names))

    @redirecting(_OUTSIDE_THE_HOST)
    def load(self, state: State, path: Location, **options: Any) -> Manifest:
        """Load a checkpoint into `state`, leaving out the top-level parts that `state` lacks."""
        storage = self.open(path) if isinstance(path, Storage) or "://" in os.fspath(path) else path
        return self._load(state, storage, LoadOptions(**options), is_resume=True)[1]

    def resume_newest(self, load: Load, otherwise: Callable[[], int] | None = None) -> None:
        """Resume from the run's newest good step.

        If the run has none, `otherwise` loads something and returns its step. By default that is the newest checkpoint
        that the host itself has written.
        """

        def move_in() -> int:
            folder = self._folder
            url = self.on_rank_0("search for checkpoints", lambda: (own := folder and folder.newest_own()) and own.url)
            return self.start_from(url, load) if url else 0

        self._session.wait(is_final=False)
        is_own = self._session.resume(lambda path: (load(path), False), otherwise or move_in)
        self._moved(is_stored=is_own)
        self._link_all()

    def resume_from(self, location: Location, load: Load) -> None:
        """Resume from the given checkpoint. If it is a step of the run, later ones become abandoned."""
        number, is_newest = self._locate(location)
        if is_newest:
            self.resume_newest(load)
        elif number is None:
            self.start_at(self.start_from(location, load))
        else:
            self._session.rollback(number, lambda path: (load(path), False))
            self._moved(is_stored=True)
            self._link_all()

    def visit(self, location: Location, load: Load) -> None:
        """As `resume_from` for a step of the run, but later ones stay until the training goes on and saves."""
        number, is_newest = self._locate(location)
        if is_newest or number is None:
            self.resume_newest(load)
        else:
            self.wait()
            load(self.run.folder(number))
            self.go_on_at(number)

    def start_from(self, location: Location, load: Load) -> int:
        """Load a checkpoint, or the newest step of any run, and return its step. This run does not move."""
        source = self.open(location)
        return load_step_of(location, source, lambda path: (load(path), False), self._context, self._timeout) or 0

    def is_in_run(self, location: Location) -> bool:
        """Whether a path is the run, or one of its steps under any name."""
        number, is_newest = self._locate(location)
        return is_newest or number is not None

    def start_at(self, step: int) -> None:
        """Begin a new run with the state as it is. One that is in the root already is moved aside."""
        self.on_rank_0(f"look at {self.run.storage.url}", self._make_room)
        self.resume_newest(_no_load, lambda: step)

    def go_on_at(self, step: int) -> None:
        """Go on with the run at this step, whose state was not loaded by a resume of the run."""
        self._session.note_state(step)
        self._moved(is_stored=False)

    def newest_time(self) -> float | None:
        """When the run's newest step was saved."""
        step = self._session.newest()
        return None if step is None else step.manifest.created if step.manifest else math.inf

    def count(self, step: int, is_due: bool, metrics: Metrics = None) -> None:
        """Count a finished step, and save it if due. The host may skip numbers, or repeat one to have it saved."""
        position = self._session.position
        if step > position.step:
            position.skip_to(step - 1)
            self._step(metrics, is_due)
        elif is_due:
            self._save(step, metrics)

    def save_in_background(self, state: State, path: Location, step: int) -> BackgroundTask | None:
        """Begin to save a state to a path outside the run."""

        def annotate() -> Annotations:
            files = self._attachments.collect() if self._context.rank == 0 else {}
            return Annotations(step=step, attachments=files, metadata=self._metadata)

        options = replace(self._save_options, reuse_unchanged=False, storage_options=None)
        announce = lambda event, _: self._announce(event)  # noqa: E731
        return save_state(state, self.open(path), options, in_background=True, annotate=annotate, then=announce)

    def finish(self, only: int | None) -> None:
        """Wait for the saves and their retention. With `only`, delete every other step that is not pinned."""

        def choose(history: History) -> list[Step]:
            steps = [step for step in self.run.steps(history) if step.state == "committed"]
            kept = {only, *history.pins, *self.run.journal.held()}
            return [step for step in steps if step.number not in kept] if only in [s.number for s in steps] else []

        def tidy() -> None:
            if only is not None and (history := self._session.position.claimed) is not None and not self._root().local:
                Owner(self.run, history).retire(choose)
            self._link_all()

        self._session.wait(is_final=True)
        self.on_rank_0(f"tidying of {self.run.storage.url}", tidy)

    def wait(self) -> None:
        super().wait()
        self._context.wait()

    def arm(self, claims_late: bool = False) -> None:
        """Catch the signals from now on. If it `claims_late`, the root stays empty until a step is saved."""
        if claims_late:
            self._session.put_off_claim()
        self._trigger.arm()

    def _state_to_save(self, is_last: bool) -> State:
        state = self._complete(self._state(), is_last)
        return state | {"rng": state.pop("rng")}

    def _close(self, stop: Preempted | None) -> None:
        try:
            super()._close(stop)
        finally:
            if self._folder and self._places and self._context.rank == 0:
                self._folder.link(self.run, ())

    def _note(self, on_event: Callable[[Event], object] | None, event: Event) -> None:
        if self._folder and self._places and self._context.rank == 0 and event.kind in ("save", "upload"):
            self._folder.link(self.run, [] if event.step is None else [event.step])
        if on_event is not None:
            on_event(event)

    def _link_all(self) -> None:
        if self._folder and self._folder.storage.is_local and self.run.storage.is_local and self._context.rank == 0:
            self._folder.link(self.run, steps := self.steps(), steps)

    def _locate(self, location: Location) -> tuple[int | None, bool]:
        """Rank 0's answer to `_identify`, on all ranks."""
        source = self.open(location)
        number, is_newest = self.on_rank_0(f"look at {source.url}", partial(self._identify, source))
        return number, is_newest

    def _identify(self, source: Storage) -> tuple[int | None, bool]:
        """The step of this run that a path stands for, and whether it stands for the newest, whichever that is."""
        parent, _, name = source.identity().rpartition("/")
        root, folder = self.run.storage.identity(), self._folder
        if source.identity() in (root, folder and folder.storage.identity()):
            return None, True
        number = folder and folder.step_named(source)
        if folder and number is not None and (number in self.steps() or MANIFEST in self.run.folder(number).files()):
            return number, number == folder.newest_link()  # A later commit may have had no time to get its link.
        return int(match[1]) if parent == root and (match := STEP.fullmatch(name)) else None, False

    def _make_room(self) -> None:
        """Move the run that is in the root to `earlier-N`, or raise if it cannot be moved."""
        places, root = self._root(), self.run.storage
        if not (steps := self.steps()) and not any(step.manifest for step in self.run.steps()):
            return
        if places.local or not root.is_local:
            raise CheckpointError(
                f"{root.url} holds a run{f' up to step {steps[-1]}' if steps else ''}, which a new one would "
                "overwrite. Ask the trainer to resume, or give this run a root of its own."
            )
        aside = next(path for n in itertools.count(1) if not os.path.lexists(path := root.describe(f"earlier-{n}")))
        os.mkdir(aside)
        # The oldest go first, so that a crash in between leaves a run that resumes where it did.
        for name in [*map(step_name, self.run.numbers()), journal.FOLDER]:
            if os.path.lexists(root.describe(name)):
                os.rename(root.describe(name), os.path.join(aside, name))
        log.warning("A new run begins in %s. The one that was there is now in %s.", root.url, aside)


def _no_load(path: Location) -> Manifest:
    raise CheckpointError(f"Another job has just saved {path}. Give each run a root of its own.")
