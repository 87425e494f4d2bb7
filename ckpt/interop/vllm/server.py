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

_UPDATING = "updating"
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
    """Bring a running `vllm serve` to the newest version that a `WeightPublisher` has published. One process calls it.

    Generation is paused meanwhile, and the prefix cache is reset. The server must have been started with
    `VLLM_SERVER_DEV_MODE=1` and `--weight-transfer-config '{"backend": "ckpt"}'`.

    Args:
        url: The server's address, such as "http://localhost:8000".
        root: The publisher's folder or URL, which the server's workers read themselves.
        mode: What becomes of running requests. With "wait" they finish first, with "abort" they end, and with "keep"
            they go on with the new weights. Only with "keep" does vLLM queue new requests, and not reject them.
        timeout: How long to wait for each answer of the server or of storage, in seconds or as a timedelta.
        storage_options: Options for the store, if `root` is a URL. They are sent to the server.

    Returns:
        The number of the version that the server holds.

    Raises:
        CheckpointError: If the version does not fit, or the engine is asleep or paused, and then nothing has changed.
            After a later failure, the engine stays paused until an update succeeds.
    """

    def ask(route: str, data: bytes | None = None) -> Any:
        address = f"{url.rstrip('/').removesuffix('/v1')}/{route}"
        try:
            request = urllib.request.Request(address, data, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request, timeout=seconds(timeout)) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise OSError(f"{address} answers {error.code}: {error.read(2000).decode(errors='replace')}") from None

    def post(route: str, **body: object) -> None:
        ask(route, json.dumps(body).encode())

    info = _init_info(root, mode, timeout, storage_options)
    with _failing(url, f"{_UNCHANGED}, and a server needs VLLM_SERVER_DEV_MODE=1."):
        post("init_weight_transfer_engine", init_info=info)
        state = ask("is_sleeping")["is_sleeping"], ask("weight_info")["weight_version"]
    _check_awake(*state)
    with _failing(url, _PAUSED):
        post("update_weight_version", new_version=_UPDATING)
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
    """Bring vLLM's `AsyncLLM` to the newest published version, in the same steps as `update_server`.

    Args:
        llm: An `AsyncLLM` that was built with `weight_transfer_config=WeightTransferConfig(backend="ckpt")`. The other
            arguments are those of `update_server`.

    Returns:
        The number of the version that the engine holds.
    """
    base = importlib.import_module("vllm.distributed.weight_transfer.base")
    info = await asyncio.to_thread(_init_info, root, mode, timeout, storage_options)
    with _failing("the engine", f"{_UNCHANGED}."):
        async with asyncio.timeout(seconds(timeout)):
            await llm.init_weight_transfer_engine(base.WeightTransferInitRequest(info))
            state = await llm.is_sleeping(), await llm.get_weight_version()
    _check_awake(*state)
    with _failing("the engine", _PAUSED):
        async with asyncio.timeout(seconds(timeout)):
            await llm.update_weight_version(_UPDATING)
            await llm.pause_generation(mode=mode, clear_cache=True)
            with contextlib.suppress(Exception):  # A call that was cancelled may have started one.
                await llm.start_weight_update()
            await llm.update_weights(base.WeightTransferUpdateRequest({"version": info["version"]}))
            await llm.finish_weight_update(str(info["version"]))
            await llm.resume_generation()
    return int(info["version"])


def _check_awake(is_sleeping: bool, weight_version: str) -> None:
    """Refuse a sleeping engine, which a write to its weights would kill.

    vLLM counts a pause as sleep too. The pause that a failed update has left is known by its version, and passes.
    """
    if is_sleeping and weight_version != _UPDATING:
        raise CheckpointError(
            "The engine is asleep or paused, so nothing was changed. Wake it up, or resume it, first."
        )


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
        raise CheckpointError(
            f"The update of {engine} failed: {str(error) or type(error).__name__}. {outcome}"
        ) from error
