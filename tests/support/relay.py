"""A TCP relay on loopback in front of a real TCPStore, which counts the store's replies."""

import contextlib
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    """A reply is whatever the store sends in one go. A client waits for each, so they do not run together."""

    daemon_threads = True

    def __init__(self, store_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.store_port, self.port, self.replies, self.requests = store_port, self.server_address[1], [], []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.store_port)) as store:
            threading.Thread(target=_pump, args=(store, self.request, self.server.replies), daemon=True).start()
            _pump(self.request, store, self.server.requests)


def _pump(source, target, passed):
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            passed.append(data)
            target.sendall(data)
