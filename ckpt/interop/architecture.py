"""Checks a model's weights against its config, since `from_pretrained` only warns of what it drops or makes up."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Mapping
from typing import Any

import torch

from ckpt.core.box import Shape
from ckpt.core.errors import CheckpointError, enumerate_some

_ADAPTER = re.compile(r"(^|\.)(lora_\w+|base_layer|modules_to_save|ia3_l|prompt_encoder|parametrizations)(\.|$)")


def refuse_adapters(names: Mapping[str, Shape]) -> None:
    if adapters := [name for name in names if _ADAPTER.search(name)]:
        raise CheckpointError(
            f"The model has LoRA or other adapters that are not merged, such as {adapters[-1]!r}, and from_pretrained "
            "would drop them. Load the checkpoint, call merge_and_unload() on the model, save, and export that."
        )


def check_architecture(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> str | None:
    """Raises if the architecture's weights are not these. Returns why that could not be checked, if so."""
    if importlib.util.find_spec("transformers") is None:
        return "transformers is not installed"
    import transformers

    name = next(iter(config.get("architectures") or ()), None)
    architecture = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
        return f"transformers has no architecture {name!r}"
    try:
        settings: Any = architecture.config_class
        with torch.device("meta"):
            expected = architecture(settings.from_dict(dict(config))).state_dict(keep_vars=True)
    except Exception as error:
        raise CheckpointError(f"transformers cannot build a {name} from the config: {error}") from error
    present = {id(tensor) for key, tensor in expected.items() if key in shapes}
    problems = {
        "lacks": [key for key, tensor in expected.items() if id(tensor) not in present],
        "has no place for": [key for key in shapes if key not in expected],
        "has another shape for": [key for key in shapes if key in expected and expected[key].shape != shapes[key]],
    }
    subjects = {"lacks": "the checkpoint"}
    if listed := [
        f"{subjects.get(what, name)} {what} {enumerate_some(keys, 4)}" for what, keys in problems.items() if keys
    ]:
        raise CheckpointError(
            f"The weights do not fit the config: {'; '.join(listed)}. The export would differ from what was trained. "
            "Pass the right config with --hf-config, or save the transformers model itself under 'model'."
        )
    return None
