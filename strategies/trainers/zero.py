"""Reads DeepSpeed's ZeRO folders. Each parameter is a range in the ranks' flat partitions, and so a few boxes."""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from ckpt.core.box import Shape, boxes_of_range
from ckpt.core.errors import LOAD_AN_EARLIER, CheckpointError, CorruptCheckpointError
from ckpt.core.limits import checked_shape
from ckpt.core.manifest import Manifest, Path, TensorEntry, ValueEntry
from ckpt.core.memory import DTYPE_NAME
from ckpt.storage import FileInfo, Storage
from ckpt.strategies.foreign import Found, parsing
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.huggingface.load import companions_in
from ckpt.strategies.torch_save.load import open_tree
from ckpt.strategies.torch_save.pickled_shards import Assembled, AssembledCheckpoint
from ckpt.strategies.torch_save.pickles import materialize_allowed
from ckpt.strategies.torch_save.rebuilt import StandIn
from ckpt.strategies.torch_save.saved_state import SavedState
from ckpt.strategies.torch_save.stored_tensor import StoredTensor
from ckpt.strategies.trainers import ZERO_MODEL_FILE

COUNTERS = ("global_steps", "global_samples", "skipped_steps")
LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_\d+_optim_states\.pt")
_OTHER_PARALLELISM = re.compile(r"(layer|expp_rank)_\d.*|.*mp_rank_0*[1-9].*")


class _Range(NamedTuple):
    """The elements `start` to `stop` of a parameter lie in a rank's partition from `position` on."""

    rank: int
    position: int
    start: int
    stop: int


def names_a_tag(storage: Storage, files: Mapping[str, FileInfo]) -> bool:
    """Whether the folder's file `latest` has the name of a folder in it."""
    return "latest" in files and files["latest"].size < 256 and _tag(storage) in storage.folders()


def newest_in(found: Found) -> ZeroCheckpoint:
    """Open the step that the folder's file `latest` names."""
    storage = found.storage.child(_tag(found.storage))
    return ZeroCheckpoint(Found(storage, storage.files(), found.allow_pickle), found.storage)


class ZeroCheckpoint(AssembledCheckpoint):
    """The reader of one step. The model has the masters' values, and the optimizer's state goes by parameter name."""

    spare_parts = frozenset({"optimizer", "lr_scheduler", "client_state"})

    def __init__(self, found: Found, beside: Storage | None = None) -> None:
        """`beside` is the folder that may hold the model's config and tokenizer."""
        self._url, self._beside = found.storage.url, beside
        self._tensors, self._paths, self._values = {}, dict[str, Path](), dict[str, Any]()
        if any(map(_OTHER_PARALLELISM.fullmatch, found.files)):
            raise CheckpointError(
                f"{self._url} was saved with tensor, pipeline or expert parallelism, and ckpt reads ZeRO alone. "
                "Load it with DeepSpeed, and save the gathered weights."
            )
        models = _opened(found, re.compile(ZERO_MODEL_FILE))
        with parsing(self._url):
            first, size = models[0], models[0]["dp_world_size"]
            partitions = [tree["optimizer_state_dict"] for tree in _opened(found, _OPTIMIZER_FILE)]
            if (first.get("param_shapes") and len(partitions) != size) or len(models) not in (1, size):
                message = f"{self._url} lacks the files of some of its {size} ranks."
                raise CorruptCheckpointError(message).advising(LOAD_AN_EARLIER)
            self._add_module(models)
            if partitions:
                self._add_partitions(list(map(_checked_shapes, first["param_shapes"])), partitions)
            elif "param_groups" in (plain := first.get("optimizer") or {}):
                for key, (path, item) in SavedState({"optimizer": plain}).leaves.items():
                    self._add(path, item, key)
            ties = {f"model.{name}": f"model.{to}" for name, to in (first.get("shared_params") or {}).items()}
            ties = {key: to for key, to in ties.items() if to in self._tensors}
            for key, to in ties.items():
                self._add(("model", key.removeprefix("model.")), self._tensors[to])
            self._add_progress(first, partitions)
        tensors = {
            key: TensorEntry(self._paths[key], DTYPE_NAME[tensor.dtype], tensor.shape, 0, ties.get(key))
            for key, tensor in self._tensors.items()
        }
        manifest = Manifest(
            backend="deepspeed",
            step=first["global_steps"],
            world_size=size,
            tensors=tensors,
            values={key: ValueEntry(self._paths[key], ranks=((0, 1),)) for key in self._values},
            attachments=tuple(f"{FOLDER}/{name}" for name in (companions_in(beside, beside.files()) if beside else ())),
        )
        super().__init__(found.storage, manifest)

    def value(self, key: str, rank: int = 0) -> Any:
        return materialize_allowed(self._values[key], f"{key!r} in {self._url}")

    def attachment(self, name: str) -> bytes:
        return (self._beside or self.storage).get(name.removeprefix(f"{FOLDER}/"))

    def _add(self, path: Path, item: Any, key: str = "") -> None:
        self._paths[key := key or ".".join(map(str, path))] = path
        if isinstance(item, StoredTensor):
            item = Assembled.whole(item)
        (self._tensors if isinstance(item, Assembled) else self._values)[key] = item

    def _add_module(self, models: Sequence[Any]) -> None:
        """Add the module's state. Under ZeRO-3 its parameters are placeholders, and the frozen ones are in parts."""
        for name, item in models[0]["module"].items():
            if getattr(item, "shape", None) != (0,):
                self._add(("model", name), item)
        for name, shape in _checked_shapes(models[0].get("frozen_param_shapes") or {}).items():
            parts = [model["frozen_param_fragments"][name] for model in models]
            if parts[0].shape != shape:
                self._add(("model", name), _assembled(shape, parts, _cut_evenly(shape, len(parts), 0)))

    def _add_partitions(self, shapes: Sequence[Mapping[str, Shape]], ranks: Sequence[Any]) -> None:
        is_stage_3 = "fp32_flat_groups" in ranks[0]
        masters = [rank["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"] for rank in ranks]
        inner = [rank["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"] for rank in ranks]
        if not isinstance(inner[0], dict):
            raise CheckpointError(f"{self._url} was saved with elastic_checkpoint. Save it again without that setting.")
        paddings = ranks[0].get("param_alignment_paddings") or [()] * len(shapes)
        for flat, (own, padding) in enumerate(zip(shapes, paddings, strict=True)):
            parts = [master[flat] for master in masters]
            places = _side_by_side(own, len(ranks)) if is_stage_3 else _in_a_row(own, padding, parts)
            for (name, shape), ranges in zip(own.items(), places, strict=True):
                self._add(("model", name), _assembled(shape, parts, ranges))
                for field, item in inner[0]["state"].get(flat, {}).items():
                    if isinstance(item, StoredTensor) and item.shape:
                        item = _assembled(shape, [rank["state"][flat][field] for rank in inner], ranges)
                    self._add(("optimizer", "state", name, field), item)
        groups = [
            {**group, "params": [name for flat in group["params"] for name in shapes[flat]]}
            for group in inner[0]["param_groups"]
        ]
        self._add(("optimizer", "param_groups"), groups)

    def _add_progress(self, model: Mapping[str, Any], partitions: Sequence[Any]) -> None:
        scaler = partitions[0].get("loss_scaler") if partitions and partitions[0].get("dynamic_loss_scale") else None
        fields = {} if scaler is None else scaler.fields if isinstance(scaler, StandIn) else vars(scaler)
        progress = {
            name: own[name] for own, names in ((model, COUNTERS), (fields, LOSS_SCALE)) for name in names if name in own
        }
        if "optimizer.param_groups" in self._values:
            self._add(("optimizer", "deepspeed"), progress)
        if model.get("lr_scheduler") is not None:
            self._add(("lr_scheduler",), model["lr_scheduler"])
        names = list(model)  # What the program has added comes last.
        own = names[names.index("ds_version") + 1 :] if "ds_version" in names else []
        if added := {name: model[name] for name in own if name != "universal_checkpoint_info"}:
            self._add(("client_state",), added)


def _tag(storage: Storage) -> str:
    return storage.get("latest").decode("utf-8-sig", "replace").strip()


def _opened(found: Found, pattern: re.Pattern[str]) -> list[Any]:
    """The files of one kind, in the order of their ranks."""
    matches = sorted(filter(None, map(pattern.fullmatch, found.files)), key=lambda match: int(match[1] or 0))
    with ThreadPoolExecutor(found.storage.read_threads) as pool:
        return list(pool.map(partial(open_tree, found), [match[0] for match in matches]))


def _checked_shapes(shapes: Mapping[str, Any]) -> dict[str, Shape]:
    return {name: checked_shape(shape) for name, shape in shapes.items()}


def _in_a_row(
    shapes: Mapping[str, Shape], padding: Sequence[int], parts: Sequence[StoredTensor]
) -> Iterator[list[_Range]]:
    """Each parameter's ranges in stages 1 and 2, which lay the parameters end to end and cut the whole."""
    edges, begin = [0, *accumulate(math.prod(part.shape) for part in parts)], 0
    for index, shape in enumerate(shapes.values()):
        end = begin + math.prod(shape)
        ranks = range(bisect_right(edges, begin) - 1, min(bisect_left(edges, end), len(parts)))
        spans = ((rank, max(begin, edges[rank]), min(end, edges[rank + 1])) for rank in ranks)
        yield [_Range(rank, low - edges[rank], low - begin, high - begin) for rank, low, high in spans]
        begin = end + (padding[index] if padding else 0)


def _side_by_side(shapes: Mapping[str, Shape], size: int) -> Iterator[list[_Range]]:
    """Each parameter's ranges in stage 3, which cuts each parameter and lays a rank's parts end to end."""
    position = 0
    for shape in shapes.values():
        yield _cut_evenly(shape, size, position)
        position += -(-math.prod(shape) // size)


def _cut_evenly(shape: Shape, size: int, position: int) -> list[_Range]:
    share = -(-(numel := math.prod(shape)) // size)
    return [_Range(rank, position, rank * share, min((rank + 1) * share, numel)) for rank in range(size)]


def _assembled(shape: Shape, parts: Sequence[StoredTensor], ranges: Sequence[_Range]) -> Assembled:
    pieces = {}
    for rank, position, start, stop in ranges:
        for box in boxes_of_range(shape, start, stop):
            strides = tuple(math.prod(box.shape[dim + 1 :]) for dim in range(len(shape)))
            pieces[box] = replace(parts[rank], shape=box.shape, strides=strides, start=parts[rank].start + position)
            position += box.numel
    return Assembled(parts[0].dtype, shape, pieces)
