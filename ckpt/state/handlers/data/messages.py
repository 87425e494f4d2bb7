"""What the user is told about a loader's position, whichever kind of loader it is."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from ckpt.core.errors import CheckpointError
from ckpt.state.load_context import LoadContext

log = logging.getLogger("ckpt")


def afresh(context: LoadContext) -> str:
    return f"or leave {context.key!r} out with select= to start the data afresh"


def other_rank_count(context: LoadContext) -> CheckpointError:
    return CheckpointError(
        f"The position of {context.key!r} was saved on {context.saved.manifest.world_size} ranks, and means something "
        f"else on {context.size}. Use a ckpt.ElasticSampler from the start of a run, resume on as many ranks, "
        f"{afresh(context)}."
    )


def other_settings(context: LoadContext, saved: Mapping[str, object], here: Mapping[str, object]) -> CheckpointError:
    if not context.same_ranks:
        return other_rank_count(context)
    changes = [f"{name} was {old!r} and is {here.get(name)!r}" for name, old in saved.items() if old != here.get(name)]
    return CheckpointError(
        f"The position of {context.key!r} cannot be restored: {'; '.join(changes)}. Build it as it was, "
        f"{afresh(context)}."
    )


def other_loader(context: LoadContext, loader: object) -> CheckpointError:
    return CheckpointError(
        f"The position of {context.key!r} was saved by another kind of loader or sampler than this "
        f"{type(loader).__name__} and its own. Build it as it was, {afresh(context)}."
    )


def log_spent_pass() -> None:
    log.warning(
        "The save came after the last batch of a pass, so the next loop over the dataloader ends at once, "
        "as it did then. A loop that takes its epoch from the step count must allow for that."
    )


def log_dropped_pass(context: LoadContext) -> None:
    log.warning(
        "The program had left a pass over %r before its end when it saved, and the next loop gives only the rest of "
        "that pass. If it was left for good, as by zip or islice, call iter() on the loader once after a resume.",
        context.key,
    )
