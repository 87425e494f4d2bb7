"""The seam for a framework's streaming datasets, whose `state_dict` alone does not give an exact resume."""

from __future__ import annotations

from typing import Any, Protocol

from torch.utils import data

from ckpt.core.plugins import Registry
from ckpt.state.load_context import LoadContext


class StreamKind(Protocol):
    """Knows one framework's streams, which have `epoch` and `set_epoch`. A `state` may be that of a loader over one."""

    def matches(self, dataset: object) -> bool: ...

    def adopt(self, stream: Any) -> None:
        """Make the stream fit to be saved and loaded. This may be called again."""

    def is_split(self, stream: Any) -> bool:
        """Whether the stream is one rank's share."""

    def epoch_in(self, state: object) -> int | None: ...

    def for_next_loop(self, state: Any) -> Any:
        """The state to load into a stream that has no StatefulDataLoader to know whether its pass had ended."""

    def losses(self, stream: Any, state: object) -> list[str]:
        """What a resume from this state loses and what to do about it, each to follow the stream's name."""


STREAM_KINDS = Registry[StreamKind]("stream kinds")


def dataset_of(source: Any) -> Any:
    """The dataset of a source, which is either a dataset or a loader over one."""
    return source.dataset if isinstance(source, data.DataLoader) else source


def kind_of(source: Any) -> StreamKind | None:
    return next((kind for kind in STREAM_KINDS.parts() if kind.matches(dataset_of(source))), None)


def _streams_in(source: Any) -> list[tuple[StreamKind, Any]]:
    """The streams in a source: its dataset, or that dataset's attributes, as in one that packs a stream's tokens."""
    dataset = dataset_of(source)
    held = [dataset] if kind_of(dataset) else getattr(dataset, "__dict__", {}).values()
    return [(kind, dataset_of(stream)) for stream in held if (kind := kind_of(stream))]


def adopt(source: Any) -> None:
    for kind, stream in _streams_in(source):
        kind.adopt(stream)


def warn_of_losses(source: Any, state: object, context: LoadContext) -> None:
    for kind, stream in _streams_in(source):
        for loss in kind.losses(stream, state):
            context.warn(f"{context.key!r} {loss}")


def restore_epoch(source: Any, state: object) -> None:
    adopt(source)
    for kind, stream in found if len(found := _streams_in(source)) == 1 else ():
        if (epoch := kind.epoch_in(state)) is not None:
            stream.set_epoch(epoch)


def load(source: Any, state: object) -> None:
    restore_epoch(source, state)
    kind = kind_of(source) if source is dataset_of(source) else None
    source.load_state_dict(kind.for_next_loop(state) if kind else state)
