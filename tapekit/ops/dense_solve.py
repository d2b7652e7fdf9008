"""A solve with a dense or banded matrix, from a factor that is computed once."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import prod

from tapekit.ops.base import OUTPUT, Active, Implicit, Matrix, Shape, Value, Values, total
from tapekit.ops.dense_systems import System
from tapekit.ops.matrices import no_dependence, stacked_jacobian

_MATRIX, _RIGHT, _FACTOR = range(3)


class DenseSolve(Implicit):
    """Its operands are the matrix, the right-hand side and the factor, which is held fixed."""

    def __init__(self, system: System, shape: Shape, is_vector: bool, transposed: bool) -> None:
        self.system, self.name, self.shape = system, system.name, shape
        self.is_vector, self.transposed = is_vector, transposed

    def _rows(self, x: Value) -> Value:
        return x[..., None, :] if self.is_vector else x.mT

    def _unrows(self, rows: Value) -> Value:
        return rows[..., 0, :] if self.is_vector else rows.mT

    def _solve(self, xs: Values, b: Value, back: bool) -> Value:
        return self._unrows(self.system.solve(xs[_FACTOR], self._rows(b), self.transposed != back))

    def _minus_times(self, t: Value, x: Value, back: bool) -> Value:
        if t is None:
            return None
        return self._unrows(self.system.times(t, -self._rows(x), self.transposed != back))

    def _minus_outer(self, w: Value, x: Value) -> Value:
        pair = -self._rows(w), self._rows(x)
        return self.system.outer(*(pair[::-1] if self.transposed else pair))

    def apply(self, *xs: Value) -> Value:
        return self._solve(xs, xs[_RIGHT], False)

    def reads(self, active: Active) -> Iterable[int]:
        return (_FACTOR, OUTPUT) if active[_MATRIX] else (_FACTOR,)

    def is_curved(self, active: Active) -> bool:
        return active[_MATRIX]

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        residual = total((ts[_RIGHT], self._minus_times(ts[_MATRIX], y, False)))
        return None if residual is None else self._solve(xs, residual, False)

    def multiplier(self, g: Value, y: Value, xs: Values) -> Value:
        return self._solve(xs, g, True)

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        w = self.multiplier(g, y, xs)
        return self._minus_outer(w, y) if active[_MATRIX] else None, w, None

    def second_order(
        self, h: Value, w: Value, ts: Values, ty: Value, y: Value, xs: Values, active: Active
    ) -> Values:
        load = total((h, self._minus_times(ts[_MATRIX], w, True)))
        of_matrix, of_right, _ = [None] * 3 if load is None else self.pull(load, y, xs, active)
        if active[_MATRIX]:
            of_matrix = total((of_matrix, self._minus_outer(w, ty)))
        return of_matrix, of_right, None

    def jacobian(self, position: int, y: Value, xs: Values) -> Matrix | None:
        stack = self.shape[: -1 if self.is_vector else -2]
        if not stack:
            return None
        if position == _FACTOR:
            return no_dependence(prod(self.shape), xs[_FACTOR].size)
        shape = self.shape if position == _RIGHT else xs[_FACTOR].shape
        return stacked_jacobian(self, position, shape, stack, y, xs)


dense_solve = lru_cache(maxsize=1024)(DenseSolve)
