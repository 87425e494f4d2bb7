"""`strip`: a checkpoint without its optimizers."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Manifest
from ckpt.manager.steps import RunFolder
from ckpt.storage import Storage
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.tools.subset import Subset, keys_of, matching

_GROUPS = "param_groups"
_PARTS = (_GROUPS, "state", "local_state", "rest", "own")


def stripped(source: Checkpoint, patterns: Sequence[str] | None, run: Storage | None) -> Subset:
    """`run` is the folder above a step. It has the metrics that were set after the save."""
    manifest, dropped = source.manifest, optimizer_keys(source.manifest)
    if not (kept := [key for key in matching(source, patterns) if key not in dropped]):
        raise CheckpointError(f"Nothing of {source.storage.url} is left without its optimizer. Pass a whole step.")
    history = RunFolder(run).journal.read() if run else None
    return Subset(
        source, kept, history.metrics_of(manifest.step, manifest) if history and manifest.step is not None else None
    )


def optimizer_keys(manifest: Manifest) -> set[str]:
    """All that is under "optimizer", and any other optimizer, which is known by its groups."""
    keys = keys_of(manifest)
    owners = {f".{key}.".partition(f".{_GROUPS}.")[0] for key in keys if f".{_GROUPS}." in f".{key}."}
    prefixes = (".optimizer.", *(f"{owner}." for owner in owners if owner), *(f".{p}." for p in _PARTS if "" in owners))
    return {key for key in keys if f".{key}.".startswith(prefixes)}
