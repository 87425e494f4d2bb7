"""The kinds of request that a service has to spell. Each coroutine is one try, which `Requests.retry` may repeat."""

from __future__ import annotations

import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple

import aiohttp

from ckpt.core.errors import StorageError
from ckpt.storage.base import FileInfo
from ckpt.storage.objects.bodies import Pieces
from ckpt.storage.objects.requests import C, Refusal, Requests, Try
from ckpt.storage.parallel import in_parallel

ABSENT = ""
"""The version of an object that does not exist."""

log = logging.getLogger("ckpt")


class Head(NamedTuple):
    version: str
    marks: Sequence[str]
    """The values of the object's metadata."""


class Page(NamedTuple):
    """A part of a listing."""

    objects: dict[str, FileInfo]
    prefixes: list[str]
    token: str
    """Asks for the next page. It is empty on the last."""


def new_mark() -> str:
    """A random tag for an object's metadata. After a lost reply, it tells our own write from a rival's."""
    return secrets.token_hex(8)


class Multipart(ABC, Generic[C]):
    """An object that is being uploaded in parts, which are numbered from 1."""

    @abstractmethod
    async def send(self, this: Try[C], number: int, data: Pieces) -> None:
        """Upload one part. The same part may be sent again, even at the same time."""

    @abstractmethod
    def complete(self, count: int) -> object: ...

    @abstractmethod
    def abort(self) -> None: ...


class Bucket(Requests[C], ABC):
    """One bucket of a service. A subclass spells the requests, and gives the limits on an upload's parts."""

    most_parts: int
    largest_part: int

    @abstractmethod
    async def get(self, this: Try[C], key: str, span: str | None) -> aiohttp.ClientResponse:
        """The reply, with its body still to be read. `span` is the value of a Range header."""

    @abstractmethod
    async def head(self, this: Try[C], key: str) -> Head | None:
        """The object's version and marks, or None if there is no such object."""

    @abstractmethod
    async def put(self, this: Try[C], key: str, data: Pieces, version: str | None = None, mark: str = "") -> None:
        """Write an object. With a `version`, the write succeeds only if the object has that version."""

    @abstractmethod
    async def page(self, this: Try[C], prefix: str, is_deep: bool, token: str) -> Page: ...

    @abstractmethod
    async def remove(self, this: Try[C], key: str) -> None:
        """Delete an object. One that is not there is no failure."""

    @abstractmethod
    def begin_upload(self, key: str) -> Multipart[C]: ...

    @abstractmethod
    def unfinished(self, prefix: str) -> Iterator[tuple[str, Callable[[Try[C]], Any]]]:
        """What uploads have left: each with the key that it was for, and the request that frees it."""

    def delete(self, keys: Sequence[str]) -> None:
        in_parallel(lambda key: self.retry(key, partial(self.remove, key=key)), keys, self.transfers.concurrency)

    def prune(self, prefix: str) -> None:
        """Remove an empty folder, where there are real ones."""

    def pages(self, prefix: str, is_deep: bool) -> Iterator[Page]:
        return self.paged(prefix, partial(self.page, prefix=prefix, is_deep=is_deep))

    def paged(self, prefix: str, request: Callable[..., Any]) -> Iterator[Page]:
        yield (page := self.retry(prefix, partial(request, token="")))
        while page.token:
            yield (page := self.retry(prefix, partial(request, token=page.token)))

    def look(self, key: str) -> Head | None:
        return self.retry(key, partial(self.head, key=key))

    def bears(self, key: str, mark: str) -> bool:
        return (found := self.look(key)) is not None and mark in found.marks

    def abort_uploads(self, prefix: str, is_dead: Callable[[str], bool]) -> None:
        """Free the unfinished uploads that `is_dead` picks, if the job may list them. No checkpoint depends on it."""
        try:
            dead = [(key, request) for key, request in self.unfinished(prefix) if is_dead(key)]
        except Refusal as refusal:
            log.info("Unfinished uploads cannot be listed, so they are left to the bucket's own rules: %s", refusal)
            return
        in_parallel(lambda upload: self.free(*upload), dead, self.transfers.concurrency)

    def free(self, key: str, request: Callable[[Try[C]], Any]) -> None:
        try:
            self.retry(key, request, brief=True)
        except StorageError as error:
            log.warning("An unfinished upload could not be aborted, and its parts take up space: %s", error)
