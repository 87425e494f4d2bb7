"""What a Megatron optimizer has besides tensors: its groups' settings, its step count and its loss scale."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path, TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import items_of

Group = dict[str, Any]

_IDENTITY = ("wd_mult", "lr_mult", "is_decoupled_lr")
_EXPERTS = "is_expert_parallel"  # Experts have groups of their own only if they are spread over ranks.
_OFFLOADING = (
    "offload_fraction",
    "cpu_optimizer_cls",
    "gpu_optimizer_cls",
    "param_update_in_fp32",
    "pin_cpu_grads",
    "pin_cpu_params",
    "overlap_cpu_optimizer_d2h_h2d",
)


def settings_of(group: Group) -> Group:
    return {name: item for name, item in group.items() if name not in ("params", "param_names", "step", *_OFFLOADING)}


class SavedSettings:
    """An optimizer's saved settings. They are found by name, since Megatron's optimizers nest them differently."""

    def __init__(self, context: LoadContext, prefixes: Sequence[str]) -> None:
        """In the formats that depend on the layout, each part's settings are objects under one of the `prefixes`."""
        self._context, self._prefixes = context, prefixes
        manifest = context.saved.manifest
        self._keys = [
            key
            for key in context.saved.keys_under(context.path)
            if key in manifest.values or _is_setting(manifest.tensors[key].path[len(context.path) :])
        ]
        context.ignore(self._keys)
        groups_at = context.child("param_groups")
        self._savers = groups_at.savers() if groups_at.has_value() else [0]
        self._tree = self._tree_of(self._savers[0])
        self.found = next(_named(self._tree, "param_groups"), None) is not None
        self.grad_scaler = next(_named(self._tree, "grad_scaler"), None)

    def step(self) -> int | None:
        steps = {int(step) for step in _named(self._tree, "step", "common_step") if step is not None}
        entry = self._context.saved.manifest.values.get(key := f"{self._context.key}.state.step")
        if entry is not None and entry.per_rank:
            steps |= {self._context.peek(key, rank) for rank in entry.holders}
        if len(steps) > 1:
            raise CheckpointError(
                f"{self._context.key!r} was saved with the step counts {sorted(steps)}, and Megatron's layout has one "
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
                    f"No one saved parameter group of {self._context.key!r} matches the group {identity}. Group the "
                    "parameters as they were saved, or keep your own settings by selecting only the optimizer's state."
                )
        return [(groups[position], _transferable(source)) for position, source in sources.items()]

    def _tree_of(self, rank: int) -> Any:
        keys, values = set(self._keys), self._context.saved.manifest.values
        if self._prefixes:
            names = [(f"{at}{name}/shard_0_1", name) for at in self._prefixes for name in ("optimizer", "grad_scaler")]
            return [{name: self._context.peek(key)} for key, name in names if key in values]
        return self._context.saved.build(
            self._context.path, self._scalar, lambda key: self._context.peek(key, rank), keys.__contains__
        )

    def _scalar(self, key: str, entry: TensorEntry) -> torch.Tensor:
        return self._context.read_scalar(key, torch.empty(entry.shape, dtype=TORCH_DTYPE[entry.dtype]))


def _is_setting(path: Path) -> bool:
    """Whether a tensor of an optimizer's own sharded state dict is a number, rather than state for a weight."""
    return "common_step" in path or "grad_scaler" in path or "param_groups" in path


def _source(group: Group, groups: Sequence[Group], saved: Sequence[Group]) -> Group | None:
    """The saved group for this one. Of several with one identity the n-th takes the n-th, unless all were alike."""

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
