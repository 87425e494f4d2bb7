"""Shows a manager what Megatron's training loop has saved, under the manager's names for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import ValueEntry
from ckpt.interop.megatron.state.classes import chunks_in, wrappers_of
from ckpt.interop.megatron.state.meaning import check_meaning, meaning_in, meaning_of
from ckpt.interop.megatron.state.streams import from_megatron
from ckpt.state.handlers.data.tracked import AFTER_BATCHES
from ckpt.state.live import LiveState
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.mapped import MappedCheckpoint
from ckpt.strategies.megatron.load import OBJECT_KEY, is_of_megatron, saved_arguments, saved_progress

_SAMPLES = "consumed_train_samples"
_NO_KEYS = "no weights."
"""A prefix that no key has. The view maps no weight, so with this prefix every tensor stays as it was saved."""


class MegatronRun(MappedCheckpoint):
    """A checkpoint of Megatron's training loop, with further values under the names that a manager asks for.

    Those are `lr_scheduler`, `rng`, the counts of samples in `extra`, and `dataloader` for Megatron's samplers.
    """

    @classmethod
    def of(cls, checkpoint: Checkpoint, live: LiveState) -> MegatronRun | None:
        is_managed = isinstance(live.root, dict) and {"model", "rng"} <= live.root.keys()
        return cls(checkpoint, live) if is_managed and is_of_megatron(checkpoint.manifest) else None

    def __init__(self, source: Checkpoint, live: LiveState) -> None:
        super().__init__(source, {}, prefix=_NO_KEYS, keeps_the_rest=True)
        state: Any = live.root
        meaning = meaning_in(saved_arguments(source))
        for chunk in chunks_in(state["model"])[:1]:
            check_meaning(meaning, meaning_of(wrappers_of(chunk)[-1]), "checkpoint", "model")
        saved, progress = source.manifest.values, saved_progress(source)
        self._own: dict[str, Callable[[], Any]] = {}
        if "opt_param_scheduler" in saved:
            self._own["lr_scheduler"] = partial(source.value, "opt_param_scheduler")
        if streams := [m for m in map(OBJECT_KEY.fullmatch, saved) if m and m[1] == "rng_state"]:
            self._own["rng"] = partial(from_megatron, source.value, streams[0][3])
        if isinstance(state.get("extra"), dict):
            self._own |= {f"extra.{name}": partial(progress.get, name) for name in progress.keys() & state["extra"]}
        sampler = getattr(getattr(state.get("dataloader"), "obj", None), "batch_sampler", None)
        if hasattr(sampler, "micro_batch_times_data_parallel_size") and _SAMPLES in progress:
            self._own["dataloader"] = partial(_position, sampler, progress[_SAMPLES])
        values = {**saved, **{key: ValueEntry(tuple(key.split(".")), ranks=((0, 1),)) for key in self._own}}
        # It does not say how many ranks saved it, and its random streams know for themselves which they fit.
        self.manifest = self.manifest.model_copy(update={"values": values, "world_size": live.ranks.size})

    def value(self, key: str, rank: int = 0) -> Any:
        return self._own[key]() if key in self._own else self.source.value(key)


def _position(sampler: Any, consumed: int) -> dict[str, int]:
    batches, rest = divmod(consumed - sampler.consumed_samples, sampler.micro_batch_times_data_parallel_size)
    if rest or batches < 0 or consumed > sampler.total_samples:
        raise CheckpointError(
            f"The run has consumed {consumed} samples, which is not the end of a batch in the dataloader's first pass. "
            f"Pass extra={{{_SAMPLES!r}: 0}} in place of the dataloader, and build that from the count afterwards."
        )
    return {AFTER_BATCHES: batches}
