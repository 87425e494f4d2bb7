"""Runs ckpt's own planners, commit check and manifest code for ranks that are only described, and counts the cost.

Rank 0 is the busiest, since it plans for all. Its work is timed: unpickling the reports, deciding, and pickling the
answers. The network, the store and tensor data are left out.
"""

import contextlib
import functools
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.simulated_model import DTYPE, Form, Model
from ckpt.core.agreement import pickle_answers
from ckpt.core.box import Box, BoxIndex
from ckpt.core.manifest import Manifest, StoredFile
from ckpt.core.placement import Placement, expand
from ckpt.pipeline.census import SHARDED, Roles, take_census
from ckpt.storage import open_storage
from ckpt.storage.attempt import new_attempt_id
from ckpt.strategies import commit
from ckpt.strategies.inventory import Holding, Inventory, Report, first_alike, pack, spelled_out
from ckpt.strategies.layout import Layout, plan_layout
from ckpt.strategies.load_plan import LoadShare, plan_load
from ckpt.strategies.planner import Share, plan_save
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint
from ckpt.strategies.safetensors.save import SafetensorsSaveStrategy

_PLAN_ID = "0" * 16


@dataclass
class Cost:
    """What one call costs rank 0."""

    call: str
    seconds: float = 0.0
    received: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The size of each message, by phase."""

    @property
    def bytes_received(self) -> int:
        return sum(map(sum, self.received.values()))

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds += time.process_time() - start

    def scatter(self, phase: str, reports: Iterable[Any], decide: Callable[[list[Any]], tuple[Any, Any]]) -> Any:
        messages = [pickle.dumps((f"the {self.call} ({phase})", report)) for report in reports]
        self.received[phase] += map(len, messages)
        with self.timed():
            common, each = decide([pickle.loads(message)[1] for message in messages])
            pickle_answers(common, each)
        return common, each

    def agree(self, phase: str, reports: Sequence[Any]) -> None:
        """A round in which rank 0 has next to nothing to decide."""
        self.scatter(phase, reports, lambda _: (None, ()))


class _Stage:
    """The keys of one pipeline stage. Its ranks differ only in their boxes, so the rest is worked out once."""

    def __init__(self, tensors: dict[str, Form]) -> None:
        self.tensors, self.keys = tensors, tuple(tensors)
        self.forms = list(dict.fromkeys(tensors.values()))
        self.form_of = tuple(self.forms.index(form) for form in tensors.values())
        self.schema = Inventory(self.keys, self.form_of, ()).report().schema
        self.tree = pack([self.keys, [[key] for key in self.keys], [], []])
        self.first_keys = [self.keys[self.form_of.index(number)] for number in range(len(self.forms))]


class Job:
    """A first save, a repeated one, and a load into the same layout. Call them in that order."""

    def __init__(self, model: Model, path: str = "/checkpoint") -> None:
        self.model, self._path, self._ranks = model, path, range(model.ranks)
        stages = [_Stage(model.tensors(stage)) for stage in range(model.pipeline)]
        self._stages = [stages[model.stage_of(rank)] for rank in self._ranks]
        self._boxes = [[model.box(rank, form) for form in self._stages[rank].forms] for rank in self._ranks]
        self._cohorts: list[dict[int, bytes]] = []
        self._placements: tuple[Placement, ...] = ()
        self._load_shares: Sequence[LoadShare] = ()
        self.workloads: Sequence[tuple[int, int]] = ()
        self.manifest = b""
        self.placement_bytes = 0

    def save(self) -> Cost:
        cost, nothing = Cost(f"save to {self._path}"), [""] * self.model.ranks
        cost.agree("planning", nothing)
        described = ((self._whole(rank, SHARDED), self._stages[rank].tree) for rank in self._ranks)
        census, answers = cost.scatter("planning", described, take_census)
        roles: list[Roles] = [own for own, _ in answers]
        cohorts = ({role.cohort for boxes in own.values() for role in boxes.values()} for own in roles)
        self._cohorts = [{cohort: bytes(8) for cohort in own if cohort is not None} for own in cohorts]
        cost.agree("comparing replicas", self._cohorts)
        cost.agree("electing writers", [False] * self.model.ranks)

        cost.agree("distributing", nothing)
        reports = self._candidates(roles, {key: n for n, v in enumerate(census.verdicts) for key in v.keys})
        digests = {name: report.digest() for name, report in {id(report): report for report in reports}.items()}
        _, same_as = cost.scatter("distributing", (digests[id(report)] for report in reports), first_alike)
        sent = (report if same is None else same for report, same in zip(reports, same_as, strict=True))
        _, shares = cost.scatter("distributing", sent, lambda got: (None, plan_save(spelled_out(got))[1]))

        cost.agree("checking the shards", nothing)
        elected = (self._elected(rank, shares[rank]) for rank in self._ranks)
        _, (layout,) = cost.scatter("checking the shards", elected, lambda got: (None, [plan_layout(got)]))
        self.workloads = [_workload(share) for share in shares]
        self._commit(cost, layout, answers[0][1])
        return cost

    def save_again(self) -> Cost:
        """The rounds that find the plans unchanged. Receipts are not planning, and are left out."""
        cost, ids = Cost(f"save to {self._path}"), [_PLAN_ID] * self.model.ranks
        cost.agree("planning", ids)
        cost.agree("comparing replicas", self._cohorts)
        cost.agree("electing writers", [True] * self.model.ranks)
        cost.agree("checking the shards", ids)
        return cost

    def load(self) -> Cost:
        cost = Cost(f"load from {self._path}")
        with cost.timed():
            manifest = Manifest.from_bytes(self.manifest, "manifest")
        # Placements that have a file of their own are taken from memory.
        manifest = manifest.model_copy(update={"placements": self._placements})
        self._checkpoint = SafetensorsCheckpoint(open_storage(self._path), manifest)
        cost.agree("distributing", [""] * self.model.ranks)
        _, self._load_shares = cost.scatter(
            "distributing",
            (self._whole(rank, "") for rank in self._ranks),
            lambda got: (None, plan_load(got, self._checkpoint.blocks, broadcast=False)[1]),
        )
        return cost

    def files_opened(self, rank: int) -> set[int]:
        """The writers of the data files from which the load plan has this rank read."""
        share, tensors = self._load_shares[rank], self._checkpoint.manifest.tensors
        reads = {(tensors[key].placement, part) for keys, _, parts in share.alone for key in keys for part in parts}
        reads |= {(tensors[t.key].placement, t.box) for t in share.transfers if t.reader == rank}
        writers = set()
        for placement, box in reads:
            owners = dict(expand(self._placements[placement]))
            index = BoxIndex(list(owners))
            writers |= {owners[index.boxes[position]] for position, _ in index.overlaps(box)}
        return writers

    def _whole(self, rank: int, kind: str) -> Report:
        stage = self._stages[rank]
        held = zip(stage.forms, self._boxes[rank], strict=True)
        return Report(
            stage.schema, tuple(Holding(DTYPE, s, ((b, True),) if b.numel else (), kind) for (s, _), b in held)
        )

    def _candidates(self, roles: Sequence[Roles], verdict_of: dict[str, int]) -> list[Report]:
        """Each rank's shards once the census has split them. Replicas share one report."""

        @functools.cache
        def report(stage: _Stage, held: tuple[tuple[int, Box, bool, int], ...]) -> Report:
            holdings = [
                Holding(DTYPE, stage.forms[form][0], tuple((part, main) for part in box.split(parts)))
                for form, box, main, parts in held
            ]
            return Report(_schema_of_forms(stage, tuple(form for form, *_ in held)), tuple(holdings))

        def held(stage: _Stage, own: Roles) -> Iterator[tuple[int, Box, bool, int]]:
            for form, key in enumerate(stage.first_keys):
                for box, role in own.get(verdict_of[key], {}).items():
                    yield form, box, role.main, role.parts

        return [report(stage, tuple(held(stage, own))) for stage, own in zip(self._stages, roles, strict=True)]

    def _elected(self, rank: int, share: Share) -> Report:
        stage = self._stages[rank]
        if self.model.is_fsdp:  # Nothing is replicated, so a rank writes what it holds.
            forms = tuple(form for form, box in enumerate(self._boxes[rank]) if box.numel)
            holdings = self._whole(rank, "").holdings
            return Report(_schema_of_forms(stage, forms), tuple(holdings[form] for form in forms))
        bare = [Holding(DTYPE, shape, ()) for shape, _ in stage.forms]
        held = dict(zip(stage.keys, [bare[form] for form in stage.form_of], strict=True))
        for keys, box in sorted(share, key=lambda item: item[1].offset):
            for key in keys:
                held[key] = Holding(DTYPE, held[key].shape, (*held[key].pieces, (box, True)))
        return Inventory.of(held).report()

    def _commit(self, cost: Cost, layout: Layout, outline: commit.Outline) -> None:
        attempt = new_attempt_id()

        def receipt(rank: int, shards: int, nbytes: int) -> commit.Receipt:
            head, tail = 128 * shards, 8 * shards  # About what a data file's index takes.
            name, size = f"rank{rank}-{attempt}.safetensors", head + nbytes + tail
            files = [StoredFile(name, "tensors", rank, size, head, tail, f"{rank:016x}")] if shards else []
            return commit.Receipt(files, (shards, nbytes), {}, [], [])

        def seal(receipts: list[commit.Receipt]) -> tuple[None, tuple[()]]:
            contents, tensors = commit.Contents([], outline=outline), commit._tensor_entries(layout, outline)
            manifest = commit.build_manifest(SafetensorsSaveStrategy(), contents, layout, tensors, receipts, attempt)
            self.placement_bytes = sum(map(len, commit._placements_file(layout, attempt).values()))
            self.manifest = manifest.to_bytes()
            return None, ()

        cost.scatter("writing", (receipt(rank, *workload) for rank, workload in enumerate(self.workloads)), seal)
        self._placements = layout.regular + layout.irregular


@functools.lru_cache(16)
def _schema_of_forms(stage: _Stage, forms: tuple[int, ...]) -> bytes:
    """That of a rank which holds a part of only these forms."""
    held = {key: forms.index(n) for key, n in zip(stage.keys, stage.form_of, strict=True) if n in forms}
    return Inventory(tuple(held), tuple(held.values()), ()).report().schema


def _workload(share: Share) -> tuple[int, int]:
    return sum(len(keys) for keys, _ in share), sum(2 * len(keys) * box.numel for keys, box in share)
