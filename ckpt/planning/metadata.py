"""What each rank holds, in a form that stays cheap to plan on with thousands of ranks.

Most of a model's tensors are laid out like some other one. A rank therefore describes each distinct layout once,
and the planners work on groups of like tensors rather than on every shard of every tensor.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, name_ranks


class TensorMetadata(NamedTuple):
    """What one rank has of one tensor."""

    dtype: str
    shape: Shape
    pieces: tuple[tuple[Box, bool], ...]
    """Each box that is not empty, and whether it is the main replica."""
    kind: str = ""
    tied_to: str | None = None


class PackedMetadata(NamedTuple):
    """A rank's metadata on its way to rank 0. Ranks that hold the same tensors send the same `schema`."""

    schema: bytes
    layouts: tuple[TensorMetadata, ...]


@dataclass(frozen=True, slots=True)
class RankMetadata:
    """What one rank has of each of its tensors."""

    keys: tuple[str, ...]
    layout_of: tuple[int, ...]
    layouts: tuple[TensorMetadata, ...]

    @classmethod
    def of(cls, layouts: dict[str, TensorMetadata]) -> RankMetadata:
        distinct: dict[TensorMetadata, int] = {}
        # Like tensors mostly share one object, and hashing one is slow.
        objects = {id(metadata): metadata for metadata in layouts.values()}
        numbers = {name: distinct.setdefault(metadata, len(distinct)) for name, metadata in objects.items()}
        layout_of = tuple([numbers[id(metadata)] for metadata in layouts.values()])
        return cls(tuple(layouts), layout_of, tuple(distinct))

    def packed(self) -> PackedMetadata:
        return PackedMetadata(pack([self.keys, self.layout_of]), self.layouts)


def pack(value: object) -> bytes:
    """A value as compressed JSON. Equal values give equal bytes, so rank 0 unpacks each distinct one only once."""
    return zlib.compress(json.dumps(value).encode(), 1)


def unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


@dataclass(frozen=True, slots=True)
class TensorGroup:
    """Tensors that are laid out alike on every rank."""

    keys: tuple[str, ...]
    holders: tuple[tuple[int, TensorMetadata], ...]

    def layout(self) -> tuple[str, Shape]:
        """The dtype and global shape, which all holders must agree on."""
        seen: dict[tuple[str, Shape], list[int]] = {}
        for rank, metadata in self.holders:
            seen.setdefault((metadata.dtype, metadata.shape), []).append(rank)
        if len(seen) > 1:
            sides = " but ".join(f"{dtype} {shape} on {name_ranks(ranks)}" for (dtype, shape), ranks in seen.items())
            raise CheckpointError(
                f"{self.keys[0]!r} is {sides[:400]}. If these are parts of one tensor, pass a DTensor or a "
                "ckpt.ShardedTensor. If each rank has a value of its own, wrap it in ckpt.PerRank."
            )
        return next(iter(seen))

    def tied_to(self) -> str | None:
        """The key whose memory these tensors are, on every rank that holds a part of them."""
        claims = {metadata.tied_to for _, metadata in self.holders if metadata.pieces}
        return claims.pop() if len(claims) == 1 else None

    def replicas(self) -> dict[Box, tuple[tuple[int, ...], tuple[int, ...]]]:
        """For each box, the ranks that hold it, and the rank of each of its main replicas.

        Ranks that share a layout are handled as one, so the work is ranks plus boxes rather than their product.
        """
        ranks_with: dict[int, list[int]] = {}
        claims: dict[Box, list[tuple[int, bool]]] = {}
        for rank, metadata in self.holders:
            if (name := id(metadata)) not in ranks_with:
                ranks_with[name] = []
                for box, main in metadata.pieces:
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


def group_tensors(reports: Sequence[PackedMetadata]) -> list[TensorGroup]:
    """Sort the keys of all ranks into groups. The work is ranks x layouts, plus keys x distinct schemas."""
    ranks_of: dict[bytes, list[int]] = {}
    for rank, report in enumerate(reports):
        ranks_of.setdefault(report.schema, []).append(rank)
    schemas = list(ranks_of.values())
    signatures: dict[str, list[tuple[int, int]]] = {}
    for number, schema in enumerate(ranks_of):
        for key, metadata in zip(*unpack(schema), strict=True):
            signatures.setdefault(key, []).append((number, metadata))
    groups: dict[tuple[tuple[int, int], ...], list[str]] = {}
    for key, signature in signatures.items():
        groups.setdefault(tuple(signature), []).append(key)
    return [
        TensorGroup(
            tuple(keys),
            tuple(sorted((rank, reports[rank].layouts[i]) for number, i in signature for rank in schemas[number])),
        )
        for signature, keys in groups.items()
    ]
