"""The optimizer of a Megatron model. Its state is laid out like the weights, so it loads into any layout and kind."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import torch

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Path
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE
from ckpt.interop.megatron.state.buckets import SavedBuckets, keys_in_buckets, other_layout, prefix_of
from ckpt.interop.megatron.state.classes import is_a, listed
from ckpt.interop.megatron.state.leaves import saved_key
from ckpt.interop.megatron.state.masters import Masters
from ckpt.interop.megatron.state.model import MegatronModels
from ckpt.interop.megatron.state.named import Named, named_parameters
from ckpt.interop.megatron.state.own_state import joined_master, read_state, write_state
from ckpt.interop.megatron.state.settings import SavedSettings, settings_of
from ckpt.interop.megatron.state.stepped import (
    Stepped,
    fields_of,
    keeps_own_state,
    links_of,
    set_state,
    stepped_by,
    unchained,
)
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import Placed, Whole

_MASTER_FIELDS = ("param", "fp32_param", "master_param")
_SAMPLES, _SAMPLE_SIZE = 8, 256
_OWN_DICT = "Pass optimizer.sharded_state_dict(...) in place of the optimizer."

_Kinds = dict[tuple[Path, str], dict[str, str]]
"""For a model's path and a key, the dtype of each field of the state."""


class MegatronOptimizerHandler:
    """Stores `state.<field>.<key>` as Megatron does, with the masters as the field "param"."""

    def matches(self, obj: Any, context: StateContext) -> bool:
        optimizers = listed(obj)
        return bool(optimizers) and all(is_a(o, "MegatronOptimizer") or _steps_a_model(o, context) for o in optimizers)

    def export(self, obj: Any, context: StateContext) -> Placed:
        return _MegatronOptimizers(obj, context).export(context)

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        return _MegatronOptimizers(obj, context).prepare(context)


class _MegatronOptimizers:
    """One optimizer or several, as their unchained parts."""

    def __init__(self, obj: Any, context: StateContext) -> None:
        self._links = [link for optimizer in listed(obj) for link in links_of(optimizer)]
        self.parts = [part for link in self._links for part in unchained(link)]
        self._models, self._masters = context.shared(MegatronModels).by_path, context.shared(Masters.of_state)
        self._remainders: list[tuple[torch.Tensor, torch.Tensor]] = []

    def export(self, context: StateContext) -> Placed:
        path, items, steps = context.path, list[tuple[Path, object]](), set()
        own = {key: fields for part in self.parts if keeps_own_state(part) for key, fields in read_state(part).items()}
        kinds: _Kinds = {}
        for stepped, named in self._named(None):
            fields = own.get(stepped.parameter) or fields_of(stepped)
            if (step := fields.pop("step", None)) is not None:
                steps.add(int(step))
            for field, tensor in fields.items():
                if tensor is None:
                    continue
                if not isinstance(tensor, torch.Tensor) or tensor.shape != stepped.tensor.shape:
                    raise CheckpointError(f"The {field!r} of {named.key!r} is not shaped like its weight. {_OWN_DICT}")
                if named.is_stacked:
                    kinds.setdefault((named.model, named.key), {})[field] = DTYPE_NAME[tensor.dtype]
                # Copies on other stages or tensor-parallel ranks may be cut into other ranges than the main one.
                if stepped.held is None or not named.is_copy:
                    pieces = named.pieces(tensor, stepped.held)
                    items += [((*path, "state", field, piece.key), piece.local()) for piece in pieces]
        if len(steps) > 1:
            raise CheckpointError(
                f"The optimizer has stepped its parameters {enumerate_some(sorted(steps))} times, and Megatron's "
                "layout has one count for all. Give every parameter a gradient in every step, if only of zeros."
            )
        items += self._frozen_layers(context, kinds)
        items += [((*path, "state", "step"), step) for step in steps]
        items.append(((*path, "param_groups"), Whole([settings_of(group) for group in self._groups()])))
        items += [((*path, "grad_scaler"), Whole(scaler.state_dict())) for scaler in self._scalers()[:1]]
        return Placed(items)

    def _frozen_layers(self, context: StateContext, kinds: _Kinds) -> Iterator[tuple[Path, object]]:
        """In a stack of which any rank trains a layer, the frozen ones get the state of a fresh optimizer."""
        stepped = {id(one.parameter) for part in self.parts for one in stepped_by(part)}
        frozen = [
            n for n in self._parameters(None).values() if not (n.parameter.requires_grad or id(n.parameter) in stepped)
        ]
        # Every rank has one of Megatron's optimizers, but a stage with nothing to train cannot build one of torch's.
        if not context.is_trial and all(is_a(link, "MegatronOptimizer") for link in self._links):
            kinds = context.decide("comparing frozen layers", kinds, lambda each: dict(ChainMap(*each)))
        for named in frozen:
            for field, name in kinds.get((named.model, named.key), {}).items():
                weight, dtype = named.parameter.detach(), TORCH_DTYPE[name]
                zeros = torch.zeros((), dtype=dtype, device="cpu").expand(weight.shape)
                pieces = named.pieces(weight.to("cpu", dtype) if field == "param" else zeros)
                yield from (((*context.path, "state", field, piece.key), piece.local()) for piece in pieces)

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
        held = list(self._named(context))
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
            if not fields and any(name not in _MASTER_FIELDS for name in next(iter(saved.values()), ())):
                untrained.append(first)
            _check_kind(stepped, fields, context.key)
            yield (
                stepped,
                fields | ({"param": stepped.tensor} if is_own and self._masters.is_loaded(stepped.tensor) else {}),
            )
        if untrained:
            names = enumerate_some(dict.fromkeys(untrained))
            context.warn(f"The saved optimizer did not train {names}, so no state was loaded for them.")

    def _want_remainders(
        self, context: LoadContext, stepped: Stepped, named: Named, buckets: SavedBuckets | None, key: str, first: str
    ) -> None:
        """With `store_param_remainders`, Megatron saves only what a master's bits differ by from its bf16 weight's."""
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

    def _named(self, context: LoadContext | None) -> Iterator[tuple[Stepped, Named]]:
        parameters = self._parameters(context)
        for stepped in (stepped for part in self.parts for stepped in stepped_by(part)):
            if id(stepped.parameter) not in parameters:
                raise CheckpointError(
                    f"The optimizer has a parameter of shape {tuple(stepped.parameter.shape)} that no Megatron "
                    "model in the state holds, so it has no name. Put the model's chunks in the same state."
                )
            yield stepped, parameters[id(stepped.parameter)]

    def _parameters(self, context: LoadContext | None) -> dict[int, Named]:
        return {
            id(named.parameter): named
            for path, model in self._models.items()
            for chunk, state in zip(model.chunks, model.states(context), strict=True)
            for named in named_parameters(chunk, state, path)
        }

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def _scalers(self) -> list[Any]:
        return [part.grad_scaler for part in self.parts if getattr(part, "grad_scaler", None)]


def _steps_a_model(optimizer: object, context: StateContext) -> bool:
    """Whether it is a plain torch optimizer of a Megatron model in the state."""
    if not isinstance(optimizer, torch.optim.Optimizer) or not (models := context.shared(MegatronModels).by_path):
        return False
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return any(id(p) in own for model in models.values() for chunk in model.chunks for p in chunk.parameters())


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
    """Another layout may have buckets of the same sizes. So some saved masters are compared with the saved weights."""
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
