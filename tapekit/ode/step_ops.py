"""The operations that a step is written with. Arrays over stages have that axis first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from tapekit.ir.builder import Tangents, Var, emit, present
from tapekit.ir.types import Mask, Value, Values
from tapekit.ops.arithmetic import Derived
from tapekit.ops.base import Discrete
from tapekit.ops.opaque import Opaque
from tapekit.ops.tensors import Site

ONE = 0
"""Where a method's table has a one."""


def mix(weights: Value, rows: Value) -> Value:
    """`weights @ rows`, whatever the shape of a row."""
    if rows.ndim == 2:
        return weights.dot(rows)
    return weights.dot(rows.reshape(len(rows), -1)).reshape(weights.shape[:-1] + rows.shape[1:])


class Evaluate(Discrete):
    """The `Stage` at the fraction `c` of a step, from a `Stretch`, `t`, `h` and a state."""

    name = "stage"

    def __init__(self, c: float) -> None:
        self.c = c

    def apply(self, *xs: Value) -> Value:
        f, t, h, y = xs
        return f.at(t + self.c * h, y)


class Slope(Opaque):
    """The value of a `Stage`, as a function of the state and the parameters that follow it."""

    name, arity = "slope", 1

    def apply(self, *xs: Value) -> Value:
        return xs[0].value

    def reads(self, active: Mask) -> Iterable[int]:
        return (0,)

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        return xs[0].jvp(ts)

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        return list(xs[0].vjp(g, active))

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        return list(xs[0].second_order(g, ts, active, h))

    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value:
        return xs[0].evaluation.higher_order(g, directions, active)

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return slope_at(*xs).tangent(ts)


SLOPE = Slope()


def slope_at(stage: Var, state: Var, *parameters: Var) -> Site:
    """No rule reads the slope or its tangent, so the state stands in for it."""
    return Site(SLOPE, state, [stage, state, *parameters])


def combination(table: Var, terms: Iterable[tuple[int, Var | None]]) -> Var:
    """The sum of `table[k] * x` over the terms `(k, x)`."""
    given = [(k, x) for k, x in terms if x is not None]
    entries, xs = zip(*given)
    result: Var = (
        xs[0] if entries == (ONE,) else emit(_Combination(entries), xs[0].spec, *xs, table)
    )
    table.builder.known[_Combination, result.slot] = given
    return result


class _Combination(Derived):
    def __init__(self, entries: Sequence[int]) -> None:
        self.entries, self.accumulates = np.array(entries), True

    def apply(self, *xs: Value) -> Value:
        return mix(xs[-1][self.entries], np.array(xs[:-1]))

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var:
        return combination(xs[-1], zip(self.entries.tolist(), ts))

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return self.accumulated([None] * len(xs), g, xs, linear)

    def accumulated(self, sums: Tangents, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        """Each sum is written anew with one more term, so that it ends up as a single product."""

        def terms(total: Var | None) -> Any:
            return g.builder.known.get(total and (_Combination, total.slot), [(ONE, total)])

        pairs = zip(self.entries.tolist(), sums)
        return [*[combination(xs[-1], [*terms(total), (k, g)]) for k, total in pairs], None]


class Interpolate(Derived):
    """A row for each row of the weights, which follow the vectors that they weight.

    Its spec is that of one row, so that one function serves for any number of them. With
    `is_multiple` it is the transpose.
    """

    def __init__(self, is_multiple: bool) -> None:
        self.is_multiple = is_multiple

    def apply(self, *xs: Value) -> Value:
        if self.is_multiple:
            return list(mix(xs[1].T, xs[0]))
        return mix(xs[-1], np.array(xs[:-1]))

    def jvp(self, ts: Tangents, y: Any, xs: Sequence[Var]) -> Any:
        operands = *present(ts), xs[-1]  # All vectors depend on the state, which has a tangent.
        if self.is_multiple:
            return xs[0].builder.add_multiple(self, [each.spec for each in y], operands)
        return emit(self, y.spec, *operands)

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        specs = [x.spec for x in compress(xs, linear)]
        return [*g.builder.add_multiple(Interpolate(True), specs, [g, xs[-1]]), None]
