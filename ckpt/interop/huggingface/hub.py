"""Fetches a model from the Hugging Face Hub into huggingface_hub's cache, with that library's own settings."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from ckpt.core.errors import NoCheckpointError
from ckpt.core.extras import import_extra
from ckpt.strategies.huggingface.load import PICKLED, SAFETENSORS

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"


def newest_commit(name: str) -> str:
    """A repository's newest commit. Without a network, it is the newest that the cache has."""
    with _fetching(name):
        if (config := _fetch(name, CONFIG) or _fetch(name, ADAPTER_CONFIG)) is None:
            raise FileNotFoundError(f"it has no {CONFIG}")
        return config.parent.name


def download(name: str, commit: str, with_weights: bool = True, with_companions: bool = False) -> str:
    """Download a commit, and return its folder in the cache.

    Of the formats of the weights, it gets only the one that `from_pretrained` prefers. The companions are the small
    files beside them, such as the tokenizer's.
    """
    with _fetching(name):
        config = _fetch(name, CONFIG, commit)
        kinds = (SAFETENSORS, PICKLED)
        files = [f"{kind.single}{end}" for kind in kinds for end in ("", ".index.json")] if config else []
        found = (_fetch(name, file, commit) for file in [*files, *(kind.adapter for kind in kinds)])
        if (config := config or _fetch(name, ADAPTER_CONFIG, commit)) is None:
            raise FileNotFoundError(f"it has no {CONFIG}")
        if with_weights and (first := next(filter(None, found), None)):
            shards = json.loads(first.read_bytes())["weight_map"].values() if first.suffix == ".json" else ()
            for file in (*sorted(set(shards)), ADAPTER_CONFIG if "adapter" in first.name else GENERATION_CONFIG):
                _fetch(name, file, commit)
        if with_companions:
            patterns = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.py"]
            hub = import_extra("huggingface_hub", "hf", "A Hub id")
            hub.snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns="*.index.json")
        return str(config.parent)


def _fetch(name: str, file: str, commit: str | None = None) -> Path | None:
    """Download one file and return its path, or None if the repository has no such file."""
    hub = import_extra("huggingface_hub", "hf", "A Hub id")
    try:
        return Path(hub.hf_hub_download(name, file, revision=commit))
    except hub.errors.LocalEntryNotFoundError:
        if not hub.constants.HF_HUB_OFFLINE:  # The Hub could not be asked.
            raise
    except hub.errors.EntryNotFoundError:
        pass
    return None


@contextlib.contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        raise NoCheckpointError(
            f"There is no checkpoint at {name}, and no model of that name could be had from the Hugging Face Hub "
            f"({reason:.300}). Check the path or the name, and for a private model, HF_TOKEN."
        ) from error
