"""Look at, damage and watch a checkpoint on a local disk."""

import contextlib
import json
import os
import time
from unittest import mock

from ckpt.storage import open_storage
from ckpt.storage.local.storage import LocalStorage


def names(path):
    """But for a run's journal."""
    return {file.name for file in path.iterdir()} - {"history"} if path.exists() else set()


def data_files(path):
    return sorted(file for file in path.glob("rank*.safetensors") if ".values." not in file.name)


def markers(path):
    return sorted(path.glob("attempt-*.json"))


def stored_bytes(path):
    return sum(file.stat().st_size for file in path.iterdir())


def extents(file):
    """Where each tensor of a safetensors file lies, as name -> range of file offsets."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    return {name: range(*(8 + length + end for end in entry["data_offsets"])) for name, entry in header.items()}


def pieces(path, key):
    """The (file, range of offsets) of every stored piece of `key`."""
    return [
        (file, extent)
        for file in data_files(path)
        for name, extent in extents(file).items()
        if name.rpartition("@")[0] == key
    ]


def flip_bit(file, offset):
    with file.open("r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 1]))


def age(files, minutes):
    then = time.time() - 60 * minutes
    for file in files:
        os.utime(file, (then, then))


@contextlib.contextmanager
def before(method, hook):
    """Call `hook` with the arguments of each call of a LocalStorage method, just before the call."""
    original = getattr(LocalStorage, method)

    def hooked(self, *args, **kwargs):
        hook(*args, **kwargs)
        return original(self, *args, **kwargs)

    with mock.patch.object(LocalStorage, method, hooked):
        yield


@contextlib.contextmanager
def counting_reads():
    """Yield a list that gains the size of each read from a data file."""
    sizes = []

    def count(name, offset, buffers):
        if name.endswith(".safetensors"):
            sizes.append(sum(memoryview(buffer).nbytes for buffer in buffers))

    with before("read_into", count):
        yield sizes


def disk_full(*_, **__):
    raise OSError(28, "No space left on device")


@contextlib.contextmanager
def watching(url, method, hook):
    """Call `hook` with the store and the arguments of each call of a method of that URL's kind of store."""
    kind = type(open_storage(url))
    original = getattr(kind, method)

    def hooked(self, *args, **kwargs):
        hook(self, *args)
        return original(self, *args, **kwargs)

    with mock.patch.object(kind, method, hooked):
        yield


def full(folder, when=lambda store: True):
    """While this lasts, no data file can be made under the folder."""
    return watching(
        folder, "create", lambda store, *_: store.url.startswith(str(folder)) and when(store) and disk_full()
    )
