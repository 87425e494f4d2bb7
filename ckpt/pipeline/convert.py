"""Writes any checkpoint that can be read with another backend, or to another store."""

from __future__ import annotations

from ckpt.core.values import Encoded
from ckpt.distributed.context import Context
from ckpt.pipeline.slabs import LazyShard, SlabCache, unread
from ckpt.planning.layout import Outline
from ckpt.storage import Storage
from ckpt.storage.output import new_folder
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.commit import Annotations, Commit, SaveContents, agree_on_layout
from ckpt.strategies.registry import save_strategy


def convert(source: Checkpoint, destination: Storage, backend: str) -> int:
    """Write a checkpoint anew with `backend`, and return its size.

    Each rank's own values are kept, so a resume from the new checkpoint is still exact.
    """
    manifest, strategy, cache = source.manifest, save_strategy(backend), SlabCache(source)
    tensors, values = manifest.tensors, manifest.values

    def own_values(rank: int) -> dict[str, Encoded]:
        theirs = (key for key, entry in values.items() if entry.per_rank and entry.holder_for(rank) == rank)
        return {key: source.encoded(key, rank) for key in theirs}

    outline = Outline(
        paths={key: entry.path for key, entry in tensors.items()} | {key: entry.path for key, entry in values.items()},
        tuples=manifest.tuples,
        ties={key: entry.tied_to for key, entry in tensors.items() if entry.tied_to},
        sharded=frozenset(key for key, entry in tensors.items() if entry.sharded),
    )
    with new_folder(destination) as storage, Context(None).ranks(f"conversion to {destination.url}") as ranks:
        shards = [LazyShard(unread(source, key), cache) for key, entry in tensors.items() if not entry.tied_to]
        attachments = {name: source.attachment(name) for name in manifest.attachments}
        contents = SaveContents(
            shards=shards,
            layout=agree_on_layout(shards, outline, ranks),
            values={key: source.encoded(key) for key, entry in values.items() if not entry.per_rank},
            own_values=own_values(0),
            hints=manifest.hints,
            annotations=Annotations(
                step=manifest.step, metrics=manifest.metrics, attachments=attachments, metadata=manifest.metadata
            ),
            values_of_absent_ranks=map(own_values, range(1, manifest.world_size)),
        )
        with Commit(strategy, contents, storage, ranks) as commit:
            return commit.seal(commit.write())
