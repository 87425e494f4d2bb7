"""`FSDPVLLMShardingManager`: switches a rank between training and generating."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from random import Random
from typing import Any, Self

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from ckpt.core.compat.offload import move_parameters
from ckpt.core.compat.runtime import accelerator, empty_device_cache, free_device_bytes
from ckpt.core.errors import CheckpointError
from ckpt.core.values import Encoded, decode_value, encode_value
from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout, context_for, seconds
from ckpt.interop.vllm.batches import Batches
from ckpt.interop.vllm.engine import Engine
from ckpt.interop.vllm.sync import SyncOptions, sync
from ckpt.interop.weights.gather import BUCKET_BYTES
from ckpt.state.handlers.rng import get_rng_state, set_rng_state
from ckpt.state.tree import parts_of

_FIRST_SEED = 1000


class FSDPVLLMShardingManager:
    """Switches the ranks between training and generating with a vLLM engine on the same devices.

    Inside `with manager:`, the engine is awake and has the module's current weights. All ranks enter together. It
    replaces EasyR1's class of this name.

    Args:
        module: The model that is trained: a module, or the list of this rank's chunks.
        inference_engine: This rank's `vllm.LLM`.
        device_mesh: The engines' layout, with the dimensions "dp" and "tp".
        use_param_offload: The module's parameters wait on the host. They go to the device for a sync, and back.
        sleep_level: 1 moves the engine's weights to the host while it sleeps, and 2 discards them.
        bucket_bytes: Bounds the memory of the stream of weights, which is at most twice this plus the largest tensor.
        scratch_dir: For an engine in other processes, a folder that they can read. The weights pass through it.
        timeout: How long a rank waits for the others, in seconds or as a timedelta.

    Attributes:
        freed_bytes: The device memory that the engine's last sleep gave back.
    """

    def __init__(
        self,
        module: Any,
        inference_engine: Any,
        device_mesh: DeviceMesh,
        use_param_offload: bool = False,
        *,
        sleep_level: int = 1,
        bucket_bytes: int = BUCKET_BYTES,
        scratch_dir: str | os.PathLike[str] | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> None:
        if not {"dp", "tp"} <= set(getattr(device_mesh, "mesh_dim_names", None) or ()):
            raise CheckpointError(f'device_mesh must have dimensions named "dp" and "tp", unlike {device_mesh!r}.')
        if sleep_level not in (1, 2):
            raise CheckpointError(f"sleep_level must be 1 or 2, not {sleep_level!r}.")
        self.module, self.inference_engine, self.device_mesh = module, inference_engine, device_mesh
        self.use_param_offload, self.freed_bytes = use_param_offload, 0
        self._engine, self._sleep_level = Engine(inference_engine), sleep_level
        self._options, self._timeout = SyncOptions(bucket_bytes=bucket_bytes, scratch_dir=scratch_dir), seconds(timeout)
        self._batches = Batches(device_mesh.get_group("tp"), self._timeout)
        self._place = [device_mesh.get_local_rank("dp"), device_mesh["dp"].size(), device_mesh["tp"].size()]
        self._entries = 0
        self._generation = self._seeded()
        self._training: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        """Wake the engine, give it the module's weights, and switch to the random streams for generation."""
        if self._training is not None:
            raise CheckpointError("This manager has already been entered. Leave it before entering it again.")
        training = get_rng_state()
        try:
            with context_for().ranks("sync of weights", self._timeout) as ranks:
                empty_device_cache()  # The engine's allocator cannot use what torch's has cached.
                self._engine.wake_weights()
                with self._on_device():
                    sync(self._engine, self.module, ranks, self._options)
                empty_device_cache()
                self._engine.wake_cache()
                self._engine.forget_prefixes()
        except BaseException:
            self._back_to_training(training)
            raise
        self._training = training
        self._entries += 1
        set_rng_state(self._generation)
        return self

    def __exit__(self, *exception: object) -> None:
        """Put the engine to sleep if it can, call `module.train()`, and restore the training's random streams."""
        if (training := self._training) is not None:
            self._generation, self._training = self._streams(), None
            self._back_to_training(training)

    @property
    def loaded(self) -> bool:
        """Whether the manager has been entered and not yet left."""
        return self._training is not None

    def load_vllm_and_sync_weights(self) -> None:
        """Enter the manager without a `with` block, as EasyR1 does."""
        self.__enter__()

    def offload_vllm(self) -> None:
        """Leave the manager without a `with` block, as EasyR1 does."""
        self.__exit__()

    def preprocess_data(self, batch: Any) -> Any:
        """Join the batches of this rank's tensor-parallel group, whose ranks must generate from the same prompts.

        Args:
            batch: A tensor, a dict of tensors, arrays and lists, or an object with `chunk` and `concat`, such as a
                `DataProto`, which is updated in place.

        Returns:
            The rows of all the group's ranks, in rank order.
        """
        return self._batches.join(batch)

    def postprocess_data(self, batch: Any) -> Any:
        """Return this rank's rows of a batch that `preprocess_data` has joined, or of what was generated from it.

        Several samples for one prompt must follow each other.
        """
        return self._batches.part(batch)

    def state_dict(self) -> dict[str, Any]:
        """Return the random streams for generation. Put the manager in a checkpoint's `extra` to save them."""
        streams = encode_value(self._streams(), "streams").to_bytes()
        return {"streams": streams, "entries": self._entries, "place": list(self._place)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the random streams for generation.

        In another layout each data-parallel rank gets new streams, which are equal across its tensor-parallel group.
        """
        self._entries = state["entries"]
        self._generation = self._seeded()
        if state["place"] == self._place:
            saved = decode_value(Encoded.from_bytes(state["streams"]), "streams")
            self._generation = {name: saved.get(name, seeded) for name, seeded in self._generation.items()}
        if self._training is not None:
            set_rng_state(self._generation)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        chunks = [
            chunk for chunk in parts_of(self.module) if self.use_param_offload and isinstance(chunk, torch.nn.Module)
        ]
        try:
            for chunk in chunks:
                move_parameters(chunk, accelerator() or "cpu")
            yield
        finally:
            for chunk in chunks:
                move_parameters(chunk, "cpu")

    def _seeded(self) -> dict[str, Any]:
        """New streams for generation. vLLM's model runners sample from torch's generator or take seeds from NumPy's."""
        seed = _FIRST_SEED + self._place[0] + (self._entries << 16)
        devices = filter(None, ("cpu", accelerator()))
        streams: dict[str, Any] = {name: torch.Generator(name).manual_seed(seed).get_state() for name in devices}
        return streams | {"numpy": np.random.RandomState(seed % 2**32).get_state(), "random": Random(seed).getstate()}

    def _streams(self) -> dict[str, Any]:
        current = self._generation if self._training is None else get_rng_state()
        return {name: current[name] for name in self._generation}

    def _back_to_training(self, training: dict[str, Any]) -> None:
        try:
            if self._engine.can_sleep:
                before = free_device_bytes()
                self._engine.sleep(self._sleep_level)
                self.freed_bytes = free_device_bytes() - before
        finally:
            for chunk in parts_of(self.module):
                if isinstance(chunk, torch.nn.Module):
                    chunk.train()
            set_rng_state(training)
