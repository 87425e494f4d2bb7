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
    """Write `state` to the folder `path`, and return once it is committed.

    Every rank of `group` calls it, with the same path. The checkpoint loads on any number of ranks and in any layout.

    Args:
        state: Any nesting of dicts, lists and tuples that holds tensors, DTensors, `ShardedTensor`s, plain values,
            modules, optimizers and other objects with `state_dict` and `load_state_dict`.
        path: The checkpoint's folder, as a path, a URL or a `Storage`. With the default backend, a checkpoint that is
            already there stays loadable until this one is committed.
        backend: The format to write: `"safetensors"`, `"zarr"`, `"zarr-zstd"`, `"torch_dist"`, or a name that was
            given to `register_backend`.
        strategy: A save strategy that writes the tensors in place of `backend`. It is used as it is, so put it into a
            `FullyParallelSaveStrategyWrapper` to spread the writing of replicas.
        group: The ranks that hold the state. By default all, or this process if there is no process group.
        timeout: How long a rank waits for the others in each phase, in seconds or as a `timedelta`.
        check_replicas: Refuse the save if declared replicas differ between ranks, rather than save the main replica
            with a warning. Large replicas on the CPU are then compared whole at every save, and not by a sample.
        reuse_unchanged: Take what has not changed from the group's last save with this option, by a hard link or by a
            copy inside the store, rather than write it again. It needs the default backend.
        storage_options: The store's settings. For a URL these are the arguments of its fsspec file system, such as
            `endpoint_url` for S3.

    Raises:
        CheckpointError: On every rank, if the save is refused or any rank fails.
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
    """Copy this rank's share of `state` to host memory, and save the copy in the background.

    The arguments are those of `save`. Once the call returns, training may change the state. The memory of the copy is
    kept for the next save, until `release` frees it.

    The next save or load on the group waits for this save. The exception is a background save of another state to
    another folder: up to four of those run side by side. A process that exits finishes its pending saves first.

    Returns:
        A future whose `result()` returns once the checkpoint is committed, or raises the save's `CheckpointError`.
        A failure that nobody takes from the future is raised by a later call, or else printed at exit, with status 1.

    Raises:
        CheckpointError: On every rank, if the state is refused or an earlier background save has failed.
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
    """Fill `state` in place from the checkpoint at `path`, whatever layout and number of ranks saved it.

    Every rank of `group` calls it, with the same path. The format is detected, and may be another tool's, such as a
    DCP checkpoint, a Hugging Face folder or a `torch.save` file.

    Args:
        state: What to fill, built as it was for the save. Tensors keep their memory, device and dtype, and objects
            get a call of `load_state_dict`. A module may be passed by itself.
        path: The checkpoint, as a path, a URL or a `Storage`. For a transformers model it may be an id on the Hub.
        select: A name such as `"model"`, a glob, or a list of these. Each stands for everything under it, and the rest
            of both the state and the checkpoint is ignored.
        strict: Refuse missing and unexpected keys, rather than warn of them and list them in the report. A wrong shape
            is refused either way, unless `resize` names it. A refusal comes before anything in `state` has changed.
        rename: Maps the saved keys to the state's, as a dict of patterns such as `{"model.body": "model.backbone"}` or
            as a function of a key. An optimizer's state follows the names of its parameters.
        resize: Names or globs of tensors whose shape has changed. The part that both shapes have in common is loaded,
            and the rest of the tensor keeps its values.
        strategy: A load strategy that reads the tensors in place of the default one.
        group: The ranks that hold the state. By default all, or this process if there is no process group.
        timeout: How long a rank waits for the others in each phase, in seconds or as a `timedelta`.
        storage_options: The store's settings, as for `save`.
        allow_pickle: Let a DCP or `torch.save` checkpoint name classes outside the allow-list. That runs the
            checkpoint's code, so pass it only for files that you trust.

    Returns:
        A `LoadReport` of the keys that were left out, converted or resized.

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
    """Read a checkpoint into new, whole CPU tensors and plain values.

    It needs no model and involves no other rank, so any single process may call it. All that is selected must fit
    into that process's memory.

    Args:
        path: The checkpoint, as a path, a URL or a `Storage`, in any format that `load` takes.
        select: A name such as `"model"`, a glob, or a list of these. By default everything is read.
        timeout: How long a failed request to the store is retried, in seconds or as a `timedelta`.
        storage_options: The store's settings, as for `save`.
        allow_pickle: As for `load`.

    Returns:
        The saved state in its original nesting, with a dict in the place of each module, optimizer or other object.
        Of a value that differed between ranks it holds the first rank's, with a `CheckpointWarning`.

    Raises:
        CorruptCheckpointError: If stored data is damaged.
        CheckpointError: If there is no checkpoint at `path`, or `select` matches nothing.
    """
    return read_state(
        path, LoadOptions(select=select, timeout=timeout, storage_options=storage_options, allow_pickle=allow_pickle)
    )
