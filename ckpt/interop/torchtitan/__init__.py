"""torchtitan's checkpoint manager, and the export of its models."""

from typing import TYPE_CHECKING

from ckpt.core.extras import import_extra

__all__ = ["CheckpointManager"]

if TYPE_CHECKING:
    from ckpt.interop.torchtitan.manager import CheckpointManager
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_extra(f"{__name__}.manager", "torchtitan", name), name)
