"""What the pipelines ask of the model libraries: a model on a hub, a view that fits a model, and a model's files."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import nn, optim

from ckpt.core.errors import CheckpointError
from ckpt.core.plugins import Registry
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.coordinator import Coordinator
from ckpt.state.handlers.modules import Models, Stages
from ckpt.state.libraries import MODEL_LIBRARIES
from ckpt.state.live import LiveState
from ckpt.state.tree import leaves_of, parts_of
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.huggingface import GENERATION_CONFIG
from ckpt.strategies.mapped import MappedCheckpoint
from ckpt.strategies.source import TORCH_SUFFIXES

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")

RUN_VIEWS = Registry[Callable[[Checkpoint, LiveState], MappedCheckpoint | None]]("run views")
"""Each shows what a framework's own training loop has saved under a manager's names, if it is that framework's."""


class Adapted(NamedTuple):
    """A checkpoint, as seen by the models of a state."""

    views: Sequence[MappedCheckpoint] = ()
    """Each is laid over the next, and the last over the checkpoint."""
    optional: frozenset[str] = frozenset()
    """The keys of the state that need not be in it."""
    changes: Mapping[str, Callable[[], None]] = {}
    """For some keys, what to do to their model once they are loaded."""

    @property
    def notes(self) -> list[str]:
        return [note for view in self.views for note in view.notes]

    def as_saved(self, shards: list[ShardedTensor]) -> tuple[list[ShardedTensor], list[Callable[[], None]]]:
        """The checkpoint's own shards on the same memory, and the functions that compute what they leave unfilled."""
        computations = []
        for view in self.views:
            shards, compute = view.as_saved(shards)
            computations.append(compute)
        return shards, computations

    def origins(self, keys: Iterable[str]) -> set[str]:
        """The checkpoint's own keys behind these of the view."""
        for view in self.views:
            keys = {origin for key in keys for origin in view.origins(key)}
        return set(keys)


def adapt(checkpoint: Checkpoint, live: LiveState) -> Adapted:
    """Lay over the checkpoint the views that give its tensors the names and forms that the state's models expect."""
    views = [*filter(None, (view(checkpoint, live) for view in RUN_VIEWS.parts()))][:1]
    if not (libraries := MODEL_LIBRARIES.parts()):
        return Adapted(views)
    checkpoint, optional, changes = (*views, checkpoint)[0], set[str](), dict[str, Callable[[], None]]()
    has_optimizer = any(isinstance(value, optim.Optimizer) for _, _, value in leaves_of(live.root))
    for prefix, model in live.shared(Models).in_state():
        found = (library.adapt(model, checkpoint, prefix, has_optimizer) for library in libraries)
        if own := next(filter(None, found), None):
            checkpoint = MappedCheckpoint(checkpoint, own.weights, own.notes, prefix=prefix, keeps_the_rest=True)
            views.insert(0, checkpoint)
            optional |= {prefix + name for name in own.optional}
            changes |= {prefix + name: change for name, change in own.changes.items()}
    return Adapted(views, frozenset(optional), changes)


def take_settings(checkpoint: Checkpoint, live: LiveState, loaded: Collection[str]) -> None:
    """Hand the model that was loaded the settings that were stored beside its weights. All ranks call it together."""

    def read() -> bytes | None:
        with contextlib.suppress(CheckpointError, OSError):
            return checkpoint.attachment(GENERATION_CONFIG)
        return None

    if GENERATION_CONFIG in checkpoint.manifest.attachments and (
        text := live.ranks.broadcast("reading settings", read)
    ):
        for prefix, model in live.shared(Models).in_state():
            if prefix in ("", "model.") and any(key.startswith(prefix) for key in loaded):
                for library in MODEL_LIBRARIES.parts():
                    library.take_generation_config(model, text)


def may_be_on_a_hub(location: object) -> bool:
    is_id = type(location) is str and _HUB_ID.fullmatch(location) is not None
    return is_id and not str(location).endswith((".safetensors", ".json", *TORCH_SUFFIXES))


def download(name: str, state: object, ranks: Coordinator) -> str | None:
    """The folder of a model on a hub, unless `name` begins a path that exists or the state holds no library's model."""
    modules = [value for _, _, value in leaves_of(state) if isinstance(value, nn.Module)]
    owners = [library for library in MODEL_LIBRARIES.parts() if library.owns(Stages(modules))]
    is_wanted = bool(owners) and not os.path.lexists(name.partition("/")[0])
    return owners[0].download(name, ranks) if ranks.decide("looking for the path", is_wanted, all) else None


def model_files(model: object, is_whole_state: bool = True) -> dict[str, bytes]:
    """The files that describe a model, or the stages of one."""
    libraries = MODEL_LIBRARIES.parts()
    if not libraries or not (modules := [part for part in parts_of(model) if isinstance(part, nn.Module)]):
        return {}
    described = (library.files(Stages(modules), is_whole_state) for library in libraries)
    try:
        return next(filter(None, described), {})
    except (TypeError, ValueError) as error:  # A program may have put anything into a config.
        logging.getLogger("ckpt").warning("The model's config is not stored, so an export needs --hf-config: %s", error)
        return {}
