"""The committed steps that wait to be uploaded, or copied to other nodes, and the thread that works them off."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from ckpt.core.errors import MissingRankError
from ckpt.distributed.background import BackgroundTask
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.store_client import StoreClient, StoreLostError
from ckpt.manager.failures import Failures, Kind
from ckpt.pipeline.event import Event
from ckpt.storage import Storage


@dataclass(frozen=True, slots=True)
class Offer:
    """A committed step that is to be sent on, and the folder to read it from."""

    step: int
    source: Storage
    is_first: bool = True
    """Only the first upload of a save keeps its names. Any other gets new ones, so that none is written twice."""


Send = Callable[[Offer, Coordinator, Callable[[], object]], Event]
"""Sends a step on all ranks, and calls the function now and then to show that it is getting on."""


class StepQueue:
    """One rank's queue. All ranks are offered the same steps in the same order, if not at one moment."""

    def __init__(
        self,
        kind: Kind,
        destination: str,
        send: Send,
        done: Callable[[Event], object],
        failures: Failures,
        ranks: Coordinator,
        client: StoreClient | None,
    ) -> None:
        """`ranks` is the call that builds it, and `client` one that serves this queue alone."""
        self._kind: Kind = kind
        self._destination, self._send, self._done = destination, send, done
        self._failures, self._context, self._timeout, self._client = failures, ranks.context, ranks.timeout, client
        self._call = f"{kind} to {destination}"
        self._changed = threading.Condition()
        self._offers = self._calls = 0
        self._waiting: dict[int, Offer] = {}  # By the number of the offer, until sent or passed over.
        self._failed: dict[int, BaseException] = {}  # These are tried again only by `wait`.
        self._taken: dict[int, Offer] = {}
        self._draining: BackgroundTask | None = None
        self._running = self._choosing = self._is_tolerated = False
        self._begun: set[int] = set()
        self.last_sent: int | None = None
        """The last step that was sent. It is set in the moment in which that step stops being `needed`."""
        self._unraised: BaseException | None = None

    def offer(self, offer: Offer, lasting: Collection[int] = ()) -> None:
        """Queue a step. Those that are still waiting are passed over for it, unless they are `lasting`."""
        with self._changed:
            self._offers += 1
            self._waiting = {n: o for n, o in self._waiting.items() if o.step in lasting and o.step != offer.step}
            self._waiting[self._offers] = offer
            if self._choosing:
                self._taken[self._offers] = offer
            self._changed.notify_all()
            self._start()

    def needed(self) -> set[int]:
        """The steps that must stay on the disk for now."""
        with self._changed:
            return {offer.step for offer in (*self._waiting.values(), *self._taken.values())}

    def check(self) -> None:
        """Raise, once, if a step could not be sent."""
        failure, self._unraised = self._unraised, None
        if failure is not None:
            raise failure

    def clear(self) -> None:
        """Wait, and forget the steps that could not be sent."""
        self.join()
        self._waiting, self._failed, self._unraised = {}, {}, None

    def wait(self, is_final: bool) -> None:
        """Return once all that was offered is sent or passed over, or raise why it is not."""
        self.join()
        if self._waiting and not is_final and self._is_tolerated:
            return
        if self._waiting:
            with self._changed:
                self._failed.clear()
                self._start()
            self.join()
        self._unraised = None
        if self._waiting:
            raise self._failed[max(self._waiting)]

    def join(self) -> None:
        if (draining := self._draining) is not None:
            error = draining.outcome()
            if error is not None and not draining.done():
                raise error
            draining.dismiss()

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _start(self) -> None:
        if not self._running:
            self.join()
            self._running = True
            self._draining = BackgroundTask(self._call, self._timeout, self._drain)

    def _drain(self) -> None:
        while (lost := self._take_stock()) is None:
            self._calls += 1
            ranks = Coordinator(self._context, self._client, self._calls, self._call, self._timeout)
            ranks.allow_late_ranks()
            started = time.monotonic()
            try:
                self._send_one(ranks)
            except BaseException as error:
                is_at_once = self._choosing and time.monotonic() - started < self._timeout / 2
                if isinstance(error, MissingRankError) and not isinstance(error, StoreLostError) and is_at_once:
                    continue  # The others gave this call up while this rank was slow. It catches up with them.
                step = self._taken[max(self._taken)].step if self._taken else None
                self._is_tolerated = self._failures.tolerates(self._kind, step, self._destination, error)
                with self._changed:
                    self._failed |= dict.fromkeys(self._taken, error)
                    self._unraised = None if self._is_tolerated else error
        if lost and self._kind == "upload":  # For the exit hook, in case nobody waits.
            raise lost[-1]

    def _take_stock(self) -> list[BaseException] | None:
        """Hold on to all that the ranks may choose next. If there is nothing, return why anything still waits."""
        with self._changed:
            self._taken = {number: offer for number, offer in self._waiting.items() if number not in self._failed}
            self._running = self._choosing = bool(self._taken)
            return None if self._running else [self._failed[number] for number in self._waiting]

    def _send_one(self, ranks: Coordinator) -> None:
        with ranks:
            # The newest that any rank knows of. It is committed everywhere, so the others are about to hear of it.
            with self._changed:
                view = self._offers, max(self._taken)
            number = ranks.decide("choosing", view, lambda views: max(views)[1])
            with self._changed:
                if not self._changed.wait_for(lambda: self._offers >= number, self._timeout):
                    raise MissingRankError("This rank never learnt of the step that the others are sending.")
                offer, self._choosing = self._taken[number], False
                self._taken = {number: offer}
            offer = replace(offer, is_first=offer.is_first and number not in self._begun)
            self._begun.add(number)
            event = self._send(offer, ranks, self._note_progress)
        self._failures.succeeded(self._kind)
        with self._changed:
            self._waiting.pop(number, None)
            self._taken, self.last_sent = {}, offer.step
        self._done(event.logged(ranks.rank))

    def _note_progress(self) -> None:
        if self._draining is not None:
            self._draining.note_progress()
