"""Sparse linear solves. One factorisation serves every sweep, and every solve with its matrix."""

from __future__ import annotations

from collections.abc import Iterable

from tapekit.ops.base import OUTPUT, Active, Discrete, Implicit, Value, Values, total
from tapekit.ops.sparse_pattern import Pattern
from tapekit.ops.sparse_products import Action, on_columns
from tapekit.solvers.factor import Factor
from tapekit.solvers.krylov import Krylov
from tapekit.solvers.protocol import Solver


class Factorise(Discrete):
    """The `Factor` of a matrix's data. Its derivative is part of each `Solve` that reads it."""

    name = "factorise"

    def __init__(self, pattern: Pattern, solver: Solver | None) -> None:
        self.pattern, self.solver = pattern, solver

    def apply(self, *xs: Value) -> Value:
        return Factor(self.pattern, xs[0], self.solver)


class Solve(Implicit):
    """The `y` of `action.times(data, y) == b`, from the factor, the data and `b`."""

    name = "spsolve"

    def __init__(self, action: Action) -> None:
        self.action = action

    def apply(self, *xs: Value) -> Value:
        return _solved(xs[0], xs[2], self.action.transposed, self.action.ndim)

    def reads(self, active: Active) -> Iterable[int]:
        return (0, OUTPUT) if active[1] else (0,)

    def is_curved(self, active: Active) -> bool:
        return active[1]

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        load = total((ts[2], None if ts[1] is None else self.action.times(ts[1], -y)))
        return _solved(xs[0], load, self.action.transposed, self.action.ndim)

    def multiplier(self, g: Value, y: Value, xs: Values) -> Value:
        return _solved(xs[0], g, not self.action.transposed, self.action.ndim)

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        w = self.multiplier(g, y, xs)
        return None, self.action.outer(w, -y) if active[1] else None, w

    def second_order(
        self, h: Value, w: Value, ts: Values, ty: Value, y: Value, xs: Values, active: Active
    ) -> Values:
        reverse, minus_w = self.action.reverse, -w
        load = total((h, None if ts[1] is None else reverse.times(ts[1], minus_w)))
        _, to_data, to_b = (None,) * 3 if load is None else self.pull(load, y, xs, active)[:3]
        return None, total((to_data, reverse.outer(ty, minus_w))) if active[1] else None, to_b


class IterativeSolve(Solve):
    """A `Solve` whose value is SciPy's own iteration, from a guess that may follow `b`."""

    def __init__(self, action: Action, pattern: Pattern, krylov: Krylov) -> None:
        super().__init__(action)
        self.name, self.pattern, self.krylov = krylov.method.__name__, pattern, krylov

    def apply(self, *xs: Value) -> Value:
        # SciPy may hand back the array that it was given.
        return self.krylov.run(self.pattern.matrix(xs[1]), *(x.copy() for x in xs[2:]))

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return (*super().pull(g, y, xs, active), None)[: len(active)]

    def second_order(
        self, h: Value, w: Value, ts: Values, ty: Value, y: Value, xs: Values, active: Active
    ) -> Values:
        return (*super().second_order(h, w, ts, ty, y, xs, active), None)[: len(active)]


def _solved(factor: Factor, b: Value, transposed: bool, ndim: int) -> Value:
    return on_columns(factor.solve_transposed if transposed else factor.solve, b, ndim)
