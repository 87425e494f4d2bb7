"""Hundreds of ranks as threads of one process, on one real TCPStore, with a count of what each asks of it.

A thin rank has its own connections and runs ckpt's own code. Its process group has no backend, and so sends no tensors.
"""

import contextlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist

from ckpt.distributed.context import context_for
from ckpt.distributed.store_client import StoreClient
from tests.support.ranks import run_ranks


class Traffic(NamedTuple):
    operations: int
    nbytes: int
    """Of the keys and values, in both directions."""


class ThinRank:
    def __init__(self, store, rank, size, barrier, numbers):
        self.rank, self.size, self.traffic = rank, size, {}
        self.group, self._barrier, self._sizes = dist.ProcessGroup(rank, size), barrier, []
        world = dist.distributed_c10d._world
        world.pg_map[self.group], world.pg_group_ranks[self.group] = ("thin", store), numbers
        self.context = context_for(self.group)
        self.context.client = _CountingClient(store, rank, size, "", self._sizes)

    def wait_for_all(self):
        """In place of the training's collectives."""
        self._barrier.wait(100)

    @contextlib.contextmanager
    def counting(self, name):
        """All ranks enter this block together. What this one asks of the store in it becomes `traffic[name]`."""
        self.wait_for_all()
        self._sizes.clear()
        self.wait_for_all()
        yield
        self.wait_for_all()
        self.traffic[name] = Traffic(len(self._sizes), sum(self._sizes))


def run_thin_ranks(size, function, *args):
    """Call `function(rank, *args)` for each ThinRank, in a fresh process. Returns each count's traffic, by rank."""

    def launch():
        sys.setswitchinterval(1)  # Each thread that waits for the interpreter's lock wakes up once in this interval.
        store, barrier = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), threading.Barrier(size)
        numbers = {number: number for number in range(size)}
        ranks = [ThinRank(store, number, size, barrier, numbers) for number in numbers]
        pool = ThreadPoolExecutor(size)  # It is not waited for, so that the first failure ends the process.
        for outcome in as_completed([pool.submit(function, rank, *args) for rank in ranks]):
            outcome.result()
        return {name: [rank.traffic[name] for rank in ranks] for name in ranks[0].traffic}

    # Torch looks up the host name of each connection. Hundreds of such queries stall, so the resolver is not asked.
    with mock.patch.dict(os.environ, RES_OPTIONS="attempts:0"):
        return run_ranks(1, launch, timeout=300)[0]


class _CountingClient(StoreClient):
    def __init__(self, store, rank, size, session, sizes):
        super().__init__(store, rank, size, session)
        self._sizes = sizes

    def apart(self, session):
        return _CountingClient(self._store, self.rank, self.size, session, self._sizes)

    def submit(self, work):
        def counted(connection):
            connection.store = _CountingStore(connection.store, self._sizes)
            return work(connection)

        return super().submit(counted)


class _CountingStore:
    """Adds the size of each operation to a list, once it has ended."""

    def __init__(self, store, sizes):
        self._store, self._sizes, self.set_timeout = store, sizes, store.set_timeout

    def __getattr__(self, name):
        def operation(*args):
            result = None
            try:
                return (result := getattr(self._store, name)(*args))
            finally:
                self._sizes.append(_size_of([*args, result]))

        return operation


def _size_of(item):
    return sum(map(_size_of, item)) if isinstance(item, list) else len(item) if isinstance(item, str | bytes) else 0
