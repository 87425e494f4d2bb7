"""A stand-in for Alibaba's OSS on loopback, with the rules for ranges, appends and overwrites that its manual gives."""

import contextlib
import re
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET = "checkpoints"


@contextlib.contextmanager
def serve():
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.lock = {}, threading.Lock()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        key, query = unquote(url.path).removeprefix(f"/{BUCKET}/"), dict(parse_qsl(url.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, headers, reply = self._answer(self.server.objects, key, query, body)
        self.send_response(status)
        for name, value in {"Content-Length": len(reply), "ETag": '"0"', **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _answer(self, objects, key, query, body):
        data, modified = objects.get(key, (None, 0))
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, {}, b""
        if self.command == "PUT":
            if data is not None and self.headers["x-oss-forbid-overwrite"] == "true":
                return _error(409, "FileAlreadyExists")
            objects[key] = body, time.time()
            return 200, {}, b""
        if self.command == "POST":
            if int(query["position"]) != len(data or b""):
                return _error(409, "PositionNotEqualToLength", {"x-oss-next-append-position": len(data or b"")})
            objects[key] = (data or b"") + body, time.time()
            return 200, {"x-oss-next-append-position": len(objects[key][0])}, b""
        if not key:
            return 200, {}, _listing(objects, query.get("prefix", ""), query.get("delimiter", ""))
        if data is None:
            return _error(404, "NoSuchKey")
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, last, is_standard = *map(int, span.groups()), self.headers["x-oss-range-behavior"] == "standard"
            if is_standard and start >= len(data):
                return _error(416, "InvalidRange")
            if is_standard or last < len(data):  # Any other range is ignored.
                return 206, {}, data[start : last + 1]
        return 200, {"Last-Modified": formatdate(modified, usegmt=True)}, data


def _error(status, code, headers=None):
    return status, headers or {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


def _listing(objects, prefix, delimiter):
    entries = set()
    for key, (data, modified) in objects.items():
        folder, is_inside, _ = key.removeprefix(prefix).partition(delimiter or "\0")
        if key.startswith(prefix) and is_inside:
            entries.add(f"<CommonPrefixes><Prefix>{quote(prefix + folder)}/</Prefix></CommonPrefixes>")
        elif key.startswith(prefix):
            when = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(modified))
            entries.add(
                f"<Contents><Key>{quote(key)}</Key><LastModified>{when}</LastModified><ETag>0</ETag><Type>Normal</Type>"
                f"<Size>{len(data)}</Size><StorageClass>Standard</StorageClass></Contents>"
            )
    opening = "<ListBucketResult><EncodingType>url</EncodingType><IsTruncated>false</IsTruncated>"
    return f"{opening}{''.join(sorted(entries))}</ListBucketResult>".encode()
