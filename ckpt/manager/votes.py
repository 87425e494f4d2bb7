"""The vote that each step takes on whether to save or stop.

A vote is cast at the end of one step and counted at the end of the next. By then the training's own collectives
have made sure that all votes are in, so no rank waits, and no device is synchronised.
"""

from __future__ import annotations

import atexit
import contextlib
from concurrent.futures import Future, wait
from typing import NamedTuple

import torch.distributed as dist

from ckpt.core.errors import MissingRankError
from ckpt.core.mailbox import Mailbox, missing_message

_FIELD = 1 << 21  # One counter holds three numbers: the ranks that voted, that want to save, that want to stop.


class Wish(NamedTuple):
    save: bool = False
    stop: bool = False


class Votes:
    def __init__(self, mailbox: Mailbox, name: str, timeout: float) -> None:
        self._mailbox, self._name, self._timeout = mailbox, name, timeout
        self._number = 0
        self._cast: Future[int] | None = None
        atexit.register(self._linger)

    def cast(self, wish: Wish) -> None:
        self._number += 1
        number, rank = self._number, self._mailbox.rank

        def post(store: dist.Store) -> int:
            store.set(f"{self._name}/rank/{rank}", str(number))
            if rank == 0 and number > 2:  # Every rank has cast the last vote, and so has counted the one before.
                store.delete_key(f"{self._name}/{number - 2}")
            return store.add(f"{self._name}/{number}", 1 + _FIELD * wish.save + _FIELD**2 * wish.stop)

        self._cast = self._mailbox.submit(post)

    def count(self) -> Wish:
        """What any rank wished for in the last vote."""
        if self._cast is None:
            return Wish()
        timeout = self._timeout
        total = self._mailbox.result(self._cast, timeout)

        def complete(store: dist.Store) -> bool:
            nonlocal total
            total = store.add(f"{self._name}/{self._number}", 0)
            return total % _FIELD == self._mailbox.size

        if total % _FIELD != self._mailbox.size and not self._mailbox.poll(complete, timeout):
            message = missing_message(self._mailbox.call(self._absent, timeout) or [0], "manager.step()", timeout)
            self._mailbox.mark_broken(message)
            raise MissingRankError(message)
        return Wish(save=total // _FIELD % _FIELD > 0, stop=total // _FIELD**2 > 0)

    def close(self) -> None:
        atexit.unregister(self._linger)
        if self._cast is not None:
            wait([self._cast], 5.0)

    def _linger(self) -> None:
        """Without `close`, the store's host could exit while the others are still at their last step."""
        with contextlib.suppress(MissingRankError):
            if self._cast is not None:
                self._mailbox.result(self._cast, 5.0)
                key, size = f"{self._name}/{self._number}", self._mailbox.size
                if self._mailbox.rank == 0:
                    self._mailbox.poll(lambda store: store.add(key, 0) % _FIELD == size, min(self._timeout, 5.0))

    def _absent(self, store: dist.Store) -> list[int]:
        keys = {rank: f"{self._name}/rank/{rank}" for rank in range(self._mailbox.size)}
        return [rank for rank, key in keys.items() if not store.check([key]) or int(store.get(key)) < self._number]
