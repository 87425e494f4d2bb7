"""Each node's own disk: a save commits there, and is uploaded to the shared tier in the background."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import secrets
import socket
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError, enumerate_some
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.distributed.board import Board
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.attempts import OwnerAttempt
from ckpt.manager.failures import Failures
from ckpt.manager.history import History, Origin
from ckpt.manager.owner import Owner
from ckpt.manager.steps import RunFolder, Step
from ckpt.manager.tiered_storage import Excerpt, TieredStorage
from ckpt.manager.tiers.base import Damage, Found, OpenStep, Tier, with_files
from ckpt.manager.tiers.excerpts import fetch_excerpt, post_excerpt, post_excerpts
from ckpt.manager.tiers.holders import Share, find_holders, group_by_node, shares_of
from ckpt.manager.tiers.shared import SharedTier
from ckpt.manager.tiers.upload import Upload, Uploader
from ckpt.pipeline.event import Event
from ckpt.pipeline.save import SaveTarget
from ckpt.storage import Storage
from ckpt.strategies.attempt import Attempt
from ckpt.strategies.safetensors.baseline import Baseline

_IDENTITY = "local-tier.json"

log = logging.getLogger("ckpt")


class NodeTier(Tier):
    """A node is a set of ranks that see the same `local_dir`. Its first rank leads it, and keeps that folder."""

    def __init__(
        self,
        local: Storage,
        shared: SharedTier,
        ranks: Coordinator,
        baseline: Baseline | None,
        announce: Callable[[Event], object],
        failures: Failures,
    ) -> None:
        """All ranks build it in one call. With a `baseline`, saves and uploads reuse unchanged files."""
        self.local, self._baseline = RunFolder(local, partial=True), baseline
        self._shared, self._context, self._announce = shared, ranks.context, announce
        self._timeout, self._tidying = ranks.timeout, threading.Lock()
        self._owner: Owner | None = None
        self._not_uploaded: OpenStep | None = None
        self._newest_local = self._newest_shared = -1
        self._board = Board(None, "", ranks.timeout)
        """While a step that was never uploaded is being loaded, what the nodes show each other of it."""
        self._nodes = ranks.scatter("finding the nodes", self._identity(), group_by_node)[1] or {0: []}
        """Only rank 0 knows them all. Any other rank knows of no leader but rank 0 and itself."""
        self._is_leader = ranks.rank in self._nodes
        self._uploader = Uploader(shared, ranks, baseline and shared.baseline, self._uploaded, failures)

    def claim(self, ranks: Coordinator, seen: int | None, origin: Origin | None, is_rollback: bool) -> History:
        self._uploader.clear()
        history = self._shared.claim(ranks, seen, origin, is_rollback)
        self._owner, self._newest_local, self._newest_shared = None, -1, -1
        resumed, self._not_uploaded = self._not_uploaded, None
        if resumed is not None and origin is not None and resumed.step.version == (origin.step, origin.save_id):
            self._uploader.offer(Upload(origin.step, resumed.storage, is_first=False))
        return history

    def target(self, step: int) -> SaveTarget:
        def new_attempt(storage: Storage, attempt_id: str, has_fixed_names: bool) -> Attempt:
            if not self._is_leader:
                return Attempt(storage, attempt_id, has_fixed_names)
            assert self._shared.owner is not None
            self._owner = self._owner or Owner.follow(self.local, self._shared.run, self._shared.owner.history)
            return OwnerAttempt(self._owner, step, storage, attempt_id, has_fixed_names)

        name, root = f"step {step} in local_dir", self._shared.run.storage
        return SaveTarget(self.local.folder(step), name, root, tuple(self._nodes), new_attempt)

    def check(self, step: int) -> None:
        if step in self._uploader.needed():  # Saving a step again deletes its files, which an upload may still need.
            self._uploader.join()

    def raise_failure(self) -> None:
        with self._context.ranks("look at the uploads", self._timeout):
            self._uploader.check()

    def conclude(self, step: int) -> Sequence[int]:
        steps = {s.number: s.manifest.metrics for s in self.local.steps() if s.state == "committed" and s.manifest}
        return sorted(self._shared.retention.lasting(steps))

    def committed(self, step: int, lasting: Sequence[int]) -> None:
        source = self.local.folder(step)
        if self._owner is not None and step in self._owner.history.guarded:
            source = self.local.open(self.local.inspect(step, self._owner.history))
        self._uploader.offer(Upload(step, source), lasting)
        self._newest_local = step
        self._tidy_local()

    def newest(self, ranks: Coordinator, tried: Sequence[Step] = (), number: int | None = None) -> Found:
        def choose(by_rank: list[list[Step]]) -> Found:
            on_nodes = [step for steps in by_rank for step in steps]
            found = self._shared.choose(partial(self._candidates, on_nodes, number), tried)
            unused = sorted({step.number for step in on_nodes if step.manifest})
            if found.step is None and unused and not tried and number is None:
                warnings.warn(
                    f"local_dir holds the steps {enumerate_some(unused)}, but {self._shared.run.storage.url} does not "
                    "have them in its history, so the run starts again. If the root is only unmounted or has been "
                    "moved, stop the job and mend that.",
                    CheckpointWarning,
                    stacklevel=2,
                )
            return Found(found.step and with_files(found.step), found.history)

        return ranks.decide("listing", list(map(with_files, self._local_steps())), choose)

    def open(self, step: Step, ranks: Coordinator) -> OpenStep:
        run = self._shared.run
        own = next((own for own in self._local_steps(step.number) if own.version == step.version), None)

        def look(has_manifest: list[bool]) -> tuple[tuple[Step, int | None], list[Step | None]]:
            in_root = run.inspect(step.number, run.history())
            return (with_files(in_root), has_manifest.index(True) if any(has_manifest) else None), [in_root]

        answer, on_rank_0 = ranks.scatter("locating", own is not None, look)
        in_root, sender = answer
        self._board.clear()
        if in_root.version == step.version:
            return self._open_uploaded(on_rank_0 or in_root, ranks)
        if sender is None:
            raise CorruptCheckpointError(f"It was never uploaded, and no node has {MANIFEST!r}.")
        manifest = self.local.open(own).get(MANIFEST) if own and ranks.rank == sender else b""
        return self._open_local(step, manifest, ranks)

    def resumed(self, opened: OpenStep | None, is_whole: bool, damage: Damage) -> None:
        self._board.clear()
        self._shared.resumed(opened, False, damage)
        for failed, problem in damage if self._is_leader else ():
            self.local.note_damage(failed, problem)
        # It is uploaded once the job has taken the run, or else as it ends.
        self._not_uploaded = opened if opened and opened.needs_upload else None
        if opened is not None and (manifest := opened.step.manifest):
            if self._baseline:
                files = [replace(f, name=f.name.replace(manifest.attempt, manifest.save_id)) for f in manifest.files]
                self._baseline.advance(self.local.folder(opened.step.number), files, self._context.rank)
            if is_whole and self._is_leader:
                self.local.note_damage(opened.step, None)

    def wait(self, is_final: bool) -> None:
        try:
            self._uploader.wait(is_final)
            if is_final and (resumed := self._not_uploaded):
                self._not_uploaded = None  # The job has only resumed, perhaps from the run's very last step.
                self._uploader.offer(Upload(resumed.step.number, resumed.storage, is_first=False))
                self._uploader.clear()
        finally:
            self._shared.wait(is_final)

    def close(self) -> None:
        self._uploader.close()

    def _open_uploaded(self, step: Step, ranks: Coordinator) -> OpenStep:
        """Only on rank 0 does `step` list its files."""
        manifest, holders = step.manifest, dict[str, Sequence[int]]()
        assert manifest is not None

        def local_name(name: str) -> str:
            return name.replace(manifest.attempt, manifest.save_id)

        def locate(sizes: list[dict[str, int]]) -> tuple[bool, list[Share]]:
            holders.update(find_holders(manifest.files, self._nodes, sizes, local_name))
            can_mend = step.state == "damaged" and all(file.name in holders for file in manifest.files)
            return can_mend, shares_of(manifest.files, ranks.size, None)

        needs_upload, share = ranks.scatter("locating", self._local_sizes(step.number), locate)
        local, shared = self.local.folder(step.number), self._shared.run.folder(step.number)
        at_hand = {MANIFEST: partial(self._shared.open(step, ranks).storage.get, MANIFEST)}
        storage = TieredStorage(shared.url, local, shared, at_hand, holders, local_name)
        return OpenStep(with_files(step, share.own), storage, needs_upload)

    def _open_local(self, step: Step, manifest: bytes, ranks: Coordinator) -> OpenStep:
        """A step that was never uploaded. One rank brings its `manifest`."""
        local, holders = self.local.folder(step.number), dict[str, Sequence[int]]()
        board = self._board = Board(self._context.client, ranks.unique_name(), ranks.timeout)
        elsewhere = cache(partial(fetch_excerpt, board))
        # A node's own manifest may be missing, or that of another save of the step.
        at_hand: dict[str, bytes | Callable[[], bytes]] = {
            MANIFEST: lambda: posted.head if (posted := elsewhere(MANIFEST)) else local.get(MANIFEST)
        }

        def locate(reports: list[tuple[dict[str, int], bytes]]) -> tuple[None, list[Share]]:
            data = at_hand[MANIFEST] = b"".join(data for _, data in reports)
            files = Manifest.from_bytes(data, local.describe(MANIFEST)).files
            holders.update(find_holders(files, self._nodes, [sizes for sizes, _ in reports], str))
            if lost := [file.name for file in files if file.name not in holders]:
                raise CorruptCheckpointError(f"It was never uploaded, and no node has {enumerate_some(lost, 3)}.")
            post_excerpt(board, MANIFEST, Excerpt(data, len(data), b""))
            return None, shares_of(files, ranks.size, holders)

        _, share = ranks.scatter("locating", (self._local_sizes(step.number), manifest), locate)
        post_excerpts(board, local, share.to_post)
        ranks.barrier("sharing values")
        for file in share.own if ranks.rank == 0 else ():  # Its upload reads the attachments once the board is gone.
            elsewhere(file.name)
        url = self._shared.run.folder(step.number).url
        storage = TieredStorage(url, local, None, at_hand, holders, elsewhere=elsewhere)
        return OpenStep(with_files(step, share.own), storage, needs_upload=True)

    def _local_steps(self, only: int | None = None) -> list[Step]:
        """On a node's leader, those on its disk. A disk that fails has none, and the root has to do."""
        try:
            history = self.local.history() if self._is_leader else None
            return (
                [self.local.inspect(n, history) for n in self.local.numbers() if only in (None, n)] if history else []
            )
        except OSError as error:
            log.warning("Cannot read local_dir, so only the root counts for this node: %s", error)
            return []

    def _local_sizes(self, step: int) -> dict[str, int]:
        with contextlib.suppress(OSError):
            return (
                {name: info.size for name, info in self.local.folder(step).files().items()} if self._is_leader else {}
            )
        return {}

    def _candidates(
        self, on_nodes: Sequence[Step], only: int | None, history: History, in_root: Sequence[int]
    ) -> Iterator[Step]:
        """The newest step first, and of one step that was saved twice, the later save."""
        history = with_local_commits(history, on_nodes)
        for number in sorted({*in_root, *(step.number for step in on_nodes)}, reverse=True):
            if only not in (None, number):
                continue
            uploaded = list(self._shared.candidates(history, [number] if number in in_root else [], only))
            local = [step for step in on_nodes if step.number == number and step.state not in ("unfinished", "foreign")]
            if only is None:
                local = [step for step in local if is_usable(step, history, bool(uploaded))]
            versions = [*uploaded, *(step.judged(True) for step in local)]
            # A node without the manifest says nothing about a step that another node, or the shared store, has.
            yield from sorted([s for s in versions if s.manifest] or versions, key=partial(_age, history))

    def _identity(self) -> str:
        storage, root = self.local.storage, self._shared.run.storage.url
        try:
            if _IDENTITY not in storage.files():
                with contextlib.suppress(FileExistsError):
                    data = json.dumps({"id": secrets.token_hex(8), "root": root}).encode()
                    storage.put(_IDENTITY, data, exclusive=True)
            identity = json.loads(storage.get(_IDENTITY))
            name, their_root = str(identity["id"]), identity["root"]
        except OSError as error:  # A disk that is full or read-only must not keep the job from resuming.
            log.warning("Cannot write to local_dir, so saves will fail until that is mended: %s", error)
            return f"{socket.gethostname()}:{storage.url}"
        except (ValueError, LookupError, TypeError):
            raise CheckpointError(f"{storage.describe(_IDENTITY)} is damaged. Delete that file.") from None
        if their_root != root and os.path.realpath(str(their_root)) != self._shared.run.storage.identity():
            raise CheckpointError(
                f"local_dir {storage.url} belongs to the run {their_root}. Give each run its own. If this is that run, "
                f"which has moved, delete {storage.describe(_IDENTITY)}."
            )
        return name

    def _uploaded(self, event: Event) -> None:
        self._newest_shared = max(self._newest_shared, event.step or 0)
        if self._context.rank == 0:
            self._shared.conclude(self._newest_shared)
        self._tidy_local()
        self._announce(event)

    def _tidy_local(self) -> None:
        def is_useless(step: Step) -> bool:
            """Whether it is incomplete, or belongs to a life that the run has left behind."""
            is_stale = step.state == "damaged" or (step.state == "abandoned" and not retention.keeps_all)
            is_ours = step.manifest is not None and step.manifest.step in (None, step.number)
            is_ours &= step.manifest is None or step.manifest.lineage is None or step.manifest.lineage.run == run
            return is_stale and is_ours and step.number not in needed and not self.local.folder(step.number).is_link()

        if (owner := self._owner) is not None and self._newest_local >= 0:
            with self._tidying:
                retention, needed, run = self._shared.retention, self._uploader.needed(), owner.history.run
                retention.apply(owner, self._newest_local, spare=needed)
                if self._newest_shared >= 0:  # Until the root has a step of this job's, they may be all there is.
                    with contextlib.suppress(OSError, CheckpointError):
                        useless = list(filter(is_useless, self.local.steps(owner.history)))
                        owner.retire(lambda _: useless)


def with_local_commits(history: History, on_nodes: Sequence[Step]) -> History:
    """The root's history, which does not know yet that its generation has committed a step on the nodes."""
    generations = {history.generation_of(step.manifest) for step in on_nodes if step.manifest}
    return history.settled() if history.generation in generations else history


def is_usable(step: Step, history: History, is_in_root: bool) -> bool:
    """Whether a node's step is on the chain, and has not been deleted from the root."""
    is_on_chain = step.manifest is None or history.includes_local(step.number, step.manifest)
    return is_on_chain and (is_in_root or step.number > history.tip)


def _age(history: History, step: Step) -> tuple[bool, int, int]:
    """Sorts the saves of one step: those on the chain first, and then the later ones. No clock has a say."""
    if step.manifest is None or (lineage := step.manifest.lineage) is None:
        return step.state == "abandoned", 0, 0
    return not history.includes(step.number, step.manifest), -lineage.generation, -lineage.serial
