"""Makes the weights of a map from tensors that arrive one after another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from ckpt.core.box import Box
from ckpt.core.weight_map import MappedWeight, Result, Segment, WeightMap


class Assembler:
    """Holds a tensor until every weight that it is a part of is complete, so that no part of one is ever given out."""

    def __init__(self, weights: WeightMap) -> None:
        self._weights = weights
        self._lacking = {name: weight.origins() for name, weight in weights.items()}
        self._users: dict[str, dict[str, None]] = {}
        for name, origins in self._lacking.items():
            for origin in origins:
                self._users.setdefault(origin, {})[name] = None
        self._held: dict[str, torch.Tensor] = {}

    def add(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """The weights that this tensor completes."""
        self._held[name], results = tensor, dict[object, Mapping[str, torch.Tensor]]()
        for user in list(self._users.get(name, ())):
            self._lacking[user].discard(name)
            if not self._lacking[user]:
                yield user, self._whole(self._weights[user], results)
                for origin in self._weights[user].origins():
                    del self._users[origin][user]
        self._held = {origin: held for origin, held in self._held.items() if self._users.get(origin)}

    def _whole(self, weight: MappedWeight, results: dict[object, Mapping[str, torch.Tensor]]) -> torch.Tensor:
        def part(segment: Segment) -> torch.Tensor:
            if isinstance(source := segment.source, Result):
                if source.function not in results:
                    results[source.function] = source.function(
                        {n: self._whole(w, results) for n, w in source.inputs.items()}
                    )
                data = results[source.function][source.name]
            else:
                data = self._held[str(source)]
            return segment.as_weight(data[segment.at.slices(Box.whole(data.shape))])

        first, *others = parts = [part(segment) for segment in weight.segments]
        if not others:
            return first.contiguous()
        whole = first.new_empty(weight.shape)
        for segment, data in zip(weight.segments, parts, strict=True):
            whole[segment.box.slices(Box.whole(weight.shape))] = data
        return whole
