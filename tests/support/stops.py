"""Stop a job at one of its storage operations, and let time pass afterwards."""

import contextlib
import re
import threading
from unittest import mock
from urllib.parse import unquote

from ckpt import CheckpointError
from ckpt.core.errors import StorageError
from ckpt.storage import open_storage
from ckpt.storage.local.storage import LocalStorage
from ckpt.storage.objects.http import HttpClient
from ckpt.storage.objects.storage import ObjectStorage
from ckpt.storage.s3.client import S3Client


@contextlib.contextmanager
def stopping(is_fatal):
    """Yield the list of the operations that change a store: each request to a bucket, and each call on a disk.

    Once `is_fatal` says so of that list, neither its last operation nor any later one takes effect, whichever thread
    or clean-up handler tries. A stop at a read leaves what a stop at the next change does.
    """
    operations, lock, stopped = [], threading.Lock(), threading.Event()

    def admit(operation):
        with lock:
            if not stopped.is_set():
                operations.append(operation)
                if not is_fatal(operations):
                    return
            stopped.set()
        raise StorageError("The job has been stopped.")

    def guarded(method):
        def call(self, *args, **kwargs):
            admit(f"{method.__name__} {self.describe(args[0]) if args else self.url}")
            return method(self, *args, **kwargs)

        return call

    def delete(self, names, original=LocalStorage.delete):
        for name in names:
            admit(f"delete {self.describe(name)}")
            original(self, [name])

    async def send(self, operation, original=S3Client.send, **parameters):
        if not operation.startswith(("get_", "head_", "list_")):
            admit(f"{operation} {parameters.get('Key', '')}")
        if operation == "delete_objects":  # S3 does not promise that a batch is atomic.
            first, *others = parameters["Delete"]["Objects"]
            if others:
                await original(self, operation, **parameters | {"Delete": {"Objects": [first]}})
                return await send(self, operation, **parameters | {"Delete": {"Objects": others}})
        return await original(self, operation, **parameters)

    async def send_http(self, method, url, *args, original=HttpClient.send):
        if method not in ("GET", "HEAD"):
            admit(f"{'upload_part' if re.search('comp=block&|ckpt-part', url) else method} {unquote(url)}")
        return await original(self, method, url, *args)

    with contextlib.ExitStack() as patches:
        for name in ("put", "put_empty", "create", "clone", "prune"):
            patches.enter_context(mock.patch.object(LocalStorage, name, guarded(getattr(LocalStorage, name))))
        patches.enter_context(mock.patch.object(LocalStorage, "delete", delete))
        patches.enter_context(mock.patch.object(S3Client, "send", send))
        patches.enter_context(mock.patch.object(HttpClient, "send", send_http))
        try:
            yield operations
        except CheckpointError:
            if not stopped.is_set():
                raise


@contextlib.contextmanager
def later(seconds, *roots):
    """The files that are under these roots now seem that much older. A bucket has no way to set a file's time."""
    stores = [open_storage(root) for root in roots]
    old = {(store.describe(name), info) for store in stores for name, info in store.walk().items()}

    def aged(kind):
        def files(self, original=kind.files):
            return {
                name: info._replace(modified=info.modified - seconds * ((self.describe(name), info) in old))
                for name, info in original(self).items()
            }

        return mock.patch.object(kind, "files", files)

    with aged(LocalStorage), aged(ObjectStorage):
        yield
