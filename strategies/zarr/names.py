"""From keys, which are any text, to node names that Zarr, every store and the checkpoint's other files allow.

The stored format depends on these rules.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

import xxhash

_LONGEST = 200  # File systems allow 255 bytes.
_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]")
_UNSAFE_OR_CAPITAL = re.compile(r"[^a-z0-9_.-]")
_RESERVED = re.compile(
    r"\.|__|(rank\d+|attempt|placements|damaged)-|(zarr\.json|manifest\.json|huggingface)$", re.IGNORECASE
)


def node_names(keys: Iterable[str]) -> dict[str, str]:
    """A name for each key. No two are equal, even on a file system that ignores case."""
    names = {key: _escape(key, _UNSAFE) for key in keys}
    uses = Counter(name.lower() for name in names.values())
    return {key: name if uses[name.lower()] == 1 else _escape(key, _UNSAFE_OR_CAPITAL) for key, name in names.items()}


def _escape(key: str, unsafe: re.Pattern[str]) -> str:
    name = unsafe.sub(lambda match: _in_hex(match[0]), key)
    if _RESERVED.match(name):
        name = _in_hex(name[0]) + name[1:]
    if len(name) > _LONGEST:
        name = f"{name[: _LONGEST - 34]}~~{xxhash.xxh3_128_hexdigest(_utf8(key))}"
    return name or "~"


def _in_hex(text: str) -> str:
    # Not a percent sign, which a reader that fetches chunks by URL would decode.
    return "".join(f"~{byte:02x}" for byte in _utf8(text))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
