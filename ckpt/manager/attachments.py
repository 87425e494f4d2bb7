"""The files that a checkpoint holds for other tools: a model's config, and its tokenizer or processor."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from ckpt.core.errors import CheckpointError
from ckpt.pipeline.pretrained import model_files
from ckpt.strategies.huggingface import FOLDER


class Attachments:
    """Collects the files of a model and its processor that each save stores beside the tensors."""

    def __init__(self, model: object, processing_class: Any) -> None:
        if processing_class is not None and not hasattr(processing_class, "save_pretrained"):
            raise CheckpointError(
                f"processing_class must be a tokenizer or a processor, not a {type(processing_class).__name__}. "
                "Pass root= and the other settings by keyword."
            )
        self._model, self._processing_class = model, processing_class
        self._processor_files: tuple[object, dict[str, bytes]] | None = None

    def collect(self) -> dict[str, bytes]:
        files = {f"{FOLDER}/{name}": content for name, content in self._of_processor().items()}
        return files | model_files(self._model)

    def _of_processor(self) -> dict[str, bytes]:
        """The processor's files. They take longer to make than the staging, so they are kept until it changes."""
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
