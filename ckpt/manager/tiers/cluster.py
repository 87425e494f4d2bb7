"""Finds out which ranks form a node, and which keep copies of each other's files."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import secrets
import socket
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckpt.core.errors import CheckpointError, CheckpointWarning
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.steps import IDENTITY
from ckpt.manager.tiers.holders import Nodes, group_by_node
from ckpt.manager.tiers.local_tier import LocalTier
from ckpt.manager.tiers.ring import failure_domains, receivers_of
from ckpt.storage import Storage

log = logging.getLogger("ckpt")


class Cluster(NamedTuple):
    """A job's nodes, and where their peer copies go."""

    nodes: Nodes
    """Only rank 0 knows them all. Any other rank knows of no leader but rank 0 and itself."""
    copies: int
    """How many other nodes get each file."""
    receivers: Mapping[int, Sequence[int]]
    """On rank 0, the ranks that get each rank's files."""


def find_cluster(local: Storage, root: Storage, settings: LocalTier, ranks: Coordinator) -> Cluster:
    wanted, receivers = settings.peer_copies, dict[int, Sequence[int]]()

    def decide(reports: list[tuple[str, str, str]]) -> tuple[int, list[Nodes | None]]:
        identities, hosts, theirs = zip(*reports, strict=True)
        if other := next((rank for rank, own in enumerate(theirs) if own != theirs[0]), 0):
            raise CheckpointError(f"Rank 0 has {theirs[0]}, and rank {other} {theirs[other]}. Give all ranks the same.")
        known = group_by_node(identities)
        receivers.update(receivers_of(failure_domains(known[0] or {}, hosts), wanted))
        if receivers[0] and len(set(hosts)) == 1:
            log.warning("All nodes are on the host %s, so peer copies do not protect against its loss.", hosts[0])
        return len(receivers[0]), known

    report = _identity(local, root), socket.gethostname(), f"peer_copies={wanted}, upload_every={settings.upload_every}"
    copies, nodes = ranks.scatter("finding the nodes", report, decide)
    if copies < wanted:
        outcome = (
            f"has {copies + 1} nodes, so it keeps only {copies} and survives the loss of as many"
            if copies
            else "runs on one node, so it protects nothing: a step is safe from that node's loss only once it is "
            "uploaded. Ranks that see the same local_dir count as one node"
        )
        warnings.warn(f"peer_copies is {wanted}, but this job {outcome}.", CheckpointWarning, stacklevel=2)
    return Cluster(nodes or {0: []}, copies, receivers)


def _identity(storage: Storage, run: Storage) -> str:
    """The name of the node whose folder this is."""
    root = run.url
    try:
        if IDENTITY not in storage.files():
            with contextlib.suppress(FileExistsError):
                data = json.dumps({"id": secrets.token_hex(8), "root": root}).encode()
                storage.put(IDENTITY, data, exclusive=True)
        identity = json.loads(storage.get(IDENTITY))
        name, their_root = str(identity["id"]), identity["root"]
        is_ours = their_root == root or os.path.realpath(str(their_root)) == run.identity()
    except OSError as error:  # A disk that is full or read-only must not keep the job from resuming.
        log.warning("Cannot write to local_dir, so saves will fail until that is mended: %s", error)
        return f"{socket.gethostname()}:{storage.url}"
    except (ValueError, LookupError, TypeError, RecursionError):
        raise CheckpointError(f"{storage.describe(IDENTITY)} is damaged. Delete that file.") from None
    if not is_ours:
        raise CheckpointError(
            f"local_dir {storage.url} belongs to the run {their_root}. Give each run its own. If this is that run, "
            f"which has moved, delete {storage.describe(IDENTITY)}, and that file on every other node."
        )
    return name
