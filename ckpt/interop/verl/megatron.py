"""`MegatronCheckpointManager`: the manager that verl's Megatron engine calls."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from ckpt.core.errors import CheckpointError, redirecting
from ckpt.core.manifest import MANIFEST, Lineage
from ckpt.interop.verl.base import VerlManager
from ckpt.manager.manager import CheckpointManager, Metrics
from ckpt.pipeline.matching import LoadReport
from ckpt.storage import Location
from ckpt.strategies.commit import Annotations
from ckpt.strategies.huggingface import FOLDER

_THEIR_FOLDERS = {"model", "optimizer", "extra"}


class MegatronCheckpointManager(VerlManager):
    """A `CheckpointManager` that replaces the class of this name in verl, with its signature.

    What it saves loads into any parallel layout, and needs no bridge. The arguments that are not listed here are only
    passed on to verl's own manager, when that loads a folder which it has written.

    Args:
        checkpoint_config: verl's settings. `save_contents`, `load_contents` and `async_save` are read.
        model: The list of this rank's chunks.
        hf_config: The model's Hugging Face config, which is stored with each checkpoint for the export.
        processing_class: A tokenizer or processor, stored under `huggingface/`.
        optimizer: The model's Megatron optimizer, or None.
        optimizer_scheduler: The optimizer's scheduler. It counts as `optimizer` in the lists of contents.
        use_checkpoint_opt_param_scheduler: Whether a load restores the scheduler.
        use_megatron_fsdp: It must be False, since Megatron-FSDP is refused.
        kwargs: The keywords of `CheckpointManager`.
    """

    _SLOTS = {"model": "model", "optimizer": "optimizer", "lr_scheduler": "optimizer"}  # noqa: RUF012
    _HF_FOLDER = "model/huggingface"

    def __init__(
        self,
        config: Any,
        checkpoint_config: Any,
        model_config: Any,
        transformer_config: Any,
        role: str,
        model: Any,
        arch: str,
        hf_config: Any,
        param_dtype: torch.dtype,
        share_embeddings_and_output_weights: bool,
        processing_class: Any,
        optimizer: Any,
        optimizer_scheduler: Any,
        use_distributed_optimizer: bool,
        use_checkpoint_opt_param_scheduler: bool = False,
        use_dist_checkpointing: bool = False,
        use_megatron_fsdp: bool = False,
        bridge: Any = None,
        provider: Any = None,
        peft_cls: Any = None,
        **kwargs: Any,
    ) -> None:
        self._arguments = {name: item for name, item in locals().items() if name not in ("self", "kwargs", "__class__")}
        if use_megatron_fsdp:
            raise CheckpointError("ckpt cannot save Megatron-FSDP. Keep verl's own manager for this run.")
        objects = list(model), optimizer, optimizer_scheduler, processing_class
        super().__init__(*objects, checkpoint_config=checkpoint_config, **kwargs)

    def save_checkpoint(  # type: ignore[override]
        self,
        local_path: Location,
        hdfs_path: str | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        """Save the parts in `save_contents`, and return once they are committed. Every rank calls it.

        Args:
            local_path: The checkpoint's folder, which may be a URL.
            hdfs_path: A second place to save to afterwards. It gets no export, and is never deleted.
            global_step: With `async_save`, it is written to verl's `latest_checkpointed_iteration.txt`.
            max_ckpt_to_keep: Once this one is committed, delete all but so many of those that this manager has saved.
        """
        super().save_checkpoint(local_path, None, global_step, max_ckpt_to_keep)
        if hdfs_path is not None:
            CheckpointManager.save_checkpoint(self, hdfs_path)

    def load_checkpoint(  # type: ignore[override]
        self, local_path: Location | None, hdfs_path: str | None = None, del_local_after_load: bool = False
    ) -> LoadReport | None:
        """Load the parts in `load_contents`. Every rank calls it.

        A folder that verl's own manager has written is loaded by that manager, within its limits on the layout.

        Args:
            local_path: The checkpoint's folder. None loads nothing.
            hdfs_path: It is ignored.
            del_local_after_load: It is ignored, since a URL is read where it is and leaves no local copy.

        Returns:
            A `LoadReport`, or None if verl's manager has done the load or there was nothing to load.
        """

        def is_theirs() -> bool:
            storage = self._open(local_path or "")
            return MANIFEST not in storage.files() and not _THEIR_FOLDERS.isdisjoint(storage.folders())

        if local_path is None:
            return None
        with self._context.ranks("look at the checkpoint", self._timeout) as ranks:
            is_ours = not ranks.broadcast("listing", is_theirs)
        if is_ours:
            with redirecting("verl's call takes no such keyword. Pass it to ckpt.load, before the training."):
                return super().load_checkpoint(local_path)
        theirs = importlib.import_module("verl.utils.checkpoint.megatron_checkpoint_manager").MegatronCheckpointManager
        only_loading = {"checkpoint_config": {"load_contents": self.checkpoint_load_contents, "save_contents": []}}
        theirs(**self._arguments | only_loading).load_checkpoint(self._open(local_path).url)
        return None

    def _parts_to_load(self, present: Collection[str], where: Location, allow_pickle: bool) -> list[str]:
        parts = self._parts_in(present, [slot.removeprefix("hf_") for slot in self.checkpoint_load_contents])
        return [
            part for part in parts if part != "lr_scheduler" or self._arguments["use_checkpoint_opt_param_scheduler"]
        ]

    def _annotations(self, step: int | None, metrics: Metrics, lineage: Lineage | None) -> Annotations:
        annotations = super()._annotations(step, metrics, lineage)
        config = {f"{FOLDER}/config.json": self._arguments["hf_config"].to_json_string().encode()}
        return replace(annotations, attachments={**annotations.attachments, **config})
