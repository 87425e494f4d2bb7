"""All that ckpt asks of a `vllm.LLM`, so that an upgrade of vLLM is checked in one place."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from safetensors.torch import save_file

from ckpt.core.errors import CheckpointError, CheckpointWarning
from ckpt.interop.vllm.model import EngineModel
from ckpt.interop.vllm.worker import RELOAD, reload

Named = Iterable[tuple[str, torch.Tensor]]


class Engine:
    """A `vllm.LLM`, with the calls that a sync makes on it."""

    def __init__(self, llm: Any) -> None:
        try:
            self._model_config = llm.llm_engine.model_config
        except AttributeError:
            raise CheckpointError(f"The engine must be a vllm.LLM, not a {type(llm).__name__}.") from None
        self._llm = llm

    @property
    def model(self) -> EngineModel:
        return EngineModel.of(self._model_config)

    @property
    def can_sleep(self) -> bool:
        return bool(getattr(self._model_config, "enable_sleep_mode", False))

    def wake_weights(self) -> None:
        self._llm.wake_up(**({"tags": ["weights"]} if self._has_tags() else {}))

    def wake_cache(self) -> None:
        if self._has_tags():
            self._llm.wake_up(tags=["kv_cache"])

    def sleep(self, level: int) -> None:
        self._llm.sleep(level=level)

    def check_awake(self) -> None:
        """Refuse a sleeping engine. The memory of its weights is not mapped, and a write would kill it."""
        engine = self._llm.llm_engine
        asleep = getattr(getattr(engine, "model_executor", None), "sleeping_tags", ["weights"])
        if getattr(engine, "is_sleeping", bool)() and "weights" in asleep:
            raise CheckpointError("The engine is asleep. Call wake_up() first, or use FSDPVLLMShardingManager.")

    def check_idle(self) -> None:
        if getattr(self._llm.llm_engine, "has_unfinished_requests", bool)():
            raise CheckpointError("The engine has unfinished requests, which would mix two models. Finish them first.")

    def forget_prefixes(self) -> None:
        if getattr(self._model_config, "is_multimodal_model", False):
            self._llm.llm_engine.reset_encoder_cache()  # A reload empties the workers' side of it alone.
        if self._llm.reset_prefix_cache() is False:
            raise CheckpointError(
                "vLLM kept its prefix cache, which the old weights computed. Finish its requests, and sync again."
            )

    def load(self, weights: Named, scratch_dir: str | os.PathLike[str] | None, file_bytes: int) -> None:
        if self._is_in_process():
            self._llm.collective_rpc(reload, args=(weights,))
            return
        # Only plain data reaches other processes without pickle, so they are given a folder.
        with tempfile.TemporaryDirectory(prefix="ckpt-weights-", dir=scratch_dir) as folder:
            for number, group in enumerate(_grouped(weights, file_bytes)):
                save_file(group, os.path.join(folder, f"model-{number:06d}.safetensors"))
            if _has_plugin():
                self._llm.collective_rpc(RELOAD, args=(os.path.abspath(folder),))
            else:
                self._reload_unchecked(os.path.abspath(folder))

    def _reload_unchecked(self, folder: str) -> None:
        warnings.warn(
            "vLLM has not loaded ckpt's plug-in, so nothing checks that it takes every weight, and its config will "
            "name a deleted folder. Install ckpt with pip, and add ckpt to VLLM_PLUGINS if that is set.",
            CheckpointWarning,
            stacklevel=5,
        )
        try:
            with self._reading_safetensors():
                self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        except Exception:
            # A reload that is cut short leaves layers half counted, and the next would skip the rest of them.
            with contextlib.suppress(Exception):
                self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": []})
            raise

    @contextlib.contextmanager
    def _reading_safetensors(self) -> Iterator[None]:
        """Set the engine's load format for the block. One that started with dummy weights has no loader for files."""
        own = self._llm.llm_engine.vllm_config.load_config.load_format

        def use(load_format: str) -> None:
            self._llm.collective_rpc("update_config", args=({"load_config": {"load_format": load_format}},))

        use("safetensors")
        try:
            yield
        finally:
            use(own)

    def _is_in_process(self) -> bool:
        engine = self._llm.llm_engine
        executor = engine.vllm_config.parallel_config.distributed_executor_backend
        return type(engine.engine_core).__name__ == "InprocClient" and executor in ("uni", "external_launcher")

    def _has_tags(self) -> bool:
        return "tags" in inspect.signature(self._llm.wake_up).parameters


def _has_plugin() -> bool:
    """Whether the workers have ckpt's plug-in. vLLM loads the same plug-ins in this process as in those."""
    return hasattr(importlib.import_module("vllm.v1.worker.worker_base").WorkerBase, RELOAD)


def _grouped(weights: Named, limit: int) -> Iterator[dict[str, torch.Tensor]]:
    group: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights:
        size += tensor.nbytes
        if tensor.nbytes >= limit:
            yield {name: tensor.cpu()}
        else:
            group[name] = tensor.to("cpu", copy=True)  # Safetensors refuses tensors that share a bucket.
        if group and size >= limit:
            yield group
            group, size = {}, 0
    if group:
        yield group
