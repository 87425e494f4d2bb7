"""Finds and opens a step among the nodes' disks, taken together, and the root."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from ckpt.core.errors import CheckpointWarning, CorruptCheckpointError, enumerate_some
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.distributed.board import Board
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.history import Base, History
from ckpt.manager.steps import RunFolder, Step
from ckpt.manager.tiered_storage import Excerpt, TieredStorage
from ckpt.manager.tiers.base import Found, OpenStep, name_on_nodes, with_files
from ckpt.manager.tiers.excerpts import fetch_excerpt, post_excerpt, post_excerpts
from ckpt.manager.tiers.holders import Nodes, Share, find_holders, shares_of
from ckpt.manager.tiers.salvage import salvage
from ckpt.manager.tiers.shared import SharedTier
from ckpt.storage import Storage
from ckpt.strategies.folder import read_manifest

log = logging.getLogger("ckpt")


class Disks:
    """The reading side of the tier on the nodes. Its methods are those of `Tier`."""

    def __init__(self, local: RunFolder, shared: SharedTier, nodes: Nodes, rank: int) -> None:
        self.local, self._shared, self._nodes, self._is_leader = local, shared, nodes, rank in nodes
        self._board = Board(None, "", 0)
        """While a step that was never uploaded is being loaded, what the nodes show each other of it."""

    def newest(self, ranks: Coordinator, tried: Sequence[Step] = (), number: int | None = None) -> Found:
        def choose(by_rank: list[list[Step]]) -> Found:
            on_nodes = [step for steps in by_rank for step in steps]
            found = self._shared.choose(partial(self._candidates, on_nodes, number), tried)
            if not tried and number is None and (loss := self._loss(found, on_nodes)):
                warnings.warn(loss, CheckpointWarning, stacklevel=2)
            return Found(found.step and with_files(found.step), found.history)

        return ranks.decide("listing", list(map(with_files, self._local_steps())), choose)

    def kept_on_nodes_only(self, before: int, ranks: Coordinator) -> list[Step]:
        """The earlier steps of the chain that never reached the root, and that `keep_best` or the like keeps."""

        def choose(by_rank: list[list[Step]]) -> list[Step]:
            on_nodes = [step for steps in by_rank for step in steps]
            history = with_local_commits(self._shared.run.history(), on_nodes)
            later_last = sorted(on_nodes, key=partial(_age, history), reverse=True)
            steps = {s.number: s for s in later_last if s.state == "committed" and is_usable(s, history, False)}
            metrics = {number: s.manifest.metrics for number, s in steps.items() if s.manifest and number <= before}
            return [steps[number] for number in sorted(self._shared.retention.lasting(metrics) - {before})]

        return ranks.finish("listing", list(map(with_files, self._local_steps())), choose)

    def open(self, step: Step, ranks: Coordinator, local: Storage | None = None) -> OpenStep:
        """Prepare a step for loading. `local`, if given, stands in for this node's folder of the step."""
        run, local = self._shared.run, local or self.local.folder(step.number)
        own = next((own for own in self._local_steps(step.number) if own.version == step.version), None)

        def look(has_manifest: list[bool]) -> tuple[tuple[Step, int | None], list[Step | None]]:
            in_root = run.inspect(step.number, run.history())
            return (with_files(in_root), has_manifest.index(True) if any(has_manifest) else None), [in_root]

        answer, on_rank_0 = ranks.scatter("locating", own is not None, look)
        in_root, sender = answer
        self._board.clear()
        if in_root.version == step.version:
            return self._open_uploaded(on_rank_0 or in_root, local, ranks)
        if sender is None:
            raise CorruptCheckpointError(f"It was never uploaded, and no node has {MANIFEST!r}.")
        manifest = self.local.open(own).get(MANIFEST) if own and ranks.rank == sender else b""
        return self._open_local(step, manifest, local, ranks)

    def salvage(self, opened: OpenStep, ranks: Coordinator) -> OpenStep:
        folder, spread = self.local.folder(opened.step.number), opened.storage
        sound = salvage(folder, partial(read_manifest, spread), spread.file_holders, self._nodes, ranks)
        return self.open(opened.step, ranks, sound)

    def close(self) -> None:
        """Drop what the nodes have shown each other, once the step that was opened has been loaded."""
        self._board.clear()

    def _loss(self, found: Found, on_nodes: Sequence[Step]) -> str:
        """What a resume from this step leaves behind, if the user may not know of it."""
        run, history = self._shared.run, found.history
        if found.step is None:
            if not (unused := sorted({step.number for step in on_nodes if step.manifest})):
                return ""
            return (
                f"local_dir holds the steps {enumerate_some(unused)}, but {run.storage.url} does not have them in its "
                "history, so the run starts again. If the root is only unmounted or has been moved, stop the job and "
                "mend that. If a job on other nodes has started the run again, call rollback() with one of them."
            )
        later = {step.number for step in on_nodes if step.state == "committed" and step.number > found.step.number}
        if later and (only_here := sorted(later.difference(run.numbers()))):
            return (
                f"The run goes on from step {found.step.number}. local_dir holds the later steps "
                f"{enumerate_some(only_here)}, which were never uploaded, and which a rollback or a job on other nodes "
                "has abandoned. They may be deleted now. To go on from one of them, stop the job and call rollback()."
            )
        if (base := history.bases.get(history.generation, Base()).step) > found.step.number:
            return (
                f"The last job went on from step {base}, which neither the root nor these nodes have, so the run goes "
                f"on from step {found.step.number}."
            )
        return ""

    def _open_uploaded(self, step: Step, local: Storage, ranks: Coordinator) -> OpenStep:
        """Open a step that the root has too. Only on rank 0 does `step` list its files."""
        manifest, holders = step.manifest, dict[str, Sequence[int]]()
        assert manifest is not None
        local_name = partial(name_on_nodes, manifest)

        def locate(sizes: list[dict[str, int]]) -> tuple[bool, list[Share]]:
            holders.update(find_holders(manifest.files, self._nodes, sizes, local_name))
            can_mend = step.state == "damaged" and all(file.name in holders for file in manifest.files)
            return can_mend, shares_of(manifest.files, ranks.size, None)

        needs_upload, share = ranks.scatter("locating", self._local_sizes(local), locate)
        shared = self._shared.run.folder(step.number)
        at_hand = {MANIFEST: partial(self._shared.open(step, ranks).storage.get, MANIFEST)}
        storage = TieredStorage(shared.url, local, shared, at_hand, holders, local_name)
        return OpenStep(with_files(step, share.own), storage, needs_upload)

    def _open_local(self, step: Step, manifest: bytes, local: Storage, ranks: Coordinator) -> OpenStep:
        """Open a step that was never uploaded. One rank brings its `manifest`."""
        holders = dict[str, Sequence[int]]()
        board = self._board = Board(ranks.context.client, ranks.unique_name(), ranks.timeout)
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

        _, share = ranks.scatter("locating", (self._local_sizes(local), manifest), locate)
        post_excerpts(board, local, share.to_post)
        ranks.barrier("sharing values")
        for file in share.own if ranks.rank == 0 else ():  # Its upload reads the attachments once the board is gone.
            elsewhere(file.name)
        url = self._shared.run.folder(step.number).url
        storage = TieredStorage(url, local, None, at_hand, holders, elsewhere=elsewhere)
        return OpenStep(with_files(step, share.own), storage, needs_upload=True)

    def _local_steps(self, only: int | None = None) -> list[Step]:
        """On a node's leader, the steps on its disk. A disk that fails has none, and the root has to do."""
        try:
            history = self.local.history() if self._is_leader else None
            return (
                [self.local.inspect(n, history) for n in self.local.numbers() if only in (None, n)] if history else []
            )
        except OSError as error:
            log.warning("Cannot read local_dir, so only the root counts for this node: %s", error)
            return []

    def _local_sizes(self, local: Storage) -> dict[str, int]:
        with contextlib.suppress(OSError):
            return {name: info.size for name, info in local.files().items()} if self._is_leader else {}
        return {}

    def _candidates(
        self, on_nodes: Sequence[Step], only: int | None, history: History, in_root: Sequence[int]
    ) -> Iterator[Step]:
        """The steps that a resume may take: the newest first, and of one step that was saved twice, the later save."""
        history = with_local_commits(history, on_nodes)
        for number in sorted({*in_root, *(step.number for step in on_nodes)}, reverse=True):
            if only not in (None, number):
                continue
            uploaded = list(self._shared.candidates(history, [number] if number in in_root else [], only))
            local = [step for step in on_nodes if step.number == number and step.was_committed]
            if only is None:
                local = [step for step in local if is_usable(step, history, bool(uploaded))]
            versions = [*uploaded, *(step.judged(True) for step in local)]
            # A node without the manifest says nothing about a step that another node, or the shared store, has.
            yield from sorted([s for s in versions if s.manifest] or versions, key=partial(_age, history))


def with_local_commits(history: History, on_nodes: Sequence[Step]) -> History:
    """The root's history, settled if its generation has committed a step on the nodes, of which it does not know."""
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
