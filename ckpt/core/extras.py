"""Optional dependencies, imported on use."""

from __future__ import annotations

import importlib
from typing import Any

from ckpt.core.errors import CheckpointError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"{purpose} needs {error.name}, which is not installed. In ckpt's folder, run: pip install '.[{extra}]'"
        ) from error
