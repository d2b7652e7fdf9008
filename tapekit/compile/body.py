"""Builds the body of a segment from few operations: elementwise ones, reads and updates."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tapekit.backends.native.primitives import (
    CONVERSION,
    IMAGINARY_PART,
    LinearPrimitive,
    Part,
    PlanarMap,
    Primitive,
    read_at,
    update_at,
)
from tapekit.backends.native.terms import Term, Terms, selection_suits
from tapekit.backends.native.windows import Parameter, Window, broadcasting, keeping
from tapekit.ir.builder import Builder, Var
from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Spec, Value, is_complex, make_spec
from tapekit.ops.discrete import STOP_GRADIENT
from tapekit.ops.elementwise import WHERE, elementwise
from tapekit.ops.rules import RULES, Rule

Starts = Sequence[int | Parameter]
Range = tuple[int, int]
"""The least and the greatest value."""


class Decomposition(NamedTuple):
    """How to write an operation into a body: `build(body, operands, shape, starts, *details)`.

    `starts` are the offsets of its slices. Nodes with equal `build`, `details` and shapes share
    their code, whatever their `starts`.
    """

    build: Callable[..., Var]
    details: tuple[Hashable, ...] = ()
    starts: tuple[int, ...] = ()


def doubles(shape: Shape, in_pairs: bool = False) -> Spec:
    """The type of a value in a kernel: masks and indices are doubles too.

    `in_pairs` means complex.
    """
    return make_spec(shape, np.dtype(complex if in_pairs else float))


class Body(Builder):
    """Builds a segment's body, and makes equal values only once.

    A *place* is a part of an array: a window, or a variable with flat positions.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tables: dict[int, Value] = {}
        """By slot: inputs for constant arrays that belong to operations."""
        self.ranges: dict[int, Range] = {}
        """By slot: what is known of integers, given that no check has failed."""

    def _once(self, op: Op, shape: Shape, operands: Sequence[Var], *key: Hashable) -> Var:
        """The result is complex if an operand is."""
        spec = doubles(shape, any(is_complex(x.spec) for x in operands))
        return self.shared(op, spec, operands, key)

    def shared(self, op: Op, spec: Spec, operands: Sequence[Var], key: Hashable) -> Var:
        key = key, spec, *[x.slot for x in operands]
        if key not in self.known:
            self.has_complex |= is_complex(spec)
            self.known[key] = self.add(op, spec, operands)
        made: Var = self.known[key]
        return made

    def planar(self, op: PlanarMap, x: Var, in_pairs: bool = True) -> Var:
        return self.shared(op, doubles(x.shape, in_pairs), [x], op)

    def real(self, x: Var) -> Var:
        return self.planar(CONVERSION, x, False) if is_complex(x.spec) else x

    def imaginary(self, x: Var) -> Var:
        return (
            self.planar(IMAGINARY_PART, x, False) if is_complex(x.spec) else self.filled(x.shape, 0)
        )

    def table(self, values: Value) -> Var:
        """An input for a constant array that belongs to an operation."""
        slot = next((slot for slot, table in self.tables.items() if table is values), None)
        spec = doubles(values.shape, np.iscomplexobj(values))
        table = self.input(spec) if slot is None else Var(self, slot)
        self.tables[table.slot] = values
        return table

    def discrete(self, shape: Shape, value: Callable[..., Term], *operands: Var) -> Var:
        """`value(terms, *operands)`, which no derivative crosses."""
        return self.add(Primitive(value), doubles(shape), operands)

    def stopped(self, x: Var) -> Var:
        same = self._once(STOP_GRADIENT, x.shape, [x], STOP_GRADIENT)
        if x.slot in self.ranges:
            self.ranges[same.slot] = self.ranges[x.slot]
        return same

    def held(self, x: Var, mask: Value | None) -> Var:
        """`x`, whose entries under a constant mask get no derivative."""
        if mask is None:
            return x
        return self.elementwise(WHERE, x.shape, self.table(mask), self.stopped(x), x)

    def filled(self, shape: Shape, value: float | None) -> Var:
        return self._once(Primitive(lambda terms: terms.fill(shape, value)), shape, (), repr(value))

    def check(self, failed: Callable[..., Term], *operands: Var) -> Var:
        """Hands the sweep to the interpreter if any entry of `failed(terms, *operands)` is true."""
        return self.add(Primitive(failed, is_check=True), doubles(()), operands)

    def is_within(self, x: Var, low: int, high: int) -> bool:
        known = self.ranges.get(x.slot)
        return known is not None and low <= known[0] and known[1] <= high

    def within(self, x: Var, low: int, high: int) -> Var:
        """`x`, with a check that all its entries are in this range and none is NaN."""

        def outside(terms: Terms, x: Term) -> Term:
            above = terms.apply("greater_equal", x, terms.fill(x.shape, low))
            below = terms.apply("less_equal", x, terms.fill(x.shape, high))
            return terms.apply("logical_not", terms.apply("logical_and", above, below))

        if not self.is_within(x, low, high):
            self.check(outside, x)
            least, greatest = self.ranges.get(x.slot, (low, high))
            self.ranges[x.slot] = max(low, least), min(high, greatest)
        return x

    def positions(self, given: Var, size: int) -> Var:
        """`given`, with a check that they are flat positions from 0 up to `size`."""
        return self.within(given, 0, size - 1)

    def elementwise(self, rule: Rule, shape: Shape, *operands: Var) -> Var:
        wide = [self.broadcast(x, shape) for x in operands]
        return self._once(elementwise(rule, (shape,) * len(wide)), shape, wide, rule)

    def apply(self, ufunc: np.ufunc, *operands: Var | int) -> Var:
        """NumPy's function of variables and integers, which broadcast."""
        shape = np.broadcast_shapes(*[x.shape for x in operands if isinstance(x, Var)])
        xs = [x if isinstance(x, Var) else self.filled(shape, x) for x in operands]
        return self.elementwise(RULES[ufunc], shape, *xs)

    def total(self, terms: Iterable[Var]) -> Var:
        return reduce(partial(self.apply, np.add), terms)

    def linear(
        self,
        shape: Shape,
        operands: Sequence[Var],
        others: Sequence[Var],
        key: Hashable,
        *functions: Any,
    ) -> Var:
        """`functions` are those of a `LinearPrimitive`."""
        op = LinearPrimitive([x.shape for x in operands], *functions)
        return self._once(op, shape, [*operands, *others], key)

    def read(self, x: Var, place: Window | Var) -> Var:
        if isinstance(place, Window) and place.is_identity:
            return x

        shape, positions, window = _parted(place)

        def forward(terms: Terms, t: Term, at: Any = window) -> Term:
            return read_at(terms, t, at)

        def back(terms: Terms, g: Term, at: Any = window) -> list[Part]:
            return [Part(g, at)]

        return self.linear(shape, [x], positions, ("read", window), forward, back)

    def broadcast(self, x: Var, shape: Shape) -> Var:
        return self.read(x, broadcasting(x.shape, shape))

    def reshape(self, x: Var, shape: Shape) -> Var:
        old = x.shape
        return self.linear(
            shape,
            [x],
            (),
            "reshape",
            lambda terms, t: terms.reshape(t, shape),
            lambda terms, g: [Part(terms.reshape(g, old))],
        )

    def update(self, base: Var, x: Var, place: Window | Var, adds: bool) -> Var:
        """`base` with `x` added or assigned to a part. An assignment must reach no entry twice."""
        shape, positions, window = _parted(place)

        def forward(terms: Terms, t_base: Term, t: Term, at: Any = window) -> Term:
            return update_at(terms, t_base, t, at, adds)

        def back(terms: Terms, g: Term, at: Any = window) -> list[Part]:
            rest = g if adds else update_at(terms, g, terms.fill(shape, 0), at, False)
            return [Part(rest), Part(read_at(terms, g, at))]

        return self.linear(base.shape, [base, x], positions, (adds, window), forward, back)

    def sum(self, x: Var, shape: Shape, kept: Sequence[int]) -> Var:
        return self.update(self.filled(shape, 0), x, keeping(shape, x.shape, kept), True)

    def join(self, parts: Sequence[Var], windows: Sequence[Window]) -> Var:
        """An array that the windows tile. A few ghost cells around one large part fuse."""
        shape, selects = windows[0].array, len(parts) <= 5 and any(map(selection_suits, windows))

        def forward(terms: Terms, *ts: Term) -> Term:
            whole = terms.fill(shape, None)
            for t, window in zip(ts, windows):
                whole = terms.update(whole, t, window, False, selects)
            return whole

        def back(terms: Terms, g: Term) -> list[Part]:
            return [Part(terms.read(g, window)) for window in windows]

        return self.linear(shape, parts, (), tuple(windows), forward, back)


def _parted(place: Window | Var) -> tuple[Shape, list[Var], Window | None]:
    """The shape of the part, and the positions or else the window."""
    return (place.part, [], place) if isinstance(place, Window) else (place.shape, [place], None)
