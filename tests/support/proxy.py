"""An HTTP proxy on loopback that counts what passes, and spoils the requests that it is told to."""

import contextlib
import http.client
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ERRORS = {
    "500": (500, "InternalError"),
    "503": (503, "SlowDown"),
    "429": (429, "TooManyRequests"),
    "400 timeout": (400, "RequestTimeout"),
    "403": (403, "AccessDenied"),
    "408": (408, "RequestTimeout"),
    "405": (405, "MethodNotAllowed"),
    "501": (501, "NotImplemented"),
    "412": (412, "PreconditionFailed"),
    "expired": (400, "ExpiredToken"),
}
_PAGES = {"502 page": 502, "404 page": 404, "200 page": 200}

TRANSIENT_FAULTS = ("500", "503", "429", "400 timeout", "502 page", "reset", "stall", "lost reply", "short body")


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    client_port: int
    reply_bytes: int = 0


class Proxy(ThreadingHTTPServer):
    """`fault` names what to do with a request: None to pass it on, or one of the faults that `_Handler` knows."""

    request_queue_size = 256

    def __init__(self, upstream_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.fault: Callable[[Request], str | None] = lambda request: None
        self.closing = threading.Event()

    def spoil(self, fault: str, matches: Callable[[Request], bool] = lambda request: True, times: int = 1) -> list[str]:
        """Spoil the next requests that match, and return the list of the faults that are yet to happen."""
        pending, lock = [fault] * times, threading.Lock()

        def choose(request: Request) -> str | None:
            with lock:
                return pending.pop() if pending and matches(request) else None

        self.fault = choose
        return pending

    def fetched(self) -> int:
        """The bytes in the bodies of all replies to a GET."""
        return sum(request.reply_bytes for request in self.requests if request.method == "GET")


@contextlib.contextmanager
def proxy_to(upstream_port: int) -> Iterator[Proxy]:
    with Proxy(upstream_port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):  # Clients hang up on purpose.
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _serve(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.client_address[1])
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if fault == "stall":  # Before the body is read, so that a large upload stalls in mid-flight.
            return self._stall()
        if fault == "reset":
            return self._reset()
        size = int(headers.get("content-length", 0))
        if len(body := self.rfile.read(size)) < size:
            return self._reset()
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            # Like S3's own, the message quotes the request.
            text = f"<Error><Code>{code}</Code><Message>Refused {headers.get('authorization')}</Message></Error>"
            return self._reply(status, {}, text.encode())
        if fault in _PAGES:
            return self._reply(_PAGES[fault], {}, b"<html><body>This is not S3.</body></html>")
        if fault == "error in a 200":
            return self._reply(200, {}, b"<Error><Code>InternalError</Code><Message>Try again</Message></Error>")

        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        request.reply_bytes = len(data)
        if fault == "lost reply" or (fault == "short body" and not data):
            return self._reset()
        dropped = ("transfer-encoding", "connection")
        passed = {name.lower(): value for name, value in response.getheaders() if name.lower() not in dropped}
        self._reply(response.status, passed, data, len(data) // 2 if fault else None)
        if fault == "stalled body":
            self._stall()
        self.close_connection |= fault is not None
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _reply(self, status: int, headers: dict[str, str], body: bytes, cut: int | None = None) -> None:
        self.send_response_only(status)
        for name, value in ({"content-length": str(len(body))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])

    def _stall(self) -> None:
        self.server.closing.wait()
        self.close_connection = True

    def _reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True
