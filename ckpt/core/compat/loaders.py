"""The insides of torch's and torchdata's data loaders."""

from __future__ import annotations

import copy
import gc
from typing import Any

import torch.utils.data

from ckpt.core.compat import private

_private = private("The position of a StatefulDataLoader")
_plain = private("The position of a DataLoader")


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


def is_stateful_dataloader(loader: object) -> bool:
    """Whether this is torchdata's StatefulDataLoader, which need not be installed."""
    return hasattr(loader, "next_iter_state")


def copy_with(loader: Any, changes: dict[str, Any]) -> Any:
    """A loader like this one but for some attributes. A StatefulDataLoader's copy is a plain DataLoader."""
    twin = object.__new__(torch.utils.data.DataLoader) if is_stateful_dataloader(loader) else copy.copy(loader)
    vars(twin).update(vars(copy.copy(loader)) | changes, _iterator=None)
    return twin


@_plain
def iterators_over(loader: Any) -> list[Any]:
    """The iterators that exist over a loader. It keeps no note of them, so all objects are looked at."""
    kind, sampler = torch.utils.data.dataloader._BaseDataLoaderIter, loader._index_sampler
    kinds = [kind]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wanted = set(kinds)
    return [one for one in gc.get_objects() if type(one) in wanted and vars(one).get("_index_sampler") is sampler]


@_plain
def batches_given(iterator: Any) -> int:
    return int(iterator._num_yielded)


@_plain
def prefetch_from(iterator: Any, worker: int, batches: int) -> None:
    """Have an iterator whose workers are idle ask them for so many batches in turn, beginning with `worker`."""
    for _ in range(worker):
        next(iterator._worker_queue_idx_cycle)
    for _ in range(batches):
        iterator._try_put_index()
