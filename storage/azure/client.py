"""The Blob service's client. adlfs turns `storage_options` and the environment into credentials and an endpoint."""

from __future__ import annotations

import asyncio
import contextlib
from email.utils import formatdate
from typing import Any
from xml.etree import ElementTree

import aiohttp
from adlfs import AzureBlobFileSystem
from azure.core.credentials import AzureSasCredential
from azure.core.exceptions import AzureError, ClientAuthenticationError
from azure.core.pipeline import AsyncPipeline
from azure.core.pipeline.policies import AsyncBearerTokenCredentialPolicy, AzureSasCredentialPolicy
from azure.core.pipeline.transport import AioHttpTransport, HttpRequest

from ckpt.storage.objects.client import Fault, Meaning
from ckpt.storage.objects.http import CONNECT_TIMEOUT, HttpClient, Rejected

_VERSION = "2021-08-06"
_SCOPE = "https://storage.azure.com/.default"
_MEANINGS: dict[str, Meaning] = {
    "BlobNotFound": "absent",
    "InvalidRange": "past the end",
    "BlobAlreadyExists": "unmet condition",
    "ConditionNotMet": "unmet condition",
    "ContainerNotFound": "no bucket",
}


class AzureClient(HttpClient):
    variables = ("AZURE_",)
    credentials_advice = "Check the credentials, in storage_options or the AZURE_ variables, and what they may access."
    _pipeline: Any = None
    _signature = ""

    async def open(self) -> Any:
        ours = {"loop": asyncio.get_running_loop(), "asynchronous": False, "skip_instance_cache": True}
        service = AzureBlobFileSystem(**self.options | ours).service_client
        session = aiohttp.ClientSession(
            connector=self.connector(), trust_env=True, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
        )
        self.stall = self.options.get("read_timeout") or self.options.get("timeout") or self.stall
        to_connect = self.options.get("connection_timeout") or CONNECT_TIMEOUT
        transport = AioHttpTransport(
            session=session, session_owner=False, connection_timeout=to_connect, read_timeout=None
        )
        self._pipeline = AsyncPipeline(transport, _signing(service.credential))
        address, _, self._signature = service.url.partition("?")
        self.endpoint = address.rstrip("/")
        return session

    async def signed(self, method: str, url: str, headers: dict[str, str], body: Any) -> aiohttp.ClientResponse:
        headers |= {"x-ms-version": _VERSION, "x-ms-date": formatdate(usegmt=True)}
        shared_access = self._signature and ("&" if "?" in url else "?") + self._signature
        request = HttpRequest(method, self.endpoint + url + shared_access, headers, data=body)
        answer = await self._pipeline.run(request, stream=True)
        reply: aiohttp.ClientResponse = answer.http_response.internal_response
        return reply

    def rejection(self, reply: aiohttp.ClientResponse, body: bytes) -> Rejected:
        code, message = reply.headers.get("x-ms-error-code", ""), ""
        with contextlib.suppress(ElementTree.ParseError):
            message = ElementTree.fromstring(body).findtext("Message", "").partition("\n")[0]
        return Rejected(reply.status, code, message, _MEANINGS.get(code, "past the end" if reply.status == 416 else ""))

    def judge(self, error: Exception) -> Fault:
        if isinstance(error, ClientAuthenticationError):  # A token could not be fetched.
            return super().judge(error)._replace(credentials="expired")
        inner = error.inner_exception if isinstance(error, AzureError) else None
        return super().judge(inner if isinstance(inner, Exception) else error)


def _signing(credential: Any) -> list[Any]:
    """The policy that signs with a service client's credential. For an account's key, that is the credential itself."""
    if hasattr(credential, "get_token"):
        return [AsyncBearerTokenCredentialPolicy(credential, _SCOPE)]
    if isinstance(credential, AzureSasCredential):
        return [AzureSasCredentialPolicy(credential)]
    return [] if credential is None else [credential]
