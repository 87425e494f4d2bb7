"""A connection to a service, kept for as long as the process lives."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import selectors
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Coroutine, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, cast

from fsspec.utils import tokenize

from ckpt.core.compat.threads import ThreadPool, start_thread
from ckpt.storage.objects.pace import Pace

T = TypeVar("T")

STALL = 30.0
"""Seconds in which nothing moves before a request is tried again."""
_LINGER = 120.0  # How long a connection whose credentials were replaced may finish its requests.

Meaning = Literal["", "absent", "past the end", "unmet condition", "unsupported", "no bucket", "denied", "malformed"]

# A forked child keeps its parent's entries: finalizing them would disturb connections that the parent is using.
_clients: dict[tuple[int, type, str], Client] = {}


class Fault(NamedTuple):
    """What a failed request says. It is only text and flags, since the exception holds the signed request."""

    cause: str
    code: str = ""
    """The service's own name for it."""
    meaning: Meaning = ""
    status: int = 0
    is_transient: bool = False
    is_unreachable: bool = False
    """Whether no connection came about."""
    credentials: Literal["", "doubted", "expired"] = ""
    """Doubted ones are looked up again once, and expired ones at each try."""


def is_busy(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


class Client(ABC):
    """Runs requests on an event loop of its own, for callers on any thread."""

    variables: ClassVar[tuple[str, ...]]
    """The prefixes of the environment variables that decide whom it reaches, and as whom."""
    credentials_advice: ClassVar[str]

    def __init__(self, options: Mapping[str, Any], concurrency: int) -> None:
        self.options, self.pid = dict(options), os.getpid()
        self.connections = 3 * concurrency + 16
        """Enough for uploads, downloads, their twins and small requests at once."""
        self.has_answered = False
        """Whether the endpoint has ever been reached, which tells an outage from a wrong address."""
        self.has_succeeded = False
        """Whether a request has ever been accepted, which tells credentials that have lapsed from a lack of any."""
        self.session = 0
        """How often the credentials were to be looked up again."""
        self.endpoint, self.stall = "", STALL
        self.uploads, self.downloads = Pace(concurrency), Pace(concurrency)
        self._starting, self._connecting = threading.Lock(), asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._connection: Any = None
        self._connected_in = -1
        self._replaced: deque[tuple[float, Any]] = deque()

    @classmethod
    def shared(cls, options: Mapping[str, Any], concurrency: int) -> Self:
        environment = sorted(item for item in os.environ.items() if item[0].startswith(cls.variables))
        key = os.getpid(), cls, tokenize(options, concurrency, environment)
        return cast(Self, _clients.get(key) or _clients.setdefault(key, cls(options, concurrency)))

    @abstractmethod
    async def open(self) -> Any:
        """Look up the credentials and the `endpoint`. Returns the connection, which has an asynchronous `close`."""

    @abstractmethod
    def judge(self, error: Exception) -> Fault: ...

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._starting:
            if self._loop is None:
                # Not epoll, whose registrations a forked child shares and can remove.
                loop = asyncio.SelectorEventLoop(selectors.PollSelector())
                loop.set_default_executor(ThreadPool(thread_name_prefix="ckpt-requests"))  # Names are resolved there.
                start_thread("ckpt-requests", loop.run_forever)
                self._loop = loop
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After an interrupt.

    def renew(self, session: int) -> None:
        """Look the credentials up again before the next request, unless another has done so since `session`."""
        self.session = max(self.session, session + 1)

    async def connect(self) -> None:
        async with self._connecting:
            while self._replaced and time.monotonic() - self._replaced[0][0] > _LINGER:
                await self._replaced.popleft()[1].close()
            if self._connected_in != (session := self.session):
                connection = await self.open()
                self._replaced += [(time.monotonic(), self._connection)] if self._connection else []
                self._connection, self._connected_in = connection, session

    def close(self) -> None:
        if self._loop is not None and self._connection is not None:
            for connection in (self._connection, *(old for _, old in self._replaced)):
                with contextlib.suppress(Exception):
                    asyncio.run_coroutine_threadsafe(connection.close(), self._loop).result(2)


def _close_clients() -> None:
    for client in list(_clients.values()):
        if client.pid == os.getpid():
            client.close()


atexit.register(_close_clients)  # Runs after the hook that finishes background saves.
