"""DCP takes every dict apart. These are the ones that ckpt keeps whole: parameter groups, and a scheduler's state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ckpt.strategies.torch_dist.metadata import DcpPath, Item

_GROUPS = "param_groups"
_MOST_EMPTY_ITEMS = 4096


def nest_flat_optimizers(items: Mapping[str, Item]) -> dict[str, Item]:
    """Undo `flatten_optimizer_state_dict`, which names items `state.<parameter>.<field>` and likewise the groups."""
    optimizers = {item.path[:-1] for item in items.values() if str(item.path[-1]).startswith(f"{_GROUPS}.")}
    nested = dict(items)
    for key, item in items.items():
        part, _, rest = str(item.path[-1]).partition(".")
        if item.path[:-1] in optimizers and part in ("state", _GROUPS) and "." in rest:
            nested[key] = item._replace(path=(*item.path[:-1], part, *rest.rsplit(".", 1)))
    return nested


def find_wholes(items: Mapping[str, Item]) -> dict[str, DcpPath]:
    """For each item that is a part of such a dict, the path of the whole."""
    paths = [item.path for item in items.values()]
    roots = {path[:-1] for path in paths if path[-1] in ("_last_lr", "base_lrs")}
    roots |= {path[:-2] for path in paths if path[-2:] in (("_last_lr", 0), ("base_lrs", 0))}  # Rates as tensors.
    roots |= {path[:-2] for path in paths if path[-3:-2] == (_GROUPS,) and path[-1] in ("params", "lr")}
    # A dict that also holds weights is the caller's own, and only happens to use one of those names.
    for item in items.values():
        if any(size > 1 for size in item.shape):
            roots -= {item.path[:n] for n in range(len(item.path))}
    wholes = {}
    for key, item in items.items():
        if root := next((item.path[:n] for n in range(1, len(item.path)) if item.path[:n] in roots), None):
            wholes[key] = root
    return wholes


def join(root: DcpPath, parts: Iterable[tuple[DcpPath, Any]]) -> Any:
    """The whole at `root`, from the paths and the values of its parts. Raises ValueError if they make up none."""
    tree: dict[Any, Any] = _Node()
    for path, value in parts:
        node = tree
        for name in path[len(root) : -1]:
            node = node.setdefault(name, _Node())
        node[path[-1]] = value
    if _empty_items(tree) > _MOST_EMPTY_ITEMS:
        raise ValueError(f"the lists in {root!r} skip more than {_MOST_EMPTY_ITEMS} positions")
    whole = _built(tree, root[-1])
    return _groups(whole) if root[-1] == _GROUPS and isinstance(whole, dict) else whole


class _Node(dict[Any, Any]):
    """A container that DCP took apart, as opposed to a value that it stored."""


def _empty_items(node: Any) -> int:
    """How many positions the lists skip. A few bytes can name a position that would fill the memory with them."""
    if not isinstance(node, _Node):
        return 0
    skipped = max(node) + 1 - len(node) if all(type(inner) is int for inner in node) else 0
    return max(skipped, 0) + sum(map(_empty_items, node.values()))


def _built(node: Any, name: str | int) -> Any:
    if not isinstance(node, _Node):
        return node
    items = {inner: _built(item, inner) for inner, item in node.items()}
    if all(type(inner) is int for inner in items):
        return [items.get(position, {}) for position in range(max(items) + 1)]  # DCP stores nothing for an empty dict.
    # DCP makes strings of MultiStepLR's steps, with which the rate would never fall.
    if name == "milestones" and all(step.isdecimal() for step in items):
        return Counter({int(step): count for step, count in items.items()})
    # LambdaLR keeps an empty dict for each functools.partial, such as transformers uses, and cannot load without.
    if {inner for inner in items if not inner.startswith("_")} - {"verbose"} == {"base_lrs", "last_epoch"}:
        items["lr_lambdas"] = [{} for _ in items["base_lrs"]]
    return items


def _groups(settings_of: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for parameter, settings in settings_of.items():
        groups.setdefault(repr(sorted(settings.items())), {**settings, "params": []})["params"].append(parameter)
    return list(groups.values())
