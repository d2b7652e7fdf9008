"""The two nodes of a nonlinear solve: one iterates, and one carries the derivatives."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache
from typing import Any

from tapekit.arrays.recording import Node, record
from tapekit.errors import InputError
from tapekit.ir.builder import Tangents, Var, emit, mask_of
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Value, Values
from tapekit.nonlinear.system import Solution
from tapekit.ops.arithmetic import Derived, add, negative
from tapekit.ops.base import Discrete, replaced
from tapekit.ops.discrete import Query
from tapekit.ops.opaque import Opaque, plus_cotangent
from tapekit.ops.tensors import Site
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.store import Store

Search = Callable[[Values], Solution]
"""A root finder on recorded functions, from the values of their parameters and of its start."""


class Iterate(Discrete):
    """The node that runs a search in each replay. `found` is what it gave when it was recorded."""

    guesses = range(sys.maxsize)  # `Root` reads the parameters.

    def __init__(self, name: str, search: Search, found: Solution) -> None:
        self.name, self.search, self.inner = name, search, found.point.system.function.graph

    def apply(self, *xs: Value) -> Value:
        return self.search(xs)

    def compiled(self, compile: Callable[[Closure], Closure]) -> Op:
        if not hasattr(self.search, "compiled"):
            return self
        other = copy(self)
        other.search = self.search.compiled(compile)
        return other


class WarmIterate(Iterate):
    """Starts from its last solution. So its value depends, to the tolerance, on earlier replays."""

    repeatable = False

    def __init__(self, name: str, search: Search, found: Solution) -> None:
        super().__init__(name, search, found)
        self._last = [found.u]
        """A compiled copy shares it."""

    def apply(self, *xs: Value) -> Value:
        found = self.search([*self._last, *xs[1:]])
        self._last[0] = found.u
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


class Root(Op):
    """The `u` of a `Solution`, as a function of the operands of its search, which follow it.

    With `F(u, p) = 0`, its tangent solves `F_u u' = -F_p p'`.
    """

    name = "solution"

    def __init__(self, guesses: tuple[int, ...]) -> None:
        self.guesses = guesses

    def apply(self, *xs: Value) -> Value:
        return xs[0].u.copy()

    def reads(self, active: Mask) -> Iterable[int]:
        return (0,)

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        residual = Site(_RESIDUAL, y, [xs[0], y, *xs[1:]])
        load = residual.tangent([None, None, *ts[1:]])
        return load and negative(emit(_Correct(False), y.spec, load, *residual.xs))


class _Residual(Opaque):
    """`F` at a solution. Its operands are the `Solution`, `u`, and those of the search."""

    name = "solution"
    fuses = False

    def apply(self, *xs: Value) -> Value:
        return xs[0].linearised.residual

    def reads(self, active: Mask) -> Iterable[int]:
        return (0,)

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        return self.higher_order(None, [ts], y, xs, (False,) * len(xs))

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        return list(self.higher_order(g, [], y, xs, active))

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        return plus_cotangent(self, self.higher_order(g, [ts], y, xs, active), h, y, xs, active)

    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value:
        own = [1, *_own(range(1, len(xs)), xs[0])]
        directions = [[ts[k] for k in own] for ts in directions]
        wanted = tuple([active[k] for k in own])
        if not all(any(mask_of(ts)) for ts in directions) or (g is not None and not any(wanted)):
            return None if g is None else [None] * len(xs)
        found = xs[0].linearised.evaluation.higher_order(g, directions, wanted)
        return found if g is None else list(map(dict(zip(own, found)).get, range(len(xs))))


_RESIDUAL = _Residual()


class _Correct(Derived):
    """Solves with `F_u`, or `back` with its transpose. The operands of `F` follow the load."""

    name = "solution"
    arity, passes_marks = 2, False

    def __init__(self, back: bool) -> None:
        self.back = back

    def apply(self, *xs: Value) -> Value:
        factor = xs[1].linearised.factor
        return (factor.solve_transposed if self.back else factor.solve)(xs[0].T).T

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        residual, (load, *moves) = Site(_RESIDUAL, xs[2], xs[1:]), ts
        if self.back:
            bend = residual.derivative(y, [moves], mask_of(replaced(moves, 1, y)))[1]
        else:
            bend = residual.tangent(replaced([None] * len(moves), 1, y), moves)
        load = add(load, bend and negative(bend))
        return load and emit(self, y.spec, load, *xs[1:])

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return [emit(_Correct(not self.back), g.spec, g, *xs[1:]), *[None] * (len(xs) - 1)]


def _own(operands: Values, solution: Solution) -> Values:
    """The operands that the recording of the solution's own branch closes over."""
    return list(operands[1:][solution.point.system.span])


_root = cache(Root)


def record_root(op: Iterate, found: Solution, operands: list[Any]) -> tuple[Any, Any]:
    """Put a search that has been run on the tape. Gives its `Solution` and its `u`, taped."""
    solution = Node(operands).result(op, found)
    positions = range(1 + len(operands))
    guesses = set(positions[1:]).difference(_own(positions, found))
    return solution, record(_root(tuple(sorted(guesses))), solution, *operands)
