"""The transfer engine "ckpt", with which each vLLM worker takes its part of a published version for itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from ckpt.core.box import Box
from ckpt.core.buffers import in_batches
from ckpt.core.errors import CheckpointError
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.context import Context
from ckpt.interop.vllm.feed import Feed
from ckpt.interop.vllm.model import EngineModel
from ckpt.interop.vllm.worker import all_loaded
from ckpt.interop.weights.gather import BUCKET_BYTES
from ckpt.interop.weights.sources import StoredWeights
from ckpt.interop.weights.versions import PREFIX, Versions
from ckpt.pipeline.slabs import unread
from ckpt.storage import open_storage
from ckpt.strategies.checkpoint import Checkpoint


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    root: str
    storage_options: dict[str, Any] | None = field(default=None, repr=False)
    version: int | None = None
    """One to check against the engine's model now, while a refusal still does no harm."""


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: int
    """The caller chooses it, so that all workers take the same."""


class FollowingEngine(base.WeightTransferEngine[InitInfo, UpdateInfo]):
    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False
    _versions: Versions | None = None
    _place: object = None
    _planned: tuple[object, Any] = None, None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if self._place != (place := (init_info.root, init_info.storage_options)):
            self._versions, self._place = Versions(open_storage(*place)), place
        if init_info.version is not None:
            self._open(init_info.version)

    def start_weight_update(self) -> None:
        """An update is a single request, so that a caller who dies between two leaves no weights half loaded."""

    def finish_weight_update(self) -> None:
        pass

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    @torch.no_grad()
    def receive_weights(self, update_info: UpdateInfo) -> None:
        version = self._open(update_info.version)
        wanted = [unread(version, name) for name in version.manifest.tensors]
        with self._reloading() as loaded:
            plan, in_place, whole = self._plan_for(wanted), list[ShardedTensor](), list[ShardedTensor]()
            for weight in wanted:
                if (parts := _parts_in_engine(plan, weight)) is None:
                    whole.append(weight)
                    continue
                in_place += parts
                for write in plan.entries[weight.key].writes:
                    loaded.add(name := f"{write.module}.{write.tensor}".removeprefix("."))
                    mark_loaded(self.model, name)
            version.read(in_place)
            if whole:
                self.model.load_weights(_read_whole(version, whole))

    def shutdown(self) -> None:
        self._versions = self._place = None

    def _open(self, number: int) -> Checkpoint:
        """The version, laid out as the files from which the engine would start."""
        if self._versions is None:
            raise CheckpointError('Call init_weight_transfer_engine with {"root": ...} first.')
        with Context(None).ranks(f"update from {self._versions.root.url}") as alone:
            stored = self._versions.open(self._versions.find(number), alone)
            feed = Feed(StoredWeights(stored, None, alone), EngineModel.of(self.model_config))
            return feed.view_of(stored, PREFIX)

    @contextlib.contextmanager
    def _reloading(self) -> Iterator[set[str]]:
        with all_loaded(self.model, self.model_config) as loaded:
            reload.start_reload(self.model)
            try:
                yield loaded
            except BaseException:
                with contextlib.suppress(Exception):  # Or the next reload would find layers half counted.
                    reload.finish_reload(self.model, self.model_config, self.device)
                raise
            reload.finish_reload(self.model, self.model_config, self.device)

    def _plan_for(self, weights: Sequence[ShardedTensor]) -> Any:
        """vLLM's own account of where each weight goes in this worker's memory, or None if it cannot give one."""
        metadata = [base.ParamMeta(weight.key, weight.dtype, weight.global_shape) for weight in weights]
        if self._planned[0] != metadata:
            try:
                self._planned = metadata, reload.plan_loads(self.model, metadata)
            except RuntimeError:  # As with LoRA, offloading or quantization on the way.
                self._planned = metadata, None
        return self._planned[1]


def _parts_in_engine(plan: Any, weight: ShardedTensor) -> list[ShardedTensor] | None:
    """The boxes of a weight that this worker holds, on its own memory. None if its loader does more than copy."""
    if plan is None or (places := plan.get_dest(weight.key)) is None:
        return None
    boxes = [
        Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans)) for spans, _ in places
    ]
    try:
        views = [memory.view(box.shape) for box, (_, memory) in zip(boxes, places, strict=True)]
    except RuntimeError:
        return None
    return [
        ShardedTensor(weight.key, view, view.dtype, weight.global_shape, box)
        for box, view in zip(boxes, views, strict=True)
    ]


def _read_whole(version: Checkpoint, weights: Sequence[ShardedTensor]) -> Iterator[tuple[str, torch.Tensor]]:
    for batch in in_batches(weights, lambda weight: weight.nbytes, BUCKET_BYTES):
        version.read(filled := [weight.with_data(None, 0) for weight in batch])
        yield from ((weight.key, weight.view()) for weight in filled)
