"""What people look for first in a checkpoint: the learning rate, the data position, `extra` and the metadata."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckpt.core.manifest import Manifest
from ckpt.tools.keys import GROUPS, matches, optimizer_keys
from ckpt.tools.previews import Previews, brief
from ckpt.tools.terminal import counted, named_numbers

_WIDTH, _MOST_ROWS, _MOST_RATES = 160, 16, 48
_HOSTS_PARTS = re.compile(r"(trainer|scaler|dataloader|lr_scheduler)(_\d+)?")
_HOLDS_RATES = re.compile(rf"(.*\.)?{GROUPS}(\.\d+|\..*\.lr)?")


class Highlights(NamedTuple):
    learning_rates: list[float]
    """One for each parameter group. Where each is a value of its own, those of the first few dozen."""
    data_position: str | None
    own: dict[str, object]
    """By key, the first few of the user's own plain values: those in `extra`, and those at the top of the state."""
    labels: dict[str, str]
    """By key, words for the bookkeeping whose numbers would mislead, such as the Trainer's `loss`."""

    def rows(self, manifest: Manifest) -> Iterator[tuple[str, str]]:
        if rates := list(dict.fromkeys(self.learning_rates)):
            yield "learning rates" if rates[1:] else "learning rate", brief(rates, _WIDTH).strip("[]")
        if self.data_position:
            yield "data position", self.data_position
        if manifest.metrics:
            yield "metrics", named_numbers(manifest.metrics)
        for key, value in self.own.items():  # An `extra` without tensors is stored as one value.
            whose = " (first rank)" if manifest.values[key].per_rank and manifest.world_size > 1 else ""
            rows = _items(key, value) if key == "extra" else [(key, summary(value, _WIDTH))]
            yield from ((name, text + whose) for name, text in rows)
        if manifest.metadata is not None:
            yield from _items("metadata", manifest.metadata)


def _items(key: str, value: object) -> Iterator[tuple[str, str]]:
    """A row for each of the first items of a dict, or one row for any other value."""
    if not isinstance(value, dict) or not value:
        yield key, summary(value, _WIDTH)
        return
    yield from ((f"{key}.{name}", summary(value[name], _WIDTH)) for name in list(value)[:_MOST_ROWS])
    if len(value) > _MOST_ROWS:
        yield "", f"and {len(value) - _MOST_ROWS} more; `ckpt-inspect show CHECKPOINT {key}` prints all"


def highlights_of(manifest: Manifest, previews: Previews) -> Highlights:
    rates, position = _learning_rates(manifest, previews), None
    is_lightnings = "trainer.lr_schedulers" in manifest.values
    loader = "position" if is_lightnings else "dataloader"
    if keys := [key for key in manifest.values if matches(key, loader)][:_MOST_ROWS]:
        parts = {key.removeprefix(f"{loader}."): previews[key] for key in keys}
        position = summary(parts.get(loader, parts), _WIDTH)
    others = optimizer_keys(manifest) | {loader, "lr_scheduler", "rng"}
    if labels := _bookkeeping(manifest, previews):
        others |= {*labels, *filter(_HOSTS_PARTS.fullmatch, manifest.values)}
    own = [key for key in manifest.values if key not in others and (key.startswith("extra.") or "." not in key)]
    return Highlights(
        rates, position, {key: previews[key] for key in own[:_MOST_ROWS]}, labels | {"rng": "random state"}
    )


def _bookkeeping(manifest: Manifest, previews: Previews) -> dict[str, str]:
    """The labels for a step of the Trainer or of Accelerate. A `loss` or `accelerator` of the user's own gets none."""
    values = manifest.values
    if "trainer" in values and "loss" in values and values["loss"].per_rank:
        return {"loss": "the Trainer's running sum, not a metric"}
    if "accelerator" in values and isinstance(own := previews["accelerator"], dict) and own.keys() == {"step"}:
        return {"accelerator": "the counter of gradient accumulation"}
    return {}


def summary(value: object, width: int) -> str:
    """An outline in words if it is the position of a loader or a sampler, and otherwise its start."""
    return _position(value) or brief(value, width)


def _learning_rates(manifest: Manifest, previews: Previews) -> list[float]:
    """From the optimizers' groups, or without those, from what the scheduler last set."""
    keys = [key for key in manifest.values if _HOLDS_RATES.fullmatch(key)][:_MOST_RATES]
    rates = [previews[key] for key in keys if key.endswith(".lr")]
    rates += [group.get("lr") for key in keys for group in _dicts_in(previews[key])]
    if not any(isinstance(rate, int | float) for rate in rates) and "lr_scheduler" in manifest.values:
        last = _first(previews["lr_scheduler"], "_last_lr").get("_last_lr")
        rates = last if isinstance(last, list) else []
    return [rate for rate in rates if isinstance(rate, int | float)]


def _position(value: object) -> str | None:
    """Knows the states of an ElasticSampler, a tracked DataLoader, transformers' Trainer and a StatefulDataLoader."""
    match _first(value, "place", "sizes"):
        case {"place": [int(epoch), int(batches)]}:
            return f"after {counted(batches, 'batch')} of epoch {epoch}"
    behind = _first(value, "_steps_since_snapshot").get("_steps_since_snapshot")
    match _first(value, "elastic_sampler", "position"):
        case {"elastic_sampler": {"samples": int(size)}, "position": int(position)} if size > 0 and not behind:
            return f"after {position % size:,} of the {size:,} samples of epoch {position // size}"
    match _first(value, "tracked_loader"):
        case {"taken": int(batches), "is_over": is_over, "epochs": list(epochs)}:
            return _place_in_pass(batches, is_over, next((one for one in epochs if one is not None), None))
    epoch_set = _first(value, "loader", "epoch").get("epoch")
    match _first(value, "_iterator_finished"):
        case {"_num_yielded": int(batches), "_iterator_finished": is_over}:
            return _place_in_pass(batches, is_over, epoch_set)
        case {"_snapshot": {"_snapshot_step": int(batches)}, "_iterator_finished": is_over} if isinstance(behind, int):
            return _place_in_pass(batches + behind, is_over, epoch_set)
    return None


def _place_in_pass(batches: int, is_over: object, epoch: object) -> str:
    if is_over:
        return "between two passes" + (f", with the epoch set to {epoch}" if isinstance(epoch, int) else "")
    return f"after {counted(batches, 'batch')} of {f'epoch {epoch}' if isinstance(epoch, int) else 'the pass'}"


def _first(value: object, *names: str) -> Mapping[str, Any]:
    """The first dict at any depth that has all these names, or else an empty one."""
    return next((found for found in _dicts_in(value) if all(name in found for name in names)), {})


def _dicts_in(value: object, depth: int = 24) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if depth and isinstance(item, dict | list):
            yield from _dicts_in(item, depth - 1)
