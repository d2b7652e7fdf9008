"""The two nodes of a nonlinear solve: one iterates, and one carries the derivatives."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from tapekit.arrays.recording import Node, record
from tapekit.errors import InputError
from tapekit.nonlinear.system import Solution
from tapekit.ops.base import Active, Discrete, Implicit, Value, Values, total
from tapekit.ops.discrete import Query
from tapekit.sweeps.store import Store

Search = Callable[[Values], Solution]
"""A root finder on recorded functions, from the values of their parameters and of its start."""


class Iterate(Discrete):
    """Runs a search again. `found` is what it gave when it was recorded."""

    guesses = range(sys.maxsize)  # `Root` reads the parameters.

    def __init__(self, name: str, search: Search, found: Solution) -> None:
        self.name, self.search, self.inner = name, search, found.point.system.function.graph

    def apply(self, *xs: Value) -> Value:
        return self.search(xs)


class WarmIterate(Iterate):
    """Starts from its last solution. So its value depends, to the tolerance, on earlier replays."""

    repeatable = False

    def __init__(self, name: str, search: Search, found: Solution) -> None:
        super().__init__(name, search, found)
        self._last = found.u

    def apply(self, *xs: Value) -> Value:
        found = self.search([self._last, *xs[1:]])
        self._last = found.u
        return found


def guard_failure(
    name: str, search: Callable[[Values], Any], operands: list[Any], error: Exception
) -> None:
    """The program may catch the `error` of a search. A replay must then fail there too."""
    Node(operands).failed(Query(lambda *xs: search(xs), name), error)


def refuse_checkpointing(store: Store) -> None:
    if store.checkpointing is not None:
        raise InputError(
            "warm_start=True cannot be used with checkpointing, which must get the same solution "
            "each time that it runs a step. Pass the previous step's solution as u0 instead."
        )


class Root(Implicit):
    """The `u` of a `Solution`, as a function of the operands of its search, which follow it.

    With `F(u, p) = 0`, the tangent solves `F_u u' = -F_p p'`, and the multiplier `F_u.T w = -g`.
    """

    name = "solution"

    def __init__(self, guesses: tuple[int, ...]) -> None:
        self.guesses = guesses

    def apply(self, *xs: Value) -> Value:
        return xs[0].u.copy()

    def reads(self, active: Active) -> Iterable[int]:
        return (0,)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        own = _own(ts, xs[0])
        if all(t is None for t in own):
            return None
        point = xs[0].linearised
        load = point.evaluation.push([None, *own])
        return None if load is None else -point.factor.solve(load.T).T

    def multiplier(self, g: Value, y: Value, xs: Values) -> Value:
        return -xs[0].linearised.factor.solve_transposed(g.T).T

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        own = _own(active, xs[0])
        if not any(own):
            return [None] * len(xs)
        _, *shares = xs[0].linearised.evaluation.pull(self.multiplier(g, y, xs), (False, *own))
        return _among_all(shares, xs)

    def second_order(
        self, h: Value, w: Value, ts: Values, ty: Value, y: Value, xs: Values, active: Active
    ) -> Values:
        bend, *bends = xs[0].linearised.evaluation.curvature(
            w, [ty, *_own(ts, xs[0])], (True, *_own(active, xs[0]))
        )
        load, bends = total((h, bend)), _among_all(bends, xs)
        if load is None:
            return bends
        return list(map(total, zip(bends, self.pull(load, y, xs, active))))


def _own(operands: Values, solution: Solution) -> Values:
    """Those that the solution's own branch closes over."""
    return operands[1:][solution.point.system.span]


def _among_all(shares: Values, xs: Values) -> list[Value]:
    placed: list[Value] = [None] * (len(xs) - 1)
    placed[xs[0].point.system.span] = shares
    return [None, *placed]


_root = cache(Root)


def record_root(op: Iterate, found: Solution, operands: list[Any]) -> tuple[Any, Any]:
    """Put a search that has been run on the tape. Gives its `Solution` and its `u`, taped."""
    solution = Node(operands).result(op, found)
    positions = range(1 + len(operands))
    guesses = set(positions[1:]).difference(_own(positions, found))
    return solution, record(_root(tuple(sorted(guesses))), solution, *operands)
