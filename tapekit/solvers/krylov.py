"""One of SciPy's Krylov methods, as a program called it, behind the solver protocol."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.linalg import norm
from scipy.sparse import issparse, linalg

from tapekit.errors import SolveError
from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.solvers.direct import Direct
from tapekit.solvers.protocol import Prepared
from tapekit.solvers.refinement import Residuals, diagonal_sizes, is_symmetric

_SCIPYS_RTOL = 1e-5
_LOOSEST, _TIGHTEST_WITH_ATOL = 1e-3, 1e-10
_PATIENCE = 10
"""A derivative has no first guess, so it gets this multiple of `maxiter`."""
_ROUNDS = 8
_PENALTY = 1e4
"""Rows that are this much larger than others can hide those."""
_GROSS, _GROSS_BESIDE_RTOL = 1e-2, 100


@dataclass(frozen=True, eq=False)
class Krylov:
    """`options` go to `method`. Their preconditioner `M` is a constant, for every point.

    A matrix may also be a `LinearOperator` with a transpose, and with a method `assembled`.
    """

    method: Callable[..., Any]
    options: dict[str, Any]

    @property
    def is_preconditioned(self) -> bool:
        """Then a replay may choose another solution than the program, which builds `M` anew."""
        return "M" in self.options

    def run(self, matrix: Matrix, b: Value, guess: Value = None) -> Value:
        x, info = self.method(matrix, b, **{"x0": guess} | self.options)
        if info or not np.isfinite(x).all():
            raise SolveError(
                f"{self.method.__name__} missed its tolerance (info={info}). Raise maxiter or "
                f"rtol, or use spsolve, perhaps with solver=tapekit.solvers.AMG()."
            )
        return self.setup(matrix).solve(b) if self._is_misled(matrix, b, x) else x

    def _is_misled(self, matrix: Matrix, b: Value, x: Value) -> bool:
        """Whether a few large rows have stopped the iteration before it solved the other rows.

        Derivatives are those of the true solution, and would not belong to such a value.
        """
        diagonal = diagonal_sizes(matrix)
        if not (b.any() and diagonal.max() > _PENALTY * diagonal[diagonal > 0].min(initial=np.inf)):
            return False
        rtol, atol = self.options.get("rtol", _SCIPYS_RTOL), self.options.get("atol", 0.0)
        asked = max(rtol, atol / norm(b))
        return Residuals(matrix).residual(b, x)[1] > max(_GROSS, _GROSS_BESIDE_RTOL * asked)

    def setup(self, matrix: Matrix) -> Prepared:
        return _Derivatives(self, matrix)


def _conjugated(operator: Any, dtype: Any) -> Any:
    """The complex conjugate of a preconditioner, which is its transpose if it is Hermitian."""
    return linalg.LinearOperator(
        operator.shape, lambda x: (operator @ x.conj()).conj(), dtype=dtype
    )


class _Derivatives:
    """The solves for tangents and adjoints, which ignore `atol` since their sizes are arbitrary.

    The program's method may fail on their loads. Then a direct solve takes over.
    """

    def __init__(self, settings: Krylov, matrix: Matrix) -> None:
        self.method, self.matrix = settings.method, matrix
        options: dict[str, Any] = settings.options | {"x0": None}
        self.options = options
        self.rtol = min(options.pop("rtol", _SCIPYS_RTOL), _LOOSEST)
        if options.pop("atol", None):
            self.rtol = max(self.rtol, _TIGHTEST_WITH_ATOL)
        if options.get("maxiter"):
            options["maxiter"] *= _PATIENCE
        self.given = options.pop("M", None)
        self._direct: Prepared | None = None

    def solve(self, b: Value) -> Value:
        x = self._iterated(b, *self._forward) if self._direct is None else None
        return self._factors().solve(b) if x is None else x

    def solve_transposed(self, b: Value) -> Value:
        x = self._iterated(b, *self._backward) if self._direct is None else None
        return self._factors().solve_transposed(b) if x is None else x

    def _factors(self) -> Prepared:
        if self._direct is None:
            matrix = self.matrix
            self._direct = Direct().setup(matrix if issparse(matrix) else matrix.assembled())
        return self._direct

    @cached_property
    def _forward(self) -> tuple[Residuals, Any]:
        return Residuals(self.matrix), self.given

    @cached_property
    def _backward(self) -> tuple[Residuals, Any]:
        return Residuals(self.matrix.T), self._transposed_preconditioner()

    def _transposed_preconditioner(self) -> Any:
        given, matrix = self.given, self.matrix
        if given is None or (issparse(matrix) and is_symmetric(matrix)):
            return given
        with suppress(NotImplementedError):
            given.T.matvec(np.ones(matrix.shape[0]))
            return given.T
        if not issparse(matrix):
            return _conjugated(given, matrix.dtype)
        with suppress(RuntimeError):  # A zero pivot.
            incomplete = linalg.spilu(matrix.T.tocsc())
            return linalg.LinearOperator(matrix.shape, incomplete.solve, dtype=matrix.dtype)
        return None

    def _iterated(self, b: Value, residuals: Residuals, preconditioner: Any) -> Value:
        """None if the method misses the tolerance."""
        matrix, scales, rounds, caution = residuals.matrix, 1.0, _ROUNDS, 1.0
        if preconditioner is None and not residuals.is_even:
            matrix, scales = residuals.balanced, residuals.scales

        def correct(load: Value, rtol: float) -> Value:
            nonlocal rounds, caution
            if not rounds:
                return None
            size = np.abs(scales * load).max()
            load, asked = scales * load / size, caution * rtol
            x, info = self.method(matrix, load, rtol=asked, M=preconditioner, **self.options)
            rounds = 0 if info > 0 else rounds - 1
            if self.method is linalg.minres:  # It measures the residual beside |A| |x|.
                caution = min(1.0, 0.1 * asked * norm(load) / norm(load - matrix @ x))
            return size * scales * x

        try:
            x, error = residuals.refined(b, self.rtol, correct)
        except ValueError:  # MINRES finds that the matrix is not symmetric.
            return None
        # `error` allows for rounding, which covers anything in a solution that has blown up.
        is_solved = error <= self.rtol and norm(b - residuals.matrix @ x) <= _GROSS * norm(b)
        return x if is_solved else None
