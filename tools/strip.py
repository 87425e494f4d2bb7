"""`strip`: a checkpoint without its optimizers."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.core.errors import CheckpointError
from ckpt.manager.steps import RunFolder
from ckpt.storage import Storage
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.tools.keys import optimizer_keys
from ckpt.tools.subset import Subset, matching


def stripped(source: Checkpoint, patterns: Sequence[str] | None, run: Storage | None) -> Subset:
    """The source without its optimizers. `run` is the folder above a step, which has the metrics set after the save."""
    manifest, dropped = source.manifest, optimizer_keys(source.manifest)
    if not (kept := [key for key in matching(source, patterns) if key not in dropped]):
        raise CheckpointError(f"Nothing of {source.storage.url} is left without its optimizer. Pass a whole step.")
    history = RunFolder(run).journal.read() if run else None
    return Subset(
        source, kept, history.metrics_of(manifest.step, manifest) if history and manifest.step is not None else None
    )
