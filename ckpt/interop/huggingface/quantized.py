"""Dequantizes, box by box, the two formats in which open models are published: scaled FP8 and MXFP4."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

import torch

from ckpt.core.box import Box
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError
from ckpt.core.weight_map import MappedWeight, Piecewise, Read, WeightMap

SCALES = ("_scale_inv", "_scale")
"""How the name of a weight's scales goes on from its own. Despite the first, both multiply."""
_FOR_ACTIVATIONS = ("activation_scale", "input_scale")
_SCALE = re.compile(r"(scale|absmax|quant_map)[^.]*$")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_GROUP = 32
"""The values of MXFP4 that share a scale."""


def block_size(settings: object) -> list[int] | None:
    """The shape of the blocks that share a scale, from the `quantization_config` of a config."""
    size = settings.get("weight_block_size") if isinstance(settings, dict) else None
    return size if isinstance(size, list) and all(type(side) is int and side > 0 for side in size) else None


def dequantized(weights: WeightMap, block: Sequence[int] | None) -> dict[str, MappedWeight]:
    """The same weights, with float32 in place of codes and their scales. `block` is the config's block size."""
    result = dict(weights)
    for name, codes in weights.items():
        scales = next((name + end for end in SCALES if name + end in weights), None)
        if scales and codes.dtype.startswith("float8"):
            result[name] = _from_fp8(name, codes, result.pop(scales), block)
            for end in _FOR_ACTIVATIONS:
                result.pop(f"{name.rpartition('.')[0]}.{end}", None)
        elif name.endswith("_blocks") and (stem := name.removesuffix("_blocks")) + "_scales" in weights:
            result[stem] = _from_mxfp4(name, result.pop(name), result.pop(f"{stem}_scales"))
    return result


def scales_in(weights: WeightMap) -> set[str]:
    """The names of the scales, which mean nothing without their codes, and must not be rounded."""
    coded = [name for name, weight in weights.items() if ITEMSIZE[weight.dtype] == 1]
    layers = {name.rpartition(".")[0] for name in coded} | set(coded)
    return {name for name in weights if _SCALE.search(name) and name.rpartition(".")[0] in layers}


def _from_fp8(name: str, codes: MappedWeight, scales: MappedWeight, block: Sequence[int] | None) -> MappedWeight:
    counts = (*scales.shape, *[1] * (len(codes.shape) - len(scales.shape)))
    given = (*[1] * (len(codes.shape) - len(block)), *block) if block else ()
    even = tuple(size // max(count, 1) for size, count in zip(codes.shape, counts, strict=False))
    if len(given) == len(codes.shape) and counts == tuple(-(-n // b) for n, b in zip(codes.shape, given, strict=True)):
        sizes = given
    elif len(counts) == len(even) and codes.shape == tuple(n * size for n, size in zip(counts, even, strict=True)):
        sizes = even
    else:
        raise CheckpointError(
            f"{name!r} of shape {codes.shape} has scales of shape {scales.shape}, and no block size fits both. Load "
            "the folder with its config.json, which gives the weight_block_size."
        )
    source = Piecewise({"codes": codes, "scales": scales}, partial(_fp8_box, codes, scales, sizes))
    return MappedWeight.of(source, "float32", codes.shape)


def _fp8_box(codes: MappedWeight, scales: MappedWeight, sizes: Sequence[int], read: Read, box: Box) -> torch.Tensor:
    blocks = [torch.arange(a, a + n, device="cpu") // b for a, n, b in zip(box.offset, box.shape, sizes, strict=True)]
    offset, shape = tuple(int(own[0]) for own in blocks), tuple(int(own[-1] - own[0]) + 1 for own in blocks)
    factors = _factors(read(scales, Box(offset[: len(scales.shape)], shape[: len(scales.shape)]))).view(shape)
    for axis, own in enumerate(blocks):
        factors = factors.index_select(axis, own - own[0])
    return factors.mul_(read(codes, box).float())


def _from_mxfp4(name: str, codes: MappedWeight, scales: MappedWeight) -> MappedWeight:
    if (codes.dtype, codes.shape) != ("uint8", (*scales.shape, _GROUP // 2)) or len(scales.shape) != 3:
        raise CheckpointError(f"{name!r} and its scales are not in the MXFP4 format. Load them into a quantized model.")
    experts, columns, groups = scales.shape
    source = Piecewise({"codes": codes, "scales": scales}, partial(_mxfp4_box, codes, scales))
    return MappedWeight.of(source, "float32", (experts, groups * _GROUP, columns))


def _mxfp4_box(codes: MappedWeight, scales: MappedWeight, read: Read, box: Box) -> torch.Tensor:
    """Dequantize one box. A column of the weight is a row of the codes, and a byte's low half is its first value."""
    (expert, row, column), (experts, rows, columns) = box.offset, box.shape
    first, skipped = divmod(row, _GROUP)
    groups = Box((expert, column, first), (experts, columns, -(-(skipped + rows) // _GROUP)))
    pairs = read(codes, Box((*groups.offset, 0), (*groups.shape, _GROUP // 2))).int()
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device="cpu")
    values = table[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)] * _factors(read(scales, groups))[..., None]
    return values.flatten(-2)[..., skipped : skipped + rows].transpose(1, 2)


def _factors(scales: torch.Tensor) -> torch.Tensor:
    """The scales as float32 factors. A scale that is stored as a plain byte is an exponent."""
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
