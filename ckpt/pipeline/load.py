"""A load from end to end: open, match, plan, read, restore."""

from __future__ import annotations

import contextlib
import socket
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch.distributed as dist
from torch import nn

from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError
from ckpt.core.manifest import Manifest
from ckpt.distributed.context import DEFAULT_TIMEOUT, Context, Timeout, context_for
from ckpt.distributed.coordinator import Coordinator
from ckpt.pipeline.event import Event
from ckpt.pipeline.gc_pause import gc_paused
from ckpt.pipeline.matching import LoadReport, left_out, match
from ckpt.pipeline.pretrained import adapt, download, may_be_on_a_hub, take_settings
from ckpt.pipeline.progress import progress_bar
from ckpt.pipeline.slabs import model_prefix
from ckpt.state.handlers.modules import Models, Stages
from ckpt.state.handlers.parameters import PARTITIONERS
from ckpt.state.live import LiveState
from ckpt.state.load_walk import Extra, LoadWalk
from ckpt.state.renaming import Rename, RenamedCheckpoint, idle_patterns, renamer
from ckpt.state.selection import Selection
from ckpt.storage import Location, StorageOptions
from ckpt.strategies.base import LoadShardedStrategy, folder_argument
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.folder import noticing_deletion
from ckpt.strategies.fully_parallel import FullyParallelLoadStrategyWrapper, RepeatedLoadWrapper
from ckpt.strategies.registry import CheckpointLoadStrategy, open_checkpoint
from ckpt.strategies.source import open_source

_GO_BACK = "Load an earlier checkpoint; `ckpt-inspect verify RUN` lists the good ones."
_OVERWRITTEN = "The target is now partly overwritten."
_BAR_DELAY = 2.0


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadOptions:
    """The keywords of `ckpt.load`."""

    select: str | Sequence[str] | None = None
    strict: bool = True
    rename: Rename = None
    resize: str | Sequence[str] | None = ()
    strategy: LoadShardedStrategy | None = None
    group: dist.ProcessGroup | None = None
    timeout: Timeout = DEFAULT_TIMEOUT
    storage_options: StorageOptions = field(default=None, repr=False)
    allow_pickle: bool = False
    caller_judges: bool = False
    """Not a keyword: the caller has its own rules for the keys in the report, so they cause no warning or error."""
    extra: Extra | None = None
    """Not a keyword: a manager gives it."""
    context: Context | None = None
    """Not a keyword: in place of the group's."""


class Opener(NamedTuple):
    """A checkpoint that is still to be opened, by all ranks and within the load's call."""

    name: str
    open: Callable[[Coordinator], Checkpoint]


def load_state(state: object, where: Location | Opener, options: LoadOptions) -> tuple[LoadReport, Manifest, Event]:
    """Load on all ranks. This is `ckpt.load`, which also gives the manager the manifest and the event."""
    with (context := options.context or context_for(options.group)).turn():
        return _load(state, where, options, context)


def _load(
    state: object, where: Location | Opener, options: LoadOptions, context: Context
) -> tuple[LoadReport, Manifest, Event]:
    started = time.perf_counter()
    with context.preparing("load", options.timeout) as timeout:
        context.wait()
        selection, resize = Selection(options.select), Selection(options.resize, "resize") if options.resize else None
        rename = None if options.rename is None else renamer(options.rename)
        if not isinstance(where, Opener):
            where = _opener(where, state, options, timeout)
    call = f"load from {where.name}" + ("" if options.strict else " with strict=False")

    with gc_paused(), context.ranks(call, timeout) as ranks, contextlib.ExitStack() as stack:
        # 1. Open: rank 0 reads the manifest for all.
        checkpoint = where.open(ranks)
        manifest, url = checkpoint.manifest, checkpoint.storage.url
        live = stack.enter_context(LiveState(_as_saved(state, manifest, rename is not None), ranks))
        rename = rename or _without_engine(live, manifest)
        strategy = options.strategy or default_strategy(checkpoint, ranks)
        if not isinstance(strategy, LoadShardedStrategy):
            raise CheckpointError(f"strategy must be a ckpt.strategies.LoadShardedStrategy, not {strategy!r}.")
        strategy.check_backend_compatibility(manifest.backend)
        strategy.check_version_compatibility(manifest.backend_version)
        advice = _GO_BACK
        try:
            with noticing_deletion(checkpoint.storage, manifest):
                # 2. Match: the state is walked beside the saved tree, and judged over all ranks. Nothing changes.
                renamed = RenamedCheckpoint(checkpoint, rename) if rename else None
                adapted = adapt(renamed or checkpoint, live)
                walk = LoadWalk(live, (*adapted.views, renamed or checkpoint)[0], selection, resize, options.extra)
                _pass_over_spare_parts(checkpoint, walk)
                clues = partial(_idle, options, checkpoint, walk)
                report = match(walk, adapted, ranks, options.strict, options.caller_judges, clues)

                # 3. Plan: each stored block gets one reader.
                shards, computations = adapted.as_saved(walk.items.shards)
                shards = renamed.as_saved(shards) if renamed else shards
                read = strategy.reader(folder_argument(checkpoint.storage), ranks, checkpoint).plan_read(shards)

                # 4. Read: blocks are verified, and go to the ranks that want them. Rank 0's share stands for all.
                advice = f"{_OVERWRITTEN} {_GO_BACK}"
                with progress_bar(checkpoint, f"Loading {url}", delay=_BAR_DELAY, shown=ranks.rank == 0):
                    read()
                    for compute in computations:
                        compute()
        except CorruptCheckpointError as error:
            if error.rank is None:
                error.advising(advice)
            raise
        ranks.barrier("reading")
        take_settings(checkpoint, live, walk.claimed)

        # 5. Restore: objects take their state. That may involve collectives, so every rank has its data by now.
        try:
            notes = [*adapted.notes, *walk.restore()]
            for key in walk.claimed.intersection(adapted.changes):
                adapted.changes[key]()
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"An object refused its state from {url}: {type(error).__name__}: {error}. {_OVERWRITTEN} "
                "Check that the objects are built as they were for the save."
            ) from error
    for message in notes + ([] if options.caller_judges else left_out(report, url)):
        warnings.warn(message, CheckpointWarning, stacklevel=4)
    elapsed, nbytes = time.perf_counter() - started, manifest.nbytes
    if selection.names is not None:
        tensors = walk.saved.manifest.tensors
        nbytes = sum(t.nbytes for key, t in tensors.items() if walk.selection.covers(key) and not t.tied_to)
    return report, manifest, Event("load", manifest.step, url, nbytes, elapsed, elapsed).logged(ranks.rank)


def _opener(where: Location, state: object, options: LoadOptions, timeout: float) -> Opener:
    source = open_source(where, options.storage_options, timeout)

    def open_on(ranks: Coordinator) -> Checkpoint:
        folder = download(str(where), state, ranks) if may_be_on_a_hub(where) else None
        return open_checkpoint(source if folder is None else open_source(folder), ranks, options.allow_pickle)

    return Opener(source.storage.url, open_on)


def _without_engine(live: LiveState, manifest: Manifest) -> Callable[[str], str] | None:
    """The first release stored the model of a DeepSpeed engine under the engine's attribute."""
    rules: dict[str, str] = {}
    for prefix, model in live.shared(Models).in_state() if PARTITIONERS.parts() else ():
        keys = [f"{prefix}module.{name}" for name, *_ in model.named_parameters()] if model.has_engine else []
        rules |= {f"{prefix}module.": prefix} if keys and all(key in manifest.tensors for key in keys) else {}
    return renamer(rules) if rules else None


def _pass_over_spare_parts(checkpoint: Checkpoint, walk: LoadWalk) -> None:
    root = walk.live.root
    for name in checkpoint.spare_parts.difference(root if isinstance(root, dict) else ()):
        walk.claimed.update(walk.saved.keys_under((name,)))


def _idle(options: LoadOptions, checkpoint: Checkpoint, walk: LoadWalk) -> list[str]:
    """The patterns that match nothing. That is no error, but it may be the cause of one."""
    saved, renamed = ([*each.tensors, *each.values] for each in (checkpoint.manifest, walk.saved.manifest))
    resize = Selection(options.resize or None, "resize")
    idle = [f"rename={old!r}" for old in idle_patterns(options.rename, saved)]
    idle += [f"resize={name!r}" for name in {*(resize.names or ())}.difference(*map(resize.matching, renamed))]
    return [
        f"{pattern} matches no saved key. Patterns begin as keys do, such as {saved[0]!r}." for pattern in idle if saved
    ]


def _as_saved(state: object, manifest: Manifest, is_renamed: bool) -> object:
    """A module that is passed by itself stands for "model", if the checkpoint has its weights there."""
    if not isinstance(state, nn.Module):
        return state
    model = Stages([state])
    names = [name for name, *_ in model.named_parameters()]
    bare, nested = (sum(prefix + name in manifest.tensors for name in names) for prefix in ("", "model."))
    if manifest.hints.layouts:  # A program's own wrapper may hold the pretrained model as its `model`.
        is_pretrained = any(not prefix and hasattr(part, "base_model_prefix") for prefix, part in model.named_modules())
        return {"model": state} if is_pretrained or nested >= bare else state
    is_nested = nested > bare or (not bare and not is_renamed and model_prefix(manifest) == "model.")
    return {"model": state} if is_nested else state


def default_strategy(checkpoint: Checkpoint, ranks: Coordinator, in_parts: bool = False) -> LoadShardedStrategy:
    """The fully parallel wrapper, unless the data is in the page cache of the one host, where copying is faster."""

    def cached(hosts: list[str]) -> bool:
        largest = max(checkpoint.manifest.files, key=lambda file: file.size, default=None)
        return len(set(hosts)) == 1 and largest is not None and checkpoint.storage.in_memory(largest.name)

    direct = CheckpointLoadStrategy()
    if ranks.size == 1 or ranks.decide("choosing readers", socket.gethostname(), cached):
        return direct
    return (RepeatedLoadWrapper if in_parts else FullyParallelLoadStrategyWrapper)(direct)
