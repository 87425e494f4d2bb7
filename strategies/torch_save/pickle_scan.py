"""Looks over a pickle for the two claims that Python's unpickler allocates for unchecked: lengths and memo slots."""

from __future__ import annotations

import pickletools
import re

_COUNT_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}


def _harmless_run() -> re.Pattern[bytes]:
    """Opcodes that claim nothing. A DCP index has millions, which a loop in Python would take minutes over."""
    by_size: dict[int, bytes] = {}
    for code, opcode in _OPCODES.items():
        size = opcode.arg.n if opcode.arg else 0
        if size >= 0 and opcode.name not in ("STOP", "LONG_BINPUT", "FRAME"):
            by_size[size] = by_size.get(size, b"") + b"\\x%02x" % code
    forms = [b"[%s].{%d}" % (codes, size) for size, codes in sorted(by_size.items())]
    return re.compile(b"(?:%s|r..\\x00\\x00){0,256}" % b"|".join(forms), re.DOTALL)


_HARMLESS = _harmless_run()


def check_claims(data: bytes | bytearray) -> None:
    """Raises ValueError if the pickle claims more than its own size could hold."""
    at = 0
    while (run := _HARMLESS.match(data, at)) and (at := run.end()) < len(data):
        opcode = _OPCODES.get(data[at])
        if opcode is None or opcode.name == "STOP":
            return  # The unpickler ends here too.
        at, claim, size = at + 1, 0, opcode.arg.n if opcode.arg else 0
        if size == pickletools.UP_TO_NEWLINE:
            start, at = at, data.index(b"\n", at) + 1
            if opcode.name in ("GLOBAL", "INST"):
                at = data.index(b"\n", at) + 1
            elif opcode.name == "PUT":
                claim = int(data[start:at])
        elif size < 0:
            claim = int.from_bytes(data[at : at + _COUNT_BYTES[size]], "little")
            at += _COUNT_BYTES[size] + claim
        else:
            if opcode.name in ("LONG_BINPUT", "FRAME"):
                claim = int.from_bytes(data[at : at + size], "little")
            at += size
        if claim > len(data):
            raise ValueError(f"its {opcode.name} claims {claim:,} in a pickle of {len(data):,} bytes")
