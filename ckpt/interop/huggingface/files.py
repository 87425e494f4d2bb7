"""Importing this has the manager store the config and the generation config of a transformers model."""

from __future__ import annotations

import copy
import sys

from torch import nn

from ckpt.manager.attachments import MODEL_FILES


def config_files(module: nn.Module) -> dict[str, bytes]:
    transformers = sys.modules["transformers"]  # The registry imports this module only after that one.
    model = next((child for child in module.modules() if isinstance(child, transformers.PreTrainedModel)), None)
    if model is None:
        return {}
    config = copy.deepcopy(model.config)
    # FSDP2 swaps the model's class for a subclass of its own making.
    config.architectures = [next(c.__name__ for c in type(model).__mro__ if not c.__module__.startswith("torch."))]
    config.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), config.dtype)
    files = {"config.json": config.to_json_string().encode()}
    if (generation := getattr(model, "generation_config", None)) is not None:
        files["generation_config.json"] = generation.to_json_string().encode()
    return files


MODEL_FILES.add(config_files)
