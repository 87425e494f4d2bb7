"""A committed checkpoint, open for reading. Each backend subclasses it to read its tensors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ckpt.core import limits
from ckpt.core.box import Box, BoxIndex, Shape
from ckpt.core.errors import CheckpointError, CorruptCheckpointError
from ckpt.core.manifest import MANIFEST, Manifest, StoredFile
from ckpt.core.placement import Placement, expand
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import Encoded, decode_value
from ckpt.storage import Storage
from ckpt.storage.whole_files import check_whole_file
from ckpt.strategies.data_file import DataFile
from ckpt.strategies.listed_files import read_listed

PLACEMENTS = TypeAdapter(tuple[Placement, ...])


class ShardReader:
    """An open source of tensors."""

    runs_on_any_thread = False
    """False if reading may use the process group, and so has to stay on the caller's thread."""
    reads_may_overlap = False
    """True if several threads may be in `read` at once, and that is faster."""

    def blocks(self, key: str) -> Sequence[Box] | None:
        """The boxes in which the tensor `key` is stored, each of which is read and verified whole.

        A parallel load gives each block one reader. Return the very same object for tensors that are stored alike,
        so that they are planned together.

        Returns:
            The boxes, or None, which is the default, if any box can be read on its own.
        """
        return None

    def readers(self, key: str) -> Sequence[Sequence[int] | None] | None:
        """For each of the key's blocks, the ranks that should read it. None stands for any."""
        return None

    def fingerprint(self) -> object:
        """A key for the cache of load plans. It is equal for readers with the same `blocks` and `readers`."""
        return None

    def plan_read(self, shards: Sequence[ShardedTensor]) -> Callable[[], None]:
        """Settle which rank reads what for these shards, and return the function that then fills them."""
        return lambda: self.read(shards)

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        """Fill the shards, allocating those that have no data."""
        raise NotImplementedError


class FileIndex:
    """A manifest's files by the rank that wrote them. Unlike `manifest.files`, it fetches only what is asked for."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._by_rank = manifest, dict[int, list[StoredFile]]()

    def look_up(self, ranks: Iterable[int]) -> None:
        """Fetch the files of several ranks in one request."""
        if unknown := [rank for rank in ranks if rank not in self._by_rank]:
            self._by_rank.update(self._manifest.files_by_rank(unknown))

    def of(self, rank: int) -> list[StoredFile]:
        self.look_up([rank])
        return self._by_rank[rank]


class Checkpoint(ShardReader):
    """A committed checkpoint, open for reading. It is the base class of a backend's reader.

    It reads what all backends share: the plain values, the attachments and the placements. A backend subclasses it,
    implements `read`, and passes the subclass to `register_backend`. ckpt makes the instances.

    Args:
        storage: The checkpoint's folder. It is kept as the attribute `storage`.
        manifest: The parsed `manifest.json`, with the format's fields as attributes, such as `tensors` and `files`.
            It is kept as the attribute `manifest`.
    """

    has_checksums = runs_on_any_thread = True
    spare_parts: frozenset[str] = frozenset()
    """The top-level names that are not unexpected if a state lacks them, as an optimizer beside a model's files."""

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self.storage, self.manifest = storage, manifest
        self.on_progress: Callable[[int, int], object] = lambda done, expected: None
        """Called, from any thread, with how many more bytes of tensors have been read, and are about to be."""
        self._open = cache(partial(DataFile, storage, block_bytes=manifest.block_bytes))
        self._owners: dict[tuple[int, Shape], tuple[BoxIndex, list[int]]] = {}

    @property
    def expansion(self) -> int:
        """The most bytes of tensors that one stored byte can stand for. A backend may compress."""
        return limits.EXPANSION

    @contextlib.contextmanager
    def reporting_to(self, on_progress: Callable[[int, int], object]) -> Iterator[None]:
        before, self.on_progress = self.on_progress, on_progress
        try:
            yield
        finally:
            self.on_progress = before

    def fingerprint(self) -> object:
        return self.manifest.attempt or object(), self.storage.file_holders

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        """Fill shards with the stored data of their keys and boxes. Every backend implements it.

        It may run on any thread, and must not use the process group. A wanted box may overlap any number of stored
        shards. A tensor whose manifest entry has `tied_to` is stored under that other key.

        Args:
            shards: The `ShardedTensor`s to fill. `init_data()` allocates one that has no data yet.

        Raises:
            CorruptCheckpointError: If data is missing or fails its checksum.
        """
        raise CheckpointError(
            f"{self.storage.url} was written by the backend {self.manifest.backend!r}, which is not registered here. "
            "Pass a strategy= that reads it, or register the backend."
        )

    def verify(self) -> None:
        """Read and verify every stored byte, in bounded memory.

        It covers the files that the manifest lists. A backend that writes other files extends it.

        Raises:
            CorruptCheckpointError: At the first damage.
        """
        for file in self.manifest.files:
            if file.role in ("tensors", "values"):
                for _ in DataFile(self.storage, file, self.manifest.block_bytes).stream():
                    pass
            else:
                check_whole_file(self.storage, file)

    def value(self, key: str, rank: int = 0) -> Any:
        """Read a plain value.

        Args:
            key: One of the keys of `manifest.values`.
            rank: The rank whose copy is wanted. If that rank saved none, it is the copy of the first rank that did.
        """
        return decode_value(self.encoded(key, rank), key)

    def encoded(self, key: str, rank: int = 0) -> Encoded:
        """Like `value`, but as typed JSON, which takes no codec to compare or to copy."""
        entry = self.manifest.values[key]
        if not entry.ranks:
            return Encoded(entry.tree)
        data = self.data_file("values", entry.holder_for(rank)).read_whole(f"value:{key}")
        try:
            return Encoded.from_bytes(data)
        except (ValueError, RecursionError):
            raise CorruptCheckpointError(f"The value {key!r} in {self.storage.url} is not valid JSON.") from None

    def attachment(self, name: str) -> bytes:
        """The committed content of a file that is copied out for other tools, such as a model's config."""
        return self.data_file("values", 0).read_whole(f"file:{name}")

    def check_wanted(self, shard: ShardedTensor) -> None:
        """Check that the checkpoint can fill `shard`. A backend's `read` calls it for each shard.

        Raises:
            CheckpointError: If the key is not stored, its global shape differs, or the box lies outside that shape.
        """
        entry = self.manifest.tensors.get(shard.key)
        if entry is None:
            raise CheckpointError(f"{self.storage.url} has no tensor {shard.key!r}. Check the key.")
        if entry.shape != shard.global_shape or not (shard.box.shape == entry.shape or shard.box.fits(entry.shape)):
            raise CheckpointError(
                f"{shard.key!r} has the shape {entry.shape} in {self.storage.url}, but the part {shard.box} of "
                f"a tensor of shape {shard.global_shape} is wanted. Check the model's configuration."
            )

    def check_stored(self, nbytes: int, what: str) -> None:
        """Raise if the files are too small to hold `nbytes` of tensors.

        Call it before allocating, or cutting up, tensors whose shapes come from the checkpoint alone.
        """
        if nbytes > limits.UNBACKED_BYTES and nbytes > self._stored_bytes * self.expansion:
            raise CorruptCheckpointError(
                f"{self.storage.url} claims {nbytes:,} bytes for {what}, but its files hold {self._stored_bytes:,}: "
                "some are missing or cut short."
            )

    def owners(self, number: int, shape: Shape) -> tuple[BoxIndex, list[int]]:
        """The boxes of a placement, for a tensor of this shape, and the rank that wrote each."""
        if (number, shape) not in self._owners:
            placement, where = self.placement(number), self.storage.describe(MANIFEST)
            limits.check(sum(abs(run.length) for run in placement), limits.BOXES, where, "shards of one tensor")
            if not all(run.fits(shape) for run in placement) or sum(run.numel for run in placement) > math.prod(shape):
                raise CorruptCheckpointError(f"{where} has shards that do not fit into their tensor of shape {shape}.")
            owners = list(expand(placement))
            self._owners[number, shape] = BoxIndex([box for box, _ in owners]), [rank for _, rank in owners]
        return self._owners[number, shape]

    def data_file(self, role: str, rank: int) -> DataFile:
        """The file that holds a rank's "tensors" or its "values". One file may hold both."""
        for file in self._files.of(rank):
            if file.role == role or (role == "values" and file.has_values):
                return self._open(file)
        raise CorruptCheckpointError(f"{self.storage.describe(MANIFEST)} lists no {role} of rank {rank}.")

    def placement(self, number: int) -> Placement:
        """Tell which rank wrote which box of a tensor.

        Args:
            number: The `placement` of the tensor's entry in `manifest.tensors`.

        Returns:
            Runs of boxes, each with `rank`, `offset`, `shape`, `length`, `rank_step` and `offset_step`. Box `i` of a
            run starts at `offset + i * offset_step`, and was written by rank `rank + i * rank_step`.

        Raises:
            CorruptCheckpointError: If the checkpoint has no such placement, or its file of placements is damaged.
        """
        if number < len(self.manifest.placements):
            return self.manifest.placements[number]
        if (number := number - len(self.manifest.placements)) >= len(self._irregular_placements):
            raise CorruptCheckpointError(f"{self.storage.describe(MANIFEST)} refers to a placement that it lacks.")
        return self._irregular_placements[number]

    @cached_property
    def _stored_bytes(self) -> int:
        return sum(info.size for info in self.storage.walk().values())

    @cached_property
    def _files(self) -> FileIndex:
        return FileIndex(self.manifest)

    @cached_property
    def _irregular_placements(self) -> tuple[Placement, ...]:
        if (file := next((file for file in self._files.of(0) if file.role == "placements"), None)) is None:
            return ()
        data = read_listed(self.storage, file)
        try:
            return PLACEMENTS.validate_json(data)
        except ValidationError:
            raise CorruptCheckpointError(f"{self.storage.describe(file.name)} is malformed.") from None
