"""The files that let transformers rebuild a model: its config, generation config, and tokenizer or processor."""

from __future__ import annotations

import copy
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ckpt.core.errors import CheckpointError

FOLDER = "huggingface"


class HuggingFaceFiles:
    def __init__(self, modules: Sequence[object], processing_class: Any) -> None:
        if processing_class is not None and not hasattr(processing_class, "save_pretrained"):
            raise CheckpointError(
                f"processing_class must be a tokenizer or a processor, not a {type(processing_class).__name__}. "
                "Pass root= and the other settings by keyword."
            )
        self._modules, self._processing_class = modules, processing_class
        self._processor_files: tuple[object, dict[str, bytes]] | None = None

    def collect(self) -> dict[str, bytes]:
        files = self._of_processor() | self._of_model()
        return {f"{FOLDER}/{name}": content for name, content in files.items()}

    def _of_model(self) -> dict[str, bytes]:
        transformers = sys.modules.get("transformers")  # Not imported means that the model is not one of theirs.
        children = (child for module in self._modules if isinstance(module, nn.Module) for child in module.modules())
        model = transformers and next((c for c in children if isinstance(c, transformers.PreTrainedModel)), None)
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

    def _of_processor(self) -> dict[str, bytes]:
        """Writing out a tokenizer takes longer than a snapshot, so it is done again only if it has visibly changed."""
        if (processor := self._processing_class) is None:
            return {}
        tokenizer = getattr(processor, "tokenizer", processor)
        traits = [getattr(tokenizer, name, None) for name in ("special_tokens_map", "padding_side", "model_max_length")]
        templates = [getattr(part, "chat_template", None) for part in (processor, tokenizer)]
        version = repr((len(tokenizer) if hasattr(tokenizer, "__len__") else None, traits, templates))
        if self._processor_files is None or self._processor_files[0] != version:
            with tempfile.TemporaryDirectory() as folder:
                processor.save_pretrained(folder)
                paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
                self._processor_files = version, {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}
        return self._processor_files[1]
