"""A tensor has one name in a model with adapters, another in the base model, and a third in an adapter's folder."""

from __future__ import annotations

import re
from collections.abc import Mapping

PREFIX = "base_model.model."
"""What a `PeftModel` puts before the base's names. A folder has it even if the model did not."""
_WRAPPER = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")


class AdapterNames:
    """Translates names. `markers` has, for each adapter, how its method's attributes begin, such as "lora_"."""

    def __init__(self, markers: Mapping[str, str]) -> None:
        self._markers = markers
        self._patterns = {
            adapter: re.compile(
                rf"(?<![^.])(modules_to_save|(?:trainable_tokens_|{re.escape(marker)})\w*)\.{re.escape(adapter)}(?![^.])"
            )
            for adapter, marker in markers.items()
        }

    def owner(self, name: str) -> str | None:
        """The adapter that a model's tensor belongs to."""
        return next((adapter for adapter, pattern in self._patterns.items() if pattern.search(name)), None)

    def is_added(self, name: str) -> bool:
        """Whether the base has nothing like it. A module that an adapter trains whole is a copy of the base's."""
        return self.owner(re.sub(r"modules_to_save\.", "", name)) is not None

    def in_folder(self, name: str) -> str:
        if (adapter := self.owner(name)) is not None:
            name = self._patterns[adapter].sub(r"\1", name).replace("modules_to_save.", "")
        return PREFIX + re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", name.removeprefix(PREFIX))

    def in_model(self, name: str, adapter: str) -> str:
        """The model's name for a tensor of this adapter's folder. A module that trains whole keeps the base's name."""
        name = re.sub(r"(?<=lora_magnitude_vector)$", ".weight", name)
        return re.sub(
            rf"(?<![^.])((?:trainable_tokens_|{re.escape(self._markers[adapter])})\w*)", rf"\1.{adapter}", name, count=1
        )


def base_name(name: str) -> str:
    return _WRAPPER.sub("", name.replace(PREFIX, "", 1))
