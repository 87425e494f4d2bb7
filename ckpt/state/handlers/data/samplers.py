"""A loader's samplers, and what in them decides the order of a pass."""

from __future__ import annotations

import copy
from typing import Any

from torch.utils import data

from ckpt.state.handlers.data.generators import is_generator
from ckpt.state.sampler import ElasticSampler
from ckpt.state.tree import is_stateful

_SHUFFLING = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)


class Samplers:
    """The sampler that a loader asks for the indices of a batch, and the samplers that it wraps."""

    def __init__(self, loader: Any) -> None:
        self.outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._all = [self.outer]
        for sampler in self._all:
            wrapped = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
            wrapped.append(getattr(getattr(sampler, "dataset", None), "_sampler", None))  # As Lightning wraps one.
            self._all += [one for one in wrapped if one is not None and not any(one is seen for seen in self._all)]
        self.inner = self._all[-1]
        self.stateful: Any = next(filter(is_stateful, self._all), None)
        self.unbatched = next((sampler for sampler in self._all if not _only_batches(sampler)), self.inner)
        """The outermost sampler that does more than cut another's indices into batches."""
        self.elastic = self.unbatched if isinstance(self.unbatched, ElasticSampler) else None
        attributes = [value for sampler in self._all for value in getattr(sampler, "__dict__", {}).values()]
        self.generators = list(dict.fromkeys(filter(is_generator, [loader.generator, *attributes])))

    @property
    def forget_their_order(self) -> bool:
        """Whether one of torch's random samplers makes the order, of which no state is kept."""
        return isinstance(self.inner, _SHUFFLING) and self.stateful is None

    @property
    def are_torchs(self) -> bool:
        return all(type(sampler).__module__.startswith(("torch.", "builtins")) for sampler in self._all)

    def state_before_pass(self) -> Any:
        """The state from which the sampler gives its next pass, or None if it has no state."""
        if isinstance(self.stateful, ElasticSampler):
            iter(ahead := copy.copy(self.stateful))  # It leaves a finished pass only when the next one begins.
            return ahead.state_dict()
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())

    def epochs(self) -> list[int | None]:
        epochs = (getattr(sampler, "epoch", None) for sampler in self._all)
        return [int(epoch) if epoch is not None and hasattr(epoch, "__index__") else None for epoch in epochs]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, epoch in zip(self._all, epochs, strict=True):
            if epoch is None or isinstance(sampler, ElasticSampler):  # Its epoch follows from its state.
                continue
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            elif not isinstance(getattr(type(sampler), "epoch", None), property):
                sampler.epoch = epoch

    def settings(self) -> dict[str, object]:
        """What must be as it was for a saved position to mean the same."""
        found: dict[str, object] = {
            "the sampler": " of ".join(type(sampler).__name__ for sampler in self._all),
            "the number of generators": len(self.generators),
        }
        names = ["batch_size", "drop_last", "num_replicas", "rank", "shuffle", "replacement"]
        # Another sampler may change these as it goes.
        names += ["seed", "num_samples"] if self.are_torchs or self.elastic is not None else []
        for name in names:
            values = (getattr(sampler, name, None) for sampler in self._all)
            found[f"the sampler's {name}"] = next((value for value in values if type(value) in (int, bool)), None)
        return found


def _only_batches(sampler: object) -> bool:
    return isinstance(sampler, data.BatchSampler) and type(sampler).__iter__.__module__.startswith(
        ("torch.", "torchdata.")
    )
