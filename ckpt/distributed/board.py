"""Messages that lie in the key-value store for any rank to look up, so that each fetches only what it needs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from ckpt.distributed.store_client import Connection, StoreClient, StoreLostError


class Board:
    """One rank's side of a board, whose `name` all ranks agree on. Any thread may read it.

    A round must lie between a `post` and the reads, and another between those and `clear`.
    """

    def __init__(self, client: StoreClient | None, name: str, timeout: float) -> None:
        """Without a client there is no other rank, and the board stays empty."""
        self._client, self._name, self._timeout = client, name, timeout
        self._own_keys: list[str] = []

    def post(self, messages: Mapping[str, bytes]) -> None:
        def put(connection: Connection) -> None:
            for name, message in messages.items():
                self._own_keys += connection.put(f"{self._name}/{name}", message)
            # The store does not confirm a write, and the next round may go through another connection.
            connection.store.check(self._own_keys[-1:])

        if self._client and messages:
            self._client.call(put, self._timeout)

    def get(self, names: Sequence[str]) -> list[bytes] | None:
        """The messages, or None if one of them was not posted or the board is closed."""
        keys = [f"{self._name}/{name}" for name in names]

        def read(connection: Connection) -> list[bytes] | None:
            return connection.get(keys, self._timeout) if connection.has(keys) else None

        return self._client.call(read, self._timeout) if self._client else None

    def close(self) -> list[str]:
        """Read no more. Returns the keys that this rank has posted, for the caller to delete."""
        keys, self._own_keys, self._client = self._own_keys, [], None
        return keys

    def clear(self) -> None:
        """`close`, and delete what this rank has posted."""
        client, keys = self._client, self.close()
        if client and keys:
            with contextlib.suppress(StoreLostError):
                client.call(lambda connection: list(map(connection.store.delete_key, keys)), self._timeout)
