"""Makes the segment of a family.

What is the same in all of its units goes into the code, if it shapes the loops: offsets, arrays of
zeros, exponents, divisors that are powers of two. All else is data.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import islice
from typing import TypeVar

import numpy as np

from tapekit.backends.native.terms import is_binary
from tapekit.backends.native.windows import Parameter, keeping
from tapekit.compile.body import Body, Range, doubles
from tapekit.compile.families import Family
from tapekit.compile.layout import Layout
from tapekit.compile.segment import Forward
from tapekit.compile.solves import is_solve
from tapekit.compile.steady import Statement, SteadyEntries
from tapekit.ir.builder import Builder, Var
from tapekit.ir.function import Node
from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Slots, Value, is_complex

T = TypeVar("T")
_POWERS = "power", "float_power"


class SegmentMaker:
    """`whole` gets the slots of what the segments save, and of the tables that they read."""

    def __init__(
        self, layout: Layout, values: Sequence[Value], families: Sequence[Family], whole: Builder
    ) -> None:
        self.layout, self.values, self.whole = layout, values, whole
        self._readers = Counter(s for f in families for unit in f.units for s in set(unit.inputs))
        self._is_zero, self._in_order = cache(self._find_zero), cache(self._transposed)

    def make(self, family: Family) -> tuple[Forward, list[Node]]:
        """The family's segment, and the node that calls it for each unit."""
        layout, units, body = self.layout, family.units, Body()
        columns = list(zip(*(unit.inputs for unit in units)))
        exponents = self._inputs_of(family, lambda op: op.name in _POWERS, -1)
        divisors = self._inputs_of(family, lambda op: op.name == "divide", -1)
        factors = self._inputs_of(family, is_solve, 0)  # A solve reads one in the order of rows.
        values: dict[int, Var] = {}
        literals: dict[int, float] = {}
        inputs: dict[tuple[Slots, bool], Var] = {}
        orders: list[Shape | None] = []
        for k, column in enumerate(columns):
            shape, role = layout.graph.spec(column[0]).shape, (column, ~k in family.active)
            if (literal := self._literal(column, k in exponents, k in divisors)) is not None:
                values[~k], literals[~k] = body.filled(shape, literal), literal
                continue
            if role not in inputs:
                orders.append(order := None if k in factors else self._memory_order(column))
                stored = tuple(shape[axis] for axis in order) if order else shape
                x = body.input(doubles(stored, is_complex(layout.graph.spec(column[0]))))
                inputs[role] = body.read(x, keeping(x.shape, shape, order)) if order else x
                if known := self._range(set(column)):
                    body.ranges[inputs[role].slot] = known
            values[~k] = inputs[role]
        parameters = self._add_statements(body, family, values, literals)
        live, roles = sorted(family.live), dict(zip(body.inputs, inputs))
        segment = Forward(
            body.finish(values[k] for k in live),
            [slot for slot, (_, is_active) in roles.items() if is_active],
            tuple([k in family.active for k in live]),
            {slot: self._share(roles[slot][0]) if slot in roles else 0.0 for slot in body.inputs},
            {
                slot
                for slot, (column, _) in roles.items()
                if any(map(layout.outlives, column, units))
            },
        )
        tables = [self.whole.constant(table).slot for table in body.tables.values()]
        saved = [segment.body.specs[slot] for slot in segment.body.outputs[len(live) :]]
        nodes = []
        for i, unit in enumerate(units):
            given = (column[i] for column, _ in inputs)
            read = [self._in_order(s, order) if order else s for s, order in zip(given, orders)]
            written = layout.written(unit)
            outputs = *[written[k] for k in live], *map(self.whole.slot, saved)
            op = segment.placed([column[i] for column in parameters])
            nodes.append(Node(op, (*read, *tables), outputs, layout.nodes[unit.start]))
        return segment, nodes

    def _add_statements(
        self, body: Body, family: Family, values: dict[int, Var], literals: dict[int, float]
    ) -> list[Slots]:
        """Adds the family's operations to `body`, and returns the offsets that differ between
        units.
        """
        layout, graph, first = self.layout, self.layout.graph, family.units[0]
        starts = list(zip(*map(layout.starts, family.units)))
        varying = _numbered(column for column in starts if len(set(column)) > 1)
        at = (Parameter(varying[column]) if column in varying else column[0] for column in starts)
        statements: list[Statement] = []
        steady = SteadyEntries(statements, [graph.spec(slot).shape for slot in first.inputs])
        nodes, forms = (
            layout.nodes[first.start : first.stop],
            layout.forms[first.start : first.stop],
        )
        specs = map(graph.spec, layout.written(first))
        for k, (node, form, operands, spec) in enumerate(
            zip(nodes, forms, self._operands(family), specs)
        ):
            op, own = graph.op(node), tuple(islice(at, len(form.starts)))
            moves = any(isinstance(start, Parameter) for start in own)
            exponent = literals.get(operands[-1]) if op.name in _POWERS else None
            statements.append(Statement(None if moves else op, operands, spec.shape, exponent))
            xs = [
                body.held(values[operand], steady.under_root(k, position))
                for position, operand in enumerate(operands)
            ]
            made = form.build(body, xs, spec.shape, own, *form.details)
            values[k] = made if spec.continuous else body.stopped(made)
        return list(varying)

    def _transposed(self, constant: int, order: Shape) -> int:
        return self.whole.constant(self.values[constant].transpose(order)).slot

    def _operands(self, family: Family) -> list[tuple[int, ...]]:
        unit, inputs = family.units[0], self.layout.graph.wiring.inputs
        operands = iter(family.structure.operands)
        nodes = self.layout.nodes[unit.start : unit.stop]
        return [tuple(islice(operands, len(inputs[node]))) for node in nodes]

    def _inputs_of(self, family: Family, chosen: Callable[[Op], bool], position: int) -> set[int]:
        """Those that the `chosen` operations have at this position."""
        unit, graph = family.units[0], self.layout.graph
        ops = map(graph.op, self.layout.nodes[unit.start : unit.stop])
        return {~own[position] for op, own in zip(ops, self._operands(family)) if chosen(op)}

    def _literal(self, column: Sequence[int], is_exponent: bool, is_divisor: bool) -> float | None:
        """The number to put into the code for this input, or None if it stays data."""
        slots = set(column)
        if not all(map(self.layout.is_known, slots)):
            return None
        value = self.values[column[0]]
        if np.ndim(value):
            return 0.0 if all(map(self._is_zero, slots)) else None
        if len(slots) > 1 or not np.isrealobj(value):
            return None
        return float(value) if is_exponent or (is_divisor and is_binary(float(value))) else None

    def _find_zero(self, slot: int) -> bool:
        value = self.values[slot]
        return value.dtype.kind == "f" and not (value.any() or np.signbit(value).any())

    def _share(self, column: Sequence[int]) -> float:
        """The cost of saving an input, as a share of its size.

        It is coarse, so that the code does not depend on the number of steps.
        """
        made = [slot for slot in set(column) if slot in self.layout.made_at]
        made = [slot for slot in made if slot not in self.layout.gaps.invariant]
        readers = max((self._readers[slot] for slot in made), default=0)
        return 0.0 if not made or readers > 8 else 0.25 if readers > 3 else 1.0

    def _range(self, slots: Collection[int]) -> Range | None:
        if not all(map(self.layout.is_known, slots)):
            return None
        values = [self.values[slot] for slot in slots]
        if any(value.dtype.kind not in "iu" or not value.size for value in values):
            return None
        return min(int(x.min()) for x in values), max(int(x.max()) for x in values)

    def _memory_order(self, column: Sequence[int]) -> tuple[int, ...] | None:
        if not all(map(self.layout.is_known, column)):
            return None
        strides = self.values[column[0]].strides
        order = tuple(sorted(range(len(strides)), key=lambda k: -strides[k]))
        return None if 0 in strides or order == tuple(sorted(order)) else order


def _numbered(items: Iterable[T]) -> dict[T, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}
