"""Where a `fit` is in its loop and in its data, which Lightning's own checkpoints leave to chance."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ckpt.interop.lightning.internals import IN_EPOCH, Loops, order_held
from ckpt.interop.trainers import loaders
from ckpt.state.handler import Restore
from ckpt.state.handlers.data.generators import set_states, undoing_global_draws
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.handlers.data.tracked import go_on_after
from ckpt.state.handlers.data.tracker import tracker_of
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import PerRank, is_stateful


def position_of(loops: Loops, pass_starts: Mapping[int, list[Any]]) -> dict[str, Any] | None:
    """This rank's position, or None at a moment from which only Lightning's own guess can go on.

    `pass_starts` has, by the id of a stateful loader, the states of its samplers' generators as its pass began. The
    loader's own state lacks them if Lightning has wrapped its sampler.
    """
    if (moment := loops.moment()) is None:
        return None
    trainer = loops.trainer
    is_over = moment not in IN_EPOCH or trainer.is_last_batch or loops.batches_done >= trainer.num_training_batches

    def of(loader: Any) -> Any:
        if tracker_of(loader) is not None:
            return {"tracked": loaders.position(loader, is_over and loops.batches_done > 0)}
        return {"own": loader.state_dict(), "start": pass_starts.get(id(loader))} if is_stateful(loader) else {}

    return {
        "moment": moment,
        "is_over": is_over and loops.batches_done > 0,
        "batch": _batch_size(loops),
        "is_accumulating": moment in IN_EPOCH and loops.batches_done > 0 and loops.is_accumulating(),
        "loaders": [of(loader) for loader in loops.loaders],
        "notes": loops.notes(),
    }


class PositionHandler:
    """Handles what `position_of` gives. A load needs the loops, once they have their loaders."""

    def __init__(self, loops: Loops | None = None, path: str = "", before_pass: Callable[[Any], object] = id) -> None:
        self._loops, self._path, self._before_pass = loops, path, before_pass

    def export(self, position: object, context: StateContext) -> PerRank[Any]:
        return PerRank(position)

    def prepare(self, _: object, context: LoadContext) -> Restore | None:
        if (loops := self._loops) is None or (saved := context.value_of()) is None:
            return None
        pairs = list(zip(loops.loaders, saved["loaders"], strict=False))
        restores = [self._exact(loader, own, context) for loader, own in pairs]
        is_exact = len(loops.loaders) == len(saved["loaders"]) and all(restores)
        if saved["is_accumulating"]:
            context.warn("The checkpoint was saved between two steps, so the next step lacks some batches' gradients.")

        def restore() -> None:
            loops.go_on(saved["moment"], saved["notes"], self._path)
            has_own = any("own" in own for _, own in pairs)
            with undoing_global_draws():
                if is_exact:
                    for one in filter(None, restores):
                        one()
                    if has_own:
                        with contextlib.ExitStack() as held:
                            for loader in filter(is_stateful, loops.loaders):
                                held.enter_context(order_held(loader))
                            loops.begin_pass_again(0)
                    if has_own and loops.fetches_ahead() and not saved["is_over"]:
                        context.warn(
                            "Lightning had fetched one batch ahead of the training, and that batch is skipped."
                        )
                elif saved["moment"] in IN_EPOCH:
                    self._go_on_by_samples(loops, saved, context)

        return restore

    def _exact(self, loader: Any, saved: dict[str, Any], context: LoadContext) -> Restore | None:
        if tracker_of(loader) is not None:
            return loaders.exact_restore(loader, saved.get("tracked"), context)
        if "own" in saved and is_stateful(loader) and context.same_ranks:
            return partial(self._restore_own, loader, saved)
        return None

    def _restore_own(self, loader: Any, saved: dict[str, Any]) -> None:
        if saved["start"] and len(saved["start"]) == len(generators := Samplers(loader).generators):
            set_states(generators, saved["start"])
        self._before_pass(loader)
        loader.load_state_dict(saved["own"])

    @staticmethod
    def _go_on_by_samples(loops: Loops, saved: dict[str, Any], context: LoadContext) -> None:
        trainer, before, batch = loops.trainer, saved["batch"], _batch_size(loops)
        done = loops.batches_done
        if saved["is_over"]:
            loops.set_batches_done(
                done if trainer.num_training_batches == float("inf") else trainer.num_training_batches
            )
            return
        samples, done = (done * before, done * before // batch) if before and batch else (None, done)
        done = min(done, trainer.num_training_batches - 1)
        done -= done % trainer.accumulate_grad_batches
        loops.set_batches_done(done)
        if len(loops.loaders) == 1 and tracker_of(loader := loops.loaders[0]) is not None:
            own = saved["loaders"][0].get("tracked")
            go_on_after(loader, done, own)
            is_kept = not samples or (loaders.has_same_order(loader, own) and done * (batch or 0) == samples)
        else:
            loops.begin_pass_again(done)
            is_kept = context.same_ranks and before == batch
        if not is_kept:
            context.warn(loaders.inexact(before, batch))


def _batch_size(loops: Loops) -> int | None:
    """The samples in one batch of all data-parallel ranks, if that is known."""
    (loader, *others), trainer = loops.loaders or [None], loops.trainer
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    ranks = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    return size * ranks if isinstance(size, int) and not others else None
