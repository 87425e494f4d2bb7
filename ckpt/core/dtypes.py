"""Element types by their torch names, usable without importing torch."""

from __future__ import annotations

import re

# The types that safetensors names. Any other is stored as U8, with its bytes as a last dimension.
SAFETENSORS_CODE = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}

_NAME = re.compile(r"[a-z]+(8|16|32|64|128|[1-7])(?:[x_][a-z0-9_]{1,32})?")


class _ItemSizes(dict[str, int]):
    """The bytes in one element. A name says how many bits that is, so a dtype that is newer than ckpt is known too."""

    def __missing__(self, name: str) -> int:
        if (match := _NAME.fullmatch(name)) is None:
            raise KeyError(name)
        return -(-int(match[1]) // 8)


ITEMSIZE = _ItemSizes(bool=1)
"""Once `core.memory` has been imported, this holds the installed torch's own figures."""
