"""The private objects in the files of `torch.distributed.checkpoint`, for the backend that writes such files."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

from ckpt.core.compat import private

_private = private("The torch_dist backend")


def empty_metadata() -> metadata.Metadata:
    has_version = any(field.name == "version" for field in dataclasses.fields(metadata.Metadata))  # Not in torch 2.8.
    version: dict[str, Any] = {"version": "1.0.0"} if has_version else {}
    return metadata.Metadata({}, planner_data={}, storage_data={}, **version)


@_private
def tensor_reduction(storage: object, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
    """What `torch.save` pickles for a tensor that starts at the first byte of an untyped storage."""
    return torch._utils._rebuild_tensor_v3, (storage, 0, shape, strides, False, OrderedDict(), dtype)


@_private
def storage_info(file: str, offset: int, length: int) -> object:
    """Where an item lies, as DCP's `.metadata` says it."""
    return filesystem._StorageInfo(file, offset, length)
