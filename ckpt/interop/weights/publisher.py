"""`WeightPublisher`: publishes numbered versions of a model's weights, each of which holds only what has changed."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError, Superseded
from ckpt.core.hints import Hints
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout, context_for, seconds
from ckpt.distributed.coordinator import Coordinator
from ckpt.interop.weights.sources import WeightSource, check_dtype, open_weights
from ckpt.interop.weights.versions import PREFIX, WHOLE, ChainRetention, checked
from ckpt.manager.failures import Failures
from ckpt.manager.session import Places, Session
from ckpt.manager.settings import open_argument
from ckpt.pipeline.event import Event
from ckpt.pipeline.gc_pause import gc_paused
from ckpt.planning.layout import Outline
from ckpt.storage import Location, StorageOptions
from ckpt.strategies.commit import Annotations, Commit, SaveContents, agree_on_layout
from ckpt.strategies.delta.save import DeltaSaveStrategy, Mirror
from ckpt.strategies.safetensors.baseline import Baseline


class WeightPublisher:
    """Publishes numbered versions of a model's weights, each with only what has changed, for `WeightFollower`s.

    Every rank of `group` builds one, and makes the same calls. Each rank keeps a copy of its share of the weights in
    host memory, in the published dtype.

    Args:
        source: A module, however it is sharded, its sharded state dict, the list of this rank's chunks, or the path of
            a checkpoint. It is read anew for each version.
        root: A folder or URL for these weights alone. Version 7 is `root/step_00000007`.
        dtype: Floating-point weights are cast to it, unless the model keeps them in float32.
        full_every: One version in so many holds all the weights, for followers that join late.
        keep_last: Keep this many of the newest versions, and those that they build on. None keeps all.
        config: The Hugging Face config, as an object or a dict. A Megatron model needs it.
        group: The ranks that hold the source together. By default, all ranks.
        timeout: How long a rank waits for the others or for storage, in seconds or as a timedelta.
        storage_options: Options for the store, if `root` or `source` is a URL.
    """

    def __init__(
        self,
        source: Any,
        root: Location,
        *,
        dtype: torch.dtype | None = None,
        full_every: int = 50,
        keep_last: int | None = 10,
        config: Any = None,
        group: dist.ProcessGroup | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
        storage_options: StorageOptions = None,
    ) -> None:
        check_dtype(dtype)
        for name, count in ("full_every", full_every), ("keep_last", 1 if keep_last is None else keep_last):
            if type(count) is not int or count < 1:
                raise CheckpointError(f"{name} must be a positive int, not {count!r}.")
        self._source, self._config, self._dtype, self._options = source, config, dtype, storage_options
        self._full_every, self._keep_last = full_every, keep_last
        self._context, self._timeout = context_for(group), seconds(timeout)
        self._root = open_argument("root", root, storage_options, timeout)
        places = Places(self._root, None, None, ChainRetention(keep_last), reuse_unchanged=False)
        self._session = Session(places, self._context, self._timeout, Baseline(), Failures(0, _ignore), _ignore)
        self._mirror, self._is_mirror_published = Mirror(), False
        self._version: int | None = None
        self._wholes: list[int] = []

    def publish(self) -> int:
        """Write the source's present weights as the next version, and wait until that version is committed.

        A publisher's first version is whole, and so is the one after a failure.

        Returns:
            The version's number. The first under a root is 1.

        Raises:
            Superseded: If a newer publisher has taken the root over.
            CheckpointError: On every rank, for any other failure. The earlier versions stay as they are.
        """
        try:
            return self._publish()
        except Superseded as error:  # Its own message is for a manager.
            raise Superseded(
                f"A newer publisher has taken over {self._root.url}, so this one may no longer publish there. Let it "
                "exit. If it is the one that should go on, stop the other, and build a new WeightPublisher."
            ).agreed(error.rank, error.call_id) from None

    def _publish(self) -> int:
        with self._context.turn():
            self._version = version = self._last_version() + 1
            self._session.claim(version)
            has_base, self._is_mirror_published = self._is_mirror_published, False
            with gc_paused(), self._context.ranks(f"publication to {self._root.url}", self._timeout) as ranks:
                self._commit(version, has_base, ranks)
            self._is_mirror_published = True
        return version

    def _last_version(self) -> int:
        if self._version is not None:
            return self._version
        newest = self._session.newest()
        last = checked(newest, self._root).number if newest else 0
        self._session.note_state(last)
        return last

    def _commit(self, version: int, has_base: bool, ranks: Coordinator) -> None:
        started, tier, lineage = time.perf_counter(), self._session.tier(), self._session.position.saving(version)
        weights = open_weights(self._source, self._config, ranks, self._options)
        changes = self._mirror.advance(_own_shards(weights, self._dtype), has_base)
        is_due = not self._wholes or version - self._wholes[-1] >= self._full_every
        is_whole = ranks.decide(
            "comparing", is_due or not changes.has_base, lambda own: any(own) or self._has_gap(version)
        )
        files = weights.files() if ranks.rank == 0 else {}
        contents = SaveContents(
            shards=changes.shards,
            layout=agree_on_layout(changes.shards, _outline(weights), ranks),
            annotations=Annotations(step=version, metrics={WHOLE: is_whole * 1.0}, attachments=files, lineage=lineage),
            hints=Hints(layouts={"model": "huggingface"} if weights.is_pretrained else {}),
            is_snapshot=True,
        )
        strategy, target = DeltaSaveStrategy(changes, is_whole), tier.target(version)
        with Commit(strategy, contents, target.storage, ranks, new_attempt=target.new_attempt) as commit:
            nbytes = commit.seal(commit.write())
        # Versions can go only when the oldest that is kept is whole. Looking at each other time would cost requests.
        may_delete = self._keep_last is not None and (is_whole or version - self._keep_last + 1 in self._wholes)
        ranks.finish("committing", None, lambda _: tier.conclude(version) if may_delete else ())
        self._wholes += [version] * is_whole
        elapsed = time.perf_counter() - started
        Event("save", version, target.storage.url, nbytes, elapsed, elapsed).logged(ranks.rank)

    def _has_gap(self, version: int) -> bool:
        """Whether someone has deleted a version that this one would build on."""
        return not set(range(self._wholes[-1], version)) <= set(self._session.run.numbers())


def _own_shards(weights: WeightSource, dtype: torch.dtype | None) -> Iterator[ShardedTensor]:
    """The shards that this rank publishes. A shard's `dtype` is that to which its data is still to be cast."""
    cast = weights.cast_to(dtype)
    for name, box, data in weights.own_parts(cast):
        yield ShardedTensor(PREFIX + name, data, cast(name, weights.dtypes[name]), weights.shapes[name], box)
    for name, shape in weights.shapes.items():
        if 0 in shape:
            yield ShardedTensor(PREFIX + name, None, cast(name, weights.dtypes[name]), shape, Box.whole(shape))


def _outline(weights: WeightSource) -> Outline:
    paths = {PREFIX + name: (PREFIX[:-1], name) for name in (*weights.shapes, *weights.aliases)}
    return Outline(paths, ties={PREFIX + alias: PREFIX + first for alias, first in weights.aliases.items()})


def _ignore(event: Event) -> None:
    pass
