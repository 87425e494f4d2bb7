"""What saving and loading the optimizers of a Megatron model have in common."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckpt.core.errors import CheckpointError
from ckpt.interop.megatron.state.classes import listed
from ckpt.interop.megatron.state.model import MegatronModels
from ckpt.interop.megatron.state.named import Named, named_parameters
from ckpt.interop.megatron.state.stepped import Stepped, links_of, stepped_by, unchained
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext


class Optimizers:
    """One optimizer or several, as their unchained parts."""

    def __init__(self, obj: Any, context: StateContext) -> None:
        self._links = [link for optimizer in listed(obj) for link in links_of(optimizer)]
        self.parts = [part for link in self._links for part in unchained(link)]
        self._models = context.shared(MegatronModels).by_path

    def _named(self, parameters: dict[int, Named]) -> Iterator[tuple[Stepped, Named]]:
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
