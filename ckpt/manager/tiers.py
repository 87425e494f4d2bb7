"""Two tiers: a save commits to each node's own disk, and is uploaded to the shared store from there."""

from __future__ import annotations

import contextlib
import json
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ckpt.core.context import Call, Context
from ckpt.core.errors import CheckpointError, CorruptCheckpointError, enumerate_some
from ckpt.core.manifest import MANIFEST
from ckpt.manager.resume import Opened, Steps, candidates_in
from ckpt.manager.retention import Retention
from ckpt.manager.upload import Upload, Uploader
from ckpt.pipeline.event import Event
from ckpt.pipeline.save import NodeLocal
from ckpt.storage import Storage
from ckpt.storage.run import Run, Step
from ckpt.storage.tiered import TieredStorage
from ckpt.storage.whole_files import committed

_IDENTITY = "local-tier.json"


class _Holdings(NamedTuple):
    """What one node has of each step: its manifest's summary, and the sizes of its files."""

    steps: dict[int, Step]
    sizes: dict[int, dict[str, int]]


class Tiers(Steps):
    """A node is a set of ranks that see the same `local_dir`. Its first rank keeps that folder."""

    def __init__(
        self,
        shared: Run,
        local: Storage,
        context: Context,
        retention: Retention,
        timeout: float,
        announce: Callable[[Event], object],
    ) -> None:
        super().__init__(shared)
        self.local = Run(local, partial=True)
        self._context, self._retention, self._announce = context, retention, announce
        self._tidying = threading.Lock()
        self._newest_local = self._newest_shared = -1
        self._holdings: dict[int, _Holdings] = {}
        self._opened: tuple[Opened, bool] | None = None
        with context.ranks("look at local_dir", timeout) as ranks:
            self._nodes, name = ranks.decide("finding the nodes", self._identity(), _group_by_node)
        self.keepers = tuple(self._nodes)
        self.uploader = Uploader(shared, context, name, timeout, self._uploaded)

    def destination(self, step: int) -> NodeLocal:
        # Saving a step again deletes its files, which an upload may still need. Failures are the save's to raise.
        with contextlib.suppress(CheckpointError):
            self._context.join()
        if step in self.uploader.needed():
            self.uploader.join()
        return NodeLocal(self.local.folder(step), self.keepers, f"step {step} in local_dir")

    def after_commit(self, step: int, ranks: Call) -> None:
        """On every rank, once a step is on all nodes' disks."""

        def lasting() -> list[int]:
            steps = {s.number: s.manifest.metrics for s in self.local.steps() if s.state == "committed" and s.manifest}
            return sorted(self._retention.lasting(steps))

        self.local.forget(step)
        self.uploader.offer(Upload(step, self.local.folder(step)), ranks.broadcast("offering", lasting))
        self._newest_local = step
        self._tidy_local()

    def next_candidate(self, ranks: Call, tried: Sequence[Step]) -> Step | None:
        def choose(reports: list[_Holdings | None]) -> Step | None:
            self._holdings = {rank: report for rank, report in enumerate(reports) if report is not None}
            done = {step.version for step in tried}
            return next((step for step in self._candidates() if step.version not in done), None)

        holdings = None
        if ranks.rank in self.keepers:
            steps = {step.number: step for step in self.local.steps()}
            sizes = {n: {name: info.size for name, info in self.local.folder(n).files().items()} for n in steps}
            holdings = _Holdings(steps, sizes)
        return ranks.decide("listing", holdings, choose)

    def open(self, step: Step, ranks: Call) -> Opened:
        """Raises unless the step is whole in the shared store, or on the nodes' disks taken together."""
        assert step.manifest is not None
        manifest, local, shared = step.manifest, self.local.folder(step.number), self.run.folder(step.number)
        local_to: dict[str, Sequence[int]] = {}

        def locate(_: object) -> tuple[tuple[bool, bool], list[list[str]]]:
            in_root = self.run.inspect(step.number)
            uploaded = in_root.version == step.version
            to_share: list[list[str]] = [[] for _ in range(ranks.size)]
            for file in manifest.files:
                keepers = [
                    k
                    for k, held in self._holdings.items()
                    if held.sizes.get(step.number, {}).get(file.name) == file.size
                ]
                if keepers:
                    local_to[file.name] = tuple(sorted(rank for keeper in keepers for rank in self._nodes[keeper]))
                    to_share[keepers[0]] += [file.name] if file.role != "tensors" and not uploaded else []
            if not uploaded:
                if lost := [file.name for file in manifest.files if file.name not in local_to]:
                    raise CorruptCheckpointError(f"It was never uploaded, and no node has {enumerate_some(lost, 3)}.")
                holders = (
                    k for k, held in self._holdings.items() if step.version in {s.version for s in held.steps.values()}
                )
                to_share[next(holders)].append(MANIFEST)
            repairable = in_root.state == "damaged" and len(local_to) == len(manifest.files)
            return (uploaded, repairable or not uploaded), to_share

        verdict, mine = ranks.scatter("locating", None, locate)
        uploaded, to_upload = verdict
        # Any rank may need any other's values, and there is no shared copy yet.
        small = {name: _whole(local, name) for name in mine}
        at_hand = ranks.decide("sharing values", small, lambda all: {n: d for files in all for n, d in files.items()})
        opened = Opened(TieredStorage(shared.url, local, shared if uploaded else None, at_hand), local_to)
        self._opened = opened, to_upload
        return opened

    def resumed(self, step: Step, whole: bool, damaged: Sequence[tuple[Step, str]], rank: int) -> None:
        assert self._opened is not None
        (opened, to_upload), self._opened = self._opened, None
        super().resumed(step, False, damaged, rank)
        for failed, problem in damaged if rank in self.keepers else ():
            self.local.note_damage(failed, problem)
        if whole and rank in self.keepers:
            self.local.note_damage(step, None)
        if to_upload:
            self.uploader.offer(Upload(step.number, opened.storage, opened.local_to or {}))

    def _candidates(self) -> Iterator[Step]:
        """The newest step first, and of one step that was saved twice, the later save."""
        shared = set(self.run.numbers())
        for number in sorted(shared.union(*(held.steps for held in self._holdings.values())), reverse=True):
            versions = [held.steps[number] for held in self._holdings.values() if number in held.steps]
            versions += candidates_in(self.run, [number] if number in shared else [])
            # A node without the manifest says nothing about a step that another node, or the shared store, has.
            whole = [step for step in versions if step.manifest is not None]
            versions = whole or [step for step in versions if step.state != "unfinished"]
            yield from sorted(versions, key=lambda step: -step.manifest.created if step.manifest else 0)

    def _identity(self) -> str:
        storage, root = self.local.storage, self.run.storage.url
        with contextlib.suppress(FileExistsError):
            storage.put(_IDENTITY, json.dumps({"id": secrets.token_hex(8), "root": root}).encode(), exclusive=True)
        try:
            identity = json.loads(storage.get(_IDENTITY))
            name, their_root = str(identity["id"]), identity["root"]
        except (ValueError, LookupError, TypeError):
            raise CheckpointError(f"{storage.describe(_IDENTITY)} is damaged. Delete that file.") from None
        if their_root != root:
            raise CheckpointError(f"local_dir {storage.url} belongs to the run {their_root}. Give each run its own.")
        return name

    def _uploaded(self, event: Event) -> None:
        self._newest_shared = max(self._newest_shared, event.step or 0)
        if self._context.rank == 0:
            if (step := self.run.inspect(event.step or 0)).state == "damaged":  # It has just been repaired.
                self.run.note_damage(step, None)
            self._retention.apply(self.run, self._newest_shared)
        self._tidy_local(saving=True)
        self._announce(event)

    def _tidy_local(self, saving: bool = False) -> None:
        if self._context.rank in self.keepers and self._newest_local >= 0:
            with self._tidying:
                self._retention.apply(self.local, self._newest_local, spare=self.uploader.needed(), saving=saving)


def _whole(storage: Storage, name: str) -> bytes:
    """A values file may be larger than `get` allows."""
    with committed(storage, name):
        listed = storage.files().get(name)
        data = bytearray(listed.size if listed else 1)
        storage.read_into(name, 0, [memoryview(data)])
    return bytes(data)


def _group_by_node(identities: list[str]) -> tuple[dict[int, list[int]], str]:
    """Each node's ranks, by its first, and a name for the uploads' agreement."""
    nodes: dict[str, list[int]] = {}
    for rank, identity in enumerate(identities):
        nodes.setdefault(identity, []).append(rank)
    return {ranks[0]: ranks for ranks in nodes.values()}, f"uploads/{secrets.token_hex(6)}"
