"""Holds back the background copy of an overlapped snapshot, so that a test decides what happens meanwhile."""

import contextlib
import threading
from unittest import mock

from ckpt.distributed.stager import StagedCopies


class Gate:
    def __init__(self):
        self._passes = threading.Semaphore(0)
        self.copied = []
        """The number of bytes in each background copy that has ended."""

    def let_one_through(self):
        self._passes.release()

    def hold(self, copies, finish):
        assert self._passes.acquire(timeout=60), "the copy was never let through"
        finish(copies)
        self.copied.append(sum(slot.nbytes for slot in copies.slots))


@contextlib.contextmanager
def held_copies():
    gate, finish = Gate(), StagedCopies.finish

    def held(copies):
        return finish(copies) if threading.current_thread() is threading.main_thread() else gate.hold(copies, finish)

    with mock.patch.object(StagedCopies, "finish", held):
        yield gate
