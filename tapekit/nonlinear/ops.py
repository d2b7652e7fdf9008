"""The two nodes of a nonlinear solve: one iterates, and one carries the derivatives."""

from __future__ import annotations

from collections.abc import Iterable

from tapekit.errors import InputError
from tapekit.nonlinear.system import Point, System
from tapekit.ops.base import Active, Discrete, Implicit, Value, Values, total
from tapekit.sweeps.store import Store


class Iterate(Discrete):
    """The `Point` that solves a system, from a guess and the parameters."""

    name = "newton"

    def __init__(self, system: System) -> None:
        self.system, self.inner = system, system.function.graph

    def apply(self, *xs: Value) -> Value:
        point = self.system.root(xs[0], xs[1:])
        point.check_guards()
        point.check_jacobian()
        return point


class WarmIterate(Iterate):
    """Starts from its last solution. So its value depends, to the tolerance, on earlier replays."""

    repeatable = False

    def __init__(self, system: System, last: Value) -> None:
        super().__init__(system)
        self._last = last

    def apply(self, *xs: Value) -> Value:
        point = super().apply(self._last, *xs[1:])
        self._last = point.u
        return point


def refuse_checkpointing(store: Store) -> None:
    if store.checkpointing is not None:
        raise InputError(
            "warm_start=True cannot be used with checkpointing, which must get the same solution "
            "each time that it runs a step. Pass the previous step's solution as u0 instead."
        )


class Root(Implicit):
    """The `u` of a solved `Point`, as a function of the parameters, which follow it.

    With `F(u, p) = 0`, the tangent solves `F_u u' = -F_p p'`, and the multiplier `F_u.T w = -g`.
    """

    name = "solution"

    def apply(self, *xs: Value) -> Value:
        return xs[0].u.copy()

    def reads(self, active: Active) -> Iterable[int]:
        return (0,)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        point: Point = xs[0]
        load = point.evaluation.push(ts)
        return None if load is None else -point.factor.solve(load.T).T

    def multiplier(self, g: Value, y: Value, xs: Values) -> Value:
        return -xs[0].factor.solve_transposed(g.T).T

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        point: Point = xs[0]
        return point.evaluation.pull(self.multiplier(g, y, xs), active)

    def second_order(
        self, h: Value, w: Value, ts: Values, ty: Value, y: Value, xs: Values, active: Active
    ) -> Values:
        point: Point = xs[0]
        bend, *bends = point.evaluation.curvature(w, [ty, *ts[1:]], (True, *active[1:]))
        load = total((h, bend))
        if load is None:
            return [None, *bends]
        return [None, *map(total, zip(bends, self.pull(load, y, xs, active)[1:]))]


ROOT = Root()
