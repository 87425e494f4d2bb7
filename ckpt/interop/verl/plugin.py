"""Has verl's FSDP and Megatron engines use ckpt's managers. verl imports it through the entry point `verl.plugins`."""

from __future__ import annotations

import importlib
import inspect
import os
from typing import Any

_SWITCHES = "VERL_USE_EXTERNAL_PLUGINS", "VERL_USE_EXTERNAL_MODULES"
_ENGINES = {
    "fsdp": ("FSDPEngine", ["fsdp", "fsdp2"]),
    "megatron": ("MegatronEngine", ["megatron"]),
}


class _WithOurManager:
    def initialize(self) -> None:
        from ckpt.interop import verl

        super().initialize()  # type: ignore[misc]
        for attribute in ("checkpoint_manager", "checkpoint_mananager"):  # The second is verl's spelling for Megatron.
            if (theirs := getattr(self, attribute, None)) is not None:
                ours = getattr(verl, type(theirs).__name__)
                held = vars(theirs) | {"optimizer_scheduler": theirs.lr_scheduler}
                setattr(self, attribute, ours(**{n: held[n] for n in inspect.signature(ours).parameters if n in held}))


def register() -> None:
    """verl allows no second engine under a name, but prefers one that is registered for the device's vendor."""
    engines: Any = importlib.import_module("verl.workers.engine")
    for package, (stem, backends) in _ENGINES.items():
        if getattr(engines, stem) is not None:  # Megatron may not be installed.
            module = importlib.import_module(f"verl.workers.engine.{package}.transformer_impl")
            for model_type, head in ("language_model", "WithLMHead"), ("value_model", "WithValueHead"):
                engine = type(stem + head, (_WithOurManager, getattr(module, stem + head)), {})
                engines.EngineRegistry.register(model_type, backends, "cuda", ["nvidia", "amd"])(engine)


# verl loads all installed plug-ins by default, and installing ckpt must not change what a run writes.
if any(name.strip() in ("ckpt", __name__) for switch in _SWITCHES for name in os.environ.get(switch, "").split(",")):
    register()
