"""Keeps credentials out of names and messages."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

# A password may hold slashes, as AWS secrets do, but a colon before a port or in an ARN does not start one.
_LOGIN = re.compile(r"(?<=://)(?!arn:)([^/:@\s\[]*)(?::(?!\d+/|//)([^@\s]*(?:@[^/@\s]*)*))?@")
_QUERY = re.compile(r"\?(\w[\w.-]*=[^\s'\"]*)")
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|authorization|connection_string|username", re.IGNORECASE)
_SECRET_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *(f"AZURE_STORAGE_{name}" for name in ("ACCOUNT_KEY", "CONNECTION_STRING", "SAS_TOKEN", "CLIENT_SECRET")),
)
_AZURE = ("abfs://", "abfss://", "az://", "wasb://", "wasbs://")


def login_in(url: str) -> tuple[str, str] | None:
    """The user and the password in a URL, if it has any."""
    match = _LOGIN.search(url)
    return (unquote(match[1]), unquote(match[2] or "")) if match else None


def without_login(text: str) -> str:
    def replace(match: re.Match[str]) -> str:
        is_container = match[2] is None and text.endswith(_AZURE, 0, match.start())
        return match[0] if is_container else ""

    return _LOGIN.sub(replace, text)


def public_url(url: str) -> str:
    """The URL without its login, and without its query, which may be a signature."""
    return _QUERY.sub("", without_login(url))


def redacted(message: str, options: Mapping[str, Any]) -> str:
    """Another library's or a server's message, with any credentials that it quotes blanked out."""
    secrets = {*_secrets_in(options), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)}
    message = public_url(message)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # A very short one is hidden only as a word, or it would blank out letters all over the message.
        message = re.sub(re.escape(secret) if len(secret) >= 8 else rf"\b{re.escape(secret)}\b", "***", message)
    return message


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            yield value
