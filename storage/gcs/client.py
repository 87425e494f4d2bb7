"""The JSON API's client. gcsfs turns `storage_options` and the environment into credentials and an endpoint."""

from __future__ import annotations

import asyncio
import json
import os
from functools import partial
from typing import Any

import aiohttp
import fsspec.config
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, NonRetryableError
from google.auth.exceptions import GoogleAuthError, TransportError
from yarl import URL

from ckpt.storage.objects.client import Fault, Meaning
from ckpt.storage.objects.http import CONNECT_TIMEOUT, HttpClient, Rejected
from ckpt.storage.objects.requests import Refusal

_MEANINGS: dict[int, Meaning] = {412: "unmet condition", 416: "past the end"}


class GcsClient(HttpClient):
    variables = ("GOOGLE_", "GCSFS_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")
    credentials_advice = (
        "Check the credentials, in storage_options or GOOGLE_APPLICATION_CREDENTIALS, and what they may access."
    )
    _filesystem: Any = None

    async def open(self) -> Any:
        options = fsspec.config.apply_config(GCSFileSystem, self.options)
        token = str(options.get("token"))
        if (token.endswith(".json") or token.startswith(("/", ".", "~"))) and not os.path.exists(token):
            # gcsfs would take the path for an access token, and send it to Google.
            raise Refusal("The token in storage_options looks like a key file's path, but there is no such file.")
        self.stall = options.get("requests_timeout") or self.stall
        ours = {"asynchronous": True, "skip_instance_cache": True}
        filesystem = await asyncio.to_thread(partial(GCSFileSystem, **options | ours))  # It may ask a server.
        if "connector" not in filesystem.session_kwargs and not getattr(filesystem, "_use_client_cert", False):
            filesystem.session_kwargs = filesystem.session_kwargs | {"connector": self.connector()}
        session = await filesystem._set_session()
        self._filesystem, self.endpoint = filesystem, filesystem.base.removesuffix("/storage/v1/")
        return session

    async def signed(self, method: str, url: str, headers: dict[str, str], body: Any) -> aiohttp.ClientResponse:
        filesystem = self._filesystem
        await asyncio.to_thread(filesystem.credentials.apply, headers)  # It may renew the token.
        payer = filesystem.project if filesystem.requester_pays is True else filesystem.requester_pays
        whole = URL(self.endpoint + url + (f"&userProject={payer}" if payer else ""), encoded=True)
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT)
        reply: aiohttp.ClientResponse = await self._connection.request(
            method, whole, headers=headers, data=body, timeout=timeout, allow_redirects=False
        )
        return reply

    def rejection(self, reply: aiohttp.ClientResponse, body: bytes) -> Rejected:
        try:
            message = str(json.loads(body)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = body.decode(errors="replace")
        return Rejected(reply.status, "", message, _MEANINGS.get(reply.status, ""))

    def judge(self, error: Exception) -> Fault:
        fault = super().judge(error)
        if isinstance(error, TransportError | HttpError):  # A token could not be fetched.
            return fault._replace(credentials="expired")
        return fault._replace(meaning="denied") if isinstance(error, GoogleAuthError | NonRetryableError) else fault
