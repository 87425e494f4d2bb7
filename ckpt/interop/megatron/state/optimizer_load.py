"""Fills an optimizer from state that is laid out like the weights, or that lies in Megatron's buckets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.memory import TORCH_DTYPE
from ckpt.interop.megatron.state.buckets import SavedBuckets, keys_in_buckets, other_layout, prefix_of
from ckpt.interop.megatron.state.classes import is_a
from ckpt.interop.megatron.state.leaves import saved_key
from ckpt.interop.megatron.state.masters import Masters
from ckpt.interop.megatron.state.named import Named
from ckpt.interop.megatron.state.optimizers import Optimizers
from ckpt.interop.megatron.state.own_state import joined_master, write_state
from ckpt.interop.megatron.state.settings import SavedSettings
from ckpt.interop.megatron.state.stepped import Stepped, keeps_own_state, set_state
from ckpt.state.handler import Restore
from ckpt.state.load_context import LoadContext

_MASTER_FIELDS = ("param", "fp32_param", "master_param")
_SAMPLES, _SAMPLE_SIZE = 8, 256


class OptimizerLoad(Optimizers):
    def __init__(self, obj: Any, context: LoadContext) -> None:
        super().__init__(obj, context)
        self._masters = context.shared(Masters.of_state)
        self._remainders: list[tuple[torch.Tensor, torch.Tensor]] = []

    def prepare(self, context: LoadContext) -> Restore | None:
        in_buckets, buckets = keys_in_buckets(context), None
        context.ignore(in_buckets)
        if in_buckets and context.child("state").is_selected:
            buckets = SavedBuckets(context, in_buckets, self._links, self.parts)
        saved = SavedSettings(context, [prefix_of(context, self._links, part) for part in self.parts if in_buckets])
        if not saved.found and (self.parts or not in_buckets):
            context.report_missing()
            return None
        groups = saved.match(self._groups()) if context.child("param_groups").is_selected else []
        scalers = self._scalers() if context.child("grad_scaler").is_selected else []
        if not saved.grad_scaler and any(scaler.state_dict() for scaler in scalers):
            context.warn("The checkpoint holds no loss scale, so the grad scaler was left as it is.")
        states = list(self._allocate(context, buckets)) if context.child("state").is_selected else []
        step = saved.step()

        def restore() -> None:
            for group, settings in groups:
                for name, item in settings.items():
                    if isinstance(group.get(name), torch.Tensor):  # A captured graph holds on to it.
                        group[name].copy_(torch.as_tensor(item))
                    else:
                        group[name] = item
            if saved.grad_scaler:
                for scaler in scalers:
                    _set_scale(scaler, saved.grad_scaler)
            for master, remainders in self._remainders:
                master.detach().copy_(joined_master(master, remainders))
            for part in self.parts if states else ():
                own = [(stepped, fields) for stepped, fields in states if stepped.part is part]
                if keeps_own_state(part):
                    write_state(part, {stepped.parameter: fields for stepped, fields in own}, step or 0)
                else:
                    for stepped, fields in own:
                        set_state(stepped, fields, step)

        return restore

    def _allocate(
        self, context: LoadContext, buckets: SavedBuckets | None
    ) -> Iterator[tuple[Stepped, dict[str, torch.Tensor]]]:
        tensors, saved, untrained = context.saved.manifest.tensors, _saved_fields(context), []
        held = list(self._named(self._parameters(context)))
        if buckets is not None:
            _check_split(context, buckets, held)
        for stepped, named in held:
            if is_own := keeps_own_state(stepped.part):  # Its state waits in host memory until all is loaded.
                stepped = stepped._replace(tensor=torch.empty(stepped.tensor.shape, dtype=torch.float32, device="cpu"))
                self._masters.note_loaded(stepped.parameter)
            first = next(named.pieces(named.parameter)).key
            old, fields = stepped.optimizer.state.get(stepped.tensor, {}), {}
            for field, key in (saved.get(first, {}) if buckets is None else buckets.keys(stepped)).items():
                if field not in _MASTER_FIELDS:
                    dtype, tensor = TORCH_DTYPE[tensors[key].dtype], old.get(field)
                    if (buckets or not stepped.is_master) and dtype.is_floating_point:
                        dtype = stepped.tensor.dtype
                    if not isinstance(tensor, torch.Tensor) or tensor.dtype != dtype:
                        tensor = torch.empty_like(stepped.tensor, dtype=dtype, requires_grad=False)
                    fields[field] = tensor
                elif stepped.is_master:
                    tensor = stepped.tensor
                    self._masters.note_loaded(tensor)
                    if tensors[key].dtype == "int16":
                        self._want_remainders(context, stepped, named, buckets, key, first)
                        continue
                else:
                    _pass_over_master(context, first, key)
                    continue
                _want(context, stepped, named, buckets, tensor, key, first)
            if stepped.is_master and not self._masters.is_loaded(stepped.tensor) and (fields or not is_own):
                self._take_weight_as_master(context, stepped, named)
            if not fields and (others := next(iter(saved.values()), {}).keys() - set(_MASTER_FIELDS)):
                untrained.append(first)  # Without state it would count its own steps, which no save could hold.
                fields = {name: torch.zeros_like(stepped.tensor, requires_grad=False) for name in sorted(others)}
            _check_kind(stepped, fields, context.key)
            yield (
                stepped,
                fields | ({"param": stepped.tensor} if is_own and self._masters.is_loaded(stepped.tensor) else {}),
            )
        if untrained:
            names = enumerate_some(dict.fromkeys(untrained))
            context.warn(f"The saved optimizer did not train {names}, so their state begins as zeros.")

    def _want_remainders(
        self, context: LoadContext, stepped: Stepped, named: Named, buckets: SavedBuckets | None, key: str, first: str
    ) -> None:
        """Load a master that `store_param_remainders` has saved as the difference from its bf16 weight's bits."""
        if not self._take_weight_as_master(context, stepped, named):
            raise CheckpointError(
                f"{key!r} holds only the remainders of master weights, and the checkpoint lacks the weights. Load it "
                "into optimizer.sharded_state_dict(..., is_loading=True), after the model."
            )
        remainders = torch.empty_like(stepped.tensor, dtype=torch.int16, requires_grad=False)
        _want(context, stepped, named, buckets, remainders, key, first)
        self._remainders.append((stepped.tensor, remainders))

    def _take_weight_as_master(self, context: LoadContext, stepped: Stepped, named: Named) -> bool:
        """Fill a master from the saved weight. An fp32 run saves no masters, and the loaded weight may be rounded."""
        pieces = list(named.pieces(stepped.tensor, stepped.held))
        keys = [saved_key(context, named.model, piece.key) for piece in pieces]
        if is_saved := all(key in context.saved.manifest.tensors for key in keys):
            self._masters.note_loaded(stepped.tensor)
            for piece, key in zip(pieces, keys, strict=True):
                piece.want(context, key)
        return is_saved


def _want(
    context: LoadContext,
    stepped: Stepped,
    named: Named,
    buckets: SavedBuckets | None,
    tensor: torch.Tensor,
    key: str,
    first: str,
) -> None:
    """Have a field filled from `key`, which ends with `first` unless it is a bucket's."""
    if buckets is not None:
        context.want(buckets.view(stepped, tensor), key)
        return
    for piece in named.pieces(tensor, stepped.held):
        piece.want(context, key.removesuffix(first) + piece.key)


def _check_split(context: LoadContext, buckets: SavedBuckets, held: list[tuple[Stepped, Named]]) -> None:
    """Refuse another layout whose buckets have the same sizes, by comparing some saved masters with their weights."""
    tensors = context.saved.manifest.tensors
    for stepped, named in held[:: max(len(held) // _SAMPLES, 1)]:
        key, size = buckets.keys(stepped).get("param"), min(stepped.tensor.numel(), _SAMPLE_SIZE)
        master, weight = torch.zeros(2, size, dtype=torch.float32, device="cpu")
        pieces = list(named.pieces(weight, stepped.held and stepped.held._replace(size=size)))
        sources = [saved_key(context, named.model, piece.key) for piece in pieces]
        shapes = [entry and entry.shape for entry in map(tensors.get, sources)]
        if key is None or tensors[key].dtype == "int16" or shapes != [piece.shape for piece in pieces]:
            continue
        context.read_now(buckets.view(stepped, master), key)
        for piece, source in zip(pieces, sources, strict=True):
            context.read_now(piece.local(), source)
        if (master - weight).abs().max() > weight.abs().max() / 8:  # Rounding to FP8 differs by up to a sixteenth.
            raise other_layout(context, f"what is saved in the place of {named.key!r} is not that weight")


def _saved_fields(context: LoadContext) -> dict[str, dict[str, str]]:
    """For each of Megatron's keys, the saved key of each field."""
    pattern = re.compile(rf"(?:chained_\d+\.)?{re.escape(context.key)}\.state\.([^.]+)\.(.+)")
    fields: dict[str, dict[str, str]] = {}
    for key in context.saved.manifest.tensors:
        if match := pattern.fullmatch(key):
            fields.setdefault(match[2], {})[match[1]] = key
    return fields


def _pass_over_master(context: LoadContext, name: str, key: str) -> None:
    """Skip a saved master, for which an fp32 model has no use. That is a loss only if the weight was rounded."""
    tensors = context.saved.manifest.tensors
    context.ignore([key])
    weight = tensors.get(f"model.{name}") or tensors.get(name)
    message = "This optimizer keeps no master weights, so it goes on from the saved low-precision ones."
    if weight is not None and weight.dtype != tensors[key].dtype:
        context.warn(message)


def _check_kind(stepped: Stepped, fields: dict[str, torch.Tensor], key: str) -> None:
    kind = stepped.optimizer.defaults.get("cpu_optimizer_cls") or type(stepped.optimizer)
    is_adam = "Adam" in kind.__name__
    if fields and is_adam != ({"exp_avg", "exp_avg_sq"} <= fields.keys()) and (is_adam or "momentum" in stepped.group):
        raise CheckpointError(
            f"{key!r} was saved by another kind of optimizer than {kind.__name__}: its state is "
            f"{enumerate_some(fields)}. Use the same kind, or leave it out with select=."
        )


def _set_scale(scaler: Any, saved: dict[str, Any]) -> None:
    if not is_a(scaler, "DynamicGradScaler"):
        scaler.load_state_dict(saved)
        return
    # Its own `load_state_dict` moves the scale to a GPU, wherever the scaler is.
    scaler._scale = saved["scale"].to(scaler.scale.device, copy=True)
    scaler._growth_tracker, scaler._hysteresis_tracker = saved["growth_tracker"], saved["hysteresis_tracker"]
