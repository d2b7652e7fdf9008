"""Makes the template of a family.

What is the same in all of its segments goes into the code, if it shapes the loops: offsets, arrays
of zeros, exponents. All else is data.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import islice
from typing import TypeVar

import numpy as np

from tapekit.compile.algebra.windows import Parameter
from tapekit.compile.segments.families import Family
from tapekit.compile.segments.layout import Layout, Unit
from tapekit.compile.segments.templates import Input, Statement, Template
from tapekit.ops.base import Value

T = TypeVar("T")


class TemplateMaker:
    def __init__(self, layout: Layout, values: Sequence[Value], families: Sequence[Family]) -> None:
        self.layout, self.values = layout, values
        self._readers = Counter(s for f in families for unit in f.units for s in set(unit.inputs))
        self._is_zero = cache(self._find_zero)

    def make(self, family: Family) -> Template:
        """Also gives the family's units their template, and the data that it takes."""
        layout, units = self.layout, family.units
        columns = list(zip(*(unit.inputs for unit in units)))
        exponents = self._exponents(family)
        literals = {}
        for k, column in enumerate(columns):
            if (value := self._literal(column, k in exponents)) is not None:
                literals[k] = layout.graph.spec(column[0]).shape, value
        roles = {k: (c, ~k in family.active) for k, c in enumerate(columns) if k not in literals}
        distinct = _numbered(roles.values())
        numbers = {~k: distinct[role] for k, role in roles.items()}
        numbers.update({~k: len(distinct) + i for i, k in enumerate(literals)})
        numbers.update({k: len(distinct) + len(literals) + k for k in range(family.length)})

        starts = list(zip(*map(layout.starts, units)))
        varying = _numbered(column for column in starts if len(set(column)) > 1)
        at = (Parameter(varying[column]) if column in varying else column[0] for column in starts)
        statements = [
            Statement(
                form,
                tuple(numbers[operand] for operand in operands),
                layout.graph.spec(slot).shape,
                tuple(islice(at, len(form.starts))),
                layout.graph.spec(slot).continuous,
            )
            for form, operands, slot in zip(
                layout.forms[units[0].start : units[0].stop],
                self._operands(family),
                layout.written(units[0]),
            )
        ]
        inputs = [self._input(units, *role) for role in distinct]
        outputs = {k: k in family.active for k in sorted(family.live)}
        template = Template(inputs, list(literals.values()), statements, outputs)
        for i, unit in enumerate(units):
            written = layout.written(unit)
            unit.template, unit.outputs = template, [written[k] for k in outputs]
            unit.inputs = [column[i] for column, _ in distinct]
            unit.parameters = [column[i] for column in varying]
        return template

    def _operands(self, family: Family) -> list[tuple[int, ...]]:
        unit, inputs = family.units[0], self.layout.graph.wiring.inputs
        operands = iter(family.structure.operands)
        nodes = self.layout.nodes[unit.start : unit.stop]
        return [tuple(islice(operands, len(inputs[node]))) for node in nodes]

    def _exponents(self, family: Family) -> set[int]:
        unit, graph = family.units[0], self.layout.graph
        nodes = self.layout.nodes[unit.start : unit.stop]
        powers = (graph.op(node).name in ("power", "float_power") for node in nodes)
        return {~operands[-1] for power, operands in zip(powers, self._operands(family)) if power}

    def _literal(self, column: Sequence[int], is_exponent: bool) -> float | None:
        slots = set(column)
        if not all(map(self.layout.is_constant, slots)):
            return None
        value = self.values[column[0]]
        if np.ndim(value):
            return 0.0 if all(map(self._is_zero, slots)) else None
        return float(value) if is_exponent and len(slots) == 1 else None

    def _find_zero(self, slot: int) -> bool:
        value = self.values[slot]
        return value.dtype.kind == "f" and not (value.any() or np.signbit(value).any())

    def _input(self, units: Sequence[Unit], column: Sequence[int], active: bool) -> Input:
        layout = self.layout
        made = [slot for slot in set(column) if slot in layout.made_at]
        readers = max((self._readers[slot] for slot in made), default=0)
        # It is rough, so that the code does not depend on the number of steps.
        share = 0.0 if not made or readers > 8 else 0.25 if readers > 3 else 1.0
        later = any(map(layout.outlives, column, units))
        shape = layout.graph.spec(column[0]).shape
        order, below = self._memory_order(column), self._bound(set(column))
        return Input(shape, active, share, active and later, order, below)

    def _bound(self, slots: Collection[int]) -> int | None:
        if not all(map(self.layout.is_constant, slots)):
            return None
        values = [self.values[slot] for slot in slots]
        if any(value.dtype.kind not in "iu" or value.min() < 0 for value in values):
            return None
        return 1 + max(int(value.max()) for value in values)

    def _memory_order(self, column: Sequence[int]) -> tuple[int, ...] | None:
        if not all(map(self.layout.is_constant, column)):
            return None
        strides = self.values[column[0]].strides
        order = tuple(sorted(range(len(strides)), key=lambda k: -strides[k]))
        return None if 0 in strides or order == tuple(sorted(order)) else order


def _numbered(items: Iterable[T]) -> dict[T, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}
