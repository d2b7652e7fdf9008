"""Guards that flip whichever way the point moves: `a != 0` at zero, or `allclose` at the start.

The steps from a test to its guard are run again, with the tested value shifted up and down by the
size of its tangent. A replay would not do, since `new == old` hangs on rounding.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tapekit.errors import BranchError
from tapekit.graph.graph import Graph
from tapekit.graph.repeats import first_copies
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Value
from tapekit.ops.linear import Gather, Linear
from tapekit.sweeps.point import Lookup
from tapekit.sweeps.slivers.margins import (
    INEQUALITIES,
    NEGLIGIBLE,
    SLIVER,
    TOLERANCE,
    Guards,
    Suspect,
    flipping,
    largest,
    producer_in_step,
    recorded_sides,
)
from tapekit.sweeps.slivers.passes import Passes

_SUMS = {"add", "subtract"}
_SIZES = {"absolute", "fabs"}
_SCALINGS = {"multiply", "divide"}
_UNCONVERGED = 300
"""A band up to `TOLERANCE` wide is a sliver too, if its residual's tangent is so many times that
residual. In a loop that converges, the factor is about the logarithm of the tolerance."""


class _Shift(NamedTuple):
    """A slot that a test holds near a value, or near the slot `less`."""

    guard: int
    nodes: set[int]
    """Those from the slot to the guard."""
    slot: int
    less: int | None = None


def suspects(passes: Passes, guards: Guards, with_scalars: bool) -> Iterator[Suspect]:
    """The suspects among `guards`. Scalar norms are left to `tolerances`, unless `with_scalars`."""
    graph, ties = passes.subgraph.graph, []
    for guard, (tests, nodes) in guards.items():
        for node in tests:
            name, operands = graph.label(node), graph.wiring.inputs[node]
            sides = operands[:2]  # The tolerances of `isclose` may be taped too.
            taped = [s for s in sides if graph.variables[s] and graph.spec(s).continuous]
            left, right = recorded_sides(graph, node)
            is_scalar = not any(graph.spec(slot).shape for slot in operands)
            is_near = abs(left - right) <= 10 * SLIVER * max(1, abs(left))
            if not taped:
                continue
            passed, residual = _residual(graph, taped[0])
            is_size = any(graph.label(step) in _SIZES for step in passed)
            if name not in INEQUALITIES:
                if is_scalar and "close" not in name and left != right:
                    continue
                shift = _Shift(guard, nodes | passed, residual)
                yield _Band(passes, [_Shift(guard, nodes, *taped) if taped[1:] else shift])
            elif is_size and (with_scalars or not is_scalar) and abs(left - right) <= TOLERANCE:
                if not (taped[1:] and left == right):
                    yield _Band(passes, [_Shift(guard, nodes | passed, residual)])
            elif is_scalar and is_near and not is_size:
                ties.append(_Shift(guard, nodes, *taped))
    if len(ties) > 1:
        yield from (_Band(passes, group) for group in _grouped(graph, ties) if len(group) > 1)


def _residual(graph: Graph, slot: int) -> tuple[set[int], int]:
    """The residual that a tested value is the size or a multiple of, and the nodes in between.

    `abs(r)` hides the tangent of `r`, and `(u - old) / dt` hides the terms that show its rounding.
    """
    passed, found, at = set[int](), (set[int](), slot), slot
    while (node := producer_in_step(graph, at, slot)) is not None and len(passed) < 5:
        op = graph.op(node)
        if op.name in _SUMS:
            return passed, at
        if not (op.name in _SCALINGS | _SIZES or isinstance(op, Linear | Gather)):
            break
        taped = [s for s in graph.wiring.inputs[node] if graph.variables[s] is not None]
        if len(taped) > 1:
            break
        passed, at = passed | {node}, taped[0]
        found = (passed, at) if op.name in _SIZES else found
    return found


def _grouped(graph: Graph, ties: list[_Shift]) -> list[list[_Shift]]:
    """Groups the inequalities on one quantity. `c > 0` and `c < 0` together close both sides."""
    wiring, nodes = graph.wiring, set[int]()
    slots = {slot for tie in ties for slot in (tie.slot, tie.less) if slot is not None}
    for _ in range(4):
        nodes |= {wiring.producer[slot] for slot in slots} - {LEAF}
        slots = wiring.read_by(nodes)
    first, groups = first_copies(graph, sorted(nodes), {}), defaultdict(list)
    for tie in ties:
        pair = [slot for slot in (tie.slot, tie.less) if slot is not None]
        pair.sort(key=lambda slot: first.get(slot, slot))
        key = graph.places[tie.guard].timestep, *(first.get(slot, slot) for slot in pair)
        groups[key].append(_Shift(tie.guard, tie.nodes, *pair))
    return list(groups.values())


class _Band:
    """Shifts of one quantity. The guard of any of them may close either side."""

    def __init__(self, passes: Passes, shifts: list[_Shift]) -> None:
        graph, (guard, _, *slots) = passes.subgraph.graph, shifts[0]
        self.graph, self.passes, self.shifts, self.node = graph, passes, shifts, shifts[-1].guard
        self.terms = [slot for slot in slots if slot is not None]
        for slot in list(self.terms):
            node = producer_in_step(graph, slot, graph.wiring.outputs[guard][0])
            if node is not None and graph.label(node) in _SUMS:
                self.terms += graph.wiring.inputs[node]
        self.reads = set(self.terms).union(*(graph.wiring.read_by(s.nodes) for s in shifts))

    def judge(self, value: Lookup, tangent: Lookup) -> bool:
        shift = self.shifts[0]
        move = np.nan_to_num(np.abs(_difference(tangent, shift)))
        scale = largest(*map(tangent, self.terms))
        floor = max(NEGLIGIBLE * scale, 1e-11 * largest(*map(value, self.terms)))
        if (fastest := largest(move)) <= floor:
            return bool(scale) or all(tangent(slot) is None for slot in self.terms)
        move, steps = np.where(move > floor, move, 0), [SLIVER]
        if fastest > _UNCONVERGED * largest(_difference(value, shift)):
            steps.append(min(1, TOLERANCE / fastest))
        for step in steps:
            flips = all(self._flips(value, side * step * move) for side in (1, -1))
            if flips and not self.passes.excuse(self.node):
                raise flipping(self.graph, self.node)
        return True

    def _flips(self, value: Lookup, move: Value) -> bool:
        graph, wiring = self.graph, self.graph.wiring
        for shift in self.shifts:
            values = {shift.slot: value(shift.slot) + move}
            try:
                for node in sorted(shift.nodes):
                    (out,), ins = wiring.outputs[node], wiring.inputs[node]
                    if out not in values and not values.keys().isdisjoint(ins):
                        operands = [values[s] if s in values else value(s) for s in ins]
                        values[out] = graph.op(node).apply(*operands)
            except BranchError:
                return True
        return False


def _difference(lookup: Lookup, shift: _Shift) -> Value:
    own, other = lookup(shift.slot), None if shift.less is None else lookup(shift.less)
    return (0.0 if own is None else own) - (0.0 if other is None else other)
