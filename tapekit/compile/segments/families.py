"""Groups segments that can share their code, and makes a template for each group.

What is the same in all of a group's segments goes into the code, if it shapes the loops: offsets,
arrays of zeros, exponents. All else is data.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import TypeVar

import numpy as np

from tapekit.compile.algebra.windows import Parameter
from tapekit.compile.segments.layout import Layout, Structure, Unit
from tapekit.compile.segments.templates import Input, Statement, Template
from tapekit.ops.base import Value

_MOST_CODE, _MOST_UNREPEATED_CODE, _CODE_OF_A_KERNEL = 2500, 800, 12
"""In nodes. They bound the time that compiling takes."""

_MOST_VARIANTS = 8

T = TypeVar("T")


@dataclass(eq=False)
class Family:
    structure: Structure
    units: list[Unit]
    live: frozenset[int]
    """The statements whose values later units read."""
    active: frozenset[int]
    """Among those, and among the inputs as `~k`, the ones with derivatives."""

    @property
    def length(self) -> int:
        return len(self.structure.tokens)


def find_families(layout: Layout, active: Collection[int]) -> list[Family]:
    """The families worth compiling. The nodes of the others are left to the interpreter."""
    found: dict[Structure, dict[Hashable, Family]] = defaultdict(dict)
    for unit in layout.runs():
        structure, written = layout.structure(unit), layout.written(unit)
        live = frozenset(k for k, slot in enumerate(written) if layout.outlives(slot, unit))
        varying = [~k for k, slot in enumerate(unit.inputs) if slot in active]
        roles = live, frozenset(varying + [k for k in live if written[k] in active])
        variants = found[structure]
        if roles not in variants:
            variants[roles] = Family(structure, [], *roles)
        variants[roles].units.append(unit)
    merged = (family for variants in found.values() for family in _merged(variants.values()))
    return _affordable(layout, [part for family in merged for part in _by_starts(layout, family)])


def _merged(variants: Iterable[Family]) -> list[Family]:
    """A first or last turn that does less than the others can use their code."""
    kept: list[Family] = []
    for family in sorted(variants, key=lambda f: (-len(f.units), -len(f.live) - len(f.active))):
        host = next((f for f in kept if family.live <= f.live and family.active <= f.active), None)
        if host is None:
            kept.append(family)
        else:
            host.units += family.units
    return kept


def _starts(layout: Layout, unit: Unit) -> tuple[int, ...]:
    return tuple([at for form in layout.forms[unit.start : unit.stop] for at in form.starts])


def _by_starts(layout: Layout, family: Family) -> Iterator[Family]:
    """A few patterns of offsets that keep coming back, as in red-black sweeps, each get code."""
    groups = defaultdict(list)
    for unit in family.units:
        groups[_starts(layout, unit)].append(unit)
    if len(groups) > 9 or 4 * len(groups) > len(family.units) or len(groups) * family.length > 200:
        yield family
    else:
        for units in groups.values():
            yield Family(family.structure, units, family.live, family.active)


def _affordable(layout: Layout, families: Sequence[Family]) -> list[Family]:
    graph = layout.graph

    def program_part(family: Family) -> Hashable:
        return graph.sources[layout.nodes[family.units[0].start]]

    def gain(family: Family) -> float:
        sizes = [graph.spec(slot).size for slot in layout.written(family.units[0])]
        return len(family.units) * (2000 + sum(sizes) / len(sizes))

    rare = Counter(program_part(family) for family in families if len(family.units) <= 2)
    chosen, code, unrepeated = [], 0, 0
    for family in sorted(families, key=gain, reverse=True):
        cost, once = family.length + _CODE_OF_A_KERNEL, len(family.units) == 1
        if len(family.units) <= 2 and rare[program_part(family)] > _MOST_VARIANTS:
            reason = "its shapes or its blocks differ from turn to turn"
        elif code + cost > _MOST_CODE or (once and unrepeated + cost > _MOST_UNREPEATED_CODE):
            reason = "it runs too seldom to repay the time to compile it"
        else:
            chosen.append(family)
            code, unrepeated = code + cost, unrepeated + once * cost
            continue
        for unit in family.units:
            layout.leave(unit, reason)
    return chosen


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

        starts = list(zip(*(_starts(layout, unit) for unit in units)))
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
