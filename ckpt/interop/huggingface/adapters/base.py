"""Joins a checkpoint that has adapters with the base that it was trained on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE
from ckpt.core.weight_map import MappedWeight, Piecewise
from ckpt.interop.huggingface.adapters.merge import merged
from ckpt.interop.huggingface.adapters.names import AdapterNames, base_name
from ckpt.interop.huggingface.adapters.record import AdapterRecord
from ckpt.interop.huggingface.architecture import Architecture, UnknownArchitectureError
from ckpt.interop.huggingface.files import FLOATS, stored_json
from ckpt.interop.huggingface.hub import CONFIG
from ckpt.interop.huggingface.pretrained import as_pretrained
from ckpt.pipeline.slabs import read_box, slabs, unread
from ckpt.state.trainable import UNCOMPARED, fingerprint
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.huggingface import FOLDER
from ckpt.strategies.mapped import MappedCheckpoint, weights_of


class Merged(NamedTuple):
    model: Checkpoint
    config: dict[str, Any]
    notes: list[str]


def with_base(
    model: Checkpoint,
    base: Checkpoint | None,
    record: AdapterRecord,
    config: dict[str, Any],
    frozen: Mapping[str, str] | None,
) -> Merged:
    """Merge the adapters of `model` into its base. Both checkpoints hold weights under their own names.

    `frozen` has the fingerprints of what `model` lacks. It is None for an adapter's folder, which does not record them.
    """
    weights, notes = weights_of(model, ""), list[str]()
    is_quantized = bool(config.get("quantization_config"))
    if base is None and (frozen or frozen is None or is_quantized):
        named = record.configs[record.active[0]].get("base_model_name_or_path")
        raise CheckpointError(
            f"{model.storage.url} {'has a quantized' if is_quantized else 'does not hold its'} base. Name the model "
            f"that was trained on with --base{f', which was {named!r}' if named else ''}."
        )
    if is_quantized:
        config, names = {k: v for k, v in config.items() if k != "quantization_config"}, AdapterNames(record.markers)
        weights = {name: weight for name, weight in weights.items() if names.owner(name) or name in record.trained}
        notes.append("The adapter was trained on a quantized base, so --base could not be compared with that.")
    elif frozen is None:
        notes.append("An adapter's folder does not record its base, so --base could not be compared with that.")
    elif base is not None and not frozen:
        base = None
        notes.append("The checkpoint holds its own base, so the weights of --base were not used.")
    try:
        skeleton = Architecture.of(config, len(weights) + len(base.manifest.tensors if base else ())).model
    except UnknownArchitectureError:
        skeleton = None
    theirs: dict[str, MappedWeight] = {}
    if base is not None:
        if skeleton is not None and base.manifest.hints.layouts:
            own = as_pretrained(skeleton, weights_of(base, ""), stored_json(base, f"{FOLDER}/{CONFIG}"), ())
            base = MappedCheckpoint(base, own.weights, prefix="")
        dtype = TORCH_DTYPE.get(str(config.get("dtype") or config.get("torch_dtype")))
        compared = {base_name(name): own for name, own in (frozen or {}).items() if own != UNCOMPARED}
        theirs = _as_trained(base, {} if is_quantized else compared, dtype)
    return Merged(MappedCheckpoint(model, merged(weights, theirs, record, skeleton), prefix=""), config, notes)


def _as_trained(base: Checkpoint, frozen: Mapping[str, str], dtype: torch.dtype | None) -> dict[str, MappedWeight]:
    """The base's weights, each in the dtype that it had in training. Raises unless they had these values."""
    weights, found = weights_of(base, ""), dict[int, MappedWeight]()

    def as_trained(name: str) -> MappedWeight | None:
        stored = TORCH_DTYPE[weights[name].dtype]
        for cast in dict.fromkeys([dtype or stored, stored, *FLOATS[2:]] if stored in FLOATS else [stored]):
            parts = ((slab.box, slab.view().to(cast)) for slab in slabs(base, [unread(base, name)]))
            if name not in frozen or fingerprint(parts) == frozen[name]:
                source = Piecewise({}, lambda _, box: read_box(base, name, box))
                return MappedWeight.of(source, DTYPE_NAME[cast], weights[name].shape)
        return None

    differing = [name for name in frozen if name not in weights]
    for name in (name for name, weight in weights.items() if id(weight) not in found and not differing):
        if (weight := as_trained(name)) is None:
            differing.append(name)
        else:
            found[id(weights[name])] = weight
    if differing:
        raise CheckpointError(
            f"{base.storage.url} is not the base that the adapter was trained on: it has other values for "
            f"{enumerate_some(differing, 3)}, or none. Pass the right --base. If the base was changed before "
            "the training, save it as it was then, and pass that."
        )
    return {name: found[id(weight)] for name, weight in weights.items()}
