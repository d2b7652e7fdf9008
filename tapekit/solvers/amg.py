"""SciPy's Krylov methods, preconditioned by a PyAMG hierarchy that both directions share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.sparse import linalg

from tapekit.errors import InputError, SolveError
from tapekit.ops.base import Matrix, Value
from tapekit.solvers.direct import singular
from tapekit.solvers.protocol import Prepared

_METHODS = {
    "cg": linalg.cg,
    "bicgstab": linalg.bicgstab,
    # "legacy" makes maxiter count iterations, and not restarts.
    "gmres": partial(linalg.gmres, restart=30, callback_type="legacy"),
}
_ROUNDING = 4 * np.finfo(float).eps
_GROSS = 1e-2
_SMOOTHER = "gauss_seidel", {"sweep": "symmetric"}


@dataclass(frozen=True)
class AMG:
    """A Krylov method with algebraic multigrid, for large elliptic problems.

    `method` is "cg", "gmres" or "bicgstab". The default is CG for a real symmetric matrix, and
    GMRES for others. A solve raises unless it reaches the relative residual `rtol` in `maxiter`
    iterations. `hierarchy` is a function from a CSR array to a `pyamg.MultilevelSolver`, and
    defaults to smoothed aggregation.
    """

    method: str | None = None
    rtol: float = 1e-10
    maxiter: int = 500
    hierarchy: Callable[[Matrix], Any] | None = None

    def __post_init__(self) -> None:
        if self.method not in (None, *_METHODS):
            raise InputError(f"method is one of {', '.join(_METHODS)}, and not {self.method!r}.")
        if not (1e-15 <= self.rtol < 1 and self.maxiter >= 1):
            raise InputError("AMG needs 1e-15 <= rtol < 1, and a maxiter of at least 1.")

    def setup(self, matrix: Matrix) -> Prepared:
        return _Multigrid(self, matrix)


def _smoothed_aggregation(matrix: Matrix, is_symmetric: bool) -> Any:
    try:
        import pyamg
    except ImportError as error:
        error.add_note("Install it with: pip install 'tapekit[amg]'")
        raise
    # Local weights need no random estimate of a spectral radius, so each replay is repeatable.
    return pyamg.smoothed_aggregation_solver(
        matrix,
        symmetry="symmetric" if is_symmetric else "nonsymmetric",
        smooth=("jacobi", {"omega": 4 / 3, "weighting": "local"}),
        presmoother=_SMOOTHER,
        postsmoother=_SMOOTHER,
        improve_candidates=[(_SMOOTHER[0], {"sweep": "symmetric", "iterations": 4}), None],
        max_coarse=200,
        max_levels=25,
        coarse_solver="pinv",
    )


class _Multigrid:
    def __init__(self, settings: AMG, matrix: Matrix) -> None:
        self.settings, self.matrix = settings, matrix
        sums = _row_sums(matrix)
        if not sums.all():
            raise singular(f"its row {np.argmin(sums)} is zero")
        self.is_symmetric = bool((_row_sums(matrix - matrix.T) <= 1e-13 * sums).all())
        is_real_symmetric = self.is_symmetric and matrix.dtype.kind == "f"
        self.method = settings.method or ("cg" if is_real_symmetric else "gmres")
        own = matrix.copy()
        own.eliminate_zeros()  # PyAMG would take a stored zero for a connection.
        if settings.hierarchy is None:
            self.cycle = _smoothed_aggregation(own, self.is_symmetric)
        else:
            self.cycle = settings.hierarchy(own)

    @property
    def nbytes(self) -> int:
        # Each entry has an index, and the transfers take about as much as the operators.
        entries = self.matrix.nnz * (1 + 2 * self.cycle.operator_complexity())
        return int(entries * (self.matrix.dtype.itemsize + 4))

    @cached_property
    def _transposed_cycle(self) -> Any:
        """The same aggregates and coarse operators, so nothing is coarsened again."""
        from pyamg.multilevel import MultilevelSolver
        from pyamg.relaxation.smoothing import change_smoothers

        levels = []
        for level in self.cycle.levels:
            mirrored = MultilevelSolver.Level()
            mirrored.A = level.A.T.tocsr()
            if hasattr(level, "P"):
                mirrored.P, mirrored.R = level.R.T, level.P.T
            levels.append(mirrored)
        cycle = MultilevelSolver(levels, self.cycle.coarse_solver.name().strip("'"))
        change_smoothers(cycle, _SMOOTHER, _SMOOTHER)
        return cycle

    def solve(self, b: Value) -> Value:
        return self._solve(self.matrix, self.cycle, b)

    def solve_transposed(self, b: Value) -> Value:
        cycle = self.cycle if self.is_symmetric else self._transposed_cycle
        return self._solve(self.matrix.T, cycle, b)

    def _solve(self, matrix: Matrix, cycle: Any, b: Value) -> Value:
        """Krylov methods estimate their residual, so they run again until the true one is small."""
        settings, gauge = self.settings, _Gauge(matrix, b)
        x, steps = np.zeros_like(b), list[None]()
        residual, error = b, 1.0 if b.any() else 0.0
        with np.errstate(all="ignore"):
            while error > settings.rtol and (done := len(steps)) < settings.maxiter:
                size = np.abs(residual).max()  # SciPy's tests for breakdown are absolute.
                correction, _ = _METHODS[self.method](
                    matrix,
                    residual / size,
                    rtol=min(0.5 * settings.rtol / error, 0.1),
                    maxiter=settings.maxiter - done,
                    M=cycle.aspreconditioner(),
                    callback=lambda _: steps.append(None),
                )
                x += size * correction
                residual, error = gauge.residual(x)
                if len(steps) == done:
                    steps.append(None)
        if not error <= settings.rtol:
            raise SolveError(
                f"{self.method} with AMG missed its tolerance: after {len(steps)} iterations the "
                f"relative residual is {error:.2g}, and rtol is {settings.rtol:g}. Raise maxiter "
                f"or rtol, choose another method or hierarchy, or use the direct solver. The "
                f"matrix may also be singular or indefinite."
            )
        if np.linalg.norm(b - matrix @ x) > max(_GROSS, settings.rtol) * np.linalg.norm(b):
            raise singular("rounding errors decide its solutions")
        return x


class _Gauge:
    """Measures a residual as it is, and with rows of equal size: penalty rows would hide others."""

    def __init__(self, matrix: Matrix, b: Value) -> None:
        self.matrix, self.magnitudes, self.b = matrix, abs(matrix), b
        self.scales = np.abs(b).max(), _row_sums(matrix) * np.abs(b).max()

    def residual(self, x: Value) -> tuple[Value, float]:
        """Without its entries that are mere rounding errors, and its relative size."""
        residual = self.b - self.matrix @ x
        noise = _ROUNDING * (self.magnitudes @ np.abs(x) + np.abs(self.b))
        residual[np.abs(residual) <= noise] = 0
        norm = np.linalg.norm
        return residual, float(np.max([norm(residual / s) / norm(self.b / s) for s in self.scales]))


def _row_sums(matrix: Matrix) -> Value:
    return abs(matrix) @ np.ones(matrix.shape[1])
