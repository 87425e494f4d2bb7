"""The manager's settings, validated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ckpt.core.errors import CheckpointError
from ckpt.pipeline.event import Event

Count = Annotated[int, Field(gt=0)]
Period = Annotated[timedelta, Field(gt=timedelta(0))]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_COUNT, _DURATION = "a positive int", "a positive number of seconds or timedelta"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    every: Count | Period | None = Field(description="a positive int of steps or a positive timedelta")
    keep_last: Count | None = Field(description=_COUNT)
    keep_every: Count | None = Field(description=_COUNT)
    keep_best: Count | None = Field(description=f"{_COUNT}: how many to keep by best_metric=")
    best_metric: str | None = Field(description="the name of a metric")
    best_mode: Literal["min", "max"] = Field(description="'min' or 'max'")
    time_limit: Seconds | Period | None = Field(description=_DURATION)
    handle_signals: bool = Field(description="True or False")
    overlap: bool = Field(description="True or False")
    reuse_unchanged: bool = Field(description="True or False")
    on_event: Callable[[Event], object] | None = Field(description="a function of one ckpt.Event")
    backend: str = Field(description="the name of a backend")
    check_replicas: bool = Field(description="True or False")
    timeout: Seconds | Period = Field(description=_DURATION)

    @model_validator(mode="after")
    def _best_needs_a_metric(self) -> Self:
        if (self.keep_best is None) != (self.best_metric is None):
            raise CheckpointError("keep_best and best_metric go together: pass keep_best=1, best_metric='loss', say.")
        return self

    @classmethod
    def checked(cls, arguments: Mapping[str, Any]) -> Settings:
        """Those of the constructor's arguments that are settings."""
        try:
            return cls(**{name: arguments[name] for name in cls.model_fields})
        except ValidationError as error:
            names = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
            problems = [
                f"{name} must be {cls.model_fields[name].description}, not {arguments[name]!r}." for name in names
            ]
            raise CheckpointError(" ".join(problems)) from None


def check_metric_types(metrics: Mapping[str, Any] | None) -> None:
    """What can be told without fetching a tensor's value, so that it shows at the first step and not the first save."""
    if isinstance(metrics, Mapping):
        metrics = {name: 0 if hasattr(x, "__float__") else x for name, x in metrics.items()}
    checked_metrics(metrics)


def checked_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """A copy, as floats. A tensor's value is fetched only here, when a save is due."""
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
