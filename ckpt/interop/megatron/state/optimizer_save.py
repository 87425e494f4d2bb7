"""Lays an optimizer's state out like the weights."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator

import torch

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Path
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE
from ckpt.interop.megatron.state.classes import is_a
from ckpt.interop.megatron.state.named import Named
from ckpt.interop.megatron.state.optimizers import Optimizers
from ckpt.interop.megatron.state.own_state import read_state
from ckpt.interop.megatron.state.pieces import PASS_ITS_DICT
from ckpt.interop.megatron.state.settings import settings_of
from ckpt.interop.megatron.state.stepped import fields_of, keeps_own_state
from ckpt.interop.megatron.state.streams import has_stages
from ckpt.state.live import StateContext
from ckpt.state.tree import Placed, Whole

_Kinds = dict[tuple[Path, str], dict[str, str]]
"""For a model's path and a key, the dtype of each field of the state."""


class OptimizerSave(Optimizers):
    def export(self, context: StateContext) -> Placed:
        path, items, steps = context.path, list[tuple[Path, object]](), set()
        parameters = self._parameters(None)
        held = list(self._named(parameters))
        own = {key: fields for part in self.parts if keeps_own_state(part) for key, fields in read_state(part).items()}
        kinds: _Kinds = {}
        with_state = set()
        for stepped, named in held:
            fields = own.get(stepped.parameter) or fields_of(stepped)
            if (step := fields.pop("step", None)) is not None:
                steps.add(int(step))
            for field, tensor in fields.items():
                if tensor is None:
                    continue
                if not isinstance(tensor, torch.Tensor) or tensor.shape != stepped.tensor.shape:
                    raise CheckpointError(
                        f"The {field!r} of {named.key!r} is not shaped like its weight. {PASS_ITS_DICT}"
                    )
                with_state.add(id(stepped.parameter))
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
        items += self._frozen_layers(context, parameters, kinds, with_state)
        items += [((*path, "state", "step"), step) for step in steps]
        items.append(((*path, "param_groups"), Whole([settings_of(group) for group in self._groups()])))
        items += [((*path, "grad_scaler"), Whole(scaler.state_dict())) for scaler in self._scalers()[:1]]
        return Placed(items)

    def _frozen_layers(
        self, context: StateContext, parameters: dict[int, Named], kinds: _Kinds, with_state: set[int]
    ) -> Iterator[tuple[Path, object]]:
        """In a stack of which any rank trains a layer, the frozen ones get zeros, and their weights as masters."""
        frozen = [
            named
            for named in parameters.values()
            if not (named.parameter.requires_grad or hasattr(named.parameter, "main_grad"))
            and id(named.parameter) not in with_state
        ]
        # Every stage has one of Megatron's optimizers, but one with nothing to train cannot build one of torch's.
        if has_stages() and not context.is_trial and all(is_a(link, "MegatronOptimizer") for link in self._links):
            kinds = context.decide("comparing frozen layers", kinds, lambda each: dict(ChainMap(*each)))
        for named in frozen:
            for field, name in kinds.get((named.model, named.key), {}).items():
                weight, dtype = named.parameter.detach(), TORCH_DTYPE[name]
                zeros = torch.zeros((), dtype=dtype, device="cpu").expand(weight.shape)
                pieces = named.pieces(weight.to("cpu", dtype) if field == "param" else zeros)
                yield from (((*context.path, "state", field, piece.key), piece.local()) for piece in pieces)
