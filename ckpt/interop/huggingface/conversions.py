"""transformers' own conversions between a model's files and its tensors, and the private names that they take."""

from __future__ import annotations

import copy
import importlib.util
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.weight_map import MappedWeight, WeightMap
from ckpt.interop.huggingface.tracing import Convert, Tensors, traced

_ROUTER_BIAS = r"(e_score_correction|expert)_bias$"
"""Rounding it makes a router choose other experts. Remote code and transformers 4 do not list it."""
_LEGACY = {
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
}


@cache
def has_tables() -> bool:
    """Whether transformers has tables of conversions. Release 4 has none, and only renames."""
    return importlib.util.find_spec("transformers.conversion_mapping") is not None


@dataclass(frozen=True, slots=True)
class Traits:
    """What a model's class says about its files. Each is a list of patterns, but for the two lists of names."""

    float32: Sequence[str] = ()
    """The weights that are never held in a narrower dtype."""
    never_float16: Sequence[str] = ()
    tied: Sequence[str] = ()
    """The names that a file leaves out, if they are tied to another."""
    unsaved: Sequence[str] = ()
    """The names that a file always leaves out."""
    conversions: Sequence[str] | None = None
    """Those that `from_pretrained` used for this model, which `save_pretrained` undoes. None stands for the usual."""

    @staticmethod
    def of(model: Any) -> Traits:
        tied = (
            f"{name}.{pattern}" if name else pattern
            for name, module in model.named_modules()
            for pattern in getattr(module, "_tied_weights_keys", None) or ()
        )
        return Traits(
            float32=sorted(getattr(model, "_keep_in_fp32_modules_strict", None) or ()),
            never_float16=sorted(getattr(model, "_keep_in_fp32_modules", None) or ()),
            tied=sorted(tied),
            unsaved=sorted(getattr(model, "_keys_to_ignore_on_save", None) or ()),
            conversions=used_conversions(model),
        )

    def check_patterns(self) -> None:
        """Raise ValueError for one that cannot be matched, as traits from a file may have."""
        for pattern in (*map(_regex_of, (*self.float32, *self.never_float16)), *self.tied):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r:.80} is no regular expression: {error}") from None

    def keeps_float32(self, name: str, dtype: torch.dtype) -> bool:
        """Whether a model in `dtype` holds this weight in float32 all the same."""
        patterns = (_ROUTER_BIAS, *self.float32, *(self.never_float16 if dtype == torch.float16 else ()))
        return dtype.itemsize < 4 and any(re.search(_regex_of(pattern), name) for pattern in patterns)


def _regex_of(pattern: str) -> str:
    return pattern.replace("*", ".*")


def used_conversions(model: Any) -> list[str] | None:
    return [_label(conversion) for conversion in getattr(model, "_weight_conversions", None) or ()] or None


def ignored(model: Any, names: Collection[str]) -> set[str]:
    """Of a file's names that the model lacks, those that `from_pretrained` passes over without a word."""
    buffers = [name for name, _ in model.named_buffers()]
    patterns = [
        *(model._keys_to_ignore_on_load_unexpected or ()),
        *(end for end in (r"rotary_emb\.inv_freq$", r"position_ids$") if any(re.search(end, b) for b in buffers)),
    ]
    unsaved = {own for name in buffers for own in (name, name.removeprefix(f"{model.base_model_prefix}."))}
    return {name for name in names if name in unsaved or any(re.search(pattern, name) for pattern in patterns)}


def may_be_absent(model: Any, name: str) -> bool:
    """Whether `from_pretrained` makes this weight up without a word."""
    patterns = (*(model._keys_to_ignore_on_load_missing or ()), *map(re.escape, model._keys_to_ignore_on_save or ()))
    return name.endswith(".num_batches_tracked") or any(re.search(pattern, name) for pattern in patterns)


def initialize(model: Any) -> None:
    """Initialize a model's weights, also in the modules that count as initialized already."""
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()


class FromFile:
    """What `from_pretrained` does with the tensors of one model's files."""

    def __init__(self, model: Any) -> None:
        self._model, self._state = model, model.state_dict()
        self._renamings, self._converters = list[Any](), list[Any]()
        if has_tables():
            from transformers.conversion_mapping import get_model_conversion_mapping

            for rule in get_model_conversion_mapping(model):
                (self._converters if hasattr(rule, "operations") else self._renamings).append(rule)
        self._places: dict[str, tuple[str, str | None]] = {}

    def map(self, weights: WeightMap) -> tuple[dict[str, MappedWeight], dict[str, str]]:
        """The model's weights, and for each of the file's that has no place in it, the name that it would have."""
        self._places = {key: self._place(key) for key in sorted(weights, key=_natural_order())}
        placed = {key: weights[key] for key, (name, _) in self._places.items() if name in self._state}
        left = {key: name for key, (name, _) in self._places.items() if key not in placed}
        return mapped(self._convert, placed, self._model), left

    def _place(self, key: str) -> tuple[str, str | None]:
        """The name in the model, and the pattern of the converter that leads there, if one does."""
        prefix = self._model.base_model_prefix
        if has_tables():
            from transformers.core_model_loading import rename_source_key

            name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
            return (key, None) if name not in self._state and key in self._state else (name, pattern)
        name = key
        for old, new in (getattr(self._model, "_checkpoint_conversion_mapping", {}) | _LEGACY).items():
            name = re.sub(old, new, name)
        names = (own for one in (key, name) for own in (one, f"{prefix}.{one}", one.removeprefix(f"{prefix}.")))
        return next((own for own in names if own in self._state), name), None

    def _convert(self, tensors: Tensors) -> Tensors:
        converter_of = {pattern: converter for converter in self._converters for pattern in converter.source_patterns}
        results: Tensors = {}
        groups: dict[str, Any] = {}
        for key, tensor in tensors.items():
            name, pattern = self._places[key]
            if pattern is None:
                results.setdefault(name, tensor)
                continue
            if name not in groups:
                groups[name] = copy.deepcopy(converter_of[pattern])
            groups[name].add_tensor(name, key, pattern, tensor)
        for name, converter in groups.items():
            for target, made in converter.convert(name, model=self._model, config=self._model.config).items():
                results[target] = made[0] if isinstance(made, list) else made
        return results


def to_file(model: Any, weights: WeightMap, conversions: Sequence[str] | None = None) -> dict[str, MappedWeight]:
    """What `save_pretrained` makes of a model's weights. `conversions` are those of its `Traits`."""
    if not has_tables():
        return dict(weights)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import revert_weight_conversion

    if conversions is not None:
        model = copy.copy(model)
        model._weight_conversions = [
            rule for rule in get_model_conversion_mapping(model) if _label(rule) in conversions
        ]
    return mapped(lambda tensors: revert_weight_conversion(model, tensors), weights, model)


def mapped(convert: Convert, weights: Mapping[str, MappedWeight], model: Any) -> dict[str, MappedWeight]:
    try:
        return traced(convert, weights)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot convert these weights for a {type(model).__name__} ({type(error).__name__}: "
            f"{error}). Check that the config is this model's, and that no weight is missing."
        ) from error


def _label(conversion: Any) -> str:
    return f"{getattr(conversion, 'scope_prefix', None) or ''}: {' '.join(conversion.source_patterns)}"


def _natural_order() -> Any:
    """The key that sorts names in the order in which a converter numbers the experts."""
    if not has_tables():
        return None
    from transformers.core_model_loading import dot_natural_key

    return dot_natural_key
