"""The adapters of a live model: what a save stores about them, and how a base or an adapter's folder loads into it."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.memory import local_of
from ckpt.core.weight_map import MappedWeight, WeightMap
from ckpt.interop.huggingface.adapters.names import PREFIX, AdapterNames, base_name
from ckpt.interop.huggingface.adapters.record import ADAPTERS, AdapterRecord
from ckpt.interop.huggingface.conversions import has_tables, mapped
from ckpt.interop.huggingface.skeleton import class_of
from ckpt.state.libraries import Adaptation, Model
from ckpt.strategies.checkpoint import Checkpoint

_MEANING: dict[str, Any] = {
    "peft_type": None,
    "lora_alpha": None,
    "alpha_pattern": {},
    "use_rslora": False,
    "use_dora": False,
}
"""The settings that change what an adapter's tensors mean without changing their shapes, with their defaults."""
_LEAVE_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")
"""The values of `init_lora_weights` with which an adapter is added to the base as it was published."""


class Adapters:
    """PEFT's adapters in one model. `owner` is the outermost module that has a `peft_config`."""

    def __init__(self, model: Model, owner: Any) -> None:
        self._model, self._owner, self._peft = model, owner, sys.modules["peft"]
        self._configs: Mapping[str, Any] = owner.peft_config
        markers = self._peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING
        self._markers = {name: markers.get(config.peft_type, "prompt_") for name, config in self._configs.items()}
        self._names = AdapterNames(self._markers)

    @staticmethod
    def of(model: Model) -> Adapters | None:
        if "peft" not in sys.modules:
            return None
        kind = sys.modules["peft"].PeftModel
        owners = (
            module for _, module in model.named_modules() if isinstance(module, kind) or "peft_config" in vars(module)
        )
        owner = next(owners, None)
        adapters = Adapters(model, owner) if owner is not None and owner.peft_config else None
        return adapters if adapters and adapters._added else None  # Merging and unloading may leave the config behind.

    base_name = staticmethod(base_name)

    def are_in(self, checkpoint: Checkpoint, prefix: str) -> bool:
        """Whether the checkpoint was saved from a model like this one."""
        return any(prefix + name in checkpoint.manifest.tensors for name in self._added)

    def are_all_of(self, weights: WeightMap) -> bool:
        """Whether these are the tensors of an adapter's folder."""
        return bool(weights) and all(name.startswith(PREFIX) for name in weights)

    def from_folder(self, weights: WeightMap, config: Mapping[str, Any] | None) -> Adaptation:
        """The folder's adapter fills the active one. The base and the other adapters stay as they are."""
        active = self._active[0]
        if config is not None:
            own = self._settings(active)
            for name, default in _MEANING.items():
                if (theirs := config.get(name) or default) != (ours := own.get(name) or default):
                    raise CheckpointError(
                        f"The adapter was trained with {name}={theirs!r}, and this model has {ours!r}. Nothing was "
                        "loaded. Build the model from the folder's config, with PeftConfig.from_pretrained."
                    )
        owned = {name for name in self._state if self._names.owner(name) == active}
        others = [name for name in self._state if self._names.owner(name) is None]
        places = {PREFIX + base_name(name): name for name in others}
        places |= {self._names.in_folder(name): name for name in (*others, *owned)}
        # Beside a resized embedding that an adapter has a copy of, PEFT stores that copy under a second name.
        weights = {name: weight for name, weight in weights.items() if ".modules_to_save." not in name}
        if not places.keys() >= weights.keys():
            weights = self._upgraded(weights, active)
        found = {places.get(name, name): weight for name, weight in weights.items()}
        unused = {name for name in owned if "trainable_tokens_original" in name}
        return Adaptation(found, frozenset(self._state.keys() - (owned - unused)))

    def around(self, base: Adaptation) -> Adaptation:
        """A base model's weights under this model's names. The adapters stay as they are."""
        names = [name for name in self._state if name not in self._added]
        found = {name: base.weights[base_name(name)] for name in names if base_name(name) in base.weights}
        # An adapter's copy of a module starts with the base's values, but is not tied to them.
        found |= {name: weight._replace() for name, weight in found.items() if self._names.owner(name)}
        for config in self._configs.values() if found else ():
            if (method := getattr(config, "init_lora_weights", True)) not in _LEAVE_THE_BASE:
                raise CheckpointError(
                    f"With init_lora_weights={method!r}, PEFT has changed the base to suit the adapter. Nothing was "
                    "loaded. Load the base first, and add the adapter then."
                )
        used = set(map(base_name, found))
        left = {name: weight for name, weight in base.weights.items() if name not in used}
        optional = self._added | {name for name in names if base_name(name) in base.optional}
        return Adaptation(left | found, frozenset(optional), [*base.notes, *self._doubts()])

    def files(self) -> dict[str, bytes]:
        trained = [
            n for n, item in self._state.items() if getattr(item, "requires_grad", False) and not self._names.owner(n)
        ]
        merged = {name for layer in self._layers for name in layer.merged_adapters}
        configs = {name: self._settings(name) for name in self._configs}
        record = AdapterRecord(
            configs=configs, markers=self._markers, active=self._active, merged=sorted(merged), trained=trained
        )
        return {ADAPTERS: record.model_dump_json().encode()}

    @cached_property
    def _state(self) -> Mapping[str, Any]:
        return self._model.state_dict()

    @cached_property
    def _added(self) -> set[str]:
        return set(filter(self._names.is_added, self._state)) | {n for n in self._state if "prompt_encoder." in n}

    @cached_property
    def _layers(self) -> list[Any]:
        kind = self._peft.tuners.tuners_utils.BaseTunerLayer
        return [module for _, module in self._model.named_modules() if isinstance(module, kind)]

    @property
    def _active(self) -> list[str]:
        return list(self._layers[0].active_adapters if self._layers else ()) or list(self._configs)[:1]

    def _settings(self, adapter: str) -> dict[str, Any]:
        """An adapter's settings, as PEFT writes them to `adapter_config.json`."""
        settings = self._configs[adapter].to_dict() | {"inference_mode": True}
        if settings.get("task_type") is None:
            base = class_of(self._owner.get_base_model() if hasattr(self._owner, "get_base_model") else self._owner)
            settings["auto_mapping"] = {"base_model_class": base.__name__, "parent_library": base.__module__}
        return dict(
            json.loads(json.dumps(settings, default=lambda item: sorted(item) if isinstance(item, set) else str(item)))
        )

    def _upgraded(self, weights: WeightMap, adapter: str) -> Mapping[str, MappedWeight]:
        """Convert a folder from the time of transformers 4, with its old names and one adapter for each expert."""
        if not has_tables():
            return weights
        from peft.utils.transformers_weight_conversion import (
            convert_peft_adapter_state_dict_for_transformers as convert,
        )

        config = self._configs[adapter]
        return mapped(lambda tensors: convert(self._owner, config, tensors, adapter), weights, self._owner)

    def _doubts(self) -> list[str]:
        """A warning unless the adapters are as PEFT makes them: without effect, and able to learn."""
        doubtful = []
        for name in sorted(self._added):
            if getattr(self._configs.get(self._names.owner(name) or ""), "init_lora_weights", None) in (
                True,
                "gaussian",
            ):
                data = local_of(self._state[name])
                is_zero = ".lora_B." in name or ".lora_embedding_A." in name
                if (
                    data.numel()
                    and not data.is_meta
                    and ("magnitude" in name or bool(data.any()) == is_zero or not data.isfinite().all())
                ):
                    doubtful.append(name)
        warning = (
            f"The base was loaded, and {enumerate_some(doubtful, 3)} stay as they were, unlike a new adapter's. "
            "After to_empty() they hold garbage: load an adapter now, or call reset_lora_parameters('default', True) "
            "on each LoraLayer before this load. For DoRA, load the base before adding the adapter and sharding."
        )
        return [warning] if doubtful else []
