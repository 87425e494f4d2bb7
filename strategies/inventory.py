"""What each rank holds, in a form that stays cheap to plan on with thousands of ranks.

Most of a model's tensors are laid out like some other one. A rank therefore describes each distinct layout once,
and the planners work on families of tensors rather than on every shard of every tensor.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
            form = shard.dtype, shape, box.offset, box.shape, shard.replica_id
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

    def replicas(self) -> dict[Box, tuple[list[int], list[int]]]:
        """For each box, the ranks that hold it, and the rank of each of its main replicas."""
        found: dict[Box, tuple[list[int], list[int]]] = {}
        for rank, holding in self.holders:
            for box, main in holding.pieces:
                holders, mains = found.setdefault(box, ([], []))
                if not holders or holders[-1] != rank:
                    holders.append(rank)
                if main:
                    mains.append(rank)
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
