"""Requests to one bucket: which failures are tried again, for how long, and how the others are reported."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import random
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, TypeVar

import aiohttp
from aiohttp.http import HttpProcessingError
from botocore import exceptions
from botocore.parsers import ResponseParserError

from ckpt.core.errors import StorageError
from ckpt.storage.credentials import redacted
from ckpt.storage.s3.bodies import Payload
from ckpt.storage.s3.client import Client, client_for

T = TypeVar("T")

BRIEF_PATIENCE = 3.0
"""Seconds of retries for an endpoint that has never answered, and for cleaning up after a failure."""

_SHARE_OF_TIMEOUT = 0.8  # The other ranks wait for `timeout`, and must still be listening when this one gives up.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_TRANSIENT_CODES = {
    *("InternalError", "ServiceUnavailable", "SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded"),
    *("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),
    *("OperationAborted", "ConditionalRequestConflict"),
}
_TRANSIENT_ERRORS = (
    *(TimeoutError, ConnectionError, aiohttp.ClientError, ResponseParserError),
    *(exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, HttpProcessingError),
)
_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_NO_CREDENTIALS = (exceptions.NoCredentialsError, exceptions.CredentialRetrievalError, exceptions.TokenRetrievalError)
# Keys that were rotated look like wrong ones. The reply to a HEAD has no body, and so only its status for a code.
_DOUBTED_CODES = {"InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch", "400", "403"}
_CHECK_KEYS = "Check the credentials, in storage_options or the AWS environment variables, and what they may access."
_CHECK_NETWORK = "Check the endpoint and the network; a longer timeout= rides out a longer outage."

log = logging.getLogger("ckpt")
_jitter = random.SystemRandom()  # Neither draws from the training's generator nor repeats on ranks seeded alike.


class Refusal(StorageError):
    """The server has answered, and asking again would not change its answer."""

    code = ""


class Try:
    """One try at a request. It is cancelled if nothing moves for `stall` seconds."""

    def __init__(self, client: Client, bucket: str, number: int, stall: float) -> None:
        self._client, self._bucket, self.number, self.stall = client, bucket, number, stall
        self._watchdog: asyncio.Timeout | None = None

    async def run(self, request: Callable[[Try], Awaitable[T]]) -> T:
        await self._client.connect()
        try:
            async with asyncio.timeout(self.stall) as self._watchdog:
                return await request(self)
        finally:
            self._watchdog = None

    async def send(self, operation: str, **parameters: Any) -> Any:
        if "Body" in parameters:
            parameters["Body"] = Payload(parameters["Body"], self.on_progress)
        return await self._client.send(operation, Bucket=self._bucket, **parameters)

    def on_progress(self) -> None:
        if (watchdog := self._watchdog) is not None and not watchdog.expired():
            due = time.monotonic() + self.stall
            if due - (watchdog.when() or 0) > self.stall / 16:  # A new timer for each piece of a body would show.
                watchdog.reschedule(due)


class Bucket:
    def __init__(self, name: str, options: Mapping[str, Any], timeout: float) -> None:
        self.name, self._options, self._timeout = name, dict(options), timeout
        self._client: Client | None = None
        self._gave_up = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.name, self._options, self._timeout)

    def call(self, operation: str, about: str, **parameters: Any) -> Any:
        return self.retry(about, lambda this: this.send(operation, **parameters))

    def retry(
        self,
        about: str,
        request: Callable[[Try], Awaitable[T]],
        *,
        brief: bool = False,
        cancelled: threading.Event | None = None,
    ) -> T:
        """Run `request` until it succeeds, is refused, or runs out of time. `about` is the key for messages."""
        if self._client is None or self._client.pid != os.getpid():
            self._client = client_for(self._options)
        client, url, started = self._client, f"s3://{self.name}/{about}", time.monotonic()
        patience = self._timeout * _SHARE_OF_TIMEOUT
        stall = min(client.read_timeout, patience / 4)
        # What follows right after a request that ran out of time is its clean-up, which must not wait as long again.
        if brief := brief or started - self._gave_up < BRIEF_PATIENCE:
            patience, stall = min(patience / 8, BRIEF_PATIENCE), min(stall, BRIEF_PATIENCE)
        cancelled, number, has_renewed = cancelled or threading.Event(), 0, False
        while True:
            session = client.session
            try:
                return client.run(Try(client, self.name, number, stall).run(request))
            except (StorageError, EOFError):
                raise
            except Exception as error:
                # Only text leaves this block: the exception and its frames hold the signed request.
                code, transient, unreachable = _code(error), _is_transient(error), _is_unreachable(error)
                is_expired = code in _EXPIRED_CODES or isinstance(error, _NO_CREDENTIALS)
                client.has_answered |= isinstance(error, exceptions.ClientError)
                cause = redacted(_describe(error, stall), self._options)
                advice = _advice(error, self.name)
            where = redacted(f" at {client.endpoint}", {}) if client.endpoint else ""
            if is_expired or (code in _DOUBTED_CODES and not has_renewed):
                client.renew(session)
                has_renewed = transient = True
            if not transient:
                refusal = Refusal(f"A request for {url}{where} failed: {cause}. {advice}")
                refusal.code = code
                raise refusal
            elapsed = time.monotonic() - started
            is_misconfigured = (unreachable and not client.has_answered) or (is_expired and not client.has_succeeded)
            limit = min(patience, BRIEF_PATIENCE) if is_misconfigured else patience
            pause = min(_FIRST_PAUSE * 2 ** min(number, 16), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
            number += 1
            log.log(logging.WARNING if number == 8 else logging.DEBUG, "Try %d for %s failed: %s", number, url, cause)
            if elapsed >= limit or cancelled.wait(min(pause, limit - elapsed)):
                if not brief and not cancelled.is_set():
                    self._gave_up = time.monotonic()
                raise StorageError(
                    f"Gave up on {url}{where} after {number} tries in {elapsed:.1f} s: {cause}. "
                    f"{_CHECK_KEYS if is_expired else _CHECK_NETWORK}"
                )
            stall = min(stall, max(limit - (time.monotonic() - started), stall / 4))


def refused_with(error: BaseException, codes: Collection[str]) -> bool:
    """Whether the server's answer, raw or as a Refusal, had one of these codes."""
    return (error.code if isinstance(error, Refusal) else _code(error)) in codes


def _code(error: BaseException) -> str:
    return str(error.response.get("Error", {}).get("Code", "")) if isinstance(error, exceptions.ClientError) else ""


def _status(error: Exception) -> int:
    reply = error.response if isinstance(error, exceptions.ClientError) else {}
    return int(reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _is_malformed(error: Exception) -> bool:
    """Whether the request could not even be built, as with a newline in a key."""
    cause = getattr(error, "kwargs", {}).get("error")
    return isinstance(cause, ValueError) and not isinstance(cause, OSError)


def _is_transient(error: Exception) -> bool:
    if _is_malformed(error):
        return False
    status = _status(error)
    busy = status in (408, 429) or (status >= 500 and status != 501)
    return busy or _code(error) in _TRANSIENT_CODES or isinstance(error, _TRANSIENT_ERRORS)


def _is_unreachable(error: Exception) -> bool:
    """Whether no connection came about. aiobotocore gives a reset one the same type, so the cause decides."""
    cause = getattr(error, "kwargs", {}).get("error") or error.__context__
    return isinstance(error, exceptions.SSLError | exceptions.ConnectTimeoutError) or isinstance(
        cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
    )


def _describe(error: Exception, stall: float) -> str:
    if isinstance(error, exceptions.ClientError):
        return f"{_code(error)} ({str(error.response.get('Error', {}).get('Message', '')).rstrip('.')})"
    if isinstance(error, TimeoutError) and not str(error):
        return f"nothing moved for {stall:.1f} s"
    return f"{type(error).__name__} ({str(error).rstrip('.')})"


def _advice(error: Exception, bucket: str) -> str:
    if _code(error) == "NoSuchBucket":
        return f"Create the bucket {bucket!r}, or check its name and the endpoint."
    if _is_malformed(error):
        return "Check that no key or token ends in a newline, and that the endpoint holds no login."
    if _status(error) in (401, 403) or "Token" in _code(error) or "Credential" in type(error).__name__:
        return _CHECK_KEYS
    return "Check the URL and storage_options."
