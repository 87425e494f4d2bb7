"""s3fs's client, kept for as long as the process lives.

s3fs turns `storage_options` and the environment into a client. Its file layer is not used: that caches listings,
expands brackets in names, retries on its own terms, and reports a missing bucket as a missing file.
"""

from __future__ import annotations

import asyncio
import atexit
import base64
import contextlib
import contextvars
import hashlib
import logging
import os
import selectors
import threading
import time
from collections import deque
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

import fsspec.config
from fsspec.utils import tokenize
from s3fs import S3FileSystem

from ckpt.core.compat.threads import ThreadPool, start_thread

T = TypeVar("T")

_CONNECTIONS = 64
_READ_TIMEOUT = 30.0
_LINGER = 120.0  # How long a client whose credentials were replaced may finish its requests.

# A forked child keeps its parent's entries: finalizing them would disturb connections that the parent is using.
_clients: dict[tuple[int, str], Client] = {}
_in_request = contextvars.ContextVar("in_request", default=False)


def client_for(options: Mapping[str, Any]) -> Client:
    environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    key = os.getpid(), tokenize(options, environment)
    return _clients.get(key) or _clients.setdefault(key, Client(options))


class Client:
    """Runs requests on an event loop of its own, for callers on any thread."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.pid = os.getpid()
        self.has_answered = False
        """Whether the endpoint has ever been reached, which tells an outage from a wrong address."""
        self.has_succeeded = False
        """Whether a request has ever been accepted, which tells credentials that have lapsed from a lack of any."""
        self.session = 0
        """How often the credentials were to be looked up again."""
        self.endpoint = ""
        self._options = fsspec.config.apply_config(S3FileSystem, dict(options))
        self._config = _config(self._options.get("config_kwargs") or {})
        self.read_timeout: float = self._config["read_timeout"] or _READ_TIMEOUT
        self._starting, self._connecting = threading.Lock(), asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._s3: Any = None
        self._connected_in = -1
        self._replaced: deque[tuple[float, Any]] = deque()
        self._defaults: dict[str, Any] = {}

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._starting:
            if self._loop is None:
                # Not epoll, whose registrations a forked child shares and can remove.
                loop = asyncio.SelectorEventLoop(selectors.PollSelector())
                loop.set_default_executor(ThreadPool(thread_name_prefix="ckpt-s3"))  # Names are resolved there.
                start_thread("ckpt-s3", loop.run_forever)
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
                _in_request.set(True)
                ours = {"config_kwargs": self._config, "asynchronous": True, "skip_instance_cache": True}
                # botocore follows a bucket to its region by itself.
                filesystem = S3FileSystem(**self._options | ours | {"cache_regions": False})
                s3 = await filesystem.set_session()
                s3.meta.events.register("before-call.s3.DeleteObjects", _add_content_md5)
                self._defaults = filesystem.s3_additional_kwargs | filesystem.req_kw
                self._replaced += [(time.monotonic(), self._s3)] if self._s3 else []
                self._s3, self.endpoint, self._connected_in = s3, s3.meta.endpoint_url, session

    async def send(self, operation: str, **parameters: Any) -> Any:
        """One try at an operation, with those of the user's `s3_additional_kwargs` that it takes."""
        _in_request.set(True)
        meta = self._s3.meta
        accepted = meta.service_model.operation_model(meta.method_to_api_mapping[operation]).input_shape.members
        defaults = {name: value for name, value in self._defaults.items() if name in accepted}
        if "Metadata" in parameters:
            parameters["Metadata"] = defaults.get("Metadata", {}) | parameters["Metadata"]
        response = await getattr(self._s3, operation)(**defaults | parameters)
        self.has_answered = self.has_succeeded = True
        return response

    def close(self) -> None:
        if self._loop is not None and self._s3 is not None:
            for s3 in (self._s3, *(old for _, old in self._replaced)):
                with contextlib.suppress(Exception):
                    asyncio.run_coroutine_threadsafe(s3.close(), self._loop).result(2)


def _config(given: Mapping[str, Any]) -> dict[str, Any]:
    # Every stored byte is under our own checksum, so botocore's SHA-256 and CRC of the payload would only cost time.
    checksums = {
        name: "when_required"
        for name in ("request_checksum_calculation", "response_checksum_validation")
        if f"AWS_{name.upper()}" not in os.environ
    }
    return {
        "max_pool_connections": _CONNECTIONS,
        "read_timeout": _READ_TIMEOUT,
        **checksums,
        **given,
        "s3": {"payload_signing_enabled": False, **(given.get("s3") or {})},
        "retries": {"total_max_attempts": 1},
    }


def _add_content_md5(params: dict[str, Any], **_: object) -> None:
    """Many servers demand this header on a batch delete, and botocore sends a CRC in its place."""
    digest = hashlib.md5(params["body"], usedforsecurity=False).digest()
    params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """botocore's debug records quote whole requests and replies, with the key's id and the session token."""
    return record.levelno > logging.DEBUG or not _in_request.get()


def _close_clients() -> None:
    for client in list(_clients.values()):
        if client.pid == os.getpid():
            client.close()


for _package in ("botocore", "aiobotocore"):
    for _module in ("auth", "endpoint", "parsers", "httpsession"):
        logging.getLogger(f"{_package}.{_module}").addFilter(_is_safe_to_log)
atexit.register(_close_clients)  # Runs after the hook that finishes background saves.
