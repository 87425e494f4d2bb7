"""Choosing and grouping a checkpoint's keys. Nothing here imports torch, so the listings can use it."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from ckpt.core.manifest import Manifest, Path

GROUPS = "param_groups"
_OPTIMIZER_PARTS = (GROUPS, "state", "local_state", "rest", "own")
_MEGATRON_FIELDS = ("exp_avg", "exp_avg_sq", "fp32_param", "momentum_buffer", "param")
"""Megatron puts these before the parameter's name, where torch puts a field after it."""


def matches(key: str, pattern: str | None) -> bool:
    """Whether the glob names the key, or a branch that the key is in. None matches every key."""
    return pattern is None or fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")


def keys_of(manifest: Manifest) -> list[str]:
    return [*manifest.tensors, *manifest.values]


def optimizer_keys(manifest: Manifest) -> set[str]:
    """The keys under "optimizer", and those of any other optimizer, which is known by its `param_groups`."""
    keys = keys_of(manifest)
    owners = {f".{key}.".partition(f".{GROUPS}.")[0] for key in keys if f".{GROUPS}." in f".{key}."}
    prefixes = [".optimizer.", *(f"{owner}." for owner in owners if owner)]
    prefixes += [f".{part}." for part in _OPTIMIZER_PARTS if "" in owners]
    starts = tuple(prefixes)
    return {key for key in keys if f".{key}.".startswith(starts)}


def optimizer_fields(manifest: Manifest) -> dict[str, str]:
    """For each key of a parameter's state, the name of its field in all parameters, as `optimizer.state.*.exp_avg`."""
    entries = ((key, manifest.tensors.get(key) or manifest.values[key]) for key in optimizer_keys(manifest))
    return {key: field for key, entry in entries if (field := _field(key, entry.path))}


def _field(key: str, path: Path) -> str | None:
    owner, found, rest = f".{key}".partition(".local_state.")
    if found:
        return f"{owner}.local_state.*"[1:]
    owner, found, rest = f".{key}".partition(f".{GROUPS}.")
    if "." in rest and not is_number(rest.partition(".")[0]):  # torchtitan has a group for each parameter's name.
        return f"{owner}.{GROUPS}.*.{rest.rpartition('.')[2]}"[1:]
    owner, found, rest = f".{key}".partition(".state.")
    if not found or "." not in rest:
        return None
    first, last = rest.partition(".")[0], rest.rpartition(".")[2]
    if first in _MEGATRON_FIELDS and last not in (*_MEGATRON_FIELDS, "step"):
        return f"{owner}.state.{first}.*"[1:]
    # A parameter's name has dots, and so may a field, as in "exp_avg.codes". The path knows where one ends.
    below = path[path.index("state") + 2 :] if "state" in path else ()
    field = ".".join(map(str, below))
    return f"{owner}.state.*.{field if below and key.endswith(f'.{field}') else last}"[1:]


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 10


def spans(numbers: Iterable[str]) -> str:
    """Numbers in the notation of a shell, as `{0..11,14}`."""
    found: list[list[int]] = []
    for number in sorted(map(int, numbers)):
        if found and found[-1][1] == number - 1:
            found[-1][1] = number
        else:
            found.append([number, number])
    return "{" + ",".join(f"{a}..{b}" if b > a else str(a) for a, b in found) + "}"
