"""Brings a vLLM server, or an `AsyncLLM`, to the newest published version, through vLLM's own calls for that."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any, Literal

from ckpt.core.errors import CheckpointError
from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout, seconds
from ckpt.interop.weights.versions import Versions
from ckpt.manager.settings import open_argument
from ckpt.storage import Location, StorageOptions

Mode = Literal["wait", "abort", "keep"]

_UNCHANGED = """Nothing was changed. The engine needs --weight-transfer-config '{"backend": "ckpt"}'"""
_PAUSED = "The engine stays paused, since it may hold a mix of versions. The next update that succeeds resumes it."


def update_server(
    url: str,
    root: Location,
    *,
    mode: Mode = "wait",
    timeout: Timeout = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> int:
    """Bring the `vllm serve` at `url` to the newest version under `root`, and return its number. One process calls it.

    Generation is paused meanwhile, and the prefix cache is reset.

    Args:
        mode: What becomes of running requests: they finish first, are aborted, or go on with the new weights.
        storage_options: They are sent to the server, whose workers read `root` themselves.
    """

    def post(route: str, **body: object) -> None:
        address, data = f"{url.rstrip('/').removesuffix('/v1')}/{route}", json.dumps(body).encode()
        try:
            request = urllib.request.Request(address, data, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=seconds(timeout)).close()
        except urllib.error.HTTPError as error:
            raise OSError(f"{address} answers {error.code}: {error.read(2000).decode(errors='replace')}") from None

    info = _init_info(root, mode, timeout, storage_options)
    with _failing(url, f"{_UNCHANGED}, and a server needs VLLM_SERVER_DEV_MODE=1."):
        post("init_weight_transfer_engine", init_info=info)
    with _failing(url, _PAUSED):
        post(f"pause?mode={mode}&clear_cache=true")
        with contextlib.suppress(OSError):  # A caller who died may have started one. Any other cause shows next.
            post("start_weight_update")
        post("update_weights", update_info={"version": info["version"]})
        post("finish_weight_update", weight_version=str(info["version"]))
        post("resume")
    return int(info["version"])


async def update_async_llm(
    llm: Any,
    root: Location,
    *,
    mode: Mode = "wait",
    timeout: Timeout = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> int:
    """`update_server` for an `AsyncLLM`."""
    base = importlib.import_module("vllm.distributed.weight_transfer.base")
    info = await asyncio.to_thread(_init_info, root, mode, timeout, storage_options)
    with _failing("the engine", f"{_UNCHANGED}."):
        async with asyncio.timeout(seconds(timeout)):
            await llm.init_weight_transfer_engine(base.WeightTransferInitRequest(info))
    with _failing("the engine", _PAUSED):
        async with asyncio.timeout(seconds(timeout)):
            await llm.pause_generation(mode=mode, clear_cache=True)
            with contextlib.suppress(Exception):  # A call that was cancelled may have started one.
                await llm.start_weight_update()
            await llm.update_weights(base.WeightTransferUpdateRequest({"version": info["version"]}))
            await llm.finish_weight_update(str(info["version"]))
            await llm.resume_generation()
    return int(info["version"])


def _init_info(root: Location, mode: Mode, timeout: Timeout, options: StorageOptions) -> dict[str, Any]:
    if mode not in ("wait", "abort", "keep"):
        raise CheckpointError(f"mode must be 'wait', 'abort' or 'keep', not {mode!r}.")
    storage = open_argument("root", root, options, timeout)
    location = root if isinstance(root, str) and not storage.is_local else storage.url  # A URL may hold a login.
    return {"root": location, "storage_options": dict(options or {}), "version": Versions(storage).find().number}


@contextlib.contextmanager
def _failing(engine: str, outcome: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"The update of {engine} failed: {error or type(error).__name__}. {outcome}") from error
