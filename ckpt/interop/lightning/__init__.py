"""Lightning's strategies, with checkpoints that are saved in the background and resume on any number of ranks."""

from ckpt.core.extras import import_extra

import_extra("lightning.pytorch", "lightning", "ckpt.interop.lightning")

from ckpt.interop.lightning.strategies import (  # noqa: E402
    DDPStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)

__all__ = ["DDPStrategy", "FSDPStrategy", "ModelParallelStrategy", "SingleDeviceStrategy"]
