"""Which rank keeps a copy of which other rank's files. It is plain data, without I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckpt.manager.tiers.holders import Nodes


def failure_domains(nodes: Nodes, hosts: Sequence[str]) -> list[list[int]]:
    """The ranks that are lost together: those of a host, which may have several folders. On one host, of a folder."""
    by_host: dict[str, list[int]] = {}
    for leader, members in nodes.items():
        by_host.setdefault(hosts[leader], []).extend(members)
    return list((by_host if len(by_host) > 1 else nodes).values())


def receivers_of(domains: Sequence[Sequence[int]], copies: int) -> Mapping[int, Sequence[int]]:
    """For each rank, those that get its files: the rank in the same place in each of the next domains of a ring."""
    distances = range(1, min(copies, len(domains) - 1) + 1)
    return {
        rank: [(other := domains[(number + distance) % len(domains)])[place % len(other)] for distance in distances]
        for number, members in enumerate(domains)
        for place, rank in enumerate(members)
    }
