"""What a checkpoint records about its model's adapters."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field

from ckpt.core.errors import CheckpointError
from ckpt.core.extras import import_extra

ADAPTERS = "adapters.json"


class AdapterRecord(BaseModel, frozen=True):
    configs: dict[str, dict[str, Any]]
    """Each adapter's `adapter_config.json`."""
    markers: dict[str, str]
    """How the attributes of each adapter's method begin."""
    active: list[str] = Field(min_length=1)
    merged: list[str] = []
    """The adapters that the base's weights already contain."""
    trained: list[str] = []
    """The parameters of the base that train beside the adapters."""

    @classmethod
    def of_folder(cls, config: dict[str, Any]) -> AdapterRecord:
        """The record for a folder of PEFT's that has this `adapter_config.json`."""
        markers = import_extra("peft.mapping", "hf", "Exporting an adapter").PEFT_TYPE_TO_PREFIX_MAPPING
        marker = markers.get(str(config.get("peft_type")), "prompt_")
        return cls(configs={"default": config}, markers={"default": marker}, active=["default"])

    def check_exportable(self) -> None:
        for adapter in self.markers.keys() - self.configs.keys():
            raise CheckpointError(f"{ADAPTERS} lacks the config of the adapter {adapter!r}. Export another checkpoint.")
        for config in (config for config in self.configs.values() if config.get("num_virtual_tokens")):
            raise CheckpointError(
                f"An adapter of the type {config.get('peft_type')} learns a prompt, which only its model can compute. "
                "Load the checkpoint into that, and call save_pretrained."
            )
