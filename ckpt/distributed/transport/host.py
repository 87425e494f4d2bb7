"""Memory that the ranks of one host share.

It is an anonymous file, which the host's first rank hands to the others over a socket that has no path. So the size of
/dev/shm does not matter, and nothing is left behind, however the ranks end.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import mmap
import os
import secrets
import socket
import struct
import time
from pathlib import Path
from typing import Self

import torch
import xxhash

from ckpt.core.buffers import page_buffer
from ckpt.core.errors import TransferError
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.transport.group import patience

_log = logging.getLogger("ckpt")
_CLOSE_ON_EXEC = 1
_CREDENTIALS = struct.Struct("iII")  # The process, the user and the group.


def host_name() -> str:
    """A name that processes have in common if they can share memory: one user, kernel and network namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = os.stat("/proc/self/ns/net").st_ino
    except OSError:  # Not Linux.
        return secrets.token_hex(8)
    return xxhash.xxh3_64_hexdigest(repr((socket.gethostname(), boot, network, os.geteuid())).encode())


class Host:
    """The ranks on this one's host. All ranks of the call make it together, and then call `share`."""

    def __init__(self, ranks: Coordinator) -> None:
        self._ranks = ranks
        self._peers: dict[int, socket.socket] = {}
        self._sockets = contextlib.ExitStack()
        _, self.members = ranks.scatter("finding the hosts", host_name(), _by_host)
        self._is_first = ranks.rank == self.members[0]
        self._address = f"\0ckpt-{ranks.unique_name()}-{self.members[0]}"
        self._shared: mmap.mmap | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if error is not None and self._shared is not None:  # The call fails on all ranks, and the error keeps views.
            with contextlib.suppress(OSError):
                self._shared.madvise(mmap.MADV_REMOVE)

    def share(self, size: int) -> torch.Tensor | None:
        """A row of bytes that the host's ranks all see. None, on all ranks of the call, if any host cannot have one."""
        memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        for step in (self._listen, self._call, functools.partial(self._map, size)):
            problem = ""
            try:
                if size and (mapped := step()) is not None:
                    memory = torch.frombuffer(mapped, dtype=torch.uint8)
            except (OSError, AttributeError) as error:  # A C library from before 2018 lacks memfd_create.
                problem = f"rank {self._ranks.rank}: {error}"
                self.close()
            if problem := self._ranks.decide("sharing memory", problem, lambda each: next(filter(None, each), "")):
                if self._ranks.rank == 0:
                    _log.info("The ranks cannot share memory (%s), so they use the network.", problem)
                return None
        return memory

    def barrier(self) -> None:
        """Wait for the host's other ranks. One that has failed or died is noticed at once."""
        deadline = time.monotonic() + patience(self._ranks.timeout)
        for step in (_hear, _tell) if self._is_first else (_tell, _hear):
            for rank, peer in self._peers.items():
                try:
                    peer.settimeout(max(deadline - time.monotonic(), 0.01))
                    step(peer)
                except OSError as error:
                    raise TransferError(f"The exchange with rank {rank} failed: {error}. Check its log.") from error

    def close(self) -> None:
        self._peers.clear()
        self._sockets.close()

    def _listen(self) -> None:
        if self._is_first and len(self.members) > 1:
            self._listener = self._own(socket.socket(socket.AF_UNIX))
            self._listener.bind(self._address)
            self._listener.listen(len(self.members))

    def _call(self) -> None:
        if not self._is_first:
            peer = self._peers[self.members[0]] = self._own(socket.socket(socket.AF_UNIX))
            peer.connect(self._address)
            _check_user(peer)
            peer.sendall(self._ranks.rank.to_bytes(4, "little"), socket.MSG_NOSIGNAL)

    def _map(self, size: int) -> mmap.mmap:
        if len(self.members) == 1:
            return page_buffer(size)
        with contextlib.ExitStack() as descriptors:
            if self._is_first:
                for _ in self.members[1:]:
                    _check_user(peer := self._own(self._listener.accept()[0]))
                    self._peers[int.from_bytes(peer.recv(4), "little")] = peer
                descriptors.callback(os.close, descriptor := _anonymous_file())
                os.posix_fallocate(descriptor, 0, size)  # A shortage is an error here, and would be a SIGBUS later.
                for peer in self._peers.values():
                    socket.send_fds(peer, [b"."], [descriptor])
            elif received := socket.recv_fds(self._peers[self.members[0]], 1, 1)[1]:
                descriptors.callback(os.close, descriptor := received[0])
            else:
                raise ConnectionError("the host's first rank has sent no memory")
            self._shared = mmap.mmap(descriptor, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            return self._shared

    def _own(self, end: socket.socket) -> socket.socket:
        self._sockets.enter_context(end).settimeout(patience(self._ranks.timeout))
        return end


def _anonymous_file() -> int:
    """A new file in memory. This calls the C library, since conda's builds of Python have no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"ckpt", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _by_host(names: list[str]) -> tuple[None, list[list[int]]]:
    hosts: dict[str, list[int]] = {}
    for rank, name in enumerate(names):
        hosts.setdefault(name, []).append(rank)
    return None, [hosts[name] for name in names]


def _check_user(peer: socket.socket) -> None:
    """Refuse a peer of another user. A socket without a path has no permissions, so anyone could connect to it."""
    _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        raise PermissionError(f"a process of the user {user} is at the other end")


def _tell(peer: socket.socket) -> None:
    peer.sendall(b".", socket.MSG_NOSIGNAL)


def _hear(peer: socket.socket) -> None:
    if not peer.recv(1):
        raise ConnectionError("it has stopped")
