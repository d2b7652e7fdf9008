"""A solve with a dense or banded matrix, or with a stack of matrices."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from tapekit.ops.base import Matrix, Shape, Value, Values, no_dependence
from tapekit.ops.dense_systems import System
from tapekit.ops.linear_solve import FACTOR, LOAD, LinearSolve
from tapekit.ops.matrices import stacked_jacobian


class DenseSolve(LinearSolve):
    def __init__(self, system: System, shape: Shape, is_vector: bool, transposed: bool) -> None:
        self.system, self.name, self.shape = system, system.name, shape
        self.is_vector, self.transposed = is_vector, transposed

    def _rows(self, x: Value) -> Value:
        return x[..., None, :] if self.is_vector else x.mT

    def _unrows(self, rows: Value) -> Value:
        return rows[..., 0, :] if self.is_vector else rows.mT

    def solve(self, factor: Value, b: Value, back: bool) -> Value:
        return self._unrows(self.system.solve(factor, self._rows(b), self.transposed != back))

    def times(self, matrix: Value, x: Value, back: bool) -> Value:
        return self._unrows(self.system.times(matrix, self._rows(x), self.transposed != back))

    def outer(self, w: Value, x: Value) -> Value:
        left, right = (x, w) if self.transposed else (w, x)
        return self.system.outer(self._rows(left), self._rows(right))

    def jacobian(self, position: int, y: Value, xs: Values) -> Matrix | None:
        stack = self.shape[: -1 if self.is_vector else -2]
        if not stack:
            return None
        if position == FACTOR:
            return no_dependence(prod(self.shape), xs[FACTOR].size)
        shape = self.shape if position == LOAD else xs[FACTOR].shape
        return stacked_jacobian(self, position, shape, stack, y, xs)


dense_solve = lru_cache(maxsize=1024)(DenseSolve)
