"""The client of a service that is spoken to in plain HTTP, with a library that only signs the requests."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from ckpt.storage.objects.bodies import Payload, new_socket
from ckpt.storage.objects.client import Client, Fault, Meaning, is_busy

CONNECT_TIMEOUT = 5.0
NETWORK_ERRORS = (TimeoutError, ConnectionError, aiohttp.ClientError, HttpProcessingError)


class Rejected(Exception):
    """A reply that is not a success."""

    def __init__(self, status: int, code: str, message: str, meaning: Meaning = "") -> None:
        super().__init__(f"{code or status} ({message.strip().rstrip('.')[:500]})" if message else code or str(status))
        self.status, self.code, self.meaning = status, code, meaning


def is_unreachable(cause: object) -> bool:
    return isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


class HttpClient(Client):
    @abstractmethod
    async def signed(self, method: str, url: str, headers: dict[str, str], body: Any) -> aiohttp.ClientResponse:
        """Sign a request, and send it once."""

    @abstractmethod
    def rejection(self, reply: aiohttp.ClientResponse, body: bytes) -> Rejected: ...

    async def send(
        self, method: str, url: str, headers: Mapping[str, str] = {}, body: Payload | None = None
    ) -> aiohttp.ClientResponse:
        """The reply, with its body still to be read. Raises Rejected."""
        length = {} if method in ("GET", "HEAD") else {"Content-Length": str(len(body or b""))}
        reply = await self.signed(method, url, {**headers, **length}, body or None)
        self.has_answered = True
        if reply.status >= 300:
            async with reply:
                raise self.rejection(reply, await reply.read())
        self.has_succeeded = True
        return reply

    async def call(
        self, method: str, url: str, headers: Mapping[str, str] = {}, body: Payload | None = None
    ) -> tuple[Mapping[str, str], bytes]:
        """The reply's headers and body."""
        async with await self.send(method, url, headers, body) as reply:
            return reply.headers, await reply.read()

    def connector(self) -> aiohttp.TCPConnector:
        return aiohttp.TCPConnector(limit=self.connections, socket_factory=new_socket)

    def judge(self, error: Exception) -> Fault:
        if isinstance(error, Rejected):
            is_denied = error.status in (401, 403)
            return Fault(
                str(error),
                error.code,
                "denied" if is_denied else error.meaning,
                error.status,
                is_busy(error.status),
                credentials="doubted" if is_denied else "",
            )
        is_malformed = isinstance(error, aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError)
        return Fault(
            f"{type(error).__name__} ({str(error).rstrip('.')})",
            is_transient=isinstance(error, NETWORK_ERRORS) and not is_malformed,
            is_unreachable=is_unreachable(error),
        )
