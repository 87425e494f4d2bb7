"""One rank's client of torch's key-value store: a deadline on every call, silent waits, and messages of any size."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import queue
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ckpt.core.compat.threads import settle, start_thread
from ckpt.core.errors import MissingRankError, name_ranks
from ckpt.core.manifest import rank_ranges

T = TypeVar("T")

_PART_BYTES = 4 << 20  # TCPStore refuses values of 8 MiB and more.
_KEYS_PER_REQUEST = 1024
_LINGER = 3.0
_LONGEST_WAIT = 20 * 86400.0  # TCPStore counts a wait in 32 bits of milliseconds.
_Jobs = queue.SimpleQueue[tuple[Callable[["Connection"], Any], str, Future[Any]] | None]


class StoreLostError(MissingRankError):
    """The key-value store itself does not answer."""

    @classmethod
    def because(cls, reason: str) -> StoreLostError:
        return cls(
            f"Lost the job's key-value store ({reason}). Its host, rank 0 or rank 0's torchrun agent, has died or is "
            "stalled. Restart the job, with a longer timeout= if that host was only slow."
        )


class Connection:
    """The keys under one prefix, for one thread. If `notifies`, the connection is that thread's own, and may block."""

    def __init__(self, store: dist.Store, prefix: str, notifies: bool) -> None:
        self.store, self._notifies = dist.PrefixStore(prefix, store), notifies

    def wait(self, keys: Sequence[str], timeout: float) -> bool:
        """Whether all the keys were set in time."""
        return self._when_set(keys, timeout, lambda batch: self.store.wait(batch) or []) is not None

    def get(self, keys: Sequence[str], timeout: float) -> list[bytes] | None:
        """The messages under these keys, or None unless all were there in time."""
        firsts = self._when_set(keys, timeout, self.store.multi_get)
        return None if firsts is None else [self._joined(key, first) for key, first in zip(keys, firsts, strict=True)]

    def has(self, keys: Sequence[str]) -> bool:
        starts = range(0, len(keys), _KEYS_PER_REQUEST)
        return all(self.store.check(list(keys[start : start + _KEYS_PER_REQUEST])) for start in starts)

    def absent(self, keys: Sequence[str]) -> list[int]:
        """The positions of the keys that are not set. It halves the list, so a few among many take few requests."""

        def among(start: int, stop: int) -> list[int]:
            if self.has(keys[start:stop]):
                return []
            middle = (start + stop) // 2
            return [start] if middle == start else among(start, middle) + among(middle, stop)

        return among(0, len(keys))

    def once(self, key: str, compute: Callable[[], bytes], timeout: float) -> bytes | None:
        """The message under `key`, which only the first rank to ask computes. None if that takes it too long."""
        if self.store.add(f"{key}/askers", 1) == 1:
            return self.propose(key, compute())[0]
        return None if (found := self.get([key], timeout)) is None else found[0]

    def take(self, key: str) -> bytes:
        """A message that is there, and is for this rank alone. It is deleted."""
        message = self._joined(key, self.store.get(key))
        for name in _keys_of(key, message):
            self.store.delete_key(name)
        return message

    def put(self, key: str, message: bytes) -> list[str]:
        """Store a message so that it appears all at once, and return the keys that it took."""
        first, keys = self._put_later_parts(key, message)
        self.store.set(key, first)  # type: ignore[arg-type]
        return keys

    def propose(self, key: str, message: bytes) -> tuple[bytes, list[str]]:
        """`put`, unless the key has a message. Returns the one that stands. Only one proposal may be in parts."""
        first, keys = self._put_later_parts(key, message)
        standing = self.store.compare_set(key, "", first)  # type: ignore[arg-type]
        return message if standing == first else self._joined(key, standing), keys

    def _when_set(self, keys: Sequence[str], timeout: float, fetch: Callable[[list[str]], Any]) -> list[bytes] | None:
        started, found = time.monotonic(), []
        for start in range(0, len(keys), _KEYS_PER_REQUEST):
            batch = list(keys[start : start + _KEYS_PER_REQUEST])
            while (values := self._try(batch, started + timeout - time.monotonic(), fetch)) is None:
                if (waited := time.monotonic() - started) >= timeout:
                    return None
                time.sleep(min(0.0001 + waited / 20, 0.01))
            found += values
        return found

    def _try(self, keys: list[str], timeout: float, fetch: Callable[[list[str]], Any]) -> Any:
        if not self._notifies:  # A file cannot wake its reader, and FileStore's own wait sleeps 10 ms at a time.
            return fetch(keys) if self.store.check(keys) else None
        self.store.set_timeout(timedelta(seconds=min(max(timeout, 0.01), _LONGEST_WAIT)))
        try:
            return fetch(keys)
        except dist.DistStoreError:  # The time is up. A broken connection is a DistNetworkError.
            return None
        finally:
            self.store.set_timeout(timedelta(seconds=_LONGEST_WAIT))  # Any other call has its caller's deadline.

    def _put_later_parts(self, key: str, message: bytes) -> tuple[bytes, list[str]]:
        keys = _keys_of(key, message)
        for part, name in enumerate(keys[1:], 1):
            self.store.set(name, message[part * _PART_BYTES : (part + 1) * _PART_BYTES])  # type: ignore[arg-type]
        return len(keys).to_bytes(4, "little") + message[:_PART_BYTES], keys

    def _joined(self, key: str, first: bytes) -> bytes:
        parts = range(1, int.from_bytes(first[:4], "little"))
        return b"".join([first[4:], *(self.store.get(f"{key}+{part}") for part in parts)])


class StoreClient:
    """One rank's access to the key-value store, with a deadline on every request.

    A request blocks while the store's host is frozen, so it runs on a thread that the caller can abandon. Each thread
    has a connection of its own, so one that waits holds up neither another call nor the training.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, session: str = "") -> None:
        self.rank, self.size = rank, size
        self.session = session
        """A random name that all ranks share, under which their keys lie. Empty until they have joined."""
        self._store = store
        self._broken_by: str | None = None
        self._idle: deque[_Jobs] = deque()

    def apart(self, session: str) -> StoreClient:
        """Another client, under a name that the ranks have agreed on, whose failures do not break this one."""
        return StoreClient(self._store, self.rank, self.size, session)

    def own_store(self, name: str) -> dist.Store:
        """The keys under a name, for a library that may block on them."""
        return dist.PrefixStore(f"ckpt/{self.session}/{name}", _connect(self._store))

    def submit(self, work: Callable[[Connection], T]) -> Future[T]:
        future: Future[T] = Future()
        try:
            jobs = self._idle.pop()
        except IndexError:
            jobs = queue.SimpleQueue()
            start_thread("ckpt-store", functools.partial(_serve, self._store, jobs, self._idle))
        jobs.put((work, f"ckpt/{self.session}", future))
        return future

    def call(self, work: Callable[[Connection], T], timeout: float, waits: float = 0.0) -> T:
        """Run `work` and return its result. It has `waits` seconds to wait for other ranks, and `timeout` more."""
        patience = waits + max(timeout, 1.0)
        try:
            return self.submit(work).result(None if patience == math.inf else patience)
        except (TimeoutError, RuntimeError) as error:
            raise StoreLostError.because(str(error).partition("\n")[0] or f"no answer in {patience:g} s") from error

    def join(self, what: str, timeout: float) -> None:
        """Agree on a session that no earlier life of this job has used, since a store can outlive a restart."""
        if self._broken_by is not None:
            raise MissingRankError(
                f"The ranks may be out of step since an earlier call, so {what} is refused. Restart the job, or call "
                f"ckpt.release() on every rank. That call failed with: {self._broken_by}"
            )
        if not self.session:
            meet = self._find_session if self.rank else self._open_session
            session, absent = self.call(lambda connection: meet(connection, timeout), timeout, timeout)
            if not session:
                if self.rank == 0:  # It may host the store, which the others need to learn who is missing.
                    time.sleep(min(timeout / 2, _LINGER))
                raise MissingRankError(missing_message(absent or [0], what, timeout))
            self.session = session

    def mark_broken(self, reason: str) -> None:
        """Refuse further calls. A rank that skipped one looks like a late one, and would pair its next with ours."""
        if self._broken_by is None:
            self._broken_by = reason
            if self.session:
                self.submit(lambda connection: connection.store.set("broken", "1"))

    def start_afresh_if_broken(self) -> bool:
        """Forget the session if any rank has marked it broken, so that the next call opens a new one. True if so."""
        if self.session and self._broken_by is None:
            try:
                if not self.call(lambda connection: connection.store.check(["broken"]), 10.0):
                    return False
            except StoreLostError:  # The job is ending, and the store's host has left first.
                return False
        self.session, self._broken_by = "", None
        return True

    def close(self) -> None:
        """End the threads that are idle. The next call starts another."""
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _open_session(self, connection: Connection, timeout: float) -> tuple[str, list[int]]:
        """Rank 0's side of `join`. Each start of the job has a number, and ranks that wait in the last are moved on."""
        life = connection.store.add("lives", 1)
        connection.propose(f"{life - 1}/session", b"")
        for number in (life - 1, life):
            connection.store.set(f"{number}/open", "1")
        if not connection.wait([f"{life}/{rank}" for rank in range(1, self.size)], timeout):
            return "", self._absent(connection, life, timeout)
        connection.put(f"{life}/session", (session := secrets.token_hex(8)).encode())
        return session, []

    def _find_session(self, connection: Connection, timeout: float) -> tuple[str, list[int]]:
        life, deadline = max(connection.store.add("lives", 0), 1), time.monotonic() + timeout
        while connection.wait([f"{life}/open"], deadline - time.monotonic()):
            if connection.store.add(f"{life}/{self.rank}", 1) == 1:  # Otherwise an earlier life of this rank was here.
                if (found := connection.get([f"{life}/session"], deadline - time.monotonic())) is None:
                    return "", self._absent(connection, life, timeout)
                if found[0]:
                    return found[0].decode(), []
            life += 1
        return "", []

    def _absent(self, connection: Connection, life: int, timeout: float) -> list[int]:
        """The ranks other than rank 0 that have not come. One rank looks for all."""

        def search() -> bytes:
            positions = connection.absent([f"{life}/{rank}" for rank in range(1, self.size)])
            return json.dumps(rank_ranges(position + 1 for position in positions)).encode()

        found = search() if self.rank == 0 else connection.once(f"{life}/absent", search, time_to_search(timeout))
        return [rank for span in json.loads(found or "[]") for rank in range(*span) if rank != self.rank]


def time_to_search(timeout: float) -> float:
    """How long a rank waits for the one that looks for the missing ranks, which may die too."""
    return min(max(timeout, 1.0) / 2, 30.0)


def missing_message(ranks: Sequence[int], what: str, timeout: float) -> str:
    return (
        f"No answer from {name_ranks(ranks)} within {timeout:g} s during {what}. A rank that is silent has died, is "
        "stalled or did not make this call: see its log. If it is only slow, raise timeout=."
    )


def _keys_of(key: str, message: bytes) -> list[str]:
    return [key, *(f"{key}+{part}" for part in range(1, -(-len(message) // _PART_BYTES)))]


def _is_tcp(store: dist.Store) -> bool:
    return _is_tcp(store.underlying_store) if isinstance(store, dist.PrefixStore) else isinstance(store, dist.TCPStore)


def _connect(store: dist.Store) -> dist.Store:
    return store.clone() if _is_tcp(store) else store  # type: ignore[attr-defined]


def _serve(store: dist.Store, jobs: _Jobs, idle: deque[_Jobs]) -> None:
    connect, notifies = functools.cache(functools.partial(_connect, store)), _is_tcp(store)

    def run(work: Callable[[Connection], T], prefix: str) -> T:
        try:
            return work(Connection(connect(), prefix, notifies))
        finally:
            idle.append(jobs)  # Before the caller has its result, so that its next call finds this thread.

    while job := jobs.get():
        settle(job[2], functools.partial(run, *job[:2]))
        del job
