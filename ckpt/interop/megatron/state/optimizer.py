"""The optimizer of a Megatron model. Its state is laid out like the weights, so it loads into any layout and kind."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Path
from ckpt.core.memory import TORCH_DTYPE
from ckpt.interop.megatron.state.classes import is_a, listed
from ckpt.interop.megatron.state.leaves import saved_key
from ckpt.interop.megatron.state.masters import Masters
from ckpt.interop.megatron.state.model import MegatronModels
from ckpt.interop.megatron.state.pieces import Piece, pieces_like
from ckpt.interop.megatron.state.settings import SavedSettings, settings_of
from ckpt.state.handler import Restore
from ckpt.state.handlers.parameters import FlatRange
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import Placed, Whole

_MASTER_FIELDS = ("param", "fp32_param")
_OWN_DICT = "Pass optimizer.sharded_state_dict(...) in place of the optimizer."


class _Stepped(NamedTuple):
    """A tensor that a torch optimizer steps: a parameter, its fp32 master, or this rank's range of either."""

    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    tensor: torch.Tensor
    parameter: torch.Tensor
    held: FlatRange | None

    @property
    def is_master(self) -> bool:
        return self.tensor.dtype != self.parameter.dtype


class MegatronOptimizerHandler:
    """Stores `state.<field>.<key>` as Megatron does, with the masters as the field "param"."""

    def matches(self, obj: Any, context: StateContext) -> bool:
        optimizers = listed(obj)
        return bool(optimizers) and all(is_a(o, "MegatronOptimizer") or _steps_a_model(o, context) for o in optimizers)

    def export(self, obj: Any, context: StateContext) -> Placed:
        return _MegatronOptimizers(obj, context).export(context.path)

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        return _MegatronOptimizers(obj, context).prepare(context)


class _MegatronOptimizers:
    """One optimizer or several, as their unchained parts."""

    def __init__(self, obj: Any, context: StateContext) -> None:
        self.parts = [part for optimizer in listed(obj) for part in unchained(optimizer)]
        self._models, self._masters = context.shared(MegatronModels).by_path, context.shared(Masters.of_state)

    def export(self, path: Path) -> Placed:
        items: list[tuple[Path, object]] = []
        steps, held = set(), list(self._with_leaves(None))
        frozen = self._frozen_keys({id(stepped.parameter) for stepped, _, _ in held})
        for stepped, leaf, model_path in held:
            if (model_path, leaf.key) in frozen:
                raise CheckpointError(
                    f"{leaf.key!r} is frozen in some layers only, and Megatron stacks all layers under that key. Give "
                    "each layer keys of its own with hetereogenous_dist_checkpoint=True in the TransformerConfig."
                )
            fields = dict(stepped.optimizer.state.get(stepped.tensor, {}))
            if (step := fields.pop("step", stepped.group.get("step") if fields else None)) is not None:
                steps.add(int(step))
            # Copies on other stages or tensor-parallel ranks may be cut into other ranges than the main one.
            if stepped.held is not None and isinstance(leaf.replica_id, tuple) and any(leaf.replica_id[:2]):
                continue
            for field, tensor in (fields | ({"param": stepped.tensor} if stepped.is_master else {})).items():
                if tensor is None:
                    continue
                if not isinstance(tensor, torch.Tensor) or tensor.shape != stepped.tensor.shape:
                    raise CheckpointError(f"The {field!r} of {leaf.key!r} is not shaped like its weight. {_OWN_DICT}")
                pieces = pieces_like(leaf, tensor, stepped.held)
                items += [((*path, "state", field, piece.key), piece.local()) for piece in pieces]
        if len(steps) > 1:
            raise CheckpointError(
                f"The optimizer has stepped its parameters {enumerate_some(sorted(steps))} times, and Megatron's "
                "layout has one count for all. Give every parameter a gradient in every step, if only of zeros."
            )
        items += [((*path, "state", "step"), step) for step in steps]
        items.append(((*path, "param_groups"), Whole([settings_of(group) for group in self._groups()])))
        items += [((*path, "grad_scaler"), Whole(scaler.state_dict())) for scaler in self._scalers()[:1]]
        return Placed(items)

    def prepare(self, context: LoadContext) -> Restore | None:
        saved = SavedSettings(context)
        if not saved.found:
            context.report_missing()
            return None
        groups = saved.match(self._groups()) if context.child("param_groups").is_selected else []
        scalers = self._scalers() if context.child("grad_scaler").is_selected else []
        if not saved.grad_scaler and any(scaler.state_dict() for scaler in scalers):
            context.warn("The checkpoint holds no loss scale, so the grad scaler was left as it is.")
        states = list(self._allocate(context)) if context.child("state").is_selected else []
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
            for stepped, fields in states:
                _set_state(stepped, fields, step)

        return restore

    def _allocate(self, context: LoadContext) -> Iterator[tuple[_Stepped, dict[str, torch.Tensor]]]:
        tensors, saved, untrained = context.saved.manifest.tensors, _saved_fields(context), []
        for stepped, leaf, model_path in self._with_leaves(context):
            first = next(pieces_like(leaf, leaf.data)).key
            old, fields = stepped.optimizer.state.get(stepped.tensor, {}), {}
            for field, key in saved.get(first, {}).items():
                if field not in _MASTER_FIELDS:
                    dtype, tensor = TORCH_DTYPE[tensors[key].dtype], old.get(field)
                    if not stepped.is_master and dtype.is_floating_point:
                        dtype = stepped.tensor.dtype
                    if not isinstance(tensor, torch.Tensor) or tensor.dtype != dtype:
                        tensor = torch.empty_like(stepped.tensor, dtype=dtype, requires_grad=False)
                    fields[field] = tensor
                elif stepped.is_master:
                    tensor = stepped.tensor
                    self._masters.note_loaded(tensor)
                else:
                    _pass_over_master(context, first, key)
                    continue
                for piece in pieces_like(leaf, tensor, stepped.held):
                    piece.want(context, _key_like(key, first, piece))
            if stepped.is_master and not self._masters.is_loaded(stepped.tensor):
                self._take_weight_as_master(context, stepped, leaf, model_path)
            if not fields and any(name not in _MASTER_FIELDS for name in next(iter(saved.values()), ())):
                untrained.append(first)
            _check_kind(stepped, fields, context.key)
            yield stepped, fields
        if untrained:
            names = enumerate_some(dict.fromkeys(untrained))
            context.warn(f"The saved optimizer did not train {names}, so no state was loaded for them.")

    def _take_weight_as_master(self, context: LoadContext, stepped: _Stepped, leaf: Any, model_path: Path) -> None:
        """Fill a master from the saved weight. An fp32 run saves no masters, and the loaded weight may be rounded."""
        pieces = list(pieces_like(leaf, stepped.tensor, stepped.held))
        keys = [saved_key(context, model_path, piece.key) for piece in pieces]
        if all(key in context.saved.manifest.tensors for key in keys):
            self._masters.note_loaded(stepped.tensor)
            for piece, key in zip(pieces, keys, strict=True):
                piece.want(context, key)

    def _with_leaves(self, context: LoadContext | None) -> Iterator[tuple[_Stepped, Any, Path]]:
        """Each stepped tensor with its parameter's leaf, and the path of the model that has it."""
        states = [(state, path) for path, model in self._models.items() for state in model.states(context)]
        leaves = {id(getattr(leaf, "data", None)): (leaf, path) for state, path in states for leaf in state.values()}
        for part in self.parts:
            for stepped in _stepped_by(part):
                if id(stepped.parameter) not in leaves:
                    raise CheckpointError(
                        f"The optimizer has a parameter of shape {tuple(stepped.parameter.shape)} that no Megatron "
                        "model in the state holds, so it has no name. Put the model's chunks in the same state."
                    )
                yield stepped, *leaves[id(stepped.parameter)]

    def _frozen_keys(self, stepped: set[int]) -> set[tuple[Path, str]]:
        """The keys, each with its model's path, of which this rank holds a part that no optimizer keeps state for."""
        return {
            (path, leaf.key)
            for path, model in self._models.items()
            for state in model.states()
            for leaf in state.values()
            if isinstance(getattr(leaf, "data", None), torch.nn.Parameter)
            and not (leaf.data.requires_grad or id(leaf.data) in stepped)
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


def unchained(optimizer: Any) -> list[Any]:
    if is_a(optimizer, "ChainedOptimizer"):
        return [part for link in optimizer.chained_optimizers for part in unchained(link)]
    return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]


def _stepped_by(part: Any) -> Iterator[_Stepped]:
    inner = part.optimizer if is_a(part, "MegatronOptimizer") else part
    if is_a(inner, "HybridDeviceOptimizer") or (
        inner is not part and getattr(part.config, "use_precision_aware_optimizer", False)
    ):
        raise CheckpointError(f"An offloading or precision-aware optimizer keeps its state to itself. {_OWN_DICT}")
    sources: dict[torch.Tensor, tuple[torch.Tensor, FlatRange | None]] = {}
    if is_a(part, "DistributedOptimizer"):
        models = (*part.model_float16_groups, *part.model_fp32_groups)
        for parameters, shards in zip(
            models, (*part.shard_fp32_from_float16_groups, *part.shard_fp32_groups), strict=True
        ):
            for parameter, shard in zip(parameters, shards, strict=True):
                held = part._get_model_param_range_map(parameter)["param"]
                sources[shard] = parameter, FlatRange(0, held.start, held.size)
    elif is_a(part, "Float16OptimizerWithFloat16Params"):
        for parameters, masters in zip(part.float16_groups, part.fp32_from_float16_groups, strict=True):
            sources |= {master: (parameter, None) for parameter, master in zip(parameters, masters, strict=True)}
    for group in inner.param_groups:
        for tensor in group["params"]:
            yield _Stepped(inner, group, tensor, *sources.get(tensor, (tensor, None)))


def _saved_fields(context: LoadContext) -> dict[str, dict[str, str]]:
    """For each of Megatron's keys, the saved key of each field."""
    pattern = re.compile(rf"(?:chained_\d+\.)?{re.escape(context.key)}\.state\.([^.]+)\.(.+)")
    fields: dict[str, dict[str, str]] = {}
    for key in context.saved.manifest.tensors:
        if match := pattern.fullmatch(key):
            fields.setdefault(match[2], {})[match[1]] = key
    return fields


def _key_like(key: str, first: str, piece: Piece) -> str:
    return key.removesuffix(first) + piece.key


def _pass_over_master(context: LoadContext, name: str, key: str) -> None:
    """Skip a saved master, for which an fp32 model has no use. That is a loss only if the weight was rounded."""
    tensors = context.saved.manifest.tensors
    context.ignore([key])
    weight = tensors.get(f"model.{name}") or tensors.get(name)
    message = "This optimizer keeps no master weights, so it goes on from the saved low-precision ones."
    if weight is not None and weight.dtype != tensors[key].dtype:
        context.warn(message)


def _check_kind(stepped: _Stepped, fields: dict[str, torch.Tensor], key: str) -> None:
    is_adam = "Adam" in type(stepped.optimizer).__name__
    if fields and is_adam != ({"exp_avg", "exp_avg_sq"} <= fields.keys()) and (is_adam or "momentum" in stepped.group):
        raise CheckpointError(
            f"{key!r} was saved by another kind of optimizer than {type(stepped.optimizer).__name__}: its state is "
            f"{enumerate_some(fields)}. Use the same kind, or leave it out with select=."
        )


def _set_scale(scaler: Any, saved: dict[str, Any]) -> None:
    if not is_a(scaler, "DynamicGradScaler"):
        scaler.load_state_dict(saved)
        return
    # Its own `load_state_dict` moves the scale to a GPU, wherever the scaler is.
    scaler._scale = saved["scale"].to(scaler.scale.device, copy=True)
    scaler._growth_tracker, scaler._hysteresis_tracker = saved["growth_tracker"], saved["hysteresis_tracker"]


def _set_state(stepped: _Stepped, fields: dict[str, torch.Tensor], step: int | None) -> None:
    optimizer, group = stepped.optimizer, stepped.group
    if type(optimizer).__name__ == "FusedAdam":  # Apex's and Transformer Engine's count for a whole group.
        if isinstance(group.get("step"), torch.Tensor):
            group["step"].fill_(step or 0)
        else:
            group["step"] = step or 0
    elif fields and step is not None:
        on_device = group.get("capturable") or group.get("fused")
        fields = {"step": torch.tensor(float(step), device=stepped.tensor.device if on_device else "cpu"), **fields}
    if fields:
        optimizer.state[stepped.tensor] = fields
    else:
        optimizer.state.pop(stepped.tensor, None)
