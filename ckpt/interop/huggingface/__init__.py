"""transformers, PEFT and Accelerate: their folders as weights, the export of such folders, and their trainers."""

from typing import TYPE_CHECKING

from ckpt.core.extras import import_extra

__all__ = ["Accelerator", "Trainer", "TrainerMixin"]

if TYPE_CHECKING:
    from ckpt.interop.huggingface.accelerator import Accelerator
    from ckpt.interop.huggingface.trainer import Trainer, TrainerMixin
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, extra = ("accelerator", "accelerate") if name == "Accelerator" else ("trainer", "trainer")
        return getattr(import_extra(f"{__name__}.{module}", extra, name), name)
