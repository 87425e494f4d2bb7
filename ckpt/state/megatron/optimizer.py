"""The optimizer of a Megatron model. Its state is laid out like the weights, so it loads into any layout and kind."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Path
from ckpt.core.memory import TORCH_DTYPE
from ckpt.state.adapters import Adapter, Restore
from ckpt.state.megatron.classes import is_a
from ckpt.state.megatron.leaves import saved_key
from ckpt.state.megatron.masters import Masters
from ckpt.state.megatron.model import ModelAdapter
from ckpt.state.megatron.pieces import Piece, pieces_like
from ckpt.state.megatron.settings import SavedSettings, settings_of
from ckpt.state.parameters import FlatRange
from ckpt.state.tree import Placed, Whole

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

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


class OptimizerAdapter(Adapter):
    """Stored as Megatron names it, `state.<field>.<key>`, with the masters as the field "param"."""

    def __init__(
        self, optimizers: Sequence[Any], models: Callable[[], Mapping[Path, ModelAdapter]], masters: Masters
    ) -> None:
        self.parts = [part for optimizer in optimizers for part in _unchained(optimizer)]
        self._models, self._masters = models, masters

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

    def prepare(self, target: Target, place: Place) -> Restore:
        saved = SavedSettings(target, place)
        if not saved.found:
            target.missing.append(place.key)
            return lambda: None
        groups = saved.match(self._groups()) if target.child(place, "param_groups").chosen else []
        scalers = self._scalers() if target.child(place, "grad_scaler").chosen else []
        if not saved.grad_scaler and any(scaler.state_dict() for scaler in scalers):
            target.warnings.append("The checkpoint holds no loss scale, so the grad scaler was left as it is.")
        states = list(self._allocate(target, place)) if target.child(place, "state").chosen else []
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

    def _allocate(self, target: Target, place: Place) -> Iterator[tuple[_Stepped, dict[str, torch.Tensor]]]:
        tensors, saved, untrained = target.saved.manifest.tensors, _saved_fields(target, place), []
        for stepped, leaf, model_path in self._with_leaves(target):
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
                    self._masters.loaded.add(id(tensor))
                else:
                    _pass_over_master(target, first, key)
                    continue
                for piece in pieces_like(leaf, tensor, stepped.held):
                    piece.want(target, _key_like(key, first, piece))
            if stepped.is_master and id(stepped.tensor) not in self._masters.loaded:
                self._take_weight_as_master(target, stepped, leaf, model_path)
            if not fields and any(name not in _MASTER_FIELDS for name in next(iter(saved.values()), ())):
                untrained.append(first)
            _check_kind(stepped, fields, place.key)
            yield stepped, fields
        if untrained:
            listed = enumerate_some(dict.fromkeys(untrained))
            target.warnings.append(f"The saved optimizer did not train {listed}, so no state was loaded for them.")

    def _take_weight_as_master(self, target: Target, stepped: _Stepped, leaf: Any, model_path: Path) -> None:
        """An fp32 run saves no masters. Its weights serve as such, and the loaded ones would be rounded."""
        pieces = list(pieces_like(leaf, stepped.tensor, stepped.held))
        keys = [saved_key(target, model_path, piece.key) for piece in pieces]
        if all(key in target.saved.manifest.tensors for key in keys):
            self._masters.loaded.add(id(stepped.tensor))
            for piece, key in zip(pieces, keys, strict=True):
                piece.want(target, key)

    def _with_leaves(self, target: Target | None) -> Iterator[tuple[_Stepped, Any, Path]]:
        """Each stepped tensor with its parameter's leaf, and the path of the model that has it."""
        states = [(state, path) for path, model in self._models().items() for state in model.states(target)]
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
            for path, model in self._models().items()
            for state in model.states()
            for leaf in state.values()
            if isinstance(getattr(leaf, "data", None), torch.nn.Parameter)
            and not (leaf.data.requires_grad or id(leaf.data) in stepped)
        }

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def _scalers(self) -> list[Any]:
        return [part.grad_scaler for part in self.parts if getattr(part, "grad_scaler", None)]


def _unchained(optimizer: Any) -> list[Any]:
    if is_a(optimizer, "ChainedOptimizer"):
        return [part for link in optimizer.chained_optimizers for part in _unchained(link)]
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


def _saved_fields(target: Target, place: Place) -> dict[str, dict[str, str]]:
    """For each of Megatron's keys, the saved key of each field."""
    pattern = re.compile(rf"(?:chained_\d+\.)?{re.escape(place.key)}\.state\.([^.]+)\.(.+)")
    fields: dict[str, dict[str, str]] = {}
    for key in target.saved.manifest.tensors:
        if match := pattern.fullmatch(key):
            fields.setdefault(match[2], {})[match[1]] = key
    return fields


def _key_like(key: str, first: str, piece: Piece) -> str:
    return key.removesuffix(first) + piece.key


def _pass_over_master(target: Target, name: str, key: str) -> None:
    """An fp32 model has no use for masters, and loses nothing by that unless the saved weights were rounded."""
    tensors = target.saved.manifest.tensors
    target.claimed.add(key)
    weight = tensors.get(f"model.{name}") or tensors.get(name)
    message = "This optimizer keeps no master weights, so it goes on from the saved low-precision ones."
    if weight is not None and weight.dtype != tensors[key].dtype and message not in target.warnings:
        target.warnings.append(message)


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
