"""What verl's two checkpoint managers have in common."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.interop.verl.folders import SavedFolders, export_into
from ckpt.manager.foreign import TRACKER
from ckpt.manager.manager import CheckpointManager
from ckpt.pipeline.matching import LoadReport
from ckpt.storage import Location, Storage, open_storage

_USUAL = "model", "optimizer", "extra"


class VerlManager(CheckpointManager):
    """A `CheckpointManager` that also takes verl's and EasyR1's calls. Their saves return once they are committed."""

    _SLOTS: ClassVar[Mapping[str, str]]
    """For each part of the state, its name in `save_contents` and `load_contents`. Any other part is "extra"."""
    _HF_FOLDER: ClassVar[str]

    def __init__(self, *objects: Any, checkpoint_config: Any, **settings: Any) -> None:
        self.checkpoint_config = checkpoint_config
        self.checkpoint_save_contents = self._contents("save_contents")
        self.checkpoint_load_contents = self._contents("load_contents")
        self._saving: Collection[str] = self.checkpoint_save_contents
        self._folders = SavedFolders()
        super().__init__(*objects, **settings)

    def save_checkpoint(  # type: ignore[override]
        self,
        local_path: Location | None = None,
        hdfs_path: str | bool | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
        *,
        path: Location | None = None,
        save_model_only: bool | None = None,
    ) -> None:
        """Save the parts in `save_contents`, and return once they are committed. Every rank calls it.

        Args:
            local_path: The checkpoint's folder, which may be a URL.
            hdfs_path: It is ignored, as in verl. EasyR1 passes `save_model_only` in its place.
            global_step: With `async_save`, it is written to verl's `latest_checkpointed_iteration.txt`.
            max_ckpt_to_keep: Once this one is committed, delete all but so many of those that this manager has saved.
            path: EasyR1's name for `local_path`.
            save_model_only: EasyR1's switch to save only the model. With either value, a PEFT model's adapter is also
                exported to `lora_adapter/`.
        """
        save_model_only = hdfs_path if isinstance(hdfs_path, bool) else save_model_only
        where: Any = local_path if path is None else path
        self._saving = ["model"] if save_model_only else self.checkpoint_save_contents
        try:
            super().save_checkpoint(where)
        finally:
            self._saving = self.checkpoint_save_contents
        exports = self._exports(is_of_easyr1=save_model_only is not None)
        if not (exports or self.checkpoint_config is not None or max_ckpt_to_keep or global_step):
            return
        storage = self._open(where)
        with self._context.ranks(f"end of the save to {storage.url}", self._timeout) as ranks:
            exported = [name for inner, merge in exports.items() for name in export_into(storage, inner, merge, ranks)]
            self._folders.add(storage, exported)
            ranks.finish("rotating", None, lambda _: self._conclude(storage, global_step, max_ckpt_to_keep))

    def load_checkpoint(  # type: ignore[override]
        self,
        local_path: Location | None = None,
        hdfs_path: str | None = None,
        del_local_after_load: bool = False,
        *,
        path: Location | None = None,
        **options: Any,
    ) -> LoadReport | None:
        """Load the parts in `load_contents`, from ckpt's checkpoint or the trainer's own. Every rank calls it.

        Args:
            local_path: The checkpoint's folder, which may be a URL. None loads nothing.
            hdfs_path: It is ignored.
            del_local_after_load: It is ignored, since a URL is read where it is and leaves no local copy.
            path: EasyR1's name for `local_path`.
            options: The keywords of `CheckpointManager.load_checkpoint`. A `select` replaces `load_contents`.

        Returns:
            A `LoadReport`, or None if there was nothing to load.
        """
        where = local_path if path is None else path
        if where is not None and options.get("select") is None:
            present = list(self._state())
            if not (parts := self._parts_to_load(present, where, options.get("allow_pickle", False))):
                return None
            options["select"] = None if parts == present else parts
        return super().load_checkpoint(where, **options)

    def _setting(self, name: str) -> Any:
        config = self.checkpoint_config
        return config.get(name, None) if hasattr(config, "get") else getattr(config, name, None)

    def _contents(self, name: str) -> list[str]:
        contents = _USUAL if (given := self._setting(name)) is None else given
        if unknown := [item for item in contents if item not in (*_USUAL, "hf_model")]:
            raise CheckpointError(
                f"{name} holds {enumerate_some(unknown)}. It must be a list of model, optimizer, extra and hf_model."
            )
        return list(contents)

    def _parts_in(self, present: Collection[str], contents: Collection[str]) -> list[str]:
        """Those of the state's parts that a list such as `save_contents` asks for."""
        return [part for part in present if self._SLOTS.get(part, "extra") in contents]

    def _parts_to_load(self, present: Collection[str], where: Location, allow_pickle: bool) -> list[str]:
        return self._parts_in(present, self.checkpoint_load_contents)

    def _state_to_save(self, is_last: bool) -> dict[str, Any]:
        """The parts that are being saved. "hf_model" includes the model, since it is exported from the checkpoint."""
        state, contents = self._state(), [slot.removeprefix("hf_") for slot in self._saving]
        return {part: state[part] for part in self._parts_in(state, contents)}

    def _exports(self, is_of_easyr1: bool) -> dict[str, bool]:
        """The Hugging Face folders to write inside a checkpoint's, each with whether adapters are merged in it."""
        return {self._HF_FOLDER: True} if "hf_model" in self.checkpoint_save_contents else {}

    def _open(self, where: Location) -> Storage:
        return open_storage(where, self._save_options.storage_options, self._timeout)

    def _conclude(self, storage: Storage, step: int, keep: int | None) -> None:
        if self._setting("async_save"):  # With this setting, verl's driver leaves the tracker to the manager.
            self._open(posixpath.dirname(posixpath.dirname(storage.url))).put(TRACKER, str(step).encode())
        if isinstance(keep, int) and keep > 0:
            self._folders.keep_last(keep)
