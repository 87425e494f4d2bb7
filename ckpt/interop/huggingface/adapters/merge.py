"""Merges adapters into their base with PEFT's own code, one layer at a time."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.extras import import_extra
from ckpt.core.weight_map import MappedWeight, Result, WeightMap
from ckpt.interop.huggingface.adapters.names import PREFIX, AdapterNames, base_name
from ckpt.interop.huggingface.adapters.record import AdapterRecord


def merged(weights: WeightMap, base: WeightMap, record: AdapterRecord, skeleton: Any) -> dict[str, MappedWeight]:
    """The base's weights with the active adapters in them.

    Args:
        weights: Those of the model with adapters. They take the place of any that `base` has for them.
        skeleton: The base on the meta device, or None if its class is not known.
    """
    names, result = AdapterNames(record.markers), dict(base)
    result |= {base_name(name): weight for name, weight in weights.items() if names.owner(name) is None}
    owned = {name.removeprefix(PREFIX): w for name, w in weights.items() if names.owner(name) in record.active}
    result |= {base_name(name): weight for name, weight in owned.items() if not names.is_added(name)}
    added = {name: w for name, w in owned.items() if names.is_added(name) and names.owner(name) not in record.merged}
    if not (adapters := [name for name in record.active if name not in record.merged]):
        return result

    model = _with_adapters(copy.deepcopy(skeleton) if skeleton else _outline(added, result, record), record, adapters)
    unused, unmerged = set(added), dict(result)
    for prefix, layer in _layers(model, ""):
        own = {name: prefix + name for name in layer.state_dict()}
        inputs = {
            name: (added.get(whole) if names.is_added(whole) else unmerged.get(base_name(whole)))
            for name, whole in own.items()
        }
        if lacking := [own[name] for name, weight in inputs.items() if weight is None]:
            raise CheckpointError(
                f"The adapter's config calls for {enumerate_some(lacking, 3)}, which the checkpoint lacks."
            )
        unused -= set(own.values())
        found = {name: weight for name, weight in inputs.items() if weight is not None}
        function = partial(_merge, layer, adapters)
        for name, weight in found.items():
            if not names.is_added(own[name]):
                result[base_name(own[name])] = MappedWeight.of(
                    Result(found, function, name), weight.dtype, weight.shape
                )
    if unused:
        raise CheckpointError(
            f"PEFT has no place for {enumerate_some(sorted(unused), 3)} in this base, so they cannot be merged. "
            "Export the adapter without --merge."
        )
    return result


def _with_adapters(model: nn.Module, record: AdapterRecord, adapters: list[str]) -> nn.Module:
    peft = import_extra("peft", "hf", "Merging an adapter")
    try:
        for adapter in adapters:
            # Some ways to initialize need the base's values, or would fetch them.
            settings = record.configs[adapter] | {"modules_to_save": None}
            settings |= {"init_lora_weights": False} if "init_lora_weights" in settings else {}
            with torch.device("meta"):
                peft.inject_adapter_in_model(peft.PeftConfig.from_peft_type(**settings), model, adapter)
    except Exception as error:
        raise CheckpointError(
            f"PEFT cannot add the adapter to this base ({error}). Export it without --merge."
        ) from error
    return model


def _layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost layers that have an adapter."""
    for name, child in module.named_children():
        if _is_layer(child):
            yield f"{prefix}{name}.", child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, sys.modules["peft"].tuners.tuners_utils.BaseTunerLayer)


def _merge(empty: nn.Module, adapters: list[str], tensors: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    layer: Any = copy.deepcopy(empty)
    try:
        layer.load_state_dict(tensors, assign=True)
        for part in reversed([part for part in layer.modules() if _is_layer(part)]):
            if not part.merged:
                part.merge(adapter_names=adapters)
    except Exception as error:
        raise CheckpointError(f"PEFT cannot merge the adapter ({error}). Export it without --merge.") from error
    return dict(layer.state_dict())


def _outline(added: WeightMap, base: WeightMap, record: AdapterRecord) -> nn.Module:
    """For a class that is not known, a model that has just the linear layers and embeddings with an adapter."""
    root, is_transposed = nn.Module(), any(record.configs[name].get("fan_in_fan_out") for name in record.active)
    for path, _, rest in (name.partition(".lora_") for name in added):
        if (weight := base.get(f"{path}.weight")) is None or len(shape := weight.shape) != 2:
            continue
        *parents, last = path.split(".")
        parent = root
        for name in parents:
            if not hasattr(parent, name):
                parent.add_module(name, nn.Module())
            parent = parent.get_submodule(name)
        with torch.device("meta"):
            if rest.startswith("embedding"):
                parent.add_module(last, nn.Embedding(shape[0], shape[1]))
            elif is_transposed:
                parent.add_module(
                    last, import_extra("transformers.pytorch_utils", "hf", "Merging").Conv1D(shape[1], shape[0])
                )
            elif not hasattr(parent, last):
                parent.add_module(last, nn.Linear(shape[1], shape[0], bias=f"{path}.bias" in base))
    return root
