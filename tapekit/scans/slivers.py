"""Tells whether a scan may hold only on a sliver, as a bisection does.

The search for slivers compares the turns of a loop, and follows its result through the rest of the
recording. So such a scan is recorded turn by turn, and is then judged as any loop is.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from tapekit.ad.variants import nodes_in
from tapekit.errors import SolveError, TapeError
from tapekit.ir.op import Op
from tapekit.ir.types import Value, Values
from tapekit.sweeps.point import Point
from tapekit.sweeps.scans import Loop, seen_in
from tapekit.sweeps.slivers import bisections, margins
from tapekit.sweeps.slivers.search import Search

_WATCHED, _LONGEST = 100, 1000
"""In turns. A bisection has used up all digits well before the first."""


def may_be_a_sliver(loop: Loop, operands: Values) -> bool:
    if not loop.step.graph.has_tests:
        return False
    with np.errstate(all="ignore"):
        try:
            _search_first_turn(loop, operands)
            return loop.form.length <= _LONGEST and _closes_in(loop, operands)
        except (TapeError, ArithmeticError, ValueError, LookupError) as error:
            return isinstance(error, SolveError) and "sliver" in str(error)


def _search_first_turn(loop: Loop, operands: Values) -> None:
    step, (fixed, carries, xs) = loop.step, loop.scan(None).parted(operands)
    inputs = [np.float64(0), *carries, *[x[-1 if loop.form.reverse else 0] for x in xs], *fixed]
    varying = {*compress(loop.inputs, loop.varying)}
    frame = step.frame_at(inputs, (*step.guards, *step.outputs))
    whole = step.between(tuple(map(varying.__contains__, step.inputs)), step.outputs)
    Search(whole, step.guards).run(frame, partial(Point, frame))


def _closes_in(loop: Loop, operands: Values) -> bool:
    scan = loop.scan(None)
    if not any(_is_signed(op) and len(lengths) == 1 for op, lengths in nodes_in(scan)):
        return False
    fixed, carries, xs = scan.parted(operands)
    length, order = min(scan.length, _WATCHED), -1 if scan.reverse else 1
    start = replace(scan, length=length, reverse=False)
    columns = seen_in(
        start, _is_signed, _Sides, [*fixed, *carries, *[x[::order][:length] for x in xs]]
    )
    return any(
        bisections.close_in([turn.pairs for turn in column], column[0].is_array)
        for column in columns
        if column.ndim == 1 and all(turn.pairs for turn in column)
    )


def _is_signed(op: Op) -> bool:
    return op.name in bisections.SIGNED


class _Sides:
    def __init__(self, op: Op, *values: Value) -> None:
        *operands, result = values
        has_sides = margins.has_sides(op, result)
        self.pairs = margins.sides(op, operands, result) if has_sides else ()
        self.is_array = bool(np.ndim(result))
