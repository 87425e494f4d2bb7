"""What a checkpoint records about its model's adapters."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field

ADAPTERS = "adapters.json"


class AdapterRecord(BaseModel, frozen=True):
    configs: dict[str, dict[str, Any]]
    """Each adapter's `adapter_config.json`."""
    markers: dict[str, str]
    """How the attributes of each adapter's method begin."""
    active: list[str] = Field(min_length=1)
    merged: list[str] = []
    """The adapters that the base's weights already contain."""
    trained: list[str] = []
    """The parameters of the base that train beside the adapters."""
