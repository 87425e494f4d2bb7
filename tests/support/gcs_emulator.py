"""Runs gcp-storage-emulator on loopback, with what it lacks of the service's documented behaviour.

That is `ifGenerationMatch`, pages, `deleteSourceObjects` and the limit of a composition, and that a request whose body
was cut short has no effect.
"""

import io
import json
import sys
import threading
from functools import partial
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.server import RequestHandler, Router
from gcp_storage_emulator.storage import Storage

_PAGE = 1000
_one_at_a_time = threading.Lock()


class _InMemory(Storage):
    def _write_config_to_file(self):
        """It would serialize every object's description at each write."""

    def _bucket_soft_delete_retention_seconds(self, bucket_name):
        return 0


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(RequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            self.close_connection = True
            return
        url, streams = urlsplit(self.path), (self.rfile, self.wfile)
        self.rfile, self.wfile = io.BytesIO(body), io.BytesIO()
        with _one_at_a_time:
            self._answer(url.path, dict(parse_qsl(url.query)), body)
        reply, (self.rfile, self.wfile) = self.wfile.getvalue(), streams
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _answer(self, path, query, body):
        objects = self.storage.objects.get(BUCKET, {})
        generation = objects.get(query.get("name"), {}).get("generation", "0")
        composition = json.loads(body) if path.endswith("/compose") else {"sourceObjects": ()}
        sources = [source["name"] for source in composition["sourceObjects"]]
        if query.get("ifGenerationMatch", generation) != generation:
            self._json(412, {"error": {"message": "At least one of the preconditions did not hold."}})
        elif len(sources) > 32:
            self._json(400, {"error": {"message": "Too many source components."}})
        elif (self.command, path) == ("GET", f"/storage/v1/b/{BUCKET}/o"):
            items, prefixes = self.storage.get_file_list(BUCKET, query.get("prefix"), query.get("delimiter"))
            start = int(query.get("pageToken", 0))
            stop = start + int(query.get("maxResults", _PAGE))
            more = {"nextPageToken": str(stop)} if stop < len(items) else {"prefixes": prefixes}
            self._json(200, {"kind": "storage#objects", "items": items[start:stop], **more})
        else:
            is_composed = composition.get("deleteSourceObjects") and objects.keys() >= set(sources)
            Router(self).handle(self.command)
            for source in sources if is_composed else ():
                self.storage.delete_file(BUCKET, source)

    def _json(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(data)


if __name__ == "__main__":
    port, BUCKET = sys.argv[1:]
    buckets.create_bucket(BUCKET, storage := _InMemory(use_memory_fs=True))
    _Server(("127.0.0.1", int(port)), partial(_Handler, storage)).serve_forever()
