"""Writes any checkpoint that can be read with another backend, or to another store."""

from __future__ import annotations

from ckpt.core.context import Context
from ckpt.core.values import Encoded
from ckpt.interop.output import staged
from ckpt.interop.slabs import LazyShard, SlabCache, unread
from ckpt.storage import Storage
from ckpt.strategies.backends import save_strategy
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.commit import Contents, Outline, commit


def convert(source: Checkpoint, destination: Storage, backend: str) -> int:
    """Returns the new checkpoint's size. It keeps each rank's own values, so a resume from it is still exact."""
    manifest, strategy, cache = source.manifest, save_strategy(backend), SlabCache(source)
    tensors, values = manifest.tensors, manifest.values

    def own_values(rank: int) -> dict[str, Encoded]:
        theirs = (key for key, entry in values.items() if entry.per_rank and entry.holder_for(rank) == rank)
        return {key: source.encoded(key, rank) for key in theirs}

    with staged(destination) as storage, Context(None).ranks(f"conversion to {destination.url}") as ranks:
        contents = Contents(
            shards=[LazyShard(unread(source, key), cache) for key, entry in tensors.items() if not entry.tied_to],
            values={key: source.encoded(key) for key, entry in values.items() if not entry.per_rank},
            own_values=own_values(0),
            outline=Outline(
                paths={key: entry.path for key, entry in tensors.items()} | {k: e.path for k, e in values.items()},
                tuples=manifest.tuples,
                ties={key: entry.tied_to for key, entry in tensors.items() if entry.tied_to},
                sharded=frozenset(key for key, entry in tensors.items() if entry.sharded),
            ),
            attachments={name: source.attachment(name) for name in manifest.attachments},
            step=manifest.step,
            metrics=manifest.metrics,
            values_of_absent_ranks=map(own_values, range(1, manifest.world_size)),
        )
        return commit(strategy, contents, storage, ranks)
