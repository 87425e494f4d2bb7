"""What the nodes show each other of a step that has no shared copy, in which any rank may need any other's values."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterable

from ckpt.core.manifest import StoredFile
from ckpt.distributed.board import Board
from ckpt.manager.tiered_storage import Excerpt
from ckpt.storage import Storage
from ckpt.storage.whole_files import missing_is_corrupt


def post_excerpts(board: Board, local: Storage, files: Iterable[StoredFile]) -> None:
    """Post all of these files but their tensors. Their readers verify them, as they would the files themselves."""
    for file in files:
        head = min(file.head, file.size)
        start = max(file.size - file.tail - file.value_bytes, head) if file.role == "tensors" else head
        first, last = bytearray(head), bytearray(file.size - start)
        with missing_is_corrupt(local, file.name):
            for offset, part in ((0, first), (start, last)):
                if part:
                    local.read_into(file.name, offset, [memoryview(part)])
        post_excerpt(board, file.name, Excerpt(bytes(first), start, bytes(last)))


def post_excerpt(board: Board, name: str, excerpt: Excerpt) -> None:
    # The head is JSON, and is most of an excerpt, of which the store holds one for each rank.
    board.post({name: pickle.dumps((zlib.compress(excerpt.head, 1), excerpt.start, excerpt.rest))})


def fetch_excerpt(board: Board, name: str) -> Excerpt | None:
    if (found := board.get([name])) is None:
        return None
    head, start, rest = pickle.loads(found[0])
    return Excerpt(zlib.decompress(head), start, rest)
