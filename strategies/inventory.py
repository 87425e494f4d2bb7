"""What each rank holds, in a form that stays cheap to plan on with thousands of ranks.

Most of a model's tensors are laid out like some other one. A rank therefore describes each distinct layout once,
and the planners work on families of tensors rather than on every shard of every tensor.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import xxhash

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, name_ranks
from ckpt.core.memory import DTYPE_NAME
from ckpt.core.shard import ShardedTensor, is_main_replica


class Holding(NamedTuple):
    """What one rank has of one tensor."""

    dtype: str
    shape: Shape
    pieces: tuple[tuple[Box, bool], ...]
    """Each box that is not empty, and whether it is the main replica."""
    kind: str = ""
    tied_to: str | None = None


class Report(NamedTuple):
    """An inventory on its way to rank 0. Ranks that hold the same tensors send the same `schema`."""

    schema: bytes
    holdings: tuple[Holding, ...]

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.schema + repr(self.holdings).encode())


def first_alike(digests: Sequence[bytes]) -> tuple[None, list[int | None]]:
    """For each rank, an earlier one with the same report, if any. It sends that rank's number instead of its report."""
    first: dict[bytes, int] = {}
    return None, [None if first.setdefault(d, rank) == rank else first[d] for rank, d in enumerate(digests)]


def spelled_out(reports: Sequence[Report | int]) -> list[Report]:
    return [cast(Report, reports[report]) if isinstance(report, int) else report for report in reports]


@dataclass(frozen=True, slots=True)
class Inventory:
    keys: tuple[str, ...]
    holding_of: tuple[int, ...]
    holdings: tuple[Holding, ...]

    @classmethod
    def of(cls, holdings: dict[str, Holding]) -> Inventory:
        distinct: dict[Holding, int] = {}
        # Like tensors mostly share one object, and hashing a holding is slow.
        objects = {id(holding): holding for holding in holdings.values()}
        numbers = {name: distinct.setdefault(holding, len(distinct)) for name, holding in objects.items()}
        holding_of = tuple([numbers[id(holding)] for holding in holdings.values()])
        return cls(tuple(holdings), holding_of, tuple(distinct))

    @classmethod
    def of_shards(cls, shards: Iterable[ShardedTensor]) -> Inventory:
        holdings: dict[str, Holding] = {}
        alike: dict[object, Holding] = {}
        for shard in shards:
            box, shape = shard.box, tuple(shard.global_shape)
            form = shard.dtype, shape, box.offset, box.shape, is_main_replica(shard.replica_id)
            if (holding := alike.get(form)) is None:
                if shard.dtype not in DTYPE_NAME:
                    raise CheckpointError(
                        f"{shard.key!r} has the dtype {shard.dtype}, which cannot be sharded. Cast it."
                    )
                pieces = () if 0 in box.shape else ((box, is_main_replica(shard.replica_id)),)
                holding = alike[form] = Holding(DTYPE_NAME[shard.dtype], shape, pieces)
            holdings[shard.key] = merge(shard.key, holdings[shard.key], holding) if shard.key in holdings else holding
        return cls.of(holdings)

    def report(self) -> Report:
        return Report(pack([self.keys, self.holding_of]), self.holdings)

    def report_of_mains(self) -> Report:
        """Without the other replicas, of which a rank holds ever more as they are split among more writers."""
        mains = [h._replace(pieces=tuple([piece for piece in h.pieces if piece[1]])) for h in self.holdings]
        return Inventory.of(dict(zip(self.keys, [mains[i] for i in self.holding_of], strict=True))).report()


def merge(key: str, first: Holding, second: Holding) -> Holding:
    if first[:2] != second[:2]:
        raise CheckpointError(
            f"The shards of {key!r} disagree: one is of a {first.dtype} tensor of shape {first.shape}, another of "
            f"a {second.dtype} tensor of shape {second.shape}. Give different tensors different keys."
        )
    return first._replace(pieces=first.pieces + second.pieces)


def pack(value: object) -> bytes:
    """Equal values give equal bytes, so rank 0 unpacks each distinct one only once."""
    return zlib.compress(json.dumps(value).encode(), 1)


def unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


@dataclass(frozen=True, slots=True)
class Family:
    """Tensors that are laid out alike on every rank."""

    keys: tuple[str, ...]
    holders: tuple[tuple[int, Holding], ...]

    def layout(self) -> tuple[str, Shape]:
        """The dtype and global shape, which all holders must agree on."""
        seen: dict[tuple[str, Shape], list[int]] = {}
        for rank, holding in self.holders:
            seen.setdefault((holding.dtype, holding.shape), []).append(rank)
        if len(seen) > 1:
            sides = " but ".join(f"{dtype} {shape} on {name_ranks(ranks)}" for (dtype, shape), ranks in seen.items())
            raise CheckpointError(
                f"{self.keys[0]!r} is {sides[:400]}. If these are parts of one tensor, pass a DTensor or a "
                "ckpt.ShardedTensor. If each rank has a value of its own, wrap it in ckpt.PerRank."
            )
        return next(iter(seen))

    def tied_to(self) -> str | None:
        """The key whose memory these tensors are, on every rank that holds a part of them."""
        claims = {holding.tied_to for _, holding in self.holders if holding.pieces}
        return claims.pop() if len(claims) == 1 else None

    def replicas(self) -> dict[Box, tuple[tuple[int, ...], tuple[int, ...]]]:
        """For each box, the ranks that hold it, and the rank of each of its main replicas.

        Ranks that share a holding are handled as one, so the work is ranks plus boxes rather than their product.
        """
        ranks_with: dict[int, list[int]] = {}
        claims: dict[Box, list[tuple[int, bool]]] = {}
        for rank, holding in self.holders:
            if (name := id(holding)) not in ranks_with:
                ranks_with[name] = []
                for box, main in holding.pieces:
                    claims.setdefault(box, []).append((name, main))
            ranks_with[name].append(rank)
        found = {}
        alike: dict[tuple[tuple[int, bool], ...], tuple[tuple[int, ...], tuple[int, ...]]] = {}
        for box, claim in claims.items():
            if len(claim) == 1:
                holders = tuple(ranks_with[claim[0][0]])
                found[box] = holders, holders if claim[0][1] else ()
                continue
            if (signature := tuple(claim)) not in alike:
                holders = tuple(sorted({rank for name, _ in claim for rank in ranks_with[name]}))
                alike[signature] = holders, tuple(sorted(r for name, main in claim if main for r in ranks_with[name]))
            found[box] = alike[signature]
        return found


def survey(reports: Sequence[Report]) -> list[Family]:
    """Group the keys of all ranks into families. The work is ranks x layouts, plus keys x distinct schemas."""
    ranks_of: dict[bytes, list[int]] = {}
    for rank, report in enumerate(reports):
        ranks_of.setdefault(report.schema, []).append(rank)
    schemas = list(ranks_of.values())
    signatures: dict[str, list[tuple[int, int]]] = {}
    for number, schema in enumerate(ranks_of):
        for key, holding in zip(*unpack(schema), strict=True):
            signatures.setdefault(key, []).append((number, holding))
    families: dict[tuple[tuple[int, int], ...], list[str]] = {}
    for key, signature in signatures.items():
        families.setdefault(tuple(signature), []).append(key)
    return [
        Family(
            tuple(keys),
            tuple(sorted((rank, reports[rank].holdings[i]) for number, i in signature for rank in schemas[number])),
        )
        for signature, keys in families.items()
    ]
