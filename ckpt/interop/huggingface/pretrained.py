"""A pretrained model's tensors as `from_pretrained` would give them to a model."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ckpt.core.box import Box
from ckpt.core.errors import enumerate_some
from ckpt.core.memory import DTYPE_NAME
from ckpt.core.weight_map import MappedWeight, Piecewise, WeightMap
from ckpt.interop.huggingface.conversions import FromFile, ignored, may_be_absent
from ckpt.interop.huggingface.quantized import block_size, dequantized
from ckpt.interop.huggingface.skeleton import class_of, initial_values, skeleton_of
from ckpt.state.libraries import Adaptation

_SPARE = re.compile(r"(^|\.)(pooler\.|masked_spec_embed$)")
"""Parts that only some tasks use, so that a published folder and its own class often disagree about them."""


def as_pretrained(
    model: Any, weights: WeightMap, config: Mapping[str, Any] | None, names: Collection[str]
) -> Adaptation:
    """Map a folder's weights to the names, shapes and values that `from_pretrained` would give `model`.

    `config` is the folder's, and `names` are those of this rank's part of `model`.
    A tensor for which transformers has no place keeps its name, since `model` may have been given one.
    """
    if not any(name.endswith(("_scale_inv", "weight_scale", "_blocks")) for name in names):
        weights = dequantized(weights, block_size((config or {}).get("quantization_config")))
    skeleton = skeleton_of(model) or model
    state = skeleton.state_dict(keep_vars=True)
    # A file without a config may be the model's own state dict, which some conversions would change all the same.
    is_converted = config is None and all(name in state for name in weights)
    found, left = (dict(weights), dict[str, str]()) if is_converted else FromFile(skeleton).map(weights)

    present = {id(state[name]): weight for name, weight in found.items() if name in state}
    found |= {
        name: present[id(tensor)] for name, tensor in state.items() if name not in found and id(tensor) in present
    }
    absent = {name for name in state if name not in found and may_be_absent(skeleton, name)}
    spare = sorted(name for name in state if name not in found and name not in absent and _SPARE.search(name))
    notes = [f"The folder lacks {enumerate_some(spare)}, which now have their initial values."] if spare else []
    absent.update(spare)
    if found and not absent.isdisjoint(names):
        found |= {name: constant(tensor) for name, tensor in initial_values(model, absent).items() if name in absent}

    unknown = {key: name for key, name in left.items() if key not in names}
    silent = ignored(skeleton, [*unknown.values()])
    heads = [key for key, name in unknown.items() if name not in silent and _is_head(key, skeleton, weights, config)]
    heads = heads if found.keys() | absent >= state.keys() or _has_other_head(skeleton, config) else []
    kept = {
        key: weights[key] for key, name in left.items() if key in names or (name not in silent and key not in heads)
    }
    if heads:
        notes.append(f"A {type(skeleton).__name__} has no place for {enumerate_some(heads)}, which were not loaded.")
    return Adaptation(kept | found, frozenset(absent), notes)


def constant(tensor: torch.Tensor) -> MappedWeight:
    """A weight whose values come from this tensor, and not from a file."""
    source = Piecewise({}, lambda read, box: tensor[box.slices(Box.whole(tensor.shape))])
    return MappedWeight.of(source, DTYPE_NAME[tensor.dtype], tuple(tensor.shape))


def _is_head(key: str, model: Any, stored: Collection[str], config: Mapping[str, Any] | None) -> bool:
    """Whether a tensor belongs to a head for another task, without which the model computes what it should."""
    if _SPARE.search(key):
        return True
    base = f"{model.base_model_prefix}."
    is_outside = not key.startswith(base) and any(name.startswith(base) for name in stored)
    return is_outside and (_has_other_head(model, config) or hasattr(model, key.partition(".")[0]))


def _has_other_head(model: Any, config: Mapping[str, Any] | None) -> bool:
    return class_of(model).__name__ not in ((config or {}).get("architectures") or ())
