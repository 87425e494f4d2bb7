"""Each node's own disk: a save commits there, and is uploaded to the shared tier in the background."""

from __future__ import annotations

import contextlib
import json
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, enumerate_some
from ckpt.core.manifest import MANIFEST
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.run import Run, Step
from ckpt.manager.tiers.base import Damage, OpenStep, Tier
from ckpt.manager.tiers.shared import SharedTier
from ckpt.manager.tiers.storage import TieredStorage
from ckpt.manager.tiers.upload import Upload, Uploader
from ckpt.pipeline.event import Event
from ckpt.pipeline.save import SaveTarget
from ckpt.storage import Storage
from ckpt.storage.whole_files import missing_is_corrupt
from ckpt.strategies.safetensors.baseline import Baseline

_IDENTITY = "local-tier.json"


class NodeTier(Tier):
    """A node is a set of ranks that see the same `local_dir`. Its first rank leads it, and keeps that folder."""

    def __init__(
        self,
        local: Storage,
        shared: SharedTier,
        ranks: Coordinator,
        baseline: Baseline | None,
        announce: Callable[[Event], object],
    ) -> None:
        """All ranks build it in one call. With a `baseline`, saves and uploads reuse unchanged files."""
        self.local, self._baseline = Run(local, partial=True), baseline
        self._shared, self._context, self._announce = shared, ranks.context, announce
        self._tidying = threading.Lock()
        self._newest_local = self._newest_shared = -1
        self._nodes = ranks.decide("finding the nodes", self._identity(), _group_by_node)
        self._is_leader = ranks.rank in self._nodes
        self._uploader = Uploader(shared.run, ranks, baseline and shared.baseline, self._uploaded)

    def target(self, step: int) -> SaveTarget:
        folder = self.local.folder(step)
        return SaveTarget(folder, f"step {step} in local_dir", self._shared.run.storage, tuple(self._nodes))

    def check(self, step: int, is_last: bool) -> None:
        if step in self._uploader.needed():  # Saving a step again deletes its files, which an upload may still need.
            self._uploader.join()
        if not is_last:
            self._uploader.check()

    def conclude(self, step: int) -> Sequence[int]:
        self.local.forget(step)
        steps = {s.number: s.manifest.metrics for s in self.local.steps() if s.state == "committed" and s.manifest}
        return sorted(self._shared.retention.lasting(steps))

    def committed(self, step: int, lasting: Sequence[int]) -> None:
        self.local.forget(step)
        self._uploader.offer(Upload(step, self.local.folder(step)), lasting)
        self._newest_local = step
        self._tidy_local()

    def newest(self, ranks: Coordinator, tried: Sequence[Step]) -> Step | None:
        def choose(by_rank: list[list[Step]]) -> Step | None:
            done = {step.version for step in tried}
            on_nodes = [step for steps in by_rank for step in steps]
            return next((step for step in self._candidates(on_nodes) if step.version not in done), None)

        return ranks.decide("listing", self.local.steps() if self._is_leader else [], choose)

    def open(self, step: Step, ranks: Coordinator) -> OpenStep:
        assert step.manifest is not None
        manifest, local, shared = step.manifest, self.local.folder(step.number), self._shared.run.folder(step.number)
        holders: dict[str, Sequence[int]] = {}

        def locate(held: list[set[str]]) -> tuple[tuple[bool, bool], list[list[str]]]:
            in_root = self._shared.run.inspect(step.number)
            uploaded = in_root.version == step.version
            to_share: list[list[str]] = [[] for _ in held]
            for name in (*(file.name for file in manifest.files), MANIFEST):
                if leaders := [leader for leader in self._nodes if name in held[leader]]:
                    holders[name] = tuple(sorted(rank for leader in leaders for rank in self._nodes[leader]))
            lost = [file.name for file in manifest.files if file.name not in holders]
            if not uploaded:
                if lost or MANIFEST not in holders:
                    lacking = enumerate_some(lost or [MANIFEST], 3)
                    raise CorruptCheckpointError(f"It was never uploaded, and no node has {lacking}.")
                # Any rank may need any other's values, and there is no shared copy yet.
                for name in (*(file.name for file in manifest.files if file.role != "tensors"), MANIFEST):
                    to_share[holders[name][0]].append(name)
            holders.pop(MANIFEST, None)
            return (uploaded, not uploaded or (in_root.state == "damaged" and not lost)), to_share

        sizes = {name: info.size for name, info in local.files().items()} if self._is_leader else {}
        held = {file.name for file in manifest.files if sizes.get(file.name) == file.size}
        held |= {MANIFEST} if MANIFEST in sizes and self.local.inspect(step.number).version == step.version else set()
        verdict, mine = ranks.scatter("locating", held, locate)
        uploaded, needs_upload = verdict
        small = {name: _whole(local, name) for name in mine}
        at_hand = ranks.decide("sharing values", small, lambda all: {n: d for files in all for n, d in files.items()})
        storage = TieredStorage(shared.url, local, shared if uploaded else None, at_hand, holders)
        return OpenStep(step, storage, needs_upload)

    def resumed(self, opened: OpenStep, is_whole: bool, damage: Damage) -> None:
        step = opened.step
        self._shared.resumed(opened, False, damage)
        if self._baseline:
            self._baseline.advance(self.local.folder(step.number), self._shared.baseline.files, self._context.rank)
        for failed, problem in damage if self._is_leader else ():
            self.local.note_damage(failed, problem)
        if is_whole and self._is_leader:
            self.local.note_damage(step, None)
        if opened.needs_upload:
            self._uploader.offer(Upload(step.number, opened.storage))

    def wait(self) -> None:
        self._uploader.wait()

    def close(self) -> None:
        self._uploader.close()

    def _candidates(self, on_nodes: Sequence[Step]) -> Iterator[Step]:
        """The newest step first, and of one step that was saved twice, the later save."""
        shared = set(self._shared.run.numbers())
        for number in sorted(shared.union(step.number for step in on_nodes), reverse=True):
            versions = [step for step in on_nodes if step.number == number]
            versions += self._shared.candidates([number] if number in shared else [])
            # A node without the manifest says nothing about a step that another node, or the shared store, has.
            whole = [step for step in versions if step.manifest is not None]
            versions = whole or [step for step in versions if step.state != "unfinished"]
            yield from sorted(versions, key=lambda step: -step.manifest.created if step.manifest else 0)

    def _identity(self) -> str:
        storage, root = self.local.storage, self._shared.run.storage.url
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
            if (step := self._shared.run.inspect(event.step or 0)).state == "damaged":  # It has just been repaired.
                self._shared.run.note_damage(step, None)
            self._shared.retention.apply(self._shared.run, self._newest_shared)
        self._tidy_local(saving=True)
        self._announce(event)

    def _tidy_local(self, saving: bool = False) -> None:
        if self._is_leader and self._newest_local >= 0:
            with self._tidying:
                self._shared.retention.apply(
                    self.local, self._newest_local, spare=self._uploader.needed(), saving=saving
                )


def _whole(storage: Storage, name: str) -> bytes:
    """All of a file, even one that is larger than `get` allows."""
    with missing_is_corrupt(storage, name):
        listed = storage.files().get(name)
        data = bytearray(listed.size if listed else 1)
        storage.read_into(name, 0, [memoryview(data)])
    return bytes(data)


def _group_by_node(identities: list[str]) -> dict[int, list[int]]:
    """Each node's ranks, by its leader."""
    nodes: dict[str, list[int]] = {}
    for rank, identity in enumerate(identities):
        nodes.setdefault(identity, []).append(rank)
    return {ranks[0]: ranks for ranks in nodes.values()}
