"""Recognises other tools' checkpoints by their files, without importing their readers."""

from __future__ import annotations

import contextlib
import importlib
import re
from typing import NamedTuple

from ckpt.storage import FileInfo
from ckpt.storage.folder import data_in, markers_in
from ckpt.storage.urls import Source
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.foreign import Found


class _Format(NamedTuple):
    telltale: re.Pattern[str]
    reader: str


# A trainer's folder may hold exported weights too, so the formats with more in them come first.
FORMATS = {
    "per_rank": _Format(
        re.compile(r"(model|optim|extra_state)_world_size_\d+_rank_\d+\.pt"), "per_rank.PerRankCheckpoint"
    ),
    "dcp": _Format(re.compile(r"\.metadata|.*\.distcp"), "torch_dist.load.DcpCheckpoint"),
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
    found = (name for name, known in FORMATS.items() if any(map(known.telltale.fullmatch, files)))
    return next((Recognised(name, files, False) for name in found), None)


def open_foreign(source: Source, recognised: Recognised, allow_pickle: bool) -> Checkpoint:
    module, _, name = FORMATS[recognised.format].reader.rpartition(".")
    storage = source.parent if recognised.in_parent and source.parent else source.storage
    reader = getattr(importlib.import_module(f"ckpt.strategies.{module}"), name)
    checkpoint: Checkpoint = reader(Found(storage, recognised.files, allow_pickle, recognised.in_parent))
    return checkpoint
