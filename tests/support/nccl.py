"""A stand-in for NCCL on the simulated accelerator: its rules and its failures, over gloo.

Its rules: it takes dense tensors of its own device only; no two ranks have the same device; it has no tags; operations
run one after another, each after the work that was on the launching thread's stream. Its failures: making a
communicator, the first collective and the first message to a peer block the launching thread until the other side does
the same; a sync of the device waits for what has been launched; nothing tells a rank that its peer has died; and a
`wait` that runs out of time poisons the group, and would end the process.
"""

import contextlib
import queue
import threading
import time
import weakref
from concurrent import futures
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from ckpt.core.compat.backends import new_gloo
from tests.support import accelerator


@dataclass
class Usage:
    """What this rank has done with NCCL."""

    open: int = 0
    made: int = 0
    peers: set = field(default_factory=set)
    received: int = 0
    """Bytes, in messages between two ranks."""
    collectives: list = field(default_factory=list)
    """For each, its name and the thread that launched it."""
    is_poisoned: bool = False
    stalls_at: str | None = None
    """Set it to "create", "connect" or "run" to have this rank block there until the communicator is aborted."""


usage, _groups = Usage(), weakref.WeakSet()


def install(with_gloo=False):
    """Make the job's groups pass for NCCL ones, or for ones with gloo for the CPU and NCCL for the device."""
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.get_backend_config = lambda group=None: "cpu:gloo," * with_gloo + f"{accelerator.TYPE}:nccl"

    def synchronize(device=None, wait_for_streams=torch.accelerator.synchronize):
        futures.wait([work.result for group in list(_groups) for work in group._works])
        wait_for_streams(device)

    torch.accelerator.synchronize = synchronize
    return usage


class Work:
    def __init__(self):
        self.result = futures.Future()

    def finish(self):
        with contextlib.suppress(futures.InvalidStateError):
            self.result.set_result(True)

    def is_completed(self):
        return self.result.done()

    def wait(self, timeout=None):
        """Without a timeout, the real one makes the caller's stream wait. That would hang with a peer that is lost."""
        assert timeout or self.result.done(), "a stream waits for NCCL with no deadline"
        if not futures.wait([self.result], timeout and timeout.total_seconds()).done:
            usage.is_poisoned = True
            raise dist.DistBackendError("NCCL communicator was aborted")
        return self.result.result()


class ProcessGroupNCCL:
    supports_coalescing = True

    class Options:
        def __init__(self):
            self.config, self._timeout = SimpleNamespace(blocking=1), timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        assert (options.config.blocking == 0) == (torch.__version__ >= "2.11"), "the other mode can hang"
        assert options._timeout > timedelta(days=1), "the watchdog would end the process"
        self._store, self._rank, self._size, self._works = store, rank, size, []
        _groups.add(self)
        self._aborted, self._jobs, self._batch, self._connected = threading.Event(), queue.SimpleQueue(), None, set()

    def eager_connect_single_device(self, device):
        self._device, self._gloo = (
            device,
            new_gloo(dist.PrefixStore("gloo", self._store.clone()), self._rank, self._size),
        )
        self._stall("create")
        self._store.set(f"device/{self._rank}", str(device))
        self._block_until([f"device/{rank}" for rank in range(self._size)])
        if len({self._store.get(f"device/{rank}") for rank in range(self._size)}) < self._size:
            raise dist.DistBackendError("Duplicate GPU detected")
        threading.Thread(target=self._run, daemon=True).start()
        usage.open, usage.made = usage.open + 1, usage.made + 1

    def _start_coalescing(self):
        self._batch = []

    def send(self, tensors, peer, tag):
        self._batch.append(("send", tensors[0], peer))

    def recv(self, tensors, peer, tag):
        usage.received += tensors[0].nbytes
        self._batch.append(("recv", tensors[0], peer))

    def _end_coalescing(self):
        batch, self._batch = self._batch, None
        if fresh := {peer for _, _, peer in batch} - self._connected:
            self._stall("connect")
            for peer in fresh:
                self._store.set(f"link/{self._rank}/{peer}", "")
            self._block_until([f"link/{peer}/{self._rank}" for peer in fresh])
            self._connected |= fresh
            usage.peers |= fresh

        def run(*rows):
            return [getattr(self._gloo, name)([row], peer, 0) for (name, _, peer), row in zip(batch, rows, strict=True)]

        return self._launch([tensor for _, tensor, _ in batch], run)

    def broadcast(self, tensors, options):
        self._note_collective("broadcast")
        return self._launch(tensors, lambda row: [self._gloo.broadcast(row, options.rootRank)])

    def _allgather_base(self, rows, own):
        self._note_collective("all_gather")
        assert rows.numel() == self._size * own.numel()
        return self._launch([rows, own], lambda rows, own: [self._gloo._allgather_base(rows, own.clone())])

    def shutdown(self):
        self._aborted.set()
        self._jobs.put(None)
        for work in self._works:  # Its kernel ends, and nothing shows that it has not done its job.
            work.finish()
        usage.open -= 1

    abort = shutdown

    def _note_collective(self, name):
        if "collectives" not in self._connected:
            self._stall("connect")
            self._store.set(f"collectives/{self._rank}", "")
            self._block_until([f"collectives/{rank}" for rank in range(self._size)])
            self._connected.add("collectives")
        usage.collectives.append((name, threading.current_thread()))

    def _launch(self, tensors, run):
        assert all(t.device == self._device and t.is_contiguous() for t in tensors), "dense tensors of its device only"
        assert torch.accelerator.current_device_index() == self._device.index
        ready, work = accelerator.current_stream(self._device).record_event(), Work()
        self._jobs.put((ready.run, [accelerator.host_of(tensor) for tensor in tensors], run, work))
        self._works.append(work)
        return work

    def _run(self):
        accelerator.set_device_index(self._device)
        while job := self._jobs.get():
            wait_for_stream, rows, run, work = job
            with contextlib.suppress(RuntimeError):  # Then it never completes.
                self._stall("run")
                wait_for_stream()
                for part in run(*rows):
                    part.wait()
                work.finish()

    def _stall(self, point):
        if usage.stalls_at == point:
            self._aborted.wait()
            raise dist.DistBackendError("NCCL communicator was aborted")

    def _block_until(self, keys):
        while not self._store.check(keys):
            if self._aborted.is_set():
                raise dist.DistBackendError("NCCL communicator was aborted")
            time.sleep(0.005)
