"""The manager's settings, validated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ckpt.core.errors import CheckpointError
from ckpt.distributed.context import Timeout, seconds
from ckpt.manager.retention import Retention
from ckpt.manager.session import Places
from ckpt.manager.tiers.local_tier import LocalTier
from ckpt.pipeline.event import Event
from ckpt.storage import Location, Storage, StorageOptions, open_storage

Count = Annotated[int, Field(gt=0)]
Period = Annotated[timedelta, Field(gt=timedelta(0))]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_COUNT, _DURATION = "a positive int", "a positive number of seconds or timedelta"


class Settings(BaseModel):
    """The manager's plain settings. Each field's description completes the message "<name> must be ..."."""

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
    max_failures: Annotated[int, Field(ge=0)] = Field(description="an int of 0 or more")
    timeout: Seconds | Period = Field(description=_DURATION)

    @model_validator(mode="after")
    def _best_needs_a_metric(self) -> Self:
        if (self.keep_best is None) != (self.best_metric is None):
            raise CheckpointError("keep_best and best_metric go together: pass keep_best=1, best_metric='loss', say.")
        return self

    @classmethod
    def checked(cls, arguments: Mapping[str, Any]) -> Settings:
        """Validate those of the constructor's arguments that are settings, and name all that are wrong at once."""
        try:
            return cls(**{name: arguments[name] for name in cls.model_fields})
        except ValidationError as error:
            names = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
            problems = [
                f"{name} must be {cls.model_fields[name].description}, not {arguments[name]!r}." for name in names
            ]
            raise CheckpointError(" ".join(problems)) from None


def places_of(
    root: Location | None,
    local_dir: Location | LocalTier | None,
    retention: Retention,
    settings: Settings,
    options: StorageOptions,
) -> Places | None:
    """Open `root` and `local_dir`, and check that they go together. None for a manager without a root."""
    shared = None if root is None else open_argument("root", root, options, settings.timeout)
    tier = local_dir if isinstance(local_dir, LocalTier | None) else LocalTier(local_dir)
    local = None if tier is None else open_argument("local_dir", tier.path, None, settings.timeout)
    if local and (shared is None or not local.is_local or local.url == shared.url):
        raise CheckpointError("local_dir must be a folder on each node's own disk, and needs another as root=.")
    if local and settings.backend != "safetensors":
        raise CheckpointError(f"local_dir works with the safetensors backend, not with {settings.backend!r}.")
    return None if shared is None else Places(shared, local, tier, retention, settings.reuse_unchanged)


def open_argument(argument: str, location: Location, options: StorageOptions, timeout: Timeout) -> Storage:
    """Open a location. An error names the `argument` that gave it."""
    try:
        return open_storage(location, options, seconds(timeout))
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use this {argument}. {error}") from None
