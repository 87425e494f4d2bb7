"""`average`: the weighted mean of several checkpoints' weights, as a checkpoint that is computed while it is read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Manifest, TensorEntry, ValueEntry
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE, as_integers, carve, copy, host_bytes
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import Encoded
from ckpt.state.own_copies import is_own_copy
from ckpt.state.tensors import is_tensor
from ckpt.state.tree import leaves_of
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.torch_save import MODEL_NAMES
from ckpt.tools.keys import keys_of, matches, optimizer_keys
from ckpt.tools.subset import matching

_BLOCK_ELEMENTS = 1 << 22
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128)
_COUNTS_AND_MASKS = (torch.int64, torch.bool)


class Average(Checkpoint):
    """The mean of the sources' weights. What has no mean, such as the config or a count, is the last source's."""

    def __init__(
        self, sources: Sequence[Checkpoint], factors: Sequence[float] | None, patterns: Sequence[str] | None
    ) -> None:
        if len(sources) < 2:
            raise CheckpointError("average takes two or more checkpoints, and then the folder to write.")
        self._factors = list(factors or [1.0] * len(sources))
        if len(self._factors) != len(sources):
            raise CheckpointError(
                f"--factors has {len(self._factors)} numbers for {len(sources)} checkpoints. Give one each."
            )
        self._sources, last = sources, sources[-1]
        for other in (source for source in sources if source.manifest.hints.frozen != last.manifest.hints.frozen):
            raise CheckpointError(
                f"{other.storage.url} and {last.storage.url} do not leave out the same frozen base. Load each into its "
                "base, save the whole models, and average those."
            )
        self._stored_as = _align(sources, [_weights(source, patterns) for source in sources])
        self._buffers = [host_bytes(_BLOCK_ELEMENTS * torch.complex128.itemsize) for _ in range(2)]
        self._not_averaged: dict[str, None] = {}
        self._per_rank: dict[str, None] = {}
        tensors: dict[str, TensorEntry] = {}
        values: dict[str, ValueEntry] = {}
        first_names: dict[tuple[str, ...], str] = {}
        for key, names in self._stored_as.items():
            holder = next(
                s.manifest for s in reversed(sources) if key in s.manifest.tensors or key in s.manifest.values
            )
            entry = holder.tensors.get(key) or holder.values[key]
            if (form := self._form(key)) is None:
                values[key] = ValueEntry(entry.path, ranks=((0, 1),))
            else:
                first, is_sharded = first_names.setdefault(names, key), isinstance(entry, TensorEntry) and entry.sharded
                tensors[key] = TensorEntry(entry.path, *form, 0, None if first == key else first, is_sharded)
        if not tensors:
            raise CheckpointError(f"{last.storage.url} has no weights to average. Name them with --match.")
        manifest = Manifest(
            backend="average",
            tensors=tensors,
            values=values,
            tuples=last.manifest.tuples,
            attachments=last.manifest.attachments,
            metadata=last.manifest.metadata,
            hints=last.manifest.hints,
        )
        super().__init__(last.storage, manifest)

    @property
    def notes(self) -> list[str]:
        """What the user should know, once everything has been read."""
        notes = {
            "differ but have no mean, so they are the last checkpoint's.": self._not_averaged,
            "differed between ranks. The first rank's were used.": self._per_rank,
        }
        return [f"{enumerate_some(keys)} {note}" for note, keys in notes.items() if keys]

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        for shard in shards:
            shard.init_data()
            for box in shard.box.blocks(_BLOCK_ELEMENTS):
                (self._fill_with_mean if shard.dtype in _FLOATS else self._fill_with_last)(shard.narrow(box))
            self.on_progress(shard.nbytes, 0)

    def encoded(self, key: str, rank: int = 0) -> Encoded:
        *others, last = (source.encoded(name) for source, name in self._places(key))
        if any(other != last for other in others):
            values = (source.value(name) for source, name in self._places(key) if last.raw)
            tensors = (leaf for value in values for _, _, leaf in leaves_of(value) if isinstance(leaf, torch.Tensor))
            self._note_difference(key, are_weights=not all(map(is_tensor, tensors)))
        return last

    def attachment(self, name: str) -> bytes:
        return self._sources[-1].attachment(name)

    def check_stored(self, nbytes: int, what: str) -> None:
        """Nothing is left to check, since `_form` has checked each tensor against its own source."""

    def _places(self, key: str) -> list[tuple[Checkpoint, str]]:
        return list(zip(self._sources, self._stored_as[key], strict=True))

    def _form(self, key: str) -> tuple[str, Shape] | None:
        """The dtype and shape of the result, or None if it is a plain value."""
        forms: list[tuple[torch.dtype, Shape] | None] = []
        for source, name in self._places(key):
            if entry := source.manifest.tensors.get(name):
                source.check_stored(entry.nbytes, repr(name))
                forms.append((TORCH_DTYPE[entry.dtype], entry.shape))
                continue
            # A tensor is stored as a value if it differed between ranks, as the statistics of a BatchNorm do.
            value = source.value(name) if source.encoded(name).raw else None
            forms.append((value.dtype, tuple(value.shape)) if is_tensor(value) and value is not None else None)
            if source.manifest.values[name].per_rank and source.manifest.world_size > 1:
                self._per_rank[key] = None
        kinds = [form and (form[0] in _FLOATS or form[0], form[1]) for form in forms]
        for source, kind, form in zip(self._sources, kinds, forms, strict=True):
            if kind != kinds[0]:
                raise CheckpointError(
                    f"{key!r} is {_described(forms[0])} in {self._sources[0].storage.url} and {_described(form)} in "
                    f"{source.storage.url}. Average checkpoints of one model, or name the rest with --match."
                )
        if forms[0] is None:
            return None
        return DTYPE_NAME[reduce(torch.promote_types, {form[0] for form in forms if form})], forms[0][1]

    def _fill_with_mean(self, target: ShardedTensor) -> None:
        wide = torch.complex128 if target.dtype.is_complex else torch.float64
        total, term = (carve(buffer, 0, wide, target.box.shape) for buffer in self._buffers)
        total.fill_(-0.0)  # The sum of negative zeros is then one too.
        for place, factor in zip(self._places(target.key), self._factors, strict=True):
            if factor:  # Zero times an infinity would be a NaN.
                total.add_(_read(*place, target.box, term), alpha=factor)
        total.div_(sum(self._factors))
        if (undefined := total.isnan()).any():  # An infinity that all share, as in a mask, survives a negative factor.
            first, *others = self._places(target.key)
            shared = _read(*first, target.box, torch.empty_like(total))
            for place in others:
                undefined &= _read(*place, target.box, term) == shared
            total[undefined] = shared[undefined]
        copy(target.view(), total)

    def _fill_with_last(self, target: ShardedTensor) -> None:
        *others, last = self._places(target.key)
        kept = as_integers(_read(*last, target.box, target.view()))
        scratch = carve(self._buffers[0], 0, target.dtype, target.box.shape)
        if not all(torch.equal(as_integers(_read(*place, target.box, scratch)), kept) for place in others):
            is_count = target.dtype in _COUNTS_AND_MASKS or all(size == 1 for size in target.global_shape)
            self._note_difference(target.key, are_weights=not is_count)

    def _note_difference(self, key: str, are_weights: bool) -> None:
        if are_weights and "_extra_state" not in key:
            raise CheckpointError(
                f"{key!r} differs between the checkpoints, and is quantized, sparse or made of small integers, so it "
                "has no mean. Average checkpoints with dense floating-point weights, or name the rest with --match."
            )
        self._not_averaged[key] = None


def _weights(source: Checkpoint, patterns: Sequence[str] | None) -> list[str]:
    """The keys that match. By default those of the model or, if nothing is called that, all but an optimizer's."""
    manifest = source.manifest
    keys = [key for key in matching(source, patterns) if not is_own_copy(key, manifest)]
    if patterns:
        return keys
    models = ([key for key in keys if matches(key, name)] for name in MODEL_NAMES)
    dropped = optimizer_keys(manifest)
    weights = next((model for model in models if not manifest.tensors.keys().isdisjoint(model)), None)
    return weights or [key for key in keys if key not in dropped]


def _align(sources: Sequence[Checkpoint], chosen: Sequence[Sequence[str]]) -> dict[str, tuple[str, ...]]:
    """Under which key each source stores each weight. One may have a tied weight under only one of its names."""
    ties: dict[str, set[str]] = {}
    for source in sources:
        for key, entry in source.manifest.tensors.items():
            if entry.tied_to:
                ties[key] = ties.setdefault(entry.tied_to, {entry.tied_to})
                ties[key].add(key)
    stored_as: dict[str, list[str]] = {key: [] for keys in reversed(chosen) for key in keys}
    for source in sources:
        held, tensors = set(keys_of(source.manifest)), source.manifest.tensors
        found = {key: next((n for n in (key, *sorted(ties.get(key, ()))) if n in held), None) for key in stored_as}
        if lacking := [key for key, name in found.items() if name is None]:
            raise CheckpointError(
                f"{source.storage.url} lacks {enumerate_some(lacking)}. Average checkpoints of one model, or name what "
                "they have in common with --match."
            )
        for key, name in found.items():
            assert name is not None
            stored_as[key].append((name in tensors and tensors[name].tied_to) or name)
    return {key: tuple(names) for key, names in stored_as.items()}


def _read(source: Checkpoint, key: str, box: Box, into: torch.Tensor) -> torch.Tensor:
    if entry := source.manifest.tensors.get(key):
        source.read([ShardedTensor(key, into, into.dtype, entry.shape, box)])
        return into
    whole = source.value(key)
    return copy(into, whole[box.slices(Box.whole(whole.shape))])


def _described(form: tuple[torch.dtype, Shape] | None) -> str:
    return "a plain value" if form is None else f"{DTYPE_NAME[form[0]]} of shape {list(form[1])}"
