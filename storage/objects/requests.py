"""Which failures are tried again and for how long, when a slow request is made twice, and how the rest is reported."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import random
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from ckpt.core.errors import StorageError
from ckpt.storage.credentials import redacted
from ckpt.storage.objects.client import Client, Fault
from ckpt.storage.objects.options import Transfers
from ckpt.storage.objects.pace import GRACE, Pace, Progress

T = TypeVar("T")
C = TypeVar("C", bound=Client)

BRIEF_PATIENCE = 3.0
"""Seconds of retries for an endpoint that has never answered, and for cleaning up after a failure."""

_SHARE_OF_TIMEOUT = 0.8  # The other ranks wait for `timeout`, and must still be listening when this one gives up.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_MOST_AT_ONCE = 3  # Of one request.
_CHECK_NETWORK = "Check the endpoint and the network; a longer timeout= rides out a longer outage."

log = logging.getLogger("ckpt")
_jitter = random.SystemRandom()  # Neither draws from the training's generator nor repeats on ranks seeded alike.
_losers: set[asyncio.Task[Any]] = set()  # An event loop holds its tasks only weakly.


class Refusal(StorageError):
    """The server has answered, and asking again would not change its answer."""

    fault = Fault("")


class Bulk(NamedTuple):
    """A request that moves a part of a file, and that does no harm if it is made twice at once."""

    size: int
    is_upload: bool


class Try(Generic[C]):
    """One try at a request. It is cancelled if nothing moves for `stall` seconds."""

    def __init__(self, client: C, number: int, stall: float, size: int = 0) -> None:
        self.client, self.number, self.stall, self.progress = client, number, stall, Progress(size)
        self.is_called_off = False
        self._watchdog: asyncio.Timeout | None = None

    async def run(self, request: Callable[[Try[C]], Awaitable[T]]) -> T:
        try:
            async with asyncio.timeout(self.stall) as self._watchdog:
                return await request(self)
        finally:
            self._watchdog, self.progress.ended = None, time.monotonic()

    def on_progress(self, nbytes: int) -> None:
        """Call it before the bytes are sent or stored."""
        if self.is_called_off:
            raise ConnectionAbortedError("its twin has ended first")
        self.progress.moved += nbytes
        if (watchdog := self._watchdog) is not None and not watchdog.expired():
            due = time.monotonic() + self.stall
            if due - (watchdog.when() or 0) > self.stall / 16:  # A new timer for each piece of a body would show.
                watchdog.reschedule(due)


class Requests(Generic[C]):
    """The requests to one bucket."""

    scheme: str
    client_type: type[C]

    def __init__(self, name: str, options: Mapping[str, Any], timeout: float) -> None:
        self.name, self._timeout = name, timeout
        self.transfers, self._options = Transfers.split_off(options)
        self._client: C | None = None
        self._gave_up = -math.inf

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_client": None, "_gave_up": -math.inf}

    def describe(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}"

    def retry(
        self,
        about: str,
        request: Callable[[Try[C]], Awaitable[T]],
        *,
        bulk: Bulk | None = None,
        brief: bool = False,
        cancelled: threading.Event | None = None,
    ) -> T:
        """Run `request` until it succeeds, is refused, or runs out of time. `about` is the key for messages."""
        if self._client is None or self._client.pid != os.getpid():
            self._client = self.client_type.shared(self._options, self.transfers.concurrency)
        client, url, started = self._client, self.describe(about), time.monotonic()
        patience = self._timeout * _SHARE_OF_TIMEOUT
        stall = min(client.stall, patience / 4)
        # What follows right after a request that ran out of time is its clean-up, which must not wait as long again.
        if brief := brief or started - self._gave_up < BRIEF_PATIENCE:
            patience, stall = min(patience / 8, BRIEF_PATIENCE), min(stall, BRIEF_PATIENCE)
        cancelled, number, has_renewed = cancelled or threading.Event(), 0, False
        while True:
            session = client.session
            try:
                return client.run(self._try(client, request, number, stall, bulk))
            except (StorageError, EOFError):
                raise
            except Exception as error:
                fault, is_stall = client.judge(error), isinstance(error, TimeoutError) and not str(error)
            cause = f"nothing moved for {stall:.1f} s" if is_stall else redacted(fault.cause, self._options)
            where = redacted(f" at {client.endpoint}", {}) if client.endpoint else ""
            client.has_answered |= fault.status > 0
            if (is_expired := fault.credentials == "expired") or (fault.credentials and not has_renewed):
                client.renew(session)
                has_renewed = True
            elif not fault.is_transient:
                refusal = Refusal(f"A request for {url}{where} failed: {cause}. {self._advice(fault)}")
                refusal.fault = fault._replace(cause=cause)
                raise refusal
            elapsed = time.monotonic() - started
            is_misconfigured = (fault.is_unreachable and not client.has_answered) or (
                is_expired and not client.has_succeeded
            )
            limit = min(patience, BRIEF_PATIENCE) if is_misconfigured else patience
            pause = min(_FIRST_PAUSE * 2 ** min(number, 16), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
            number += 1
            log.log(logging.WARNING if number == 8 else logging.DEBUG, "Try %d for %s failed: %s", number, url, cause)
            if elapsed >= limit or cancelled.wait(min(pause, limit - elapsed)):
                if not brief and not cancelled.is_set():
                    self._gave_up = time.monotonic()
                raise StorageError(
                    f"Gave up on {url}{where} after {number} tries in {elapsed:.1f} s: {cause}. "
                    f"{client.credentials_advice if is_expired else _CHECK_NETWORK}"
                )
            stall = min(stall, max(limit - (time.monotonic() - started), stall / 4))

    async def _try(
        self, client: C, request: Callable[[Try[C]], Awaitable[T]], number: int, stall: float, bulk: Bulk | None
    ) -> T:
        await client.connect()
        if bulk is None:
            return await Try(client, number, stall).run(request)
        pace = client.uploads if bulk.is_upload else client.downloads
        async with pace.slots:
            return await self._race(lambda: Try(client, number, stall, bulk.size), request, pace, bulk)

    async def _race(
        self, new_try: Callable[[], Try[C]], request: Callable[[Try[C]], Awaitable[T]], pace: Pace, bulk: Bulk
    ) -> T:
        """A transfer that lags gets a twin on another connection, and the first of them to end counts."""
        tries: dict[asyncio.Task[T], Try[C]] = {}

        def begin() -> asyncio.Task[T]:
            pace.note((this := new_try()).progress)
            tries[task := asyncio.create_task(this.run(request))] = this
            return task

        newest = begin()
        try:
            while running := [task for task in tries if not task.done()]:
                await asyncio.wait(running, timeout=GRACE / 4, return_when=asyncio.FIRST_COMPLETED)
                for position, task in enumerate(tries):
                    if task.done() and task.exception() is None:
                        if len(tries) > 1:
                            pace.note_race(has_paid=position > 0)
                        return task.result()
                has_room = len(tries) < _MOST_AT_ONCE and pace.twins <= self.transfers.concurrency // 4
                if has_room and not newest.done() and pace.lags(tries[newest].progress):
                    newest = begin()
                    pace.twins += 1
            return newest.result()
        finally:
            pace.twins -= len(tries) - 1
            for task, this in tries.items():
                # One that has sent all its bytes is left to end. If it is broken off, MinIO may drop its twin's part.
                if not (bulk.is_upload and this.progress.moved >= bulk.size):
                    this.is_called_off = True
                    task.cancel()
                _losers.add(task)
                task.add_done_callback(_forget)

    def _advice(self, fault: Fault) -> str:
        return {
            "no bucket": f"Create the bucket {self.name!r}, or check its name and the endpoint.",
            "malformed": "Check that no key or token ends in a newline, and that the endpoint holds no login.",
            "denied": self.client_type.credentials_advice,
        }.get(fault.meaning, "Check the URL and storage_options.")


def _forget(task: asyncio.Task[Any]) -> None:
    _losers.discard(task)
    if not task.cancelled():
        task.exception()  # Or asyncio would log it.
