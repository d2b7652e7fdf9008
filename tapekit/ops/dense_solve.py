"""A solve with a dense or banded matrix, or with a stack of matrices."""

from __future__ import annotations

from functools import lru_cache

from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.dense_systems import System
from tapekit.ops.linear_solve import LinearSolve


class DenseSolve(LinearSolve):
    def __init__(self, system: System, shape: Shape, is_vector: bool, transposed: bool) -> None:
        self.system, self.name, self.shape = system, system.name, shape
        self.is_vector, self.by_transpose = is_vector, transposed
        self.stack = shape[: -1 if is_vector else -2]

    def _rows(self, x: Value) -> Value:
        return x[..., None, :] if self.is_vector else x.mT

    def _unrows(self, rows: Value) -> Value:
        return rows[..., 0, :] if self.is_vector else rows.mT

    def solve(self, factor: Value, b: Value, back: bool) -> Value:
        return self._unrows(self.system.solve(factor, self._rows(b), self.by_transpose != back))

    def product(self, xs: Values) -> Value:
        return self._unrows(self.system.times(xs[0], self._rows(xs[1]), self.by_transpose))

    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        if position:
            return self._unrows(self.system.times(xs[0], self._rows(g), not self.by_transpose))
        left, right = (xs[1], g) if self.by_transpose else (g, xs[1])
        return self.system.outer(self._rows(left), self._rows(right))


dense_solve = lru_cache(maxsize=1024)(DenseSolve)
