"""Reads the folders of transformers' Trainer and of Accelerate, which hold each part of a run in files of its own."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ckpt.core.compat.tensors import without_wrappers
from ckpt.core.errors import CheckpointError, CorruptCheckpointError
from ckpt.core.manifest import Manifest, Path
from ckpt.strategies.foreign import ForeignCheckpoint, Found, parsing
from ckpt.strategies.huggingface.load import PICKLED, SAFETENSORS, HuggingFaceCheckpoint
from ckpt.strategies.torch_dist.load import DcpCheckpoint
from ckpt.strategies.torch_save.load import TorchSaveCheckpoint, read_value
from ckpt.strategies.trainers import TRAINER_STATE
from ckpt.strategies.trainers.combined import CombinedCheckpoint, Part, Value
from ckpt.strategies.trainers.zero import ZeroCheckpoint, names_a_tag, newest_in

_CONFIGS = {"config.json", "adapter_config.json"}
_MODEL: Path = ("model",)


def trainer_folder(found: Found) -> CombinedCheckpoint:
    """Open a folder such as `checkpoint-500`. The Trainer's own state appears under "trainer"."""
    folder, step = _Folder(found), None

    def state(rank: int = 0) -> Any:
        with parsing(found.storage.describe(TRAINER_STATE)):
            return dict(json.loads(found.storage.get(TRAINER_STATE)))

    if names_a_tag(found.storage, found.files):
        folder.add_zero(partial(newest_in, found), 0, folder.pretrained())
    else:
        folder.add_model(0, folder.fsdp_model(0) or folder.pretrained())
        folder.add_optimizer(0)
    folder.add_file("lr_scheduler", "scheduler.pt")
    folder.add_file("scaler", "scaler.pt")
    size = folder.add_rng(r"rng_state(?:_(\d+))?\.pth", {"cpu": "cpu", "numpy": "numpy", "random": "python"}, r"(\w+)")
    folder.values["trainer",] = Value(state)
    with contextlib.suppress(CorruptCheckpointError):  # Published weights often come with this file alone.
        step = state().get("global_step") if size else None
    return folder.combined("trainer", step if type(step) is int and step >= 0 else None, size)


def accelerate_folder(found: Found) -> CombinedCheckpoint:
    """Open what `save_state` wrote. The second model is called `model_1`, and registered objects `registered`."""
    folder = _Folder(found)
    for index in range(len(found.files) + len(folder.inner)):
        end = _numbered("", index)
        if f"pytorch_model{end}" in folder.inner:
            folder.add_zero(partial(ZeroCheckpoint, folder.inside(f"pytorch_model{end}")), index, None)
        elif model := folder.fsdp_model(index) or folder.file(f"model{end}.safetensors", f"pytorch_model{end}.bin"):
            folder.add_model(index, model)
        folder.add_optimizer(index)
        folder.add_file(f"lr_scheduler{end}", f"scheduler{end}.bin")
        folder.add_file(f"dataloader{end}", f"dl_state_dict{end}.bin")
        folder.add_file(f"registered{end}", f"custom_checkpoint_{index}.pkl")
    folder.add_file("scaler", "scaler.pt")
    names = {"cpu": "torch_manual_seed", "numpy": "numpy_random_seed", "random": "random_state"}
    size = folder.add_rng(r"random_states_(\d+)\.pkl", names, r"torch_(\w+)_manual_seed")
    folder.values["accelerator",] = Value(lambda rank: {"step": _accelerator_step(found)})
    if not folder.parts and (model := folder.pretrained()):  # A hook has saved the model in its own way.
        folder.add_model(0, model)
    return folder.combined("accelerate", None, size)


def _accelerator_step(found: Found) -> Any:
    """The count of micro-batches, which Accelerate keeps in each rank's file of random states."""
    if (name := "random_states_0.pkl") not in found.files:
        raise CorruptCheckpointError(f"{found.storage.url} lacks the random state of rank 0.")
    with parsing(found.storage.describe(name)):
        return read_value(found, name).get("step", 0)


class _Folder:
    """Collects the parts of a folder. One that cannot be opened fails only the load that wants it."""

    def __init__(self, found: Found) -> None:
        self._found, self.inner = found, set(found.storage.folders())
        self.parts: list[Part] = []
        self.values: dict[Path, Value] = {}

    def inside(self, name: str) -> Found:
        storage = self._found.storage.child(name)
        return Found(storage, storage.files(), self._found.allow_pickle)

    def file(self, *names: str) -> ForeignCheckpoint | None:
        """The first of these files that the folder has."""
        for name in filter(self._found.files.__contains__, names):
            one = replace(self._found, files={name: self._found.files[name]}, one_file=True)
            return HuggingFaceCheckpoint(one) if name.endswith(".safetensors") else TorchSaveCheckpoint(one)
        return None

    def pretrained(self) -> ForeignCheckpoint | None:
        for kind, reader in ((SAFETENSORS, HuggingFaceCheckpoint), (PICKLED, TorchSaveCheckpoint)):
            if any(kind.names.fullmatch(name.removesuffix(".index.json")) for name in self._found.files):
                return reader(self._found)
        return None

    def fsdp_model(self, index: int) -> ForeignCheckpoint | None:
        if (name := f"pytorch_model_fsdp_{index}") in self.inner:
            return DcpCheckpoint(self.inside(name))
        # The Trainer saves a model that FSDP has gathered twice, and the copy for from_pretrained has its config.
        gathered = f"{_numbered('pytorch_model_fsdp', index)}.bin"
        has_config = not index and gathered in (files := self._found.files) and files.keys() & _CONFIGS
        return (self.pretrained() if has_config else None) or self.file(gathered)

    def add_model(self, index: int, model: ForeignCheckpoint | None) -> None:
        if model is not None:
            names = [without_wrappers(str(entry.path[-1])) for entry in model.manifest.tensors.values()]
            wrapper = "module." if all(name.startswith("module.") for name in names) else ""
            bare = lambda name: without_wrappers(name).removeprefix(wrapper)  # noqa: E731
            self.parts.append(Part(model, _MODEL, (_numbered("model", index),), bare))

    def add_optimizer(self, index: int) -> None:
        name = _numbered("optimizer", index)
        with self._deferring_failure(name):
            if f"optimizer_{index}" in self.inner:
                self.parts.append(Part(DcpCheckpoint(self.inside(f"optimizer_{index}")), ("optimizer",), (name,)))
            elif file := self.file(f"{name}.bin", f"{name}.pt"):
                self.parts.append(Part(file, (), (name,)))

    def add_zero(self, opener: Callable[[], ZeroCheckpoint], index: int, exported: ForeignCheckpoint | None) -> None:
        """Add a ZeRO folder's parts. The weights are its masters, since those that were `exported` are rounded."""
        model, optimizer, scheduler = (_numbered(name, index) for name in ("model", "optimizer", "lr_scheduler"))
        is_adapter = exported is not None and SAFETENSORS.adapter in self._found.files
        with self._deferring_failure(optimizer):
            zero = opener()
            self.add_model(index, exported if is_adapter else None)
            self.parts.append(Part(zero, _MODEL, (model,), partial(_in_adapter, exported) if is_adapter else str))
            self.parts += [Part(zero, ("optimizer",), (optimizer,)), Part(zero, ("lr_scheduler",), (scheduler,))]
            return
        self.add_model(index, exported)

    def add_file(self, name: str, file: str) -> None:
        if file in self._found.files:
            self.values[name,] = Value(lambda rank: read_value(self._found, file))

    def add_rng(self, pattern: str, names: dict[str, str], of_device: str) -> int:
        """Add the ranks' random states from the files that match `pattern`, and return the number of ranks.

        `names` has the trainer's name for each of our generators, and `of_device` matches its names for devices'.
        """
        matches = filter(None, (re.fullmatch(pattern, name) for name in self._found.files))
        files = {int(match[1] or 0): match[0] for match in matches}

        def read(rank: int) -> dict[str, Any]:
            if rank not in files:
                raise CorruptCheckpointError(f"{self._found.storage.url} lacks the random state of rank {rank}.")
            with parsing(self._found.storage.describe(files[rank])):
                saved = read_value(self._found, files[rank])
                state = {ours: saved.pop(theirs) for ours, theirs in names.items()}
                for name, item in saved.items():
                    if match := re.fullmatch(of_device, name):  # A list has the state of each of the node's devices.
                        state[match[1]] = item[rank % len(item)] if isinstance(item, list) else item
            return state

        if files:
            self.values["rng",] = Value(read, is_per_rank=True)
        return max(files, default=-1) + 1

    def combined(self, backend: str, step: int | None, size: int) -> CombinedCheckpoint:
        storage = self._found.storage
        for failure in [value for path, value in self.values.items() if path[1:] and not self.parts]:
            failure.read(0)
        if not self.parts:
            raise CheckpointError(
                f"{storage.url} is a trainer's folder, but holds no weights. Pass one of its checkpoints."
            )
        facts = Manifest(backend=backend, step=step, world_size=max(size, 1))
        return CombinedCheckpoint(storage, facts, self.parts, self.values)

    @contextlib.contextmanager
    def _deferring_failure(self, optimizer: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.values[optimizer, "param_groups"] = Value(partial(_fail, error))


def _in_adapter(adapter: Any, name: str) -> str:
    """The name in an adapter's folder of one of the model's weights, if it is there."""
    name = re.sub(r"\.(modules_to_save\.)?default(?=\.|$)", "", name)
    return name if f"model.{name}" in adapter.manifest.tensors else ""


def _fail(error: CheckpointError, rank: int) -> None:
    raise error


def _numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name
