"""What runs inside vLLM's workers, which import it through the entry point `vllm.general_plugins`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ckpt.core.errors import CheckpointError, enumerate_some

RELOAD = "ckpt_reload"
"""The name by which `collective_rpc` finds `reload` in a worker of another process."""


def register() -> None:
    """Add the reload method and the transfer engine "ckpt" to vLLM, which may call this several times in a process."""
    setattr(importlib.import_module("vllm.v1.worker.worker_base").WorkerBase, RELOAD, reload)
    with contextlib.suppress(ImportError, ValueError):  # An older vLLM has no transfer engines, or the name is taken.
        factory = importlib.import_module("vllm.distributed.weight_transfer.factory").WeightTransferEngineFactory
        factory.register_engine("ckpt", "ckpt.interop.vllm.transfer", "FollowingEngine")


def reload(worker: Any, weights: Iterable[tuple[str, torch.Tensor]] | str) -> None:
    """Replace all weights, from a stream or a folder. Given the folder, vLLM would make it its model's path."""
    if isinstance(weights, str):
        weights = (item for file in sorted(Path(weights).iterdir()) for item in load_file(file).items())
    try:
        with all_loaded(worker.get_model(), worker.model_config):
            if inspect.signature(worker.reload_weights).parameters:
                worker.reload_weights(weights_iterator=weights)
            else:  # In the older vLLM that EasyR1 uses, that call only reads the model's files again.
                worker.get_model().load_weights(weights)
    except Exception:
        # A reload that is cut short leaves layers half counted, and the next would skip the rest of them.
        with contextlib.suppress(Exception):
            worker.reload_weights(weights_iterator=[])
        raise


@contextlib.contextmanager
def all_loaded(model: Any, model_config: Any) -> Iterator[set[str]]:
    """Raises unless every parameter is loaded in the block, which vLLM may only log. The caller may add names."""
    loaded, original, own = set[str](), model.load_weights, vars(model).get("load_weights")
    parameters = {name: name.replace(".base_layer.", ".") for name, _ in model.named_parameters()}

    @functools.wraps(original)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        names = original(*args, **kwargs)
        loaded.update(parameters if names is None else names)  # A few models do not say.
        return names

    model.load_weights = load_weights
    try:
        yield loaded
    finally:
        del model.load_weights
        vars(model).update({"load_weights": own} if own else {})
    # Quantizing on the way makes parameters, such as scales, that no file has.
    missing = [name for name, bare in parameters.items() if not {name, bare} & loaded]
    if missing and model_config.quantization is None:
        raise CheckpointError(
            f"vLLM has loaded nothing into its parameters {enumerate_some(missing, 4)}. Check that the engine runs "
            "the architecture that is trained."
        )
