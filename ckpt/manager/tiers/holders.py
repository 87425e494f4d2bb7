"""Which ranks form a node, and which of them have a step's files. Rank 0 works it out, and tells each its own part."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ckpt.core.manifest import StoredFile

Nodes = dict[int, list[int]]
"""Each node's ranks, by its leader."""


class Share(NamedTuple):
    """One rank's part of a step's files: those that it wrote, and those that it is to show the other nodes."""

    own: list[StoredFile]
    to_post: list[StoredFile]


def group_by_node(identities: Sequence[str]) -> list[Nodes | None]:
    """What each rank is told: rank 0 all nodes, another leader that it is one too, and any other rank nothing."""
    members: dict[str, list[int]] = {}
    for rank, identity in enumerate(identities):
        members.setdefault(identity, []).append(rank)
    nodes = {ranks[0]: ranks for ranks in members.values()}
    others: list[Nodes | None] = [{0: [], rank: []} if rank in nodes else None for rank in range(1, len(identities))]
    return [nodes, *others]


def find_holders(
    files: Sequence[StoredFile], nodes: Nodes, sizes: Sequence[Mapping[str, int]], local_name: Callable[[str], str]
) -> dict[str, Sequence[int]]:
    """The ranks whose node has each file whole. `sizes` is, by rank, what each leader has found on its disk."""
    ranks_with: dict[tuple[str, int], list[int]] = {}
    for leader, members in nodes.items():
        for listed in sizes[leader].items():
            ranks_with.setdefault(listed, []).extend(members)
    found = {file.name: ranks_with.get((local_name(file.name), file.size)) for file in files}
    return {name: tuple(sorted(ranks)) for name, ranks in found.items() if ranks}


def shares_of(files: Sequence[StoredFile], size: int, holders: Mapping[str, Sequence[int]] | None) -> list[Share]:
    """Each rank's share. With `holders`, a file's first holder is to post it, unless the file has tensors alone."""
    shares = [Share([], []) for _ in range(size)]
    for file in files:
        if file.rank < size:
            shares[file.rank].own.append(file)
        if holders and (file.role != "tensors" or file.has_values):
            shares[holders[file.name][0]].to_post.append(file)
    return shares
