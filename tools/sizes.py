"""The room that steps take when they share files.

With `reuse_unchanged`, a file that has not changed is one file on a disk, with a hard link in each step. In a bucket
it is a copy, which takes room of its own.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from ckpt.core.manifest import Manifest, StoredFile
from ckpt.manager.steps import RunFolder
from ckpt.storage import Storage


def shared_bytes(storage: Storage, manifest: Manifest) -> int:
    """The bytes of a checkpoint that other folders have links to."""
    stats = _stats(storage, (file.name for file in _reusable(manifest)))
    return sum(stat.st_size for stat in stats if stat.st_nlink > 1)


def inherited_bytes(run: RunFolder, manifests: Mapping[int, Manifest]) -> dict[int, int]:
    """For each step, the bytes of the files that it shares with the steps before it in `manifests`."""
    copies = Counter(file.checksum for manifest in manifests.values() for file in _reusable(manifest))
    seen: set[tuple[int, int]] = set()
    inherited = {}
    for number, manifest in manifests.items():
        names = (file.name for file in _reusable(manifest) if copies[file.checksum] > 1)
        sizes = {(stat.st_dev, stat.st_ino): stat.st_size for stat in _stats(run.folder(number), names)}
        inherited[number] = sum(size for identity, size in sizes.items() if identity in seen)
        seen.update(sizes)
    return inherited


def freed_bytes(root: Storage, sizes: Mapping[str, int]) -> int:
    """The room that deleting these files frees. `sizes` has them by their full paths."""
    if not root.is_local:
        return sum(sizes.values())
    stats = list(_stats(root, (os.path.relpath(path, root.url) for path in sizes)))
    links = Counter((stat.st_dev, stat.st_ino) for stat in stats)
    gone = {(s.st_dev, s.st_ino): s.st_size for s in stats if links[s.st_dev, s.st_ino] >= s.st_nlink}
    return sum(gone.values())


def _reusable(manifest: Manifest) -> Iterator[StoredFile]:
    return (file for file in manifest.files if file.role == "tensors" and not file.has_values)


def _stats(storage: Storage, names: Iterable[str]) -> Iterator[os.stat_result]:
    """Of those of the files that are there, on a mounted file system."""
    for name in names if storage.is_local else ():
        try:
            yield os.lstat(storage.describe(name))
        except OSError:
            continue
