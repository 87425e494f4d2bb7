"""Follows a pickle's opcodes without building anything, to refuse one that would crash or exhaust its reader.

Python's unpickler allocates whatever a length or a memo slot claims. It also hashes keys by a recursion in C that has
no limit and cannot be interrupted, so a check of the finished objects would come too late.
"""

from __future__ import annotations

import math
import pickle
import pickletools
from typing import Any

from ckpt.core import limits
from ckpt.core.errors import CorruptCheckpointError

REPEATED_ITEMS = 1 << 20
"""How many items a pickle may add by referring to its objects again, besides 16 for each of its own bytes."""

_LEAF, _PUT, _GET, _MARK, _WRAP, _CALL, _FILL, _BUILD, _POP, _FRAME, _STOP, _SKIP = range(12)
_TO_MARK, _MEMOIZE = -1, pickle.MEMOIZE[0]
_EFFECTS = {
    **dict.fromkeys(["PUT", "BINPUT", "LONG_BINPUT"], (_PUT, 0)),
    **dict.fromkeys(["GET", "BINGET", "LONG_BINGET", "DUP"], (_GET, 0)),
    **dict.fromkeys(["TUPLE", "LIST", "DICT", "FROZENSET", "INST", "OBJ"], (_WRAP, _TO_MARK)),
    **dict.fromkeys(["APPENDS", "SETITEMS", "ADDITEMS"], (_FILL, _TO_MARK)),
    **dict.fromkeys(["REDUCE", "NEWOBJ", "STACK_GLOBAL"], (_CALL, 2)),
    **dict.fromkeys(["PROTO", "READONLY_BUFFER"], (_SKIP, 0)),
    "TUPLE1": (_WRAP, 1),
    "TUPLE2": (_WRAP, 2),
    "TUPLE3": (_WRAP, 3),
    "BINPERSID": (_CALL, 1),
    "NEWOBJ_EX": (_CALL, 3),
    "APPEND": (_FILL, 1),
    "SETITEM": (_FILL, 2),
    "BUILD": (_BUILD, 1),
    "MARK": (_MARK, 0),
    "POP": (_POP, 1),
    "POP_MARK": (_POP, _TO_MARK),
    "FRAME": (_FRAME, 0),
    "STOP": (_STOP, 0),
}
"""What an opcode does, and how many objects it takes from the stack. Any other pushes an object that holds none."""
_OPCODES = {
    ord(opcode.code): (*_EFFECTS.get(opcode.name, (_LEAF, 0)), opcode.arg.n if opcode.arg else 0, opcode.name)
    for opcode in pickletools.opcodes
}
_COUNT_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}

_Object = list[Any]
"""How many items it has once all references are written out, its depth, and whether it has been referred to.

A DCP index has millions of objects, so these are lists, and the scan is one loop that calls little.
"""


def scan(data: bytes | bytearray, where: str, is_trusted: bool = False) -> int:
    """The length of the pickle at the start of `data`. One that `is_trusted` may have any depth and sharing.

    Raises EOFError if it goes on beyond the data, and ValueError or LookupError if it is malformed.
    """
    deepest, spare = (math.inf, math.inf) if is_trusted else (limits.DEPTH, REPEATED_ITEMS + 16 * len(data))
    stack: list[_Object] = []
    below_marks: list[list[_Object]] = []
    memo: dict[int, _Object] = {}
    at, end, is_in_frame = 0, len(data), False
    while True:
        if at >= end:
            if not is_in_frame:
                raise EOFError("its pickle has no end")
            if at > end:  # The unpickler would skip bytes here, and so see other opcodes than these.
                raise ValueError("an opcode reaches beyond its frame")
            end, is_in_frame = len(data), False
            continue
        if (code := data[at]) == _MEMOIZE:  # One opcode in four.
            memo[len(memo)] = stack[-1]
            at += 1
            continue
        effect, count, size, name = _OPCODES[code]
        start = at + 1
        if (at := start + size if size >= 0 else _argument_end(data, start, size, name)) > end:
            continue

        if effect == _GET:
            found = memo[data[start] if size == 1 else _number(data[start:at], size)] if size else stack[-1]
            found[2] = True
            stack.append(found)
            if (spare := spare - found[0]) < 0:
                raise _refusal(where, "refers to its own objects so often that they would multiply beyond ckpt's limit")
        elif effect == _LEAF:
            stack.append([1 if size >= 0 else 1 + (at - start) // 16, 0, False])
        elif effect == _MARK:
            below_marks.append(stack)
            stack = []
            if len(below_marks) > 2 * deepest:  # A level may open two: one for its arguments, and one for its items.
                raise _refusal(where, f"has more levels of nesting than ckpt's limit of {limits.DEPTH}")
        elif count:
            if count == _TO_MARK or (effect == _POP and not stack):
                taken, stack = stack, below_marks.pop()
            else:
                taken = stack[-count:]
                del stack[-count:]
            items = depth = 0
            for part in taken:
                items += part[0]
                if part[1] > depth:
                    depth = part[1]
            if effect == _WRAP:
                stack.append([items + 1, depth + 1, False])
            elif effect == _CALL:
                stack.append([items, depth, False])
            elif effect != _POP:
                target = stack[-1]
                # Whatever refers to it was measured without these items. An object's attributes may come late, as with
                # a parent that its children point to, since nothing hashes or walks them.
                if target[2] and effect == _FILL and not is_trusted:
                    raise _refusal(where, "has a list, dict or set that contains itself")
                target[0] += items
                target[1] = max(target[1], depth + 1)
            if depth >= deepest:
                raise _refusal(where, f"has more levels of nesting than ckpt's limit of {limits.DEPTH}")
        elif effect == _PUT:
            if (slot := _number(data[start:at], size)) > at:
                raise ValueError(f"its {name} claims slot {slot:,} after {at:,} bytes")
            memo[slot] = stack[-1]
        elif effect == _FRAME:
            if is_in_frame:
                raise ValueError("a frame begins inside another")
            end, is_in_frame = at + _claimed(data, at, _number(data[start:at], size), name), True
        elif effect == _STOP:
            return at


def _argument_end(data: bytes | bytearray, at: int, size: int, name: str) -> int:
    """Where an argument of no fixed size ends, if it begins `at`."""
    if size != pickletools.UP_TO_NEWLINE:
        first = at + _COUNT_BYTES[size]
        return first + _claimed(data, first, int.from_bytes(data[at:first], "little"), name)
    end = at
    for _ in range(2 if name in ("GLOBAL", "INST") else 1):
        if not (end := data.find(b"\n", end) + 1):
            raise EOFError(f"its {name} has no end")
    return end


def _claimed(data: bytes | bytearray, at: int, length: int, name: str) -> int:
    if at + length > len(data):
        raise EOFError(f"its {name} claims {length:,} bytes in a pickle of {len(data):,}")
    return length


def _number(argument: bytes | bytearray, size: int) -> int:
    return int(argument) if size == pickletools.UP_TO_NEWLINE else int.from_bytes(argument, "little")


def _refusal(where: str, problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"The pickle in {where} {problem}. Only if you trust where the file came from, pass allow_pickle=True "
        "(--allow-pickle), which skips this check."
    )
