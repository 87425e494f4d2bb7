"""What a user says about a step: its metrics, and the run's configuration."""

from __future__ import annotations

import json
import logging
import math
from argparse import Namespace
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from ckpt.core.errors import CheckpointError

_METADATA_BYTES = 1 << 20

log = logging.getLogger("ckpt")


def check_metric_types(metrics: Mapping[str, Any] | None) -> None:
    """Check metrics without fetching a tensor's value, so that a mistake shows at the first step and not at a save."""
    if isinstance(metrics, Mapping):
        metrics = {name: 0 if hasattr(x, "__float__") else x for name, x in metrics.items()}
    checked_metrics(metrics)


def checked_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """A copy of the metrics, as floats. A tensor's value is fetched only here, when a save is due."""
    if not isinstance(metrics, Mapping | None):
        raise CheckpointError(f"metrics must be a dict such as {{'loss': 0.5}}, not a {type(metrics).__name__}.")
    result = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, str):
                raise TypeError
            result[name] = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):
            raise CheckpointError(f"metrics must map names to single numbers, but {name!r} is {value!r}.") from None
    return result


def is_finite(metrics: Mapping[str, float]) -> bool:
    return all(map(math.isfinite, metrics.values()))


def warn_of_metrics(step: int | None, metrics: Mapping[str, float], best_metric: str | None) -> None:
    if best_metric is not None and step is not None and best_metric not in metrics:
        log.warning("keep_best cannot rank step %s: its metrics are %s, without %r.", step, list(metrics), best_metric)
    if not is_finite(metrics):
        log.warning("Step %s has the metrics %s. The last step with finite ones is kept.", step, metrics)


def checked_metadata(metadata: object) -> Any:
    """A copy of the metadata as JSON values. It is only ever shown, so any other object becomes its fields or text."""

    def plain(value: Any) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Namespace | SimpleNamespace):
            return vars(value)
        return next((getattr(value, name)() for name in ("to_dict", "tolist") if hasattr(value, name)), str(value))

    try:
        data = to_json(metadata, fallback=plain, inf_nan_mode="strings", bytes_mode="hex")
    except (PydanticSerializationError, ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"metadata cannot be written as JSON ({error}). Pass a dict of plain values.") from None
    if len(data) > _METADATA_BYTES:
        raise CheckpointError(f"metadata takes {len(data):,} bytes, and may take 1 MiB. Put large data in extra=.")
    return json.loads(data)
