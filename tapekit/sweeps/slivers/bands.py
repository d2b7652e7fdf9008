"""Guards that flip whichever way the point moves: `a != 0` at zero, a loop that starts converged.

The tangent of `abs(r)` or of a norm is zero where it matters. So the steps from the residual `r` to
the guard are run again, with `r` shifted up and down by the size of its tangent.
"""

from __future__ import annotations

import dis
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

import numpy as np

from tapekit.errors import BranchError
from tapekit.graph.graph import Graph
from tapekit.graph.repeats import first_copies
from tapekit.graph.wiring import LEAF
from tapekit.ops.base import Gather, Linear, Multilinear, Value
from tapekit.ops.discrete import Guard
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.slivers.margins import (
    INEQUALITIES,
    Lookup,
    Suspect,
    largest,
    line_of,
    recorded_sides,
    refusal,
)

_EVEN = {"absolute", "fabs", "square", "hypot", "norm"}
_SCALINGS = {"multiply", "divide"}
_SUMS = {"add", "subtract"}
_EXTREMES = {"max", "maximum", "fmax", "min", "minimum", "fmin"}
_RISING = {"sqrt", "power", "add", "log", "log2", "log10"} | _SCALINGS | _EXTREMES

_SLIVER = 1e-6
"""A path that ends within this relative change of the controls, on both sides, is a sliver."""
_TOLERANCE = 3e-3
"""So is a band up to this width, if its residual is far below that residual's tangent..."""
_UNCONVERGED = 300
"""...by this factor. In a loop that converges it is about the logarithm of the tolerance."""
_NEGLIGIBLE = 1e-4
"""Beside the tangents of its terms, that of a residual is then no more than the loop's error."""
_REMEDY = (
    "For a loop, use tapekit.solve_nonlinear or tapekit.scipy.optimize.brentq, or a fixed number "
    "of iterations. Leave a shortcut out, and write a formula for a special case, such as a "
    "series, with np.where."
)


@dataclass
class _Shift:
    """Slots that a test holds near a value. `less` is subtracted from the only one, if given."""

    slots: list[int]
    less: int | None = None
    is_alone: bool = True
    """False for an inequality, which holds on one side unless another one closes that."""


@dataclass
class _Cone:
    """The nodes from the shifted slots to a guard."""

    guard: int
    nodes: set[int] = field(default_factory=set)
    shifts: list[_Shift] = field(default_factory=list)


class _Reader:
    """Reads a guard's condition backwards."""

    def __init__(self, graph: Graph, guard: int) -> None:
        self.graph, self.cone = graph, _Cone(guard, {guard})
        self.step = graph.places[guard].timestep
        self._logic(graph.wiring.inputs[guard][0])

    def _node(self, slot: int) -> int | None:
        """Checkpointing has only one time step at hand."""
        node = self.graph.wiring.producer[slot]
        is_here = node != LEAF and self.graph.places[node].timestep == self.step
        return node if is_here and self.graph.ops[node] is not None else None

    def _is_taped(self, slot: int) -> bool:
        return self.graph.variables[slot] is not None

    def _logic(self, start: int) -> None:
        graph, todo = self.graph, [start]
        for slot in todo:
            node = self._node(slot)
            if node is None or node in self.cone.nodes:
                continue
            name, operands = graph.op(node).name, graph.wiring.inputs[node]
            if graph.spec(slot).continuous and name != "sign":
                continue
            self.cone.nodes.add(node)
            todo += operands
            if recorded_sides(graph, node):
                self._test(node, name, operands)

    def _test(self, node: int, name: str, operands: Sequence[int]) -> None:
        graph, shifts = self.graph, self.cone.shifts
        left, right = recorded_sides(graph, node) or (0.0, 0.0)
        is_scalar = not any(graph.spec(slot).shape for slot in operands)
        taped = [s for s in operands if self._is_taped(s) and graph.spec(s).continuous]
        if is_scalar and name not in INEQUALITIES and "close" not in name and left != right:
            return
        is_near = is_scalar and abs(left - right) <= 10 * _SLIVER * max(1, abs(left))
        smaller = operands[-1] if right < left else operands[0]
        if is_scalar and name in INEQUALITIES and not (is_near or smaller in taped):
            return
        sizes = {slot: found for slot in taped if (found := self._size(slot))}
        if len(sizes) == 2 and name in INEQUALITIES and not any(map(self._is_scaled, sizes)):
            return  # It asks which is larger, and has no tolerance.
        for slot, residuals in sizes.items():
            own, other = (left, right) if slot == operands[0] else (right, left)
            if not is_scalar or own <= other:
                shifts.append(_Shift(residuals))
        if taped and not sizes and (name not in INEQUALITIES or is_near):
            less = taped[1] if len(taped) > 1 else None
            shifts.append(_Shift(taped[:1], less, name not in INEQUALITIES))

    def _is_scaled(self, slot: int) -> bool:
        node = self._node(slot)
        return node is not None and self.graph.op(node).name in _SCALINGS | _SUMS

    def _size(self, start: int) -> list[int]:
        """The residuals whose size a value is. Only if it is one are its nodes added."""
        graph, residuals, nodes, todo = self.graph, list[int](), set[int](), [start]
        for slot in todo:
            node = self._node(slot)
            if node is None or node in nodes:
                continue
            op, operands = graph.op(node), graph.wiring.inputs[node]
            if self._is_even(node):
                nodes.add(node)
                residuals += filter(self._is_taped, operands)
            elif not graph.spec(slot).continuous:  # The mask of a `max`.
                nodes.add(node)
            elif op.name in _RISING or isinstance(op, Linear):
                nodes.add(node)
                # The terms of a sum that are sizes are found at once, or it is a sum of states.
                if op.name != "add" or any(map(self._is_even_above, operands)):
                    todo += operands[:1] if op.name == "divide" else operands
        if residuals:
            self.cone.nodes |= nodes
        return list(dict.fromkeys(map(self._unscaled, residuals)))

    def _is_even_above(self, slot: int, depth: int = 4) -> bool:
        node = self._node(slot)
        if node is None or not depth:
            return False
        op = self.graph.op(node)
        passes = op.name in _RISING - {"add"} or isinstance(op, Linear)
        return self._is_even(node) or (
            passes
            and any(self._is_even_above(s, depth - 1) for s in self.graph.wiring.inputs[node])
        )

    def _is_even(self, node: int) -> bool:
        op, operands = self.graph.op(node), self.graph.wiring.inputs[node]
        is_product = len(operands) == 2 and (op.name == "multiply" or isinstance(op, Multilinear))
        if op.name == "power":
            return not self._is_even_above(operands[0])
        return op.name in _EVEN or (is_product and len(set(map(self._source, operands))) == 1)

    def _source(self, slot: int) -> int:
        node = self._node(slot)
        is_move = node is not None and self.graph.op(node).name in ("reshape", "conjugate")
        return self._source(self.graph.wiring.inputs[node][0]) if is_move and node else slot

    def _unscaled(self, slot: int) -> int:
        """A difference shows its rounding error by its terms, and `(u - old) / dt` does not."""
        graph, passed, at = self.graph, set[int](), slot
        while (node := self._node(at)) is not None and len(passed) < 4:
            op = graph.op(node)
            if op.name in _SUMS:
                self.cone.nodes |= passed
                return at
            if not (op.name in _SCALINGS | _EVEN or isinstance(op, Linear | Gather)):
                break
            passed.add(node)
            at = next(filter(self._is_taped, graph.wiring.inputs[node]))
        return slot


class _Band:
    """Guards with a shift each of the same quantity. Any of them may close either side."""

    def __init__(self, plan: Plan, members: list[tuple[_Cone, _Shift]], loop: _Loop | None) -> None:
        self.plan, self.graph, self.members, self.loop = plan, plan.graph, members, loop
        self.node, wiring = members[-1][0].guard, plan.graph.wiring
        shift = members[0][1]
        self.terms = [*shift.slots, *([] if shift.less is None else [shift.less])]
        for node in [wiring.producer[slot] for slot in self.terms]:
            if node != LEAF and plan.graph.label(node) in _SUMS and _is_same_step(plan, node, self):
                self.terms += wiring.inputs[node]
        self.reads = set(self.terms).union(*(wiring.read_by(cone.nodes) for cone, _ in members))

    def judge(self, value: Lookup, tangent: Lookup) -> bool:
        shift = self.members[0][1]
        moves = [_size_of_move(tangent, slot, shift.less) for slot in shift.slots]
        scale = max(largest(*map(tangent, self.terms)), self.loop.scale if self.loop else 0)
        floor = max(_NEGLIGIBLE * scale, 1e-11 * largest(*map(value, self.terms)))
        if (fastest := largest(*moves)) <= floor:
            return bool(scale) or not self._is_active(tangent)
        moves = [np.where(move > floor, move, 0) for move in moves]
        steps = [_SLIVER]
        margins = [value(s) - (0 if shift.less is None else value(shift.less)) for s in shift.slots]
        if fastest > _UNCONVERGED * largest(*margins) and not self._goes_on(shift):
            steps.append(min(1, _TOLERANCE / fastest))
        for step in steps:
            if all(self._flips(value, moves, side * step) for side in (1, -1)):
                raise refusal(
                    self.graph,
                    self.node,
                    "this test flips whichever way the controls move, as `if a != 0` does at zero, "
                    "or that of a loop which starts converged",
                    getattr(self.graph.op(self.node), "remedy", "") or _REMEDY,
                )
        return True

    def _is_active(self, tangent: Lookup) -> bool:
        return any(tangent(slot) is not None for slot in self.terms)

    def _goes_on(self, shift: _Shift) -> bool:
        """A branch that goes on with the small value itself, as a series does, has its slope."""
        wiring = self.graph.wiring
        readers = (node for slot in shift.slots for node in wiring.consumers[slot])
        return not self.plan.active.isdisjoint(
            wiring.written_by(node for node in readers if node > self.node)
        )

    def _flips(self, value: Lookup, moves: list[Value], step: float) -> bool:
        graph, wiring = self.graph, self.graph.wiring
        for cone, shift in self.members:
            values = {s: value(s) + step * move for s, move in zip(shift.slots, moves)}
            try:
                for node in sorted(cone.nodes):
                    (out,), ins = wiring.outputs[node], wiring.inputs[node]
                    if out not in values and not values.keys().isdisjoint(ins):
                        operands = [values[s] if s in values else value(s) for s in ins]
                        values[out] = graph.op(node).apply(*operands)
            except BranchError:
                return True
        return False


class _Loop:
    """The first test of a loop. What has shrunk far below its tangent has converged."""

    def __init__(self, node: int, slots: list[int]) -> None:
        self.node, self.reads, self.scale = node, set(slots), 0.0

    def judge(self, value: Lookup, tangent: Lookup) -> bool:
        self.scale = largest(*map(tangent, self.reads))
        return True


def _is_same_step(plan: Plan, node: int, band: _Band) -> bool:
    return plan.graph.places[node].timestep == plan.graph.places[band.node].timestep


def _size_of_move(tangent: Lookup, slot: int, less: int | None) -> Value:
    own, other = tangent(slot), None if less is None else tangent(less)
    move = (0.0 if own is None else own) - (0.0 if other is None else other)
    return np.nan_to_num(np.abs(move))


def suspects(plan: Plan, guards: Sequence[int]) -> Iterator[Suspect]:
    """Among these guard nodes, in their order."""
    graph = plan.graph
    ties: list[tuple[_Cone, _Shift]] = []
    first_of_loop: dict[Hashable, int] = {}
    for guard in guards:
        if not isinstance(graph.ops[guard], Guard):
            continue
        cone, line = _Reader(graph, guard).cone, line_of(graph, guard)
        if not cone.shifts:
            first_of_loop.setdefault(line, guard)
            continue
        if _is_assertion(*graph.sources[guard] or (None, 0)):
            continue
        loop = _loop_from(graph, first_of_loop.pop(line, None))
        if loop is not None:
            yield loop
        for shift in cone.shifts:
            if shift.is_alone:
                yield _Band(plan, [(cone, shift)], loop)
            else:
                ties.append((cone, shift))
    if len(ties) > 1:
        yield from (_Band(plan, pair, None) for pair in _grouped(graph, ties) if len(pair) > 1)


def _loop_from(graph: Graph, guard: int | None) -> _Loop | None:
    if guard is None:
        return None
    reader = _Reader(graph, guard)
    tested = graph.wiring.read_by(reader.cone.nodes)
    return _Loop(guard, [r for slot in tested if graph.variables[slot] for r in reader._size(slot)])


def _grouped(graph: Graph, ties: list[tuple[_Cone, _Shift]]) -> list[list[tuple[_Cone, _Shift]]]:
    """By what they test, such as `c[0] > 0` and `c[0] < 0`, which read two slots."""
    wiring = graph.wiring
    slots = {slot for _, shift in ties for slot in (shift.slots[0], shift.less) if slot is not None}
    nodes: set[int] = set()
    for _ in range(4):
        nodes |= {wiring.producer[slot] for slot in slots} - {LEAF}
        slots = wiring.read_by(nodes)
    first, groups = first_copies(graph, sorted(nodes), {}), defaultdict(list)
    for cone, shift in ties:
        pair = [slot for slot in (shift.slots[0], shift.less) if slot is not None]
        pair.sort(key=lambda slot: first.get(slot, slot))
        key = graph.places[cone.guard].timestep, *(first.get(slot, slot) for slot in pair)
        groups[key].append((cone, _Shift(pair[:1], pair[1] if pair[1:] else None)))
    return list(groups.values())


@lru_cache(maxsize=1024)
def _is_assertion(code: CodeType | None, offset: int) -> bool:
    """Whether the other way from a test leads straight to a `raise`. It then has no other value."""
    steps = [] if code is None else list(dis.get_instructions(code))
    index = {step.offset: i for i, step in enumerate(steps)}
    jump = steps[index[offset]] if offset in index else None
    if jump is None or "JUMP" not in jump.opname:
        return False
    for start in index[offset] + 1, index[jump.argval]:
        ends = (
            step.opname for step in steps[start:] if re.search("RAISE|RETURN|JUMP", step.opname)
        )
        if next(ends, "") == "RAISE_VARARGS":
            return True
    return False
