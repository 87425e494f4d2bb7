"""Reads the folders of verl and EasyR1, where each rank has `torch.save`d its own model, optimizer and extra state."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ckpt.core import limits
from ckpt.core.compat.tensors import without_wrappers
from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError, enumerate_some
from ckpt.core.manifest import Manifest, Path, TensorEntry, ValueEntry, rank_ranges
from ckpt.core.memory import DTYPE_NAME
from ckpt.core.values import encode_value
from ckpt.strategies.foreign import Found, PlainFile, parsing
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.huggingface.load import companions_in
from ckpt.strategies.torch_save.pickled_shards import Assembled, AssembledCheckpoint, Wrapper, assemble, stand_ins
from ckpt.strategies.torch_save.pickles import materialize, open_archive
from ckpt.strategies.torch_save.saved_state import items_of, name_in
from ckpt.strategies.torch_save.stored_tensor import StoredTensor

_NAME = re.compile(r"(model|optim|extra_state)_world_size_([1-9]\d*)_rank_(0|[1-9]\d*)\.pt")
_GROUPS: Path = ("optimizer", "param_groups")
_SHARDS: Path = ("optimizer", "numbered_state")
"""A rank's own state by position, in plain tensors. They may be FSDP1's flat shards, whose layout was not saved."""
_ORDER_ASSUMED: Path = ("",)
"""No key, but a note among the leaves that the optimizer's parameters were named by their order."""

_Leaves = Iterator[tuple[Path, Any]]


class PerRankCheckpoint(AssembledCheckpoint):
    """The reader of such a folder. Opening it reads every rank's pickles, and puts their shards together."""

    def __init__(self, found: Found) -> None:
        self._found = found
        self._tensors: dict[str, Assembled] = {}
        self._values: dict[str, Mapping[int, Any]] = {}
        world_size, kinds = _rank_files(found)
        held: dict[Path, dict[int, Any]] = {}
        with ThreadPoolExecutor(found.storage.read_threads) as pool:
            for rank, leaves in enumerate(pool.map(lambda r: self._open_rank(kinds, world_size, r), range(world_size))):
                for path, leaf in leaves:
                    held.setdefault(path, {})[rank] = leaf
        self._order_assumed = held.pop(_ORDER_ASSUMED, None) is not None
        tensors: dict[str, TensorEntry] = {}
        values: dict[str, ValueEntry] = {}
        first_names: dict[object, str] = {}
        for path, parts in held.items():
            key = ".".join(str(json.loads(name[0])[0] if isinstance(name, tuple) else name) for name in path)
            with parsing(what := f"{key!r} in {found.storage.url}"):
                if (tensor := _as_tensor(parts, what)) is None:
                    self._values[key], values[key] = parts, _value_entry(path, key, parts)
                    continue
                dtype, shape, pieces = self._tensors[key] = tensor
                first = first_names.setdefault(tuple(pieces.items()), key) if path[0] == "model" and pieces else key
                sharded = isinstance(next(iter(parts.values())), Wrapper)
                tensors[key] = TensorEntry(path, DTYPE_NAME[dtype], shape, 0, None if first == key else first, sharded)
        # The configuration and the tokenizer are in a folder of their own, or in older runs beside the weights.
        self._companions = {f"{FOLDER}/{name}": name for name in companions_in(found.storage, found.files)}
        inner = companions_in(found.storage.child(FOLDER), found.storage.child(FOLDER).files())
        self._companions |= {f"{FOLDER}/{name}": f"{FOLDER}/{name}" for name in inner}
        manifest = Manifest(
            backend="per_rank",
            world_size=world_size,
            tensors=tensors,
            values=values,
            attachments=tuple(sorted(self._companions)),
        )
        super().__init__(found.storage, manifest)

    def value(self, key: str, rank: int = 0) -> Any:
        parts = self._values[key]
        value = parts.get(rank, next(iter(parts.values())))
        if self._order_assumed and key == ".".join(map(str, _GROUPS)):
            message = (
                f"The optimizer in {self.storage.url} was saved by position. Its state is right only if it was built "
                "from model.parameters(), in that order."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        with parsing(f"{key!r} in {self.storage.url}"):
            if _holds_shards(value):
                raise CheckpointError(f"{key!r} in {self.storage.url} holds shards. Leave it out with select=.")
            return materialize(value)

    def attachment(self, name: str) -> bytes:
        return self.storage.get(self._companions[name])

    def _open_rank(self, kinds: Sequence[str], world_size: int, rank: int) -> list[tuple[Path, Any]]:
        leaves: list[tuple[Path, Any]] = []
        for kind in kinds:
            name = _file_name(kind, world_size, rank)
            file = PlainFile(self._found.storage, name)
            size, trusted = self._found.files[name].size, self._found.allow_pickle
            tree = open_archive(file, 0, size, stand_ins(file.url, trusted), trusted)
            with parsing(file.url):
                if kind == "model":
                    leaves += _leaves(("model",), {without_wrappers(name): item for name, item in tree.items()})
                elif tree is not None:
                    leaves += list(_optimizer(tree, leaves) if kind == "optim" else _extra_state(tree))
        return leaves


def _file_name(kind: str, world_size: int, rank: int) -> str:
    return f"{kind}_world_size_{world_size}_rank_{rank}.pt"


def _rank_files(found: Found) -> tuple[int, list[str]]:
    """The world size, and the kinds of file that were saved. Every rank must have each of them."""
    matches = [match for name in found.files if (match := _NAME.fullmatch(name))]
    sizes = sorted({int(match[2]) for match in matches})
    if len(sizes) != 1:
        raise CheckpointError(
            f"{found.storage.url} holds files of the world sizes {sizes}, and so not of one save. Keep one set there."
        )
    limits.check(sizes[0], limits.RANKS, found.storage.url, "ranks")
    kinds = [
        kind
        for kind in ("model", "optim", "extra_state")
        if kind == "model" or any(match[1] == kind for match in matches)
    ]
    names = (_file_name(kind, sizes[0], rank) for kind in kinds for rank in range(sizes[0]))
    if missing := [name for name in names if name not in found.files]:
        raise CorruptCheckpointError(
            f"{found.storage.url} lacks {enumerate_some(missing)}. If each node saved to its own disk, copy all "
            "their files into one folder."
        )
    return sizes[0], kinds


def _leaves(path: Path, container: Any) -> _Leaves:
    """A container's items. One that is itself a container stays a single value, unless it holds shards."""
    for name, item in items_of(container):
        if not isinstance(item, Wrapper) and _holds_shards(item):
            yield from _leaves((*path, name), item)
        else:
            yield (*path, name), item


def _holds_shards(value: Any) -> bool:
    return isinstance(value, Wrapper) or any(_holds_shards(item) for _, item in items_of(value))


def _optimizer(saved: dict[str, Any], model: Sequence[tuple[Path, Any]]) -> _Leaves:
    groups = saved["param_groups"]
    is_numbered = any(not isinstance(parameter, str) for group in groups for parameter in group["params"])
    if is_numbered and saved["state"] and not _holds_shards(saved["state"]):
        yield from ((_GROUPS, groups), (_SHARDS, saved["state"]))
        return
    # Without names the numbers stay, and a load pairs them with its optimizer's parameters.
    names = _parameter_names(saved, model) or {number: number for group in groups for number in group["params"]}
    for parameter, fields in saved["state"].items():
        yield from _leaves(("optimizer", "state", name_in(names, names[parameter])), fields)
    if any(not isinstance(p, str) and "param_names" not in group for group in groups for p in group["params"]):
        yield _ORDER_ASSUMED, None
    yield _GROUPS, [{**group, "params": [names[parameter] for parameter in group["params"]]} for group in groups]


def _parameter_names(saved: dict[str, Any], model: Sequence[tuple[Path, Any]]) -> dict[Any, str] | None:
    """The name of each parameter of a saved optimizer, or None if it has positions that cannot be named."""
    groups, state = saved["param_groups"], saved["state"]
    listed = [parameter for group in groups for parameter in group["params"]]
    if all(isinstance(parameter, str) for parameter in listed):
        return {name: without_wrappers(name) for name in (*listed, *state)}
    if not all(any(map(_holds_shards, fields.values())) for fields in state.values()):
        return None
    if all("param_names" in group for group in groups):
        return dict(
            zip(listed, (without_wrappers(name) for group in groups for name in group["param_names"]), strict=True)
        )
    # Under FSDP2 the parameters are the model's DTensors. One group of them all is `model.parameters()`.
    distinct: dict[object, tuple[str, Wrapper]] = {}
    for path, item in model:
        if isinstance(item, Wrapper) and item.args[0].__name__ == "DTensor":
            distinct.setdefault(item.fields["_local_tensor"], (str(path[1]), item))
    if len(groups) != 1 or len(listed) != len(distinct):
        return None
    parameters = dict(zip(listed, distinct.values(), strict=True))
    moments = ((index, item) for index, fields in state.items() for item in fields.values())
    if any(isinstance(item, Wrapper) and item.args[2] != parameters[index][1].args[2] for index, item in moments):
        return None
    return {index: name for index, (name, _) in parameters.items()}


def _extra_state(saved: dict[str, Any]) -> _Leaves:
    rest = dict(saved)
    for name in ("lr_scheduler", "rng"):
        if (item := rest.pop(name, None)) is not None:
            yield (name,), item
    if rest:
        yield ("extra",), rest


def _as_tensor(parts: Mapping[int, Any], what: str) -> Assembled | None:
    """The ranks' parts as one tensor. It is None for a value, and for a plain tensor that differs between ranks."""
    if any(isinstance(part, Wrapper) for part in parts.values()):
        return assemble(parts, what)
    if not all(isinstance(part, StoredTensor) for part in parts.values()):
        return None
    if len(parts) > 1 and len({part.fingerprint() for part in parts.values()}) > 1:
        return None
    return Assembled.whole(next(iter(parts.values())))


def _value_entry(path: Path, key: str, parts: Mapping[int, Any]) -> ValueEntry:
    ranges = rank_ranges(parts)
    if path in (("rng",), _SHARDS) or any(isinstance(part, StoredTensor) for part in parts.values()):
        return ValueEntry(path, ranks=ranges, per_rank=True)
    try:
        encoded = [encode_value(materialize(part), key) for part in parts.values()]
    except CheckpointError:  # Not a plain value, so it cannot be compared. Whoever asks for it learns more.
        return ValueEntry(path, ranks=ranges, per_rank=len(parts) > 1 and path != _GROUPS)
    if any(each.to_bytes() != encoded[0].to_bytes() for each in encoded[1:]):
        return ValueEntry(path, ranks=ranges, per_rank=True)
    return (
        ValueEntry(path, ranks=((ranges[0][0], ranges[0][0] + 1),))
        if encoded[0].raw
        else ValueEntry(path, encoded[0].tree)
    )
