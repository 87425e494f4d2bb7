"""The insides of torch's and torchdata's data loaders."""

from __future__ import annotations

from typing import Any

from ckpt.core.compat import private

_private = private("The position of a StatefulDataLoader")


def is_loader_worker(process: object) -> bool:
    """Whether a multiprocessing process is a worker of torch's or torchdata's data loader."""
    return getattr(getattr(process, "_target", None), "__name__", None) == "_worker_loop"


@_private
def has_begun(loader: Any) -> bool:
    """Whether a StatefulDataLoader has an iterator. If not, asking for its state makes one."""
    return loader._iterator is not None


@_private
def batches_taken(loader: Any) -> int:
    """How many batches a StatefulDataLoader's iterator has given."""
    return int(loader._iterator._num_yielded)


@_private
def has_finished(state: dict[str, Any]) -> bool:
    """Whether a StatefulDataLoader's state is from after the end of a pass."""
    return bool(state["_iterator_finished"])


@_private
def batches_to_replay(state: dict[str, Any]) -> int:
    """How many batches a StatefulDataLoader's state is ahead of its sampler's."""
    return int(state.get("_steps_since_snapshot", 0))


@_private
def skip_restored_pass(loader: Any) -> None:
    """Have a StatefulDataLoader's next `iter` begin a pass, rather than go on with the one that was restored."""
    if loader._initial_iter_for_state_dict:
        loader._initial_iter_for_state_dict = False
