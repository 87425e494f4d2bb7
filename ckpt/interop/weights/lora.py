"""Merges PEFT's LoRA adapters into the weights of a stream, without touching the model."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpt.core.box import Shape
from ckpt.core.errors import CheckpointError
from ckpt.interop.weights.gather import Cast, Stream
from ckpt.state.handlers.modules import bare_namer

_PEFT_PREFIX = "base_model.model."
_ADAPTER = re.compile(
    r"(^|\.)(lora_\w+|base_layer|modules_to_save|ia3_l|prompt_encoder\.\w+\.embedding|parametrizations)(\.|$)"
)


def refuse_adapters(names: Collection[str]) -> None:
    if _ADAPTER.search(".".join(names)):
        adapter = [name for name in names if _ADAPTER.search(name)][-1]
        raise CheckpointError(
            f"The model has LoRA or other adapters that are not merged, such as {adapter!r}, and they would be "
            "dropped. Call merge_and_unload() on a copy of the model, since it removes them, and save or pass that."
        )


class _Update(NamedTuple):
    down: str
    up: str
    scale: float
    transposed: bool


class Lora:
    """The plain LoRA adapters on a model's linear layers. Any other keeps its names, by which it is then refused."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._updates: dict[str, list[_Update]] = {}
        self._unused: set[str] = set()
        self._prefix = ""
        if (peft := sys.modules.get("peft")) is None:
            return
        for module in modules:
            bare = bare_namer(module)
            for name, child in module.named_modules():
                if isinstance(child, peft.PeftModel):
                    self._prefix = _PEFT_PREFIX
                elif isinstance(child, peft.tuners.lora.Linear):
                    self._add(bare(f"{name}."), child)

    def in_order(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The state dict with each weight's factors just before it, and without the adapters that are switched off."""
        names = (
            part
            for name in state
            if name not in self._unused
            for part in (*(factor for update in self._updates.get(name, ()) for factor in update[:2]), name)
        )
        return {name: state[name] for name in names} if self._updates else dict(state)

    def merged(self, shapes: dict[str, Shape], ties: dict[str, str]) -> tuple[dict[str, Shape], dict[str, str]]:
        if not self._updates:
            return shapes, dict(ties)
        if adapted := [name for pair in ties.items() for name in pair if self._updates.get(name)]:
            raise CheckpointError(f"{adapted[0]!r} is tied and has an adapter, so it cannot be merged. Untie it.")
        factors = self._factors()
        renamed = {self.renamed(name): shape for name, shape in shapes.items() if name not in factors}
        return renamed, {self.renamed(name): self.renamed(first) for name, first in ties.items()}

    def is_merged(self, name: str) -> bool:
        """Whether a tensor takes part in a merge. It is then not cast first, which would round a small update away."""
        return bool(self._updates) and (bool(self._updates.get(name)) or ".lora_" in name)

    def merge(self, stream: Stream, cast: Cast) -> Stream:
        if not self._updates:
            yield from stream
            return
        factors, arrived = self._factors(), {}
        try:
            for name, tensor in stream:
                if name in factors:
                    arrived[name] = tensor.float()
                    continue
                if updates := self._updates.get(name):
                    total = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
                    for down, up, scale, transposed in updates:
                        first, second = arrived.pop(up).to(total.dtype), arrived.pop(down).to(total.dtype)
                        (total.T if transposed else total).addmm_(first, second, alpha=scale)
                    tensor = total.to(cast(self.renamed(name), tensor.dtype))
                yield self.renamed(name), tensor
        finally:
            stream.close()

    def _add(self, prefix: str, layer: Any) -> None:
        active = [name for name in layer.active_adapters if name in layer.lora_A]
        # As in PEFT's forward pass: a layer that has been merged adds nothing more.
        active = [] if layer.merged or layer.disable_adapters else active
        is_plain = not any(name in layer.lora_variant or layer.lora_bias[name] for name in active)
        if is_plain and not (layer.merged and layer.disable_adapters):
            factors = {n: (f"{prefix}lora_A.{n}.weight", f"{prefix}lora_B.{n}.weight") for n in layer.lora_A}
            self._updates[f"{prefix}base_layer.weight"] = [
                _Update(*factors[name], layer.scaling[name], layer.fan_in_fan_out) for name in active
            ]
            self._unused.update(factor for name in factors if name not in active for factor in factors[name])

    def _factors(self) -> set[str]:
        return {factor for updates in self._updates.values() for update in updates for factor in update[:2]}

    def renamed(self, name: str) -> str:
        layer, found, field = name.rpartition(".base_layer.")
        if found and f"{layer}.base_layer.weight" in self._updates:
            name = f"{layer}.{field}"
        return name.removeprefix(self._prefix)
