"""Checks that a host still has what its plug-in relies on."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ckpt.core.errors import CheckpointError


class Host(NamedTuple):
    """A training framework that a plug-in subclasses. Its checks raise an error that names the release to install."""

    package: str
    tested: str
    """The release that the plug-in is tested with."""

    def require(self, owner: type, methods: Mapping[str, str]) -> None:
        """Check that each method takes the listed parameters, in that order, and needs no others."""
        for name, listed in methods.items():
            if not callable(method := getattr(owner, name, None)):
                raise self._changed(f"{owner.__name__}.{name} is gone")
            own = [p for p in inspect.signature(method).parameters.values() if p.name != "self"]
            names = listed.split()
            is_needed = (
                p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in own[len(names) :]
            )
            if [p.name for p in own[: len(names)]] != names or any(is_needed):
                found = ", ".join(p.name for p in own)
                raise self._changed(f"{owner.__name__}.{name} takes ({found}), and not ({', '.join(names)})")

    def require_attributes(self, owner: object, names: Iterable[str]) -> None:
        for name in names:
            if not hasattr(owner, name):
                raise self._changed(f"{type(owner).__name__}.{name} is gone")

    def _changed(self, problem: str) -> CheckpointError:
        version = getattr(sys.modules.get(self.package), "__version__", "")
        return CheckpointError(
            f"ckpt's plug-in does not fit {self.package} {version}: {problem}. Install {self.package} {self.tested}, "
            "or upgrade ckpt."
        )
