"""Runs ckpt's own planners, commit check and manifest code for ranks that are only described, and counts the cost.

Rank 0 is the busiest, since it plans for all. Its work is timed: unpickling the reports, deciding, and pickling the
answers. Each rank's operations on the store, and their bytes, are counted. The network and tensor data are left out.
"""

import contextlib
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ckpt.core.box import BoxIndex
from ckpt.core.manifest import Manifest, StoredFile
from ckpt.core.placement import Placement, expand
from ckpt.distributed.coordinator import pickle_answers
from ckpt.pipeline.replicas import ReplicaSummary
from ckpt.planning.exchange import Exchange, Topology
from ckpt.planning.layout import Layout
from ckpt.planning.load import LoadPlan, plan_load
from ckpt.planning.metadata import PackedMetadata, RankMetadata, TensorMetadata, pack
from ckpt.planning.save import SHARDED, plan_save
from ckpt.storage import open_storage
from ckpt.strategies.commit import Annotations, Receipt, build_manifest, placements_file
from ckpt.strategies.paged_manifest import RANKS_PER_PAGE, split
from ckpt.strategies.parallel_read import round_bytes
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint
from ckpt.strategies.safetensors.save import SafetensorsSaveStrategy
from tests.support.simulated_model import DTYPE, Form, Model
from tests.support.simulated_store import StoreTraffic

_ID = "0" * 12
_RANKS_PER_HOST = 8


@dataclass
class Cost:
    """What one call costs rank 0, and the store."""

    call: str
    seconds: float = 0.0
    received: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The size of each message, by phase."""
    store: StoreTraffic = field(default_factory=StoreTraffic)

    @property
    def bytes_received(self) -> int:
        return sum(map(sum, self.received.values()))

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds += time.process_time() - start

    def scatter(self, phase: str, reports: Iterable[Any], decide: Callable[[list[Any]], tuple[Any, Any]]) -> Any:
        own = next(reports := iter(reports))
        messages = self._messages(phase, reports)
        self.received[phase] += map(len, messages)
        with self.timed():
            common, each = decide([own, *(pickle.loads(message)[1] for message in messages[1:])])
            verdict, answers = pickle_answers(common, each)
        self.store.round(list(map(len, messages)), len(verdict), {rank: len(own) for rank, own in answers.items()})
        return common, each

    def count(self, phase: str, reports: Sequence[Any], common: Any = None) -> None:
        """A round that is not planning, and so counts for the store alone."""
        sizes = list(map(len, self._messages(phase, reports[1:])))
        self.store.round(sizes, len(pickle_answers(common, ())[0]), {})

    def finish(self, phase: str, ranks: int) -> None:
        self.count(phase, [None] * ranks)
        self.store.leave(ranks)

    def agree(self, phase: str, reports: Sequence[Any]) -> None:
        """A round in which rank 0 has next to nothing to decide."""
        self.scatter(phase, reports, lambda _: (None, ()))

    def _messages(self, phase: str, of_other_ranks: Iterable[Any]) -> list[bytes]:
        """Rank 0 does not send its own report."""
        return [pickle.dumps((f"the {self.call} ({phase})", report)) for report in chain([None], of_other_ranks)]


class _Stage:
    """The keys of one pipeline stage. Its ranks differ only in their boxes, so the rest is worked out once."""

    def __init__(self, tensors: dict[str, Form]) -> None:
        self.tensors, self.keys = tensors, tuple(tensors)
        self.forms = list(dict.fromkeys(tensors.values()))
        self.form_of = tuple(self.forms.index(form) for form in tensors.values())
        self.schema = RankMetadata(self.keys, self.form_of, ()).packed().schema
        self.tree = pack([self.keys, [[key] for key in self.keys], [], []])


class SimulatedJob:
    """A first save, a repeated one, and a load into the same layout. Call them in that order."""

    def __init__(self, model: Model, path: str = "/checkpoint") -> None:
        self.model, self._path, self._ranks = model, path, range(model.ranks)
        stages = [_Stage(model.tensors(stage)) for stage in range(model.pipeline)]
        self._stages = [stages[model.stage_of(rank)] for rank in self._ranks]
        self._boxes = [[model.box(rank, form) for form in self._stages[rank].forms] for rank in self._ranks]
        self._summaries: list[ReplicaSummary] = []
        self._placements: tuple[Placement, ...] = ()
        self._load_shares: Sequence[LoadPlan] = ()
        self.exchange = Exchange()
        self.workloads: Sequence[tuple[int, int]] = ()
        self.manifest = b""
        self.placement_bytes = 0

    def save(self) -> Cost:
        cost = Cost(f"save to {self._path}")
        cost.agree("planning", [{}] * self.model.ranks)
        described = ((self._whole(rank, SHARDED), self._stages[rank].tree) for rank in self._ranks)
        _, shares = cost.scatter("planning", described, lambda reports: plan_save(reports, balance=True))
        groups = ({role.replica_group for boxes in own.roles.values() for role in boxes.values()} for own in shares)
        self._summaries = [ReplicaSummary(dict.fromkeys(own - {None}, bytes(8)), {}) for own in groups]
        cost.agree("comparing replicas", self._summaries)
        cost.count("marking the folder", [None] * self.model.ranks)
        self._commit(cost, shares[0].layout)
        cost.finish("committing", self.model.ranks)
        return cost

    def save_again(self) -> Cost:
        """The round that finds the plan unchanged. The commit is not planning, and counts for the store alone."""
        cost = Cost(f"save to {self._path}")
        cost.agree("planning", [{_ID: summary} for summary in self._summaries])
        cost.count("marking the folder", [None] * self.model.ranks)
        cost.count("writing", list(self._receipts()), 1 << 40)
        cost.finish("committing", self.model.ranks)
        return cost

    def load(self) -> Cost:
        """The store's count leaves out the rounds of an exchange, and the pages of files for all ranks but two."""
        cost = Cost(f"load from {self._path}")
        with cost.timed():
            manifest = Manifest.from_bytes(self.manifest, "manifest")
            summary, pages = split(manifest) if self.model.ranks > RANKS_PER_PAGE else (self.manifest, {})
        cost.count(f"opening {self._path}", [None] * self.model.ranks, summary)
        cost.store.post(list(map(len, pages.values())))
        cost.count("matching keys", [bytes(len(manifest.tensors) // 8)] * self.model.ranks)
        # Placements that have a file of their own are taken from memory.
        manifest = manifest.model_copy(update={"placements": self._placements})
        self._checkpoint = SafetensorsCheckpoint(open_storage(self._path), manifest)
        cost.agree("distributing", [[]] * self.model.ranks)

        def plan(reports: list[tuple[PackedMetadata, str]]) -> tuple[Exchange, list[LoadPlan]]:
            described, hosts = zip(*reports, strict=True)
            topology = Topology(hosts, round_bytes(self._checkpoint), reads_anywhere=True)
            _, shares, exchange = plan_load(described, self._checkpoint.blocks, broadcast=False, topology=topology)
            return exchange, shares

        wanted = ((self._whole(rank, ""), f"{rank // _RANKS_PER_HOST:016x}") for rank in self._ranks)
        self.exchange, self._load_shares = cost.scatter("distributing", wanted, plan)
        for rank in {RANKS_PER_PAGE, self.model.ranks - 1} if pages else ():
            needed = {str(writer // RANKS_PER_PAGE) for writer in self.files_opened(rank)}
            cost.store.look_up(rank, [len(pages[name]) for name in needed & pages.keys()])
        if parcels := self.exchange.parcels:
            data = [bytes(read.nbytes) for read in parcels]
            reports: list[list[bytes]] = [[] for _ in self._ranks]
            for read, own in zip(parcels, data, strict=True):
                reports[read.reader].append(own)
            cost.scatter("passing parcels", reports, lambda _: (data, ()))
        cost.count("reading", [None] * self.model.ranks)
        cost.finish("finishing", self.model.ranks)
        return cost

    def files_opened(self, rank: int) -> set[int]:
        """The writers of the data files from which the load plan has this rank read."""
        share, tensors = self._load_shares[rank], self._checkpoint.manifest.tensors
        reads = {(tensors[key].placement, part) for keys, _, parts in share.alone for key in keys for part in parts}
        reads |= {(tensors[t.key].placement, t.box) for t in self.exchange.parcels if t.reader == rank}
        for read in share.shared_reads:
            if rank == read.reader if read.is_relayed else rank in read.route:
                reads.add((tensors[read.key].placement, read.held_at(read.route.index(rank))))
        writers = set()
        for placement, box in reads:
            owners = dict(expand(self._placements[placement]))
            index = BoxIndex(list(owners))
            writers |= {owners[index.boxes[position]] for position, _ in index.overlaps(box)}
        return writers

    def _whole(self, rank: int, kind: str) -> PackedMetadata:
        stage = self._stages[rank]
        held = zip(stage.forms, self._boxes[rank], strict=True)
        return PackedMetadata(
            stage.schema, tuple(TensorMetadata(DTYPE, s, ((b, True),) if b.numel else (), kind) for (s, _), b in held)
        )

    def _receipts(self) -> Iterator[Receipt]:
        for rank, (shards, nbytes) in enumerate(self.workloads):
            head, tail = 128 * shards, 8 * shards  # About what a data file's index takes.
            name, size = f"rank{rank}-{_ID}.safetensors", head + nbytes + tail
            files = [StoredFile(name, "tensors", rank, size, head, tail, f"{rank:016x}")] if shards else []
            yield Receipt(files, (shards, nbytes), {}, [], [])

    def _commit(self, cost: Cost, layout: Layout) -> None:
        def seal(receipts: list[Receipt]) -> tuple[None, tuple[()]]:
            self.manifest = build_manifest(SafetensorsSaveStrategy(), layout, Annotations(), receipts, _ID).to_bytes()
            self.placement_bytes = sum(map(len, placements_file(layout, _ID).values()))
            return None, ()

        self.workloads, self._placements = layout.workloads, layout.regular + layout.irregular
        cost.scatter("writing", self._receipts(), seal)
