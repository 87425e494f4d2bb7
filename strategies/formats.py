"""Recognises other tools' checkpoints by their files, without importing their readers."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ckpt.storage import FileInfo, Storage
from ckpt.storage.folder import data_in, markers_in
from ckpt.storage.urls import Source
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.foreign import Found, parsing


class _Format(NamedTuple):
    telltale: re.Pattern[str]
    reader: str
    confirm: Callable[[Storage, Mapping[str, FileInfo]], bool] | None = None


MEGATRON_CONFIG = "metadata.json"
MEGATRON_COMMON = "common.pt"

_DCP_FILE = re.compile(r"\.metadata|.*\.distcp")


def _saved_by_megatron(storage: Storage, files: Mapping[str, FileInfo]) -> bool:
    """Other programs leave a metadata.json beside their DCP files too."""
    return MEGATRON_COMMON in files or (
        MEGATRON_CONFIG in files and b'"sharded_backend"' in storage.get(MEGATRON_CONFIG)
    )


# A trainer's folder may hold exported weights too, so the formats with more in them come first.
FORMATS = {
    "per_rank": _Format(
        re.compile(r"(model|optim|extra_state)_world_size_\d+_rank_\d+\.pt"), "per_rank.PerRankCheckpoint"
    ),
    "megatron": _Format(_DCP_FILE, "torch_dist.megatron.MegatronCheckpoint", _saved_by_megatron),
    "dcp": _Format(_DCP_FILE, "torch_dist.load.DcpCheckpoint"),
    "huggingface": _Format(re.compile(r".*\.safetensors(\.index\.json)?"), "huggingface.HuggingFaceCheckpoint"),
}


class Recognised(NamedTuple):
    format: str
    files: dict[str, FileInfo]
    in_parent: bool


def recognise(source: Source) -> Recognised | None:
    files: dict[str, FileInfo] = {}
    with contextlib.suppress(NotADirectoryError):
        files = source.storage.files()
    if not files and source.parent is not None:
        name = source.storage.url.rpartition("/")[2]
        info = source.parent.files().get(name)
        return None if info is None else Recognised("huggingface", {name: info}, True)
    ours = data_in(files)
    if any(name.endswith(".claim.json") for name in markers_in(files)):  # One of our backends is still writing these.
        return None
    files = {name: info for name, info in files.items() if name not in ours}
    for name, (telltale, _, confirm) in FORMATS.items():
        if any(map(telltale.fullmatch, files)) and (confirm is None or confirm(source.storage, files)):
            return Recognised(name, files, False)
    return None


def open_foreign(source: Source, recognised: Recognised, allow_pickle: bool) -> Checkpoint:
    module, _, name = FORMATS[recognised.format].reader.rpartition(".")
    storage = source.parent if recognised.in_parent and source.parent else source.storage
    reader = getattr(importlib.import_module(f"ckpt.strategies.{module}"), name)
    with parsing(storage.url):
        checkpoint: Checkpoint = reader(Found(storage, recognised.files, allow_pickle, recognised.in_parent))
    checkpoint.manifest.check_limits(storage.url)
    return checkpoint
