"""s3fs's client, and what its errors mean.

s3fs turns `storage_options` and the environment into a client. Its file layer is not used: that caches listings,
expands brackets in names, retries on its own terms, and reports a missing bucket as a missing file.
"""

from __future__ import annotations

import base64
import contextvars
import hashlib
import logging
import os
from collections.abc import Mapping
from typing import Any

import fsspec.config
from botocore import exceptions
from botocore.parsers import ResponseParserError
from s3fs import S3FileSystem

from ckpt.storage.objects.bodies import new_socket
from ckpt.storage.objects.client import STALL, Client, Fault, Meaning, is_busy
from ckpt.storage.objects.http import NETWORK_ERRORS, is_unreachable

_TRANSIENT_CODES = {
    *("InternalError", "ServiceUnavailable", "SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded"),
    *("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),
    *("OperationAborted", "ConditionalRequestConflict"),
}
_TRANSIENT_ERRORS = (
    *(*NETWORK_ERRORS, ResponseParserError),
    *(exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError),
)
_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_NO_CREDENTIALS = (exceptions.NoCredentialsError, exceptions.CredentialRetrievalError, exceptions.TokenRetrievalError)
# Keys that were rotated look like wrong ones. The reply to a HEAD has no body, and so only its status for a code.
_DOUBTED_CODES = {"InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch", "400", "403"}
_MEANINGS: dict[str, Meaning] = {
    "NoSuchKey": "absent",
    "InvalidRange": "past the end",
    "PreconditionFailed": "unmet condition",
    "NotImplemented": "unsupported",
    "NoSuchBucket": "no bucket",
}

_in_request = contextvars.ContextVar("in_request", default=False)


class S3Client(Client):
    variables = ("AWS_",)
    credentials_advice = (
        "Check the credentials, in storage_options or the AWS environment variables, and what they may access."
    )

    def __init__(self, options: Mapping[str, Any], concurrency: int) -> None:
        super().__init__(fsspec.config.apply_config(S3FileSystem, dict(options)), concurrency)
        self._config = _config(self.options.get("config_kwargs") or {}, self.connections)
        self.stall = self._config["read_timeout"] or STALL
        self._defaults: dict[str, Any] = {}

    async def open(self) -> Any:
        _in_request.set(True)
        ours = {"config_kwargs": self._config, "asynchronous": True, "skip_instance_cache": True}
        # botocore follows a bucket to its region by itself.
        filesystem = S3FileSystem(**self.options | ours | {"cache_regions": False})
        s3 = await filesystem.set_session()
        s3.meta.events.register("before-call.s3.DeleteObjects", _add_content_md5)
        self._defaults, self.endpoint = filesystem.s3_additional_kwargs | filesystem.req_kw, s3.meta.endpoint_url
        return s3

    async def send(self, operation: str, **parameters: Any) -> Any:
        """One try at an operation, with those of the user's `s3_additional_kwargs` that it takes."""
        _in_request.set(True)
        meta = self._connection.meta
        accepted = meta.service_model.operation_model(meta.method_to_api_mapping[operation]).input_shape.members
        defaults = {name: value for name, value in self._defaults.items() if name in accepted}
        if "Metadata" in parameters:
            parameters["Metadata"] = defaults.get("Metadata", {}) | parameters["Metadata"]
        response = await getattr(self._connection, operation)(**defaults | parameters)
        self.has_answered = self.has_succeeded = True
        return response

    def judge(self, error: Exception) -> Fault:
        if isinstance(error, exceptions.ClientError):
            code, message = (str(error.response.get("Error", {}).get(name, "")) for name in ("Code", "Message"))
            status = int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 200))
            return Fault(
                f"{code} ({message.rstrip('.')})",
                code,
                "denied" if status in (401, 403) or "Token" in code else _MEANINGS.get(code, ""),
                status,
                is_busy(status) or code in _TRANSIENT_CODES,
                credentials="expired" if code in _EXPIRED_CODES else "doubted" if code in _DOUBTED_CODES else "",
            )
        inner = getattr(error, "kwargs", {}).get("error")
        is_malformed = isinstance(inner, ValueError) and not isinstance(inner, OSError)  # As with a newline in a key.
        is_defect = isinstance(inner, AttributeError | NameError | TypeError)  # botocore wraps whatever is raised.
        # aiobotocore gives a connection that was reset the type of one that never came about, so the cause decides.
        has_no_connection = isinstance(error, exceptions.SSLError | exceptions.ConnectTimeoutError)
        return Fault(
            f"{type(error).__name__} ({str(error).rstrip('.')})",
            meaning="malformed" if is_malformed else "denied" if "Credential" in type(error).__name__ else "",
            is_transient=isinstance(error, _TRANSIENT_ERRORS) and not (is_malformed or is_defect),
            is_unreachable=has_no_connection or is_unreachable(inner or error.__context__),
            credentials="expired" if isinstance(error, _NO_CREDENTIALS) else "",
        )


def _config(given: Mapping[str, Any], connections: int) -> dict[str, Any]:
    # Every stored byte is under our own checksum, so botocore's SHA-256 and CRC of the payload would only cost time.
    checksums = {
        name: "when_required"
        for name in ("request_checksum_calculation", "response_checksum_validation")
        if f"AWS_{name.upper()}" not in os.environ
    }
    return {
        "max_pool_connections": connections,
        "read_timeout": STALL,
        **checksums,
        **given,
        "connector_args": {"socket_factory": new_socket, **(given.get("connector_args") or {})},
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


for _package in ("botocore", "aiobotocore"):
    for _module in ("auth", "endpoint", "parsers", "httpsession"):
        logging.getLogger(f"{_package}.{_module}").addFilter(_is_safe_to_log)
