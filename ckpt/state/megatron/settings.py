"""What a Megatron optimizer has besides tensors: its groups' settings, its step count and its loss scale."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path, TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.state.tree import items_of

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

Group = dict[str, Any]

_IDENTITY = ("wd_mult", "lr_mult", "is_decoupled_lr")
_EXPERTS = "is_expert_parallel"  # Experts have groups of their own only if they are spread over ranks.


def settings_of(group: Group) -> Group:
    return {name: item for name, item in group.items() if name not in ("params", "param_names", "step")}


class SavedSettings:
    """Found by name anywhere under the optimizer's place, since each of Megatron's optimizers nests them otherwise."""

    def __init__(self, target: Target, place: Place) -> None:
        self._target, self._place = target, place
        manifest = target.saved.manifest
        if any(f"{place.key}.distributed.dp_group_idx" in key for key in (*manifest.values, *manifest.tensors)):
            raise CheckpointError(
                f"{place.key!r} was saved in one of Megatron's formats that depend on the layout. Load it into "
                "optimizer.sharded_state_dict(..., is_loading=True) with that format, or leave it out with select=."
            )
        self._keys = [
            key
            for key in target.saved.keys_under(place.path)
            if key in manifest.values or _is_setting(manifest.tensors[key].path[len(place.path) :])
        ]
        target.claimed.update(self._keys)
        groups_at = target.child(place, "param_groups")
        self._savers = target.savers_of(groups_at) if target.has_value(groups_at) else [0]
        self._tree = self._tree_of(self._savers[0])
        self.found = next(_named(self._tree, "param_groups"), None) is not None
        self.grad_scaler = next(_named(self._tree, "grad_scaler"), None)

    def step(self) -> int | None:
        steps = {int(step) for step in _named(self._tree, "step", "common_step") if step is not None}
        entry = self._target.saved.manifest.values.get(key := f"{self._place.key}.state.step")
        if entry is not None and entry.per_rank:
            steps |= {self._target.checkpoint.value(key, rank) for rank in entry.holders}
        if len(steps) > 1:
            raise CheckpointError(
                f"{self._place.key!r} was saved with the step counts {sorted(steps)}, and Megatron's layout has one "
                "for all. Leave it out with select=."
            )
        return next(iter(steps), None)

    def match(self, groups: Sequence[Group]) -> list[tuple[Group, Group]]:
        """Each group with the settings that it takes. Pipeline stages may have saved different groups."""
        sources: dict[int, Group] = {}
        for number, rank in enumerate(self._savers):
            tree = self._tree_of(rank) if number else self._tree
            saved = [group for listed in _named(tree, "param_groups") for _, group in items_of(listed)]
            for position, group in enumerate(groups):
                if position not in sources and (source := _source(group, groups, saved)) is not None:
                    sources[position] = source
            if len(sources) == len(groups):
                break
        for position, group in enumerate(groups):
            if position not in sources and group["params"]:
                identity = {name: group[name] for name in _IDENTITY if name in group} or f"number {position}"
                raise CheckpointError(
                    f"No one saved parameter group of {self._place.key!r} matches the group {identity}. Group the "
                    "parameters as they were saved, or keep your own settings by selecting only the optimizer's state."
                )
        return [(groups[position], _transferable(source)) for position, source in sources.items()]

    def _tree_of(self, rank: int) -> Any:
        checkpoint, keys = self._target.checkpoint, set(self._keys)
        return self._target.saved.build(
            self._place.path, self._scalar, lambda key: checkpoint.value(key, rank), keys.__contains__
        )

    def _scalar(self, key: str, entry: TensorEntry) -> torch.Tensor:
        return self._target.read_scalar(key, torch.empty(entry.shape, dtype=TORCH_DTYPE[entry.dtype]))


def _is_setting(path: Path) -> bool:
    """Whether a tensor of an optimizer's own sharded state dict is a number, rather than state for a weight."""
    return "common_step" in path or "grad_scaler" in path or "param_groups" in path


def _source(group: Group, groups: Sequence[Group], saved: Sequence[Group]) -> Group | None:
    """Of several groups with the same identity the n-th takes the n-th, unless all had the same settings."""

    def alike(candidates: Sequence[Group], *names: str) -> list[Group]:
        return [other for other in candidates if all(other.get(name) == group.get(name) for name in names)]

    theirs = alike(saved, *_IDENTITY, _EXPERTS) or alike(saved, *_IDENTITY)
    ours = alike(groups, *_IDENTITY, _EXPERTS)
    if len(theirs) == len(ours):
        return next(source for own, source in zip(ours, theirs, strict=True) if own is group)
    return theirs[0] if len({repr(_transferable(source)) for source in theirs}) == 1 else None


def _transferable(group: Group) -> Group:
    return {
        name: item
        for name, item in settings_of(group).items()
        if name not in (_EXPERTS, "capturable", "fused", "foreach")
    }


def _named(tree: Any, *names: str) -> Iterator[Any]:
    for name, item in items_of(tree) if isinstance(tree, dict | list | tuple) else ():
        if name in names:
            yield item
        yield from _named(item, *names)
