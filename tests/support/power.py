"""What a disk may hold if the power fails between any two of a job's system calls."""

import contextlib
import os
import shutil
import threading
from unittest import mock

_CALLS = ("mkdir", "rmdir", "link", "unlink", "replace", "rename", "pwrite", "ftruncate")


class Disk:
    """Keeps, for each inode under `top`, what it holds now and what it held at its last fsync.

    A file holds bytes, and a folder a dict from names to inodes. Syncing a file does not sync its name.
    """

    def __init__(self, top):
        self.top, self._descriptors = top, {}
        self._root = os.stat(top).st_ino
        self._synced = self._scan()

    @contextlib.contextmanager
    def watched(self, on_moment):
        """Call `on_moment` before each call that changes the disk, while no other thread can, and at the end."""
        lock = threading.RLock()

        def moment():
            self._now = self._scan()
            on_moment()

        def hooked(call):
            def run(*args, **kwargs):
                with lock:
                    moment()
                    return call(*args, **kwargs)

            return run

        def fsync(descriptor):
            if (inode := os.fstat(descriptor).st_ino) in self._now:
                self._synced[inode] = self._now[inode]

        calls = {name: hooked(getattr(os, name)) for name in _CALLS}
        opening = mock.patch("ckpt.storage.local.storage.open", hooked(open), create=True)
        try:
            with mock.patch.multiple(os, fsync=hooked(fsync), **calls), opening:
                yield
            moment()
        finally:
            for descriptor in self._descriptors.values():
                os.close(descriptor)

    def image(self, keeps_name, keeps_data):
        """(path, bytes or None for a folder) of all that survives. The two functions judge each unsynced change."""

        def visit(inode, path):
            now = self._now[inode]
            if isinstance(now, bytes):
                yield path, now if keeps_data() else self._synced.get(inode, b"")
                return
            yield path, None
            synced = self._synced.get(inode, {})
            for name in sorted(now.keys() | synced.keys()):
                if (child := (now if keeps_name() else synced).get(name)) is not None:
                    yield from visit(child, f"{path}/{name}")

        return tuple(visit(self._root, "."))

    def restore(self, image):
        shutil.rmtree(self.top)
        for path, data in image:
            if data is None:
                (self.top / path).mkdir()
            else:
                (self.top / path).write_bytes(data)

    def _scan(self):
        def meet(path):
            """An inode that is kept open can be read after its last name has gone, and its number is not reused."""
            if (inode := os.stat(path).st_ino) not in self._descriptors:
                self._descriptors[inode] = os.open(path, os.O_RDONLY)
            return inode

        folders = {
            meet(path): {name: meet(f"{path}/{name}") for name in (*inner, *files)}
            for path, inner, files in os.walk(self.top)
        }

        def held(inode, descriptor):
            if os.path.isdir(descriptor):
                return folders.get(inode, {})
            return os.pread(descriptor, os.fstat(descriptor).st_size, 0)

        return {inode: held(inode, descriptor) for inode, descriptor in self._descriptors.items()}
