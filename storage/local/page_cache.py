"""Whether a file's bytes are in this host's memory."""

from __future__ import annotations

import ctypes
import mmap
import sys

_PROBES = 4
_libc = ctypes.CDLL(None)


def is_cached(descriptor: int, offset: int, size: int) -> bool:
    """Whether a range of a file is in the page cache, judged by a few pages. True where the system does not say."""
    if sys.platform != "linux" or size <= 0:
        return True
    start = offset - offset % mmap.PAGESIZE
    try:
        mapping = mmap.mmap(descriptor, offset + size - start, access=mmap.ACCESS_COPY, offset=start)
    except (OSError, ValueError):
        return True
    with mapping:
        address, resident = ctypes.addressof(ctypes.c_char.from_buffer(mapping)), ctypes.c_ubyte(1)
        for probe in range(_PROBES):
            page = len(mapping) * (2 * probe + 1) // (2 * _PROBES) // mmap.PAGESIZE
            _libc.mincore(ctypes.c_void_p(address + page * mmap.PAGESIZE), ctypes.c_size_t(1), ctypes.byref(resident))
            if not resident.value & 1:
                return False
    return True
