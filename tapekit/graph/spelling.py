"""Reads the bytecode around a node, where its operation alone does not show what is meant."""

from __future__ import annotations

import dis
import re
from functools import lru_cache
from types import CodeType

from tapekit.graph.calls import Source


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    """With the index of each by its offset, and by that of each cache entry after it."""
    steps = list(dis.get_instructions(code))
    ends = [step.offset for step in steps[1:]] + [len(code.co_code)]
    return steps, {at: i for i, step in enumerate(steps) for at in range(step.offset, ends[i])}


@lru_cache(maxsize=4096)
def is_assertion(source: Source) -> bool:
    """Whether one branch of a test leads straight to a `raise`, and so computes nothing."""
    steps, index = _instructions(source[0])
    here = index[source[1]]
    here += steps[here].opname == "TO_BOOL"
    if "JUMP" not in steps[here].opname:
        return False
    for start in here + 1, index[steps[here].argval]:
        names = (step.opname for step in steps[start:])
        if next((n for n in names if re.search("RAISE|RETURN|JUMP", n)), "") == "RAISE_VARARGS":
            return True
    return False


def is_call(source: Source) -> bool:
    steps, index = _instructions(source[0])
    return "CALL" in steps[index[source[1]]].opname


def subscripts(source: Source) -> int:
    """How many operands of a comparison are written as subscripts, such as `grid[middle]`."""
    steps, index = _instructions(source[0])
    whole = steps[index[source[1]]].positions
    spans = [s.positions for s in steps if s.opname == "BINARY_SUBSCR" or s.argrepr == "[]"]
    starts, ends = ({span[side::2] for span in spans if span} for side in (0, 1))
    return sum((whole[0::2] in starts, whole[1::2] in ends)) if whole else 0


@lru_cache(maxsize=4096)
def is_tried(source: Source) -> bool:
    """Whether an instruction is inside a `try` with an `except`, in its own function."""
    (steps, index), at = _instructions(source[0]), source[1]
    entries = dis.Bytecode(source[0]).exception_entries  # type: ignore[attr-defined]
    for _ in entries:  # From the innermost handler outwards
        entry = next((e for e in entries if e.start <= at < e.end), None)
        if entry is None:
            break
        names = (step.opname for step in steps[index[entry.target] :])
        ending = "CHECK_EXC_MATCH", "WITH_EXCEPT_START", "RERAISE", "POP_EXCEPT"
        if next((name for name in names if name in ending), "") in ending[::3]:
            return steps[index[entry.target]].opname == "PUSH_EXC_INFO"
        at = entry.target
    return False
