"""Element types by their torch names, usable without importing torch."""

from __future__ import annotations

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

ITEMSIZE = {
    "bool": 1,
    **{f"{kind}{bits}": 1 for kind in ("int", "uint") for bits in range(1, 8)},
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    "bfloat16": 2,
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float4_e2m1fn_x2": 1,
    **{f"complex{bits}": bits // 8 for bits in (32, 64, 128)},
    **{f"bits{kind}": 1 for kind in ("1x8", "2x4", "4x2", "8")},
    "bits16": 2,
}
