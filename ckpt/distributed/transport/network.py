"""Moves boxes of tensors over a group of ckpt's own, with at most one bucket under way each way."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist

from ckpt.core.box import Box
from ckpt.core.buffers import in_batches
from ckpt.core.compat.runtime import devices_in_use
from ckpt.core.errors import name_ranks
from ckpt.core.memory import aligned
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.transport.group import OwnGroup, patience
from ckpt.distributed.transport.messages import Bucket, Message, Transfer, messages
from ckpt.distributed.transport.slices import Slices

_CPU = torch.device("cpu")
_IN_FLIGHT = 64


def sending_device(ranks: Coordinator, accelerator: torch.device | None, is_on_it: bool) -> torch.device:
    """Where data travels from: an accelerator for NCCL, and the CPU for gloo, which stands in for any other backend.

    `accelerator` holds this rank's state, if any does, and `is_on_it` says that the data belongs there on all ranks.
    All ranks call this together.
    """
    group = ranks.context.group
    assert group is not None
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if "nccl" not in backends.values() or ("cpu" in backends and not is_on_it):
        return _CPU
    if (device := accelerator or group.bound_device_id) is None and (used := devices_in_use()):
        device = min(used, key=lambda one: one.index != torch.accelerator.current_device_index())
    # A rank that has not used a GPU cannot know which is its own.
    return device if ranks.decide("choosing the way", device is not None, all) and device else _CPU


@contextlib.contextmanager
def open_network(
    ranks: Coordinator, device: torch.device, *, bucket_bytes: int = 16 << 20, keep: bool = False
) -> Iterator[Network]:
    """Connect the ranks, which all call this with their `sending_device`. With `keep`, the connection is reused.

    Otherwise the group is freed, so the block must end with a round: a peer may still be receiving until then.
    """
    context, client = ranks.context, ranks.context.client
    assert client is not None
    group = context.spare_groups.pop(device.type, None)
    try:
        if not ranks.decide("connecting", group is not None and group.device == device, all):
            if group is not None:
                group.close()
            group = OwnGroup(client, f"group/{ranks.unique_name()}", device)
            group.connect(time.monotonic() + patience(ranks.timeout))
        assert group is not None
        yield Network(group, ranks.timeout, bucket_bytes)
    except BaseException:
        if group is not None:
            group.abort()
        raise
    if not keep or context.spare_groups.setdefault(device.type, group) is not group:
        group.close()


class Network:
    """Transfers between the ranks of one call. Every wait ends at a deadline, with a TransferError.

    The data of a `start_` method has arrived once `finish` returns.
    """

    def __init__(self, group: OwnGroup, timeout: float, bucket_bytes: int) -> None:
        self._group, self._patience, self._bucket_bytes = group, patience(timeout), bucket_bytes
        self._in, self._out = Bucket(bucket_bytes, group.device), Bucket(bucket_bytes, group.device)
        self._on_arrival: list[Callable[[], None]] = []

    @property
    def can_all_gather(self) -> bool:
        """Whether all-gathers pay. Gloo's goes through a buffer of its own, so broadcasts are faster there."""
        return self._group.is_nccl

    def connect(self, peers: Iterable[int]) -> None:
        """Connect to ranks that name this one too. A rank that fails later is then noticed at once."""
        box = Box((), ())
        byte = ShardedTensor("", torch.zeros((), dtype=torch.uint8, device=self._group.device), torch.uint8, (), box)
        sent = {peer: [Transfer(box, torch.uint8, [byte])] for peer in peers}
        self.swap(sent, {peer: [Transfer(box, torch.uint8, [])] for peer in sent})

    def swap(self, outgoing: Mapping[int, Sequence[Transfer]], incoming: Mapping[int, Sequence[Transfer]]) -> None:
        """Send and receive, by peer. The two ends of a pair list the same boxes in the same order.

        In step `s` each rank sends to the rank `s` after it, so every message is awaited by a rank that is in the
        same step, and no link carries more than its share.
        """
        deadline, rank, size = self._deadline(), self._group.rank, self._group.size
        for step in sorted({(peer - rank) % size for peer in outgoing} | {(rank - peer) % size for peer in incoming}):
            target, source = (rank + step) % size, (rank - step) % size
            sends, receives = outgoing.get(target, ()), incoming.get(source, ())
            who = name_ranks(sorted({peer for peer, listed in ((target, sends), (source, receives)) if listed}))
            pairs = itertools.zip_longest(messages(sends, self._bucket_bytes), messages(receives, self._bucket_bytes))
            for number, (send, receive) in enumerate(pairs, 1):
                # Messages are under way together until a bucket is full, since each wait costs a round trip.
                if number % _IN_FLIGHT == 0 or not (self._fits(send, self._out) and self._fits(receive, self._in)):
                    self._settle(deadline, who)
                self._group.send_and_receive(
                    [(self._leaving(send, self._out), target)] if send else [],
                    [(self._arriving(receive), source)] if receive else [],
                    deadline,
                    who,
                )
            self._settle(deadline, who)

    def start_broadcasts(self, transfers: Mapping[int, Sequence[Transfer]]) -> None:
        """Packed broadcasts from each source. All ranks list them all, with no shards if they have no use for one."""
        for source, listed in transfers.items():
            for message in messages(listed, self._bucket_bytes, pack_all=self._group.is_nccl):
                self.start_broadcast(source, message)

    def start_broadcast(self, source: int, message: Message) -> None:
        self._make_ready(self._fits(message, self._in))
        row = self._leaving(message, self._in) if source == self._group.rank else self._arriving(message)
        self._group.broadcast(row, source, self._deadline())

    def start_all_gathers(self, tensors: Iterable[Slices]) -> None:
        """Complete tensors of which each rank has filled its own slice, with one all-gather for each bucket."""
        rank, size = self._group.rank, self._group.size
        room = max(self._bucket_bytes // size // 64, 1) * 64
        cuts = [cut for slices in tensors for cut in slices.cuts(room)]
        for batch in in_batches(cuts, lambda cut: aligned(cut.nbytes), room):
            starts = [0, *itertools.accumulate(aligned(cut.nbytes) for cut in batch)]
            self._make_ready(self._in.has_room(size * starts[-1]))
            rows = self._in.take(size * starts[-1]).view(size, -1)
            for cut, start in zip(batch, starts, strict=False):
                cut.pack(rows[:, start:], rank)
                self._on_arrival.append(functools.partial(cut.unpack, rows[:, start:]))
            self._group.all_gather(rows)

    def leave(self) -> None:
        """Have a thread watch the transfers that were started, while the caller runs other code. Call `finish` next."""
        self._group.watch(self._deadline())

    def finish(self) -> None:
        self._settle(self._deadline(), "the other ranks")

    def _make_ready(self, has_room: bool) -> None:
        """Prepare for a collective: connect, and empty the bucket unless it has room."""
        self._group.connect_collectives(self._deadline())
        if not has_room:
            self.finish()

    def _fits(self, message: Message | None, bucket: Bucket) -> bool:
        return not message or bucket.has_room(message.nbytes) or message.own_memory(self._group.device) is not None

    def _leaving(self, message: Message, bucket: Bucket) -> torch.Tensor:
        if (row := message.own_memory(self._group.device)) is None:
            message.pack(row := bucket.take(message.nbytes))
        return row

    def _arriving(self, message: Message) -> torch.Tensor:
        own = message.own_memory(self._group.device)
        row = self._in.take(message.nbytes) if own is None else own
        if own is None or len(message[0].shards) > 1:
            self._on_arrival.append(functools.partial(message.unpack, row))
        return row

    def _settle(self, deadline: float, who: str) -> None:
        self._group.wait(deadline, who)
        for unpack in self._on_arrival:
            unpack()
        if self._on_arrival and self._group.is_nccl:  # Some of those copies may be to the host.
            torch.accelerator.current_stream(self._group.device).synchronize()
        for emptied in (self._on_arrival, self._in, self._out):
            emptied.clear()

    def _deadline(self) -> float:
        return time.monotonic() + self._patience
