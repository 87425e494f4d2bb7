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

    def losses(self, stream: Any, state: object) -> list[str]:
        """What a resume from this state loses and what to do about it, each to follow the stream's name."""


STREAM_KINDS = Registry[StreamKind]("stream kinds")


def dataset_of(source: Any) -> Any:
    """A source is a dataset, or a loader over one."""
    return source.dataset if isinstance(source, data.DataLoader) else source


def kind_of(source: Any) -> StreamKind | None:
    return next((kind for kind in STREAM_KINDS.parts() if kind.matches(dataset_of(source))), None)


def adopt(source: Any) -> None:
    if kind := kind_of(source):
        kind.adopt(dataset_of(source))


def warn_of_losses(source: Any, state: object, context: LoadContext) -> None:
    """Also for the streams that a dataset of the user's holds, as one does that packs their tokens."""
    dataset = dataset_of(source)
    for stream in (dataset, *getattr(dataset, "__dict__", {}).values()):
        for loss in kind.losses(dataset_of(stream), state) if (kind := kind_of(stream)) else ():
            context.warn(f"{context.key!r} {loss}")


def restore_epoch(source: Any, state: object) -> None:
    adopt(source)
    if (kind := kind_of(source)) and (epoch := kind.epoch_in(state)) is not None:
        dataset_of(source).set_epoch(epoch)


def load(source: Any, state: object) -> None:
    restore_epoch(source, state)
    source.load_state_dict(state)
