"""Torch's key-value store, with a deadline on every call and no limit on a message's size."""

from __future__ import annotations

import functools
import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from ckpt.core.compat.threads import start_thread
from ckpt.core.errors import MissingRankError, name_ranks

T = TypeVar("T")

_PART_BYTES = 4 << 20  # TCPStore refuses values of 8 MiB and more.
_Job = tuple[Callable[[], Any], "Future[Any]"]


class Mailbox:
    """One rank's access to its group's store.

    A store call blocks for as long as the store's host is frozen, so calls run on a thread that the caller can
    abandon. Waiting is done by polling: a blocking `wait` would lock the connection that training shares with us.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._root = dist.PrefixStore("ckpt", store)
        self._store: dist.Store = self._root
        self._joined = False
        self._broken_by: str | None = None
        self._jobs: queue.SimpleQueue[_Job | None] | None = None
        self._starting = threading.Lock()

    def apart(self, name: str) -> Mailbox:
        """Another mailbox for the same ranks, whose failures do not break this one."""
        return Mailbox(dist.PrefixStore(name, self._root), self.rank, self.size)

    def submit(self, call: Callable[[dist.Store], T]) -> Future[T]:
        future: Future[T] = Future()
        store = self._store
        with self._starting:
            if self._jobs is None:
                self._jobs = queue.SimpleQueue()
                start_thread("ckpt-store", functools.partial(_serve, self._jobs))
            self._jobs.put((lambda: call(store), future))
        return future

    def result(self, future: Future[T], timeout: float) -> T:
        try:
            return future.result(timeout)
        except (TimeoutError, RuntimeError) as error:
            reason = str(error).partition("\n")[0] or f"no answer in {timeout:g} s"
            raise MissingRankError(
                f"Lost the job's key-value store ({reason}). Its host, rank 0 or rank 0's torchrun agent, has died "
                "or is stalled. Restart the job."
            ) from error

    def call(self, call: Callable[[dist.Store], T], timeout: float) -> T:
        return self.result(self.submit(call), timeout)

    def poll(self, ready: Callable[[dist.Store], object], timeout: float) -> bool:
        """Whether `ready` came true in time."""
        start = time.monotonic()
        longest_pause = 0.01 * (1 + self.size // 128)
        while not self.call(ready, max(timeout, 1.0)):
            waited = time.monotonic() - start
            if waited > timeout:
                return False
            time.sleep(min(0.0001 + waited / 20, longest_pause))
        return True

    def join(self, what: str, timeout: float) -> None:
        """Move to keys that no earlier life of this job has used: a store can outlive a restart."""
        if self._broken_by is not None:
            raise MissingRankError(
                f"The ranks may be out of step since an earlier call, so {what} is refused. Restart the job, or call "
                f"ckpt.release() on every rank. That call failed with: {self._broken_by}"
            )
        if self._joined:
            return
        session, fresh = "", False

        def arrive(store: dist.Store) -> bool:
            nonlocal session, fresh
            if not store.check(["session"]):
                return False
            if (current := store.get("session").decode()) != session:
                session, fresh = current, store.add(f"{current}/{self.rank}", 1) == 1
            if self.rank == 0 and store.check([f"{session}/{rank}" for rank in range(self.size)]):
                store.set(f"{session}/ready", "1")
            return fresh and store.check([f"{session}/ready"])

        def absent(store: dist.Store) -> list[int]:
            return [r for r in range(self.size) if not store.check([f"{session}/{r}"])] if fresh else []

        if self.rank == 0:
            self.call(lambda store: store.set("session", secrets.token_hex(6)), timeout)
        if not self.poll(arrive, timeout):
            missing = self.call(absent, timeout) or [0]
            raise MissingRankError(missing_message(missing, what, timeout))
        self._store, self._joined = dist.PrefixStore(session, self._root), True

    def mark_broken(self, reason: str) -> None:
        """A rank that skipped a call cannot be told from one that is late, and must not pair its next with ours."""
        if self._broken_by is None:
            self._broken_by = reason
            if self._joined:
                self.submit(lambda store: store.set("broken", "1"))

    def start_afresh_if_broken(self) -> bool:
        if self._joined and self._broken_by is None:
            try:
                if not self.call(lambda store: store.check(["broken"]), 10.0):
                    return False
            except MissingRankError:  # The job is ending, and the store's host has left first.
                return False
        self._store, self._joined, self._broken_by = self._root, False, None
        return True

    def close(self) -> None:
        """End the thread. The next call starts another."""
        with self._starting:
            if self._jobs is not None:
                self._jobs.put(None)
                self._jobs = None


def missing_message(ranks: Sequence[int], what: str, timeout: float) -> str:
    return (
        f"No answer from {name_ranks(ranks)} within {timeout:g} s during {what}. A rank that is silent has died, is "
        "stalled or did not make this call: see its log. If it is only slow, raise timeout=."
    )


def put(store: dist.Store, key: str, message: bytes) -> list[str]:
    """Store a message so that it appears all at once, and return the keys that it took."""
    parts = [message[start : start + _PART_BYTES] for start in range(0, len(message), _PART_BYTES)] or [b""]
    keys = [key, *(f"{key}+{i}" for i in range(1, len(parts)))]
    parts[0] = len(parts).to_bytes(4, "little") + parts[0]
    for name, part in reversed(list(zip(keys, parts, strict=True))):
        store.set(name, part)  # type: ignore[arg-type]
    return keys


def fetch(store: dist.Store, keys: Sequence[str]) -> list[bytes]:
    """Messages that are known to be there."""
    messages = []
    for start in range(0, len(keys), 256):
        batch = list(keys[start : start + 256])
        for key, first in zip(batch, store.multi_get(batch), strict=True):
            rest = [store.get(f"{key}+{i}") for i in range(1, int.from_bytes(first[:4], "little"))]
            messages.append(b"".join([first[4:], *rest]))
    return messages


def _serve(jobs: queue.SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        call, future = job
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        del job, call, future
