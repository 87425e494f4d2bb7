"""Lightning's strategies, with checkpoints that are saved in the background and resume on any number of ranks."""

from typing import TYPE_CHECKING

from ckpt.core.extras import import_extra

__all__ = ["DDPStrategy", "FSDPStrategy", "ModelParallelStrategy", "SingleDeviceStrategy"]

if TYPE_CHECKING:
    from ckpt.interop.lightning.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_extra(f"{__name__}.strategies", "lightning", name), name)
