"""A TCP relay on loopback that makes an HTTP server behave like a cloud's: far away, and slow on each connection."""

import contextlib
import itertools
import multiprocessing
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

_METHODS = (b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")
_CHUNK_BYTES = 128 << 10


@dataclass(frozen=True)
class Link:
    rate: float = 4e6
    """Bytes a second, on each connection and in each direction."""
    delay: float = 0.03
    """Seconds, before each request."""
    slow_every: int = 0
    """One request in so many has ten times the delay and a tenth of the rate."""


@contextlib.contextmanager
def relay_to(port: int, link: Link) -> Iterator[int]:
    """Yields the relay's port. It is a process of its own, so that its threads do not hold up the caller's."""
    with _Relay(("127.0.0.1", 0), _Handler) as relay:
        relay.upstream, relay.link, relay.numbers = port, link, itertools.count(1)
        process = multiprocessing.get_context("fork").Process(target=relay.serve_forever, daemon=True)
        process.start()
        try:
            yield relay.server_address[1]
        finally:
            process.kill()
            process.join()


class _Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512
    upstream: int
    link: Link
    numbers: Iterator[int]

    def server_bind(self) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _CHUNK_BYTES)  # A network holds no megabytes.
        super().server_bind()


class _Handler(socketserver.BaseRequestHandler):
    server: _Relay
    slowness = 1

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            threading.Thread(target=self._pump, args=(upstream, self.request), daemon=True).start()
            self._pump(self.request, upstream)

    def _pump(self, source: socket.socket, target: socket.socket) -> None:
        link, due = self.server.link, 0.0
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(_CHUNK_BYTES // self.slowness):
                if source is self.request and data.startswith(_METHODS):
                    self.slowness = 10 if link.slow_every and next(self.server.numbers) % link.slow_every == 0 else 1
                    time.sleep(link.delay * self.slowness)
                # A sleep that overran is made up for, but a connection that was idle has saved nothing up.
                now = time.monotonic()
                due = (due if now - due < link.delay else now) + len(data) * self.slowness / link.rate
                time.sleep(max(due - now, 0))
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
