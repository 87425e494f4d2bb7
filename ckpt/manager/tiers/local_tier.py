"""The settings of the tier on each node's own disk."""

from __future__ import annotations

from dataclasses import dataclass

from ckpt.core.errors import CheckpointError
from ckpt.storage import Location


@dataclass(frozen=True, slots=True)
class LocalTier:
    """A manager's `local_dir`, with settings. Saves commit there first, and reach `root` from there.

    Args:
        path: A folder on each node's own disk, or in its memory, such as `/dev/shm/run`. Give each run its own.
        peer_copies: To how many other nodes each node's files are copied. The job may then lose as many nodes.
        upload_every: Upload only once in so many steps, and at `wait`, `close` and a preemption. By default each
            save is uploaded, unless a newer one overtakes it.

    Raises:
        CheckpointError: If `peer_copies` is not an int of 0 or more, or `upload_every` not None or a positive int.
    """

    path: Location
    peer_copies: int = 0
    upload_every: int | None = None

    def __post_init__(self) -> None:
        if type(self.peer_copies) is not int or self.peer_copies < 0:
            raise CheckpointError(f"peer_copies must be an int of 0 or more, not {self.peer_copies!r}.")
        if self.upload_every is not None and (type(self.upload_every) is not int or self.upload_every < 1):
            raise CheckpointError(f"upload_every must be a positive int of steps, or None, not {self.upload_every!r}.")
