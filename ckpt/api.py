"""`save`, `async_save`, `load` and `read`."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, cast

import torch.distributed as dist

from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout
from ckpt.pipeline.load import LoadOptions, load_state
from ckpt.pipeline.matching import LoadReport
from ckpt.pipeline.read import read_state
from ckpt.pipeline.save import SaveOptions, save_state
from ckpt.state.renaming import Rename
from ckpt.storage import Location, StorageOptions
from ckpt.strategies import LoadShardedStrategy, SaveShardedStrategy


def save(
    state: object,
    path: Location,
    *,
    backend: str = "safetensors",
    strategy: SaveShardedStrategy | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    check_replicas: bool = False,
    reuse_unchanged: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write `state` to the folder `path`, and return once it is committed. Every rank of `group` calls it.

    Args:
        state: Any nesting of dicts, lists and tuples that holds tensors, DTensors, shards, plain values and objects
            with `state_dict` and `load_state_dict`.
        path: A checkpoint that is already there stays loadable until this one is committed.
        backend: The format to write.
        strategy: Writes the tensors, in place of the fully parallel wrapper around `backend`.
        group: The ranks that hold the state. By default all, or this process if there is no process group.
        timeout: How long a rank waits for the others in each phase, in seconds or as a timedelta.
        check_replicas: Refuse declared replicas that differ, and compare large ones on the CPU whole at every save.
        reuse_unchanged: Link, or on S3 copy, what has not changed since the group's last save with this option.
        storage_options: For a URL, the arguments of its fsspec file system, such as `endpoint_url` for S3.

    Raises:
        CheckpointError: On every rank, if any fails.
    """
    options = SaveOptions(
        backend=backend,
        strategy=strategy,
        group=group,
        timeout=timeout,
        check_replicas=check_replicas,
        reuse_unchanged=reuse_unchanged,
        storage_options=storage_options,
    )
    save_state(state, path, options)


def async_save(
    state: object,
    path: Location,
    *,
    backend: str = "safetensors",
    strategy: SaveShardedStrategy | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    check_replicas: bool = False,
    reuse_unchanged: bool = False,
    storage_options: StorageOptions = None,
) -> Future[None]:
    """Like `save`, but return as soon as this rank's share has been copied. The future is done once it is committed.

    The next call on the group waits for it, unless that is a background save of another state to another folder.
    A failure that nobody takes from the future is raised by a later call, or at exit.
    """
    options = SaveOptions(
        backend=backend,
        strategy=strategy,
        group=group,
        timeout=timeout,
        check_replicas=check_replicas,
        reuse_unchanged=reuse_unchanged,
        storage_options=storage_options,
    )
    return cast(Future[None], save_state(state, path, options, in_background=True))


def load(
    state: object,
    path: Location,
    *,
    select: str | Sequence[str] | None = None,
    strict: bool = True,
    rename: Rename = None,
    resize: str | Sequence[str] = (),
    strategy: LoadShardedStrategy | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
) -> LoadReport:
    """Fill `state` in place from the checkpoint at `path`, whatever layout and rank count saved it.

    Args:
        select: A name such as "model", a glob, or a list of these. The rest of both state and checkpoint is ignored.
        strict: Refuse missing and unexpected keys, rather than list them in the report. A wrong shape is always
            refused. A refusal comes before anything in `state` has changed.
        rename: Maps saved keys to the state's, as a dict of patterns or a function. Optimizer state follows.
        resize: Names or globs of tensors whose shape has changed. Their overlap is loaded, and the rest stays.
        strategy: Reads the tensors, in place of the default.
        allow_pickle: Let a DCP or `torch.save` checkpoint name classes outside the allow-list. That runs its code.

    Raises:
        CorruptCheckpointError: On every rank, if stored data is damaged. `state` may then be partly overwritten.
        CheckpointError: On every rank, for any other failure.
    """
    options = LoadOptions(
        select=select,
        strict=strict,
        rename=rename,
        resize=resize,
        strategy=strategy,
        group=group,
        timeout=timeout,
        storage_options=storage_options,
        allow_pickle=allow_pickle,
    )
    return load_state(state, path, options)[0]


def read(
    path: Location,
    *,
    select: str | Sequence[str] | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
) -> Any:
    """The saved state as nested dicts of whole CPU tensors and plain values. Needs no template and no other rank."""
    return read_state(
        path, LoadOptions(select=select, timeout=timeout, storage_options=storage_options, allow_pickle=allow_pickle)
    )
