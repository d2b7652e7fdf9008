"""One of SciPy's Krylov methods, as a program called it, behind the solver protocol."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ops.base import Matrix, Value
from tapekit.solvers.protocol import Prepared


@dataclass(frozen=True, eq=False)
class Krylov:
    """`options` go to `method`. Their preconditioner `M` is a constant, for every point."""

    method: Callable[..., Any]
    options: dict[str, Any]

    def setup(self, matrix: Matrix) -> Prepared:
        return _Iteration(self, matrix)


@dataclass
class _Iteration:
    settings: Krylov
    matrix: Matrix

    def solve(self, b: Value) -> Value:
        return self._solve(self.matrix, b)

    def solve_transposed(self, b: Value) -> Value:
        return self._solve(self.matrix.T, b)

    def _solve(self, matrix: Matrix, b: Value) -> Value:
        size = np.abs(b).max()  # SciPy's tests for breakdown are absolute, and adjoints are small.
        x, info = self.settings.method(matrix, b / size, **self.settings.options)
        if info:
            raise SolveError(
                f"{self.settings.method.__name__} missed its tolerance (info={info}). Raise "
                f"maxiter or rtol, or use spsolve, perhaps with solver=tapekit.solvers.AMG()."
            )
        return size * x
