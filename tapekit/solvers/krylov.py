"""One of SciPy's Krylov methods, as a program called it, behind the solver protocol."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import linalg

from tapekit.errors import SolveError
from tapekit.ops.base import Matrix, Value
from tapekit.solvers.protocol import Prepared

_SCIPYS_RTOL = 1e-5
_LOOSEST, _TIGHTEST_WITH_ATOL = 1e-3, 1e-10
_PATIENCE = 10
"""A derivative has no first guess, so it gets this multiple of `maxiter`."""


@dataclass(frozen=True, eq=False)
class Krylov:
    """`options` go to `method`. Their preconditioner `M` is a constant, for every point."""

    method: Callable[..., Any]
    options: dict[str, Any]

    def run(self, matrix: Matrix, b: Value, guess: Value = None, **changes: Any) -> Value:
        x, info = self.method(matrix, b, guess, **self.options | changes)
        if info or not np.isfinite(x).all():
            raise SolveError(
                f"{self.method.__name__} missed its tolerance (info={info}). Raise maxiter or "
                f"rtol, or use spsolve, perhaps with solver=tapekit.solvers.AMG()."
            )
        return x

    def setup(self, matrix: Matrix) -> Prepared:
        return _Derivatives(self, matrix)


class _Derivatives:
    """The solves of tangents and adjoints. Their sizes have nothing to do with `atol`."""

    def __init__(self, settings: Krylov, matrix: Matrix) -> None:
        self.settings, self.matrix, options = settings, matrix, settings.options
        self.changes = {"rtol": min(options.get("rtol", _SCIPYS_RTOL), _LOOSEST)}
        if options.get("atol"):
            self.changes = {"rtol": max(self.changes["rtol"], _TIGHTEST_WITH_ATOL), "atol": 0.0}
        if options.get("maxiter"):
            self.changes["maxiter"] = _PATIENCE * options["maxiter"]

    def solve(self, b: Value) -> Value:
        return self._solve(self.matrix, b)

    def solve_transposed(self, b: Value) -> Value:
        return self._solve(self.matrix.T, b, M=self._transposed_preconditioner)

    @cached_property
    def _transposed_preconditioner(self) -> Any:
        given, matrix = self.settings.options.get("M"), self.matrix
        if given is None or abs(matrix - matrix.T).max() <= 1e-13 * abs(matrix).max():
            return given
        with suppress(NotImplementedError):
            given.T.matvec(np.ones(matrix.shape[0]))
            return given.T
        with suppress(RuntimeError):  # A zero pivot.
            incomplete = linalg.spilu(matrix.T.tocsc())
            return linalg.LinearOperator(matrix.shape, incomplete.solve, dtype=matrix.dtype)
        return None

    def _solve(self, matrix: Matrix, b: Value, **changes: Any) -> Value:
        size = np.abs(b).max()  # SciPy's tests for breakdown are absolute, and adjoints are small.
        return size * self.settings.run(matrix, b / size, **self.changes, **changes)
