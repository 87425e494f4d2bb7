"""`FSDPCheckpointManager`: the manager that verl's FSDP engine and EasyR1 call."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection
from itertools import islice
from typing import Any

from torch import nn

from ckpt.core.manifest import MANIFEST
from ckpt.interop.verl.base import VerlManager
from ckpt.state.trainable import Trainable
from ckpt.storage import Location
from ckpt.strategies.registry import open_checkpoint

_WRAPPERS = 4
_ADAPTERS = "model.*lora_*", "model.*.adapter_*"


class FSDPCheckpointManager(VerlManager):
    """A `CheckpointManager` that replaces the class of this name in verl and in EasyR1, with their signatures.

    Args:
        model: The module that is trained, however it is wrapped or sharded.
        optimizer: The model's optimizer, if it has one.
        lr_scheduler: The optimizer's scheduler. It counts as `extra` in `save_contents` and `load_contents`.
        processing_class: A tokenizer or processor, stored under `huggingface/`. `tokenizer=` is another name for it.
        checkpoint_config: verl's settings, as an object or a dict. `save_contents`, `load_contents`, `save_lora_only`
            and `async_save` are read.
        trust_remote_code: It is ignored, since no model is built from its code.
        kwargs: The keywords of `CheckpointManager`.
    """

    _SLOTS = {"model": "model", "optimizer": "optimizer"}  # noqa: RUF012
    _HF_FOLDER = "huggingface"

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        processing_class: Any = None,
        checkpoint_config: Any = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        tokenizer = kwargs.pop("tokenizer", None)
        processing_class = tokenizer if processing_class is None else processing_class
        super().__init__(
            model, optimizer, lr_scheduler, processing_class, checkpoint_config=checkpoint_config, **kwargs
        )

    def _state(self) -> dict[str, Any]:
        """Under verl, a PEFT model is `Trainable`, so that its adapters alone load whatever `save_lora_only` says."""
        is_partial = self.checkpoint_config is not None and self._has_adapters()
        return super()._state() | ({"model": Trainable(self.model)} if is_partial else {})

    def _state_to_save(self, is_last: bool) -> dict[str, Any]:
        state = super()._state_to_save(is_last)
        return state | {"model": self.model} if "model" in state and not self._setting("save_lora_only") else state

    def _parts_to_load(self, present: Collection[str], where: Location, allow_pickle: bool) -> list[str]:
        """Selects only the adapters if verl saved those alone, since its folder does not record what it left out."""

        def adapters_alone() -> list[str]:
            if MANIFEST in (storage := self._open(where)).files():
                return []
            tensors = open_checkpoint(storage, None, allow_pickle).manifest.tensors
            keys = [key for key in tensors if key.startswith("model.")]
            globs = [glob for glob in _ADAPTERS if fnmatch.filter(keys, glob)]
            return globs if all(any(fnmatch.fnmatch(key, glob) for glob in globs) for key in keys) else []

        parts = super()._parts_to_load(present, where, allow_pickle)
        if "model" not in parts or self.checkpoint_config is None or not self._has_adapters():
            return parts
        with self._context.ranks("look at the checkpoint", self._timeout) as ranks:
            return [*(ranks.broadcast("listing", adapters_alone) or ["model"]), *parts[1:]]

    def _exports(self, is_of_easyr1: bool) -> dict[str, bool]:
        adapter = {"lora_adapter": False} if is_of_easyr1 and self._has_adapters() else {}
        return super()._exports(is_of_easyr1) | adapter

    def _has_adapters(self) -> bool:
        outer = islice(self.model.modules(), _WRAPPERS) if isinstance(self.model, nn.Module) else ()
        return any(hasattr(module, "peft_config") for module in outer)
