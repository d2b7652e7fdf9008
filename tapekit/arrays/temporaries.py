"""Reuses the memory of a large constant that is a temporary, as `2 * u` is in `2 * u - v`.

NumPy does that for its own arrays, and tells them by the C stack. Here the caller's bytecode says
whether a result goes straight into another operator, so that nothing else can have seen it.
"""

from __future__ import annotations

import dis
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any
from weakref import ref

import numpy as np

from tapekit.arrays.array import Array

LARGE_BYTES = 256 * 1024
"""NumPy's own threshold."""

_LOADS = tuple(f"LOAD_{kind}" for kind in ("CONST", "DEREF", "FAST", "GLOBAL", "NAME", "SMALL"))
_COMMUTATIVE = np.add, np.multiply


class _Handover:
    """From one operator in a program's code to the next, which takes its result."""

    def __init__(self) -> None:
        self.waiting: ref[Array] | None = None
        self.is_safe = True

    def offer(self, result: Array) -> None:
        # Several at once are the entries of an object array, which may each be read many times.
        self.is_safe &= self.waiting is None or self.waiting() is None
        self.waiting = ref(result)

    def take(self, operand: Any) -> bool:
        waiting: Any = self.waiting
        if not (self.is_safe and waiting and waiting() is operand):
            return False
        self.waiting = None
        del operand._held  # If compiled code reads it again after all, that raises.
        return True


def apply(ufunc: np.ufunc, left: Any, right: Any, a: Any, b: Any, caller: FrameType) -> Array:
    """`ufunc` of two operands whose data are `a` and `b`, for the operator that `caller` runs."""
    _keep_freed_memory()
    takes, gives = _handovers(caller.f_code, caller.f_lasti)
    out = None
    for handover in takes:
        if _can_hold(a, b) and handover.take(left):
            out = a
        elif ufunc in _COMMUTATIVE and _can_hold(b, a) and handover.take(right):
            out = b
    result = object.__new__(Array)
    result._held = held = ufunc(a, b, out=out)
    result._shape, result._taped = held.shape, False
    if gives is not None:
        gives.offer(result)
    return result


@cache
def _keep_freed_memory() -> None:
    """glibc returns free memory above twice the largest block that it has freed, and maps it again
    page by page. That can triple the time of a step, so this frees a large one."""
    np.empty(2**23, np.uint8)


def _can_hold(data: Any, other: Any) -> bool:
    """Whether the result of the two has the type and the shape of `data`."""
    if type(data) is not np.ndarray or data.dtype.kind not in "fc":
        return False
    if type(other) is float or type(other) is int:
        return True
    return getattr(other, "dtype", None) is data.dtype and other.shape in ((), data.shape)


@lru_cache(maxsize=1024)
def _handovers(code: CodeType, offset: int) -> tuple[list[_Handover], _Handover | None]:
    """Those that end at the instruction at `offset`, and the one that begins there."""
    table = _table(code)
    gives = next((handover for (start, _), handover in table.items() if start == offset), None)
    return [handover for (_, end), handover in table.items() if end == offset], gives


@lru_cache(maxsize=256)
def _table(code: CodeType) -> dict[tuple[int, int], _Handover]:
    """By the offsets of their two operators."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    return {
        (each.offset, end): _Handover()
        for k, each in enumerate(instructions)
        if each.opname == "BINARY_OP" and (end := _taker(instructions, k)) is not None
    }


def _taker(instructions: list[dis.Instruction], start: int) -> int | None:
    """The offset of the operator that takes the result of one, if nothing else can reach it."""
    above = 0  # How many values lie above that result on the stack.
    for k in range(start + 1, len(instructions)):
        each = instructions[k]
        if each.opname == "BINARY_OP" and above < 2:
            return each.offset
        is_moving = each.opname in ("COPY", "SWAP") or each.opcode in dis.hasjrel
        if is_moving or not (above or each.opname.startswith((*_LOADS, "PUSH_NULL"))):
            break
        if (above := above + dis.stack_effect(each.opcode, each.arg)) < 1:
            break
    return None
